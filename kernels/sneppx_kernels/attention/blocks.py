"""The operands by name and, for GPUs and TPUs, the blocks that are worth a visit."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from sneppx_kernels.runtime.batch import common_batch, over_batch

LOWEST = -1e38
"""Where a running maximum starts. It is finite, so that a row without a visible key never meets inf - inf."""


class Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    band: Any
    mask: Any
    q_segments: Any
    k_segments: Any

    @property
    def empty(self) -> bool:
        """Whether the result and the gradients are zero, or have no elements, for want of any term."""
        return 0 in (*self.q.shape[:-1], *self.k.shape[:-1], *self.v.shape, *self.band.shape)

    def zeros(self, batch: tuple[int, ...]) -> list[Array]:
        """The forward results of an empty call."""
        rows = self.q.shape[-3:-1]
        return [jnp.zeros((*batch, *rows, self.v.shape[-1]), self.q.dtype), jnp.zeros((*batch, 2, *rows), jnp.float32)]

    def zero_gradients(self, batch: tuple[int, ...]) -> list[Array]:
        return [jnp.zeros(batch + x.shape[-3:], x.dtype) for x in self[:3]]

    def spans(self, height: int, width: int, *, of_keys: bool = False) -> Int[Array, "*batch blocks 4"]:
        """For each block of `height` queries, four rising numbers of blocks of `width` keys; or the reverse.

        All that it sees lies from the first to the last. From the second to the third, the band hides nothing
        and no block overhangs the end.
        """
        sides = (self.q.shape[-3], self.q_segments), (self.k.shape[-3], self.k_segments)
        (rows, row_ids), (columns, column_ids) = sides[::-1] if of_keys else sides
        band, mask = jnp.clip(self.band, -self.q.shape[-3], self.k.shape[-3]), self.mask
        if of_keys:
            band, mask = -band[..., ::-1], mask.swapaxes(-1, -2)
        spans = functools.partial(_spans, rows=rows, columns=columns, height=height, width=width)
        operands = band, mask, row_ids, column_ids
        return over_batch(spans, common_batch(band.ndim - 1, *operands), *operands)


def _spans(
    band: Array, mask: Array, row_ids: Array, column_ids: Array, *, rows: int, columns: int, height: int, width: int
) -> Array:
    top = jnp.arange(0, rows, height, dtype=jnp.int32)
    bottom = jnp.minimum(top + height, rows) - 1
    edges = band[0] + top, band[0] + bottom, band[1] + top + 1, band[1] + bottom + 1
    first, first_of_all, last_of_all, last = (jnp.clip(edge, 0, columns) for edge in edges)
    start, stop = first // width, jnp.where(first < last, -(-last // width), 0)

    touching = []  # For each option, whether a block of rows may see a block of columns.
    if column_ids.size:
        (row_low, row_high), (low, high) = _ranges(row_ids, height), _ranges(column_ids, width)
        touching.append((row_low[:, None] <= high[None]) & (low[None] <= row_high[:, None]))
    if mask.size:
        window = [min(side, size) for side, size in zip((height, width), mask.shape[1:], strict=True)]
        padding = [(0, -size % side) for side, size in zip(window, mask.shape[1:], strict=True)]
        tiles = jnp.pad(mask.any(0), padding)
        touching.append(tiles.reshape(len(tiles) // window[0], window[0], -1, window[1]).any((1, 3)))
    for touches in touching:
        number = jnp.arange(-(-columns // width), dtype=jnp.int32)[None]
        start = jnp.maximum(start, jnp.where(touches, number, number.size).min(1))
        stop = jnp.minimum(stop, jnp.where(touches, number + 1, 0).max(1))

    start = jnp.minimum(start, stop)
    inner = jnp.clip(-(-first_of_all // width), start, stop)
    return jnp.stack([start, inner, jnp.clip(last_of_all // width, inner, stop), stop], axis=1)


def _ranges(ids: Array, size: int) -> tuple[Array, Array]:
    blocks = jnp.pad(ids, (0, -len(ids) % size), mode="edge").reshape(-1, size)
    return blocks.min(1), blocks.max(1)


def backward_terms(out: Array, statistics: Array, dout: Array) -> Float[Array, "*batch 3 heads queries"]:
    """For each softmax: its largest score, the logarithm of its sum, and the mean gradient of its weights.

    The first two stay apart, since a large score would swallow the logarithm. That of an idle query is infinite.
    """
    top, total = jnp.unstack(statistics, axis=-3)
    mean = (out.astype(jnp.float32) * dout.astype(jnp.float32)).sum(-1)
    idle = (total == 0) | (dout == 0).all(-1)
    terms = jnp.broadcast_arrays(top, jnp.where(idle, jnp.inf, jnp.log(total)), mean)
    return jnp.stack(terms, axis=-3).swapaxes(-1, -2)
