"""What attention on GPUs and TPUs shares: the blocks that are worth a visit, and the backward pass's terms."""

import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.batch import common_batch, over_batch

LOWEST = float(jnp.finfo(jnp.float32).min)
"""Where a running maximum starts. It is finite, so that a row without a visible key never meets inf - inf."""


def spans(x: Operands, height: int, width: int, *, of_keys: bool = False) -> Int[Array, "*batch blocks 4"]:
    """For each block of `height` queries, four rising numbers of blocks of `width` keys; or the reverse.

    All that it sees lies from the first to the last. From the second to the third, the band hides nothing
    and no block overhangs the end.
    """
    queries = x.q.shape[-3]
    keys = x.k.shape[-3]
    band = jnp.clip(x.band, -queries, keys)
    if of_keys:
        rows = keys
        columns = queries
        mask = None if x.mask is None else x.mask.swapaxes(-1, -2)
        options = -band[..., ::-1], mask, x.k_segments, x.q_segments
    else:
        rows = queries
        columns = keys
        options = band, x.mask, x.q_segments, x.k_segments
    of_one_example = functools.partial(_spans, rows=rows, columns=columns, height=height, width=width)
    return over_batch(of_one_example, common_batch(band.ndim - 1, *options), *options)


def _spans(
    band: Array,
    mask: Array | None,
    row_ids: Array | None,
    column_ids: Array | None,
    *,
    rows: int,
    columns: int,
    height: int,
    width: int,
) -> Array:
    top = jnp.arange(0, rows, height, dtype=jnp.int32)
    bottom = jnp.minimum(top + height, rows) - 1
    # The columns that any row of a block sees, and those that all of its rows see.
    first = jnp.clip(band[0] + top, 0, columns)
    last = jnp.clip(band[1] + bottom + 1, 0, columns)
    first_of_all = jnp.clip(band[0] + bottom, 0, columns)
    last_of_all = jnp.clip(band[1] + top + 1, 0, columns)
    start = first // width
    stop = jnp.where(first < last, -(-last // width), 0)

    touching = []  # For each option, whether a block of rows may see a block of columns.
    if row_ids is not None and column_ids is not None:
        row_low, row_high = _ranges(row_ids, height)
        column_low, column_high = _ranges(column_ids, width)
        touching.append((row_low[:, None] <= column_high[None]) & (column_low[None] <= row_high[:, None]))
    if mask is not None:
        touching.append(_any_in_block(mask.any(0), height, width))
    for touches in touching:
        number = jnp.arange(-(-columns // width), dtype=jnp.int32)[None]
        start = jnp.maximum(start, jnp.where(touches, number, number.size).min(1))
        stop = jnp.minimum(stop, jnp.where(touches, number + 1, 0).max(1))

    start = jnp.minimum(start, stop)
    inner = jnp.clip(-(-first_of_all // width), start, stop)
    return jnp.stack([start, inner, jnp.clip(last_of_all // width, inner, stop), stop], axis=1)


def _any_in_block(mask: Array, height: int, width: int) -> Array:
    rows, columns = mask.shape
    height = min(height, rows)
    width = min(width, columns)
    whole_blocks = jnp.pad(mask, [(0, -rows % height), (0, -columns % width)])
    return whole_blocks.reshape(len(whole_blocks) // height, height, -1, width).any((1, 3))


def _ranges(ids: Array, size: int) -> tuple[Array, Array]:
    """The least and the greatest id in each block."""
    blocks = jnp.pad(ids, (0, -len(ids) % size), mode="edge").reshape(-1, size)
    return blocks.min(1), blocks.max(1)


def log_sum_exp(statistics: Array, unit: float = 1.0) -> Float[Array, "*batch queries heads"]:
    """`unit` is what a score of 1 in the statistics stands for."""
    top, total = jnp.unstack(statistics, axis=-3)
    return unit * top + jnp.log(total)


def lse_without_values(x: Operands, with_lse: bool) -> str | None:
    """An empty call launches no kernel, which is wrong only if it has scores and their log-sum-exp is wanted."""
    return "the log-sum-exp needs values with a channel" if with_lse and x.v.shape[-1] == 0 else None


def backward_terms(
    out: Array, statistics: Array, dout: Array, dlse: Array | None
) -> Float[Array, "*batch 3 heads queries"]:
    """For each softmax: its largest score, the logarithm of its sum, and the mean gradient of its weights.

    The first two stay apart, since a large score would swallow the logarithm. That of an idle query is infinite.
    """
    top, total = jnp.unstack(statistics, axis=-3)
    mean = (out.astype(jnp.float32) * dout.astype(jnp.float32)).sum(-1)
    unused = (dout == 0).all(-1)
    if dlse is not None:  # The gradient of the log-sum-exp in a score is that score's weight.
        mean -= dlse
        unused &= dlse == 0
    idle = (total == 0) | unused
    terms = jnp.broadcast_arrays(top, jnp.where(idle, jnp.inf, jnp.log(total)), mean)
    return jnp.stack(terms, axis=-3).swapaxes(-1, -2)
