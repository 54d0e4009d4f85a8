"""A few queries against many keys, which are split so that the whole card reads them.

The method is Flash-Decoding (Dao et al. 2023). The query heads that share a key head are the rows of one block,
so the keys are read once.
"""

from collections.abc import Sequence
from math import ceil, prod

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float

from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.attention.triton_steps import (
    Call,
    attend,
    confine_values,
    load_keys,
    load_rows,
    scores_of,
    start_softmax,
    store_softmax,
    visible,
)
from sneppx_kernels.runtime import gpu
from sneppx_kernels.runtime.gpu import locate

# By family: the bytes in a block of keys, the stages of the pipeline, and the tasks that fill the card.
PLANS = {75: (4 << 10, 1, 320), 80: (16 << 10, 2, 864), 90: (16 << 10, 3, 1056)}
ROWS, MIN_BLOCKS = 16, 4


@triton.jit
def start_split(q: tl.tensor, task: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr) -> tl.tuple:
    """A task's key head and split, then the token, the head and the query of each of its rows."""
    # Key heads lie side by side in memory, so neighbouring tasks take them.
    kv_head = task % C.kv_heads
    split = task // C.kv_heads % SPLITS
    block = task // (C.kv_heads * SPLITS)
    row = block * C.height + tl.arange(0, C.height)
    t = row // C.group
    head = kv_head * C.group + row % C.group
    return kv_head, split, t, head, load_rows(q, t * C.heads + head, t < C.queries, C.dim, C.padded_dim)


@triton.jit
def share_of(begin: tl.tensor, end: tl.tensor, split: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr) -> tl.tuple:
    """One split's part of a range of keys."""
    share = tl.cdiv(tl.maximum(end - begin, 0), SPLITS * C.width) * C.width
    return begin + split * share, tl.minimum(begin + (split + 1) * share, end)


@triton.jit
def store_split(
    out: tl.tensor, statistics: tl.tensor, split: tl.tensor, t: tl.tensor, head: tl.tensor, softmax: tl.tuple,
    C: tl.constexpr,
) -> None:  # fmt: skip
    before = split * C.queries * C.heads
    store_softmax(out + before * C.value_dim, statistics + 2 * before, t * C.heads + head, t < C.queries, softmax, C)


@triton.jit
def attention_decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    out: tl.tensor, statistics: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    task, pointers = locate((q, k, v, band, mask, q_ids, k_ids, out, statistics), PLACES)
    q, k, v, band, mask, q_ids, k_ids, out, statistics = pointers
    kv_head, split, t, head, queries = start_split(q, task, C, SPLITS)
    first = tl.load(band)
    last = tl.load(band + 1)
    begin, end = share_of(tl.maximum(first, 0), tl.minimum(last + C.queries, C.keys), split, C, SPLITS)

    softmax = start_softmax(C)
    for start in range(begin, end, C.width):
        s = start + tl.arange(0, C.width)
        keys, values = load_keys(k, v, s * C.kv_heads + kv_head, s < end, C)
        seen = visible((first, last, mask, q_ids, k_ids), head[:, None], t[:, None], s[None, :], C)
        scores, values = confine_values(scores_of(queries, keys, seen & (s < end)[None, :], C), values)
        softmax = attend(softmax, scores, values, C)

    store_split(out, statistics, split, t, head, softmax, C)


def split_keys(
    kernel: triton.JITFunction,
    x: Operands,
    operands: Sequence[Array | None],
    scale: float,
    batch: tuple[int, ...],
    **constants: int,
) -> tuple[Float[Array, "*batch queries heads value_dim"], Float[Array, "*batch 2 queries heads"]]:
    """Run a kernel on `operands` for each split of the keys of `x`, and merge the splits' softmaxes."""
    queries, heads, dim = x.q.shape[-3:]
    keys, kv_heads, value_dim = x.v.shape[-3:]
    block_bytes, stages, wanted = PLANS[gpu.family()]
    key_bytes = gpu.power_of_two(max(dim, value_dim)) * max(x.q.dtype.itemsize, x.k.dtype.itemsize)
    width = gpu.power_of_two(block_bytes // key_bytes, 16, 64)
    blocks = kv_heads * ceil(queries * heads / kv_heads / ROWS)
    splits = max(1, min(wanted // (prod(batch) * blocks), keys // (MIN_BLOCKS * width)))
    shapes = (splits, queries, heads, value_dim), (splits, 2, queries, heads)
    parts, statistics = gpu.launch(
        kernel,
        batch=batch,
        tasks=blocks * splits,
        operands=operands,
        results=[ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        stages=stages,
        C=Call.of(x, scale, ROWS, width, tensor_cores=gpu.family() >= 80),
        SPLITS=splits,
        **constants,
    )
    tops, totals = jnp.unstack(statistics, axis=-3)
    top = tops.max(-3)
    weights = totals * jnp.exp(abs(scale) * (tops - top[..., None, :, :]))
    total = weights.sum(-3)
    out = (weights[..., None] * parts).sum(-4) / jnp.where(total == 0, 1, total)[..., None]
    return out.astype(x.q.dtype), jnp.stack([top, total], axis=-3)
