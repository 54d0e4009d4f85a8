"""A few queries against a long cache, which may be INT8: the keys are split so that the whole card reads them.

The method is Flash-Decoding (Dao et al. 2023). The query heads that share a key head are the rows of one block,
so the cache is read once.
"""

from math import ceil, prod

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float

from sneppx_kernels.attention.blocks import Operands
from sneppx_kernels.attention.triton_steps import (
    Call,
    attend,
    load_keys,
    load_rows,
    scores_of,
    start_softmax,
    store_softmax,
    visible,
)
from sneppx_kernels.runtime import gpu
from sneppx_kernels.runtime.gpu import locate

CHANNELS_A_SCALE = tl.constexpr(32)

# By family: the bytes in a block of keys, the stages of the pipeline, and the tasks that fill the card.
PLANS = {75: (4 << 10, 1, 320), 80: (16 << 10, 2, 864), 90: (16 << 10, 3, 1056)}
ROWS, MIN_BLOCKS = 16, 4


@triton.jit
def _rescaled(block: tl.tensor, scales: tl.tensor, rows: tl.tensor, present: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    factors = load_rows(scales, rows, present, DIM // CHANNELS_A_SCALE, block.shape[1] // CHANNELS_A_SCALE)
    groups = tl.reshape(block, [block.shape[0], factors.shape[1], CHANNELS_A_SCALE])
    return tl.reshape(groups.to(tl.float32) * factors[:, :, None], block.shape)


@triton.jit
def attention_decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    length: tl.tensor, k_scales: tl.tensor, v_scales: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    PLACES: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    task, pointers = locate((q, k, v, band, mask, q_ids, k_ids, length, k_scales, v_scales, out, statistics), PLACES)
    q, k, v, band, mask, q_ids, k_ids, length, k_scales, v_scales, out, statistics = pointers
    # Key heads lie side by side in the cache, so neighbouring tasks take them.
    kv_head, split, block = task % C.kv_heads, task // C.kv_heads % SPLITS, task // (C.kv_heads * SPLITS)
    row = block * C.height + tl.arange(0, C.height)
    t, head = row // C.group, kv_head * C.group + row % C.group
    queries = load_rows(q, t * C.heads + head, t < C.queries, C.dim, C.padded_dim)

    # Only the keys that some query may see are shared out.
    first, last = tl.load(band), tl.load(band + 1)
    begin, end = tl.maximum(first, 0), tl.minimum(last + C.queries, tl.load(length))
    share = tl.cdiv(tl.maximum(end - begin, 0), SPLITS * C.width) * C.width
    begin += split * share
    end = tl.minimum(begin + share, end)

    softmax = start_softmax(C)
    for start in range(begin, end, C.width):
        s = start + tl.arange(0, C.width)
        rows, present = s * C.kv_heads + kv_head, s < end
        keys, values = load_keys(k, v, rows, present, C)
        if keys.dtype == tl.int8:
            keys = _rescaled(keys, k_scales, rows, present, C.dim).to(queries.dtype)
            values = _rescaled(values, v_scales, rows, present, C.value_dim).to(queries.dtype)
        seen = visible((first, last, mask, q_ids, k_ids), head[:, None], t[:, None], s[None, :], C)
        softmax = attend(softmax, scores_of(queries, keys, seen & present[None, :], C), values, C)

    before = split * C.queries * C.heads
    store_softmax(out + before * C.value_dim, statistics + 2 * before, t * C.heads + head, t < C.queries, softmax, C)


def split_keys(
    x: Operands, scale: float, batch: tuple[int, ...], lengths: Array | None = None, *scales: Array
) -> tuple[Float[Array, "*batch queries heads value_dim"], Float[Array, "*batch 2 queries heads"]]:
    """The results of the forward pass, but with the output in float32."""
    (queries, heads, dim), (keys, kv_heads, value_dim) = x.q.shape[-3:], x.v.shape[-3:]
    block_bytes, stages, wanted = PLANS[gpu.family()]
    width = gpu.power_of_two(block_bytes // (gpu.power_of_two(max(dim, value_dim)) * x.q.dtype.itemsize), 16, 64)
    blocks = kv_heads * ceil(queries * heads / kv_heads / ROWS)
    splits = max(1, min(wanted // (prod(batch) * blocks), keys // (MIN_BLOCKS * width)))
    shared = (1,) * len(batch)
    lengths = jnp.full(shared, keys, jnp.int32) if lengths is None else lengths
    shapes = (splits, queries, heads, value_dim), (splits, 2, queries, heads)
    parts, statistics = gpu.launch(
        attention_decode,
        batch=batch,
        tasks=blocks * splits,
        operands=(*x, lengths, *(scales or [jnp.zeros((*shared, 0), jnp.float32)] * 2)),
        results=[ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        stages=stages,
        C=Call.of(x, scale, ROWS, width, tensor_cores=gpu.family() >= 80),
        SPLITS=splits,
    )
    tops, totals = jnp.unstack(statistics, axis=-3)
    top = tops.max(-3)
    weights = totals * jnp.exp(abs(scale) * (tops - top[..., None, :, :]))
    total = weights.sum(-3)
    out = (weights[..., None] * parts).sum(-4) / jnp.where(total == 0, 1, total)[..., None]
    return out, jnp.stack([top, total], axis=-3)
