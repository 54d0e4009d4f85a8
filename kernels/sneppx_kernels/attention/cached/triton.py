"""Attention over a cache on NVIDIA GPUs: split-key decoding that reads one layer in place, floats or INT8."""

from collections.abc import Sequence

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from sneppx_kernels.attention import triton as attention
from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.attention.triton_decode import split_keys, split_range, start_split, store_split
from sneppx_kernels.attention.triton_steps import (
    Settings,
    hide,
    load_keys,
    load_rows,
    scores_of,
    start_softmax,
    update_softmax,
)
from sneppx_kernels.quant_matmul import layout
from sneppx_kernels.runtime.gpu import locate

GROUP = tl.constexpr(layout.GROUP)

NEW_BLOCK = tl.constexpr(16)
"""The new tokens that are taken at a time."""

unsupported = attention.unsupported


def uncovered(q: Array, k: Array, v: Array, cache: Cache, **_: object) -> str | None:
    for stored in (cache.k, cache.v):
        if stored.dtype != jnp.int8 and unsupported(stored.dtype):
            return unsupported(stored.dtype)
    return attention.uncovered(Operands(q, cache.k, cache.v))


@triton.jit
def _load_cached(
    cache: tl.tensor, scales: tl.tensor, rows_before: tl.tensor, rows: tl.tensor, present: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of the layer that starts after `rows_before` rows of the cache, dequantised if they are INT8."""
    block = load_rows(cache + rows_before * DIM, rows, present, DIM, PADDED)
    if block.dtype == tl.int8:
        GROUPS: tl.constexpr = (DIM + GROUP - 1) // GROUP
        PADDED_GROUPS: tl.constexpr = (PADDED + GROUP - 1) // GROUP
        group_scales = load_rows(scales + rows_before * GROUPS, rows, present, GROUPS, PADDED_GROUPS)
        codes = tl.reshape(block, [block.shape[0], PADDED_GROUPS, PADDED // PADDED_GROUPS]).to(tl.float32)
        cubic = group_scales[:, :, None] < 0  # A negative scale marks a group whose codes are to be cubed.
        codes = tl.where(cubic, codes * codes * codes, codes)
        block = tl.reshape(codes * group_scales[:, :, None], block.shape)
    return block


@triton.jit
def cached_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, k_scales: tl.tensor,
    v_scales: tl.tensor, layer: tl.tensor, length: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    PLACES: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr, LAYERS: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    task, pointers = locate((q, k, v, k_cache, v_cache, k_scales, v_scales, layer, length, out, statistics), PLACES)
    q, k, v, k_cache, v_cache, k_scales, v_scales, layer, length, out, statistics = pointers
    kv_head, split, query_pos, head, queries = start_split(q, task, C, SPLITS)
    # Both numbers are known only at run time, so they are clamped to stay inside the cache.
    layer_index = tl.minimum(tl.maximum(tl.load(layer), 0), LAYERS - 1)
    rows_before = layer_index.to(tl.int64) * (C.keys * C.kv_heads)
    cached_tokens = tl.minimum(tl.maximum(tl.load(length), 0), C.keys).to(tl.int32)
    window_begin = tl.maximum(cached_tokens - WINDOW + 1, 0)
    begin, end = split_range(window_begin, cached_tokens, split, C, SPLITS)

    softmax = start_softmax(C)
    for start in range(begin, end, C.width):
        key_pos = start + tl.arange(0, C.width)
        rows = key_pos * C.kv_heads + kv_head
        in_split = key_pos < end
        keys = _load_cached(k_cache, k_scales, rows_before, rows, in_split, C.dim, C.padded_dim)
        values = _load_cached(v_cache, v_scales, rows_before, rows, in_split, C.value_dim, C.padded_value_dim)
        seen = in_split[None, :]
        distance = cached_tokens + query_pos[:, None] - key_pos[None, :]  # The queries follow the cached tokens.
        seen &= distance < WINDOW
        scores = hide(scores_of(queries, keys.to(queries.dtype), C), seen)
        softmax = update_softmax(softmax, scores, values.to(queries.dtype), None, C)

    # The last split has the smallest share of the cache, so it also takes the new tokens.
    new_tokens = tl.where(split == SPLITS - 1, C.queries, 0)
    for start in tl.range(0, new_tokens, NEW_BLOCK, num_stages=1):
        new_pos = start + tl.arange(0, NEW_BLOCK)
        new_rows = new_pos * C.kv_heads + kv_head
        new_keys, new_values = load_keys(k, v, new_rows, new_pos < C.queries, C)
        distance = query_pos[:, None] - new_pos[None, :]
        seen = (distance >= 0) & (distance < WINDOW)
        scores = hide(scores_of(queries, new_keys, C), seen)
        softmax = update_softmax(softmax, scores, new_values, None, C)

    store_split(out, statistics, split, query_pos, head, softmax, C)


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
    out, _ = split_keys(
        cached_attention, shapes, (q, k, v, *cache), Settings(scale), batch, LAYERS=layers, WINDOW=reach
    )
    return [out]
