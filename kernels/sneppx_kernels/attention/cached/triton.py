"""Attention over a cache on NVIDIA GPUs: split-key decoding that reads one layer in place, floats or INT8."""

from collections.abc import Sequence

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from sneppx_kernels.attention import triton as attention
from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.attention.triton_decode import share_of, split_keys, start_split, store_split
from sneppx_kernels.attention.triton_steps import attend, load_keys, load_rows, scores_of, start_softmax
from sneppx_kernels.quant_matmul import layout
from sneppx_kernels.runtime.gpu import locate

GROUP = tl.constexpr(layout.GROUP)

unsupported = attention.unsupported


def uncovered(q: Array, k: Array, v: Array, cache: Cache, **_: object) -> str | None:
    for stored in (cache.k, cache.v):
        if stored.dtype != jnp.int8 and unsupported(stored.dtype):
            return unsupported(stored.dtype)
    return attention.uncovered(Operands(q, cache.k, cache.v))


@triton.jit
def _load_cached(
    cache: tl.tensor, scales: tl.tensor, before: tl.tensor, rows: tl.tensor, present: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The floats in these rows of a layer that starts after `before` rows."""
    block = load_rows(cache + before * DIM, rows, present, DIM, PADDED)
    if block.dtype == tl.int8:
        GROUPS: tl.constexpr = (DIM + GROUP - 1) // GROUP
        factors = load_rows(scales + before * GROUPS, rows, present, GROUPS, (PADDED + GROUP - 1) // GROUP)
        codes = tl.reshape(block, [block.shape[0], factors.shape[1], PADDED // factors.shape[1]]).to(tl.float32)
        codes = tl.where(factors[:, :, None] < 0, codes * codes * codes, codes)  # A negative scale marks cubic codes.
        block = tl.reshape(codes * factors[:, :, None], block.shape)
    return block


@triton.jit
def cached_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, k_scales: tl.tensor,
    v_scales: tl.tensor, layer: tl.tensor, length: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    PLACES: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr, LAYERS: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    task, pointers = locate((q, k, v, k_cache, v_cache, k_scales, v_scales, layer, length, out, statistics), PLACES)
    q, k, v, k_cache, v_cache, k_scales, v_scales, layer, length, out, statistics = pointers
    kv_head, split, t, head, queries = start_split(q, task, C, SPLITS)
    before = tl.minimum(tl.maximum(tl.load(layer), 0), LAYERS - 1).to(tl.int64) * (C.keys * C.kv_heads)
    cached = tl.minimum(tl.maximum(tl.load(length), 0), C.keys).to(tl.int32)
    begin, end = share_of(tl.maximum(cached - WINDOW + 1, 0), cached, split, C, SPLITS)

    softmax = start_softmax(C)
    for start in range(begin, end, C.width):
        s = start + tl.arange(0, C.width)
        rows = s * C.kv_heads + kv_head
        keys = _load_cached(k_cache, k_scales, before, rows, s < end, C.dim, C.padded_dim)
        values = _load_cached(v_cache, v_scales, before, rows, s < end, C.value_dim, C.padded_value_dim)
        seen = (s < end)[None, :] & (cached + t[:, None] - s[None, :] < WINDOW)
        softmax = attend(softmax, scores_of(queries, keys.to(queries.dtype), seen, C), values.to(queries.dtype), C)

    # The last split has the smallest share of the cache, so it also takes the new tokens.
    for start in tl.range(0, tl.where(split == SPLITS - 1, C.queries, 0), 16, num_stages=1):
        new = start + tl.arange(0, 16)
        new_keys, new_values = load_keys(k, v, new * C.kv_heads + kv_head, new < C.queries, C)
        behind = t[:, None] - new[None, :]
        softmax = attend(softmax, scores_of(queries, new_keys, (behind >= 0) & (behind < WINDOW), C), new_values, C)

    store_split(out, statistics, split, t, head, softmax, C)


def forward(
    q: Array, k: Array, v: Array, cache: Cache, *, scale: float, window: int | None, batch: tuple[int, ...]
) -> Sequence[Array]:
    shape = *batch, *q.shape[-3:-1], v.shape[-1]
    if 0 in shape:
        return [jnp.zeros(shape, q.dtype)]
    layers, capacity = cache.k.shape[-4:-2]
    tokens = capacity + q.shape[-3]
    reach = min(window or tokens, tokens)
    shapes = Operands(q, cache.k, cache.v)
    out, _ = split_keys(cached_attention, shapes, (q, k, v, *cache), scale, batch, LAYERS=layers, WINDOW=reach)
    return [out]
