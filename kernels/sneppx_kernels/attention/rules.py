"""Reduce attention's options to the operands that every backend takes.

The results are the output and, as [2, queries, heads], each softmax's largest score and sum, in the backend's units.
The parameter `pattern` repeats the band as `(causal, window)` where that is known, for cuDNN.

The parameter `padded` is false where the options alone show that every key is seen and every query sees one.

In a padded call, a key that no query sees may hold anything. So may an *idle* query, which sees no key or has a
cotangent of zero, and so may a key that segments or a mask with rows show to idle queries only. None of these reaches
another result or any gradient. A backend on which that guard costs time leaves it out of other calls.
"""

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, Bool, Float, Int

from sneppx_kernels.attention import xla
from sneppx_kernels.attention.operands import DIFFERENTIABLE, RANKS, Operands
from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

MAX_WINDOW = 2**30


def _results(x: Operands, **_: object) -> list[ShapeDtypeStruct]:
    queries, heads, _dim = x.q.shape
    out = ShapeDtypeStruct((queries, heads, x.v.shape[-1]), x.q.dtype)
    statistics = ShapeDtypeStruct((2, queries, heads), jnp.promote_types(x.q.dtype, jnp.float32))
    return [out, statistics]


_forward = Kernel(
    "attention",
    ranks={"x": RANKS},
    results=_results,
    xla=xla.forward,
    tuned={
        "cpu": Implementation("sneppx_kernels.attention.cpu", "forward", ignores=("pattern", "padded")),
        "cudnn": Implementation("sneppx_kernels.attention.cudnn", "forward", ignores=("padded",), has_tangent=False),
        "triton": Implementation(
            "sneppx_kernels.attention.triton", "forward", ignores=("pattern", "padded"), has_tangent=False
        ),
        "pallas": Implementation("sneppx_kernels.attention.pallas", "forward", ignores=("pattern",), has_tangent=False),
    },
)
define_derivatives(
    _forward, differentiable=[f"x.{name}" for name in DIFFERENTIABLE], result_ranks={"out": 3, "statistics": 3}
)


def _band(offset: Array, queries: int, keys: int, causal: bool, window: int | None) -> Int[Array, "#batch 2"]:
    def shifted(shift: int) -> Array:
        """`offset + shift`, clipped without overflow to the range in which it still makes a difference."""
        limits = jnp.iinfo(offset.dtype)
        low = max(-queries - shift, limits.min)
        high = min(keys - shift, limits.max)
        return jnp.clip(offset, low, high).astype(jnp.int32) + shift

    first = jnp.full(offset.shape, -queries, jnp.int32)
    last = jnp.full(offset.shape, keys, jnp.int32)
    if window is not None:
        first = shifted(1 - window)
        last = shifted(window - 1)
    if causal:
        last = shifted(0)
    return jnp.stack([first, last], axis=-1)


def attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    *,
    scale: float,
    causal: bool,
    window: int | None,
    q_offset: Int[Array, " #batch"] | None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None,
    segment_ids: tuple[Int[Array, "batch queries"], Int[Array, "batch keys"]] | None,
    backend: str | None,
) -> Float[Array, "batch queries heads value_dim"]:
    queries = q.shape[1]
    keys = k.shape[1]
    offset = jnp.asarray([keys - queries]) if q_offset is None else q_offset
    x = Operands(q, k, v, band=_band(offset, queries, keys, causal, window))
    if segment_ids is not None and queries and keys:
        q_segments, k_segments = segment_ids
        x = x._replace(q_segments=q_segments, k_segments=k_segments)

    # A mask that hides whole queries is applied here. Spread over the keys, it would take quadratic memory.
    query_mask = None
    if mask is not None and mask.shape[-1] != keys:
        query_mask = mask.swapaxes(1, 2)
        x = x._replace(q=jnp.where(query_mask, q, 0))
    elif mask is not None and mask.size:
        x = x._replace(mask=mask)

    aligned = (q_offset is None and queries == keys) or (not causal and window is None)
    if aligned:
        band_leaves_padding = False
    elif q_offset is None and window is None:
        band_leaves_padding = queries > keys
    else:
        band_leaves_padding = True
    padded = band_leaves_padding or x.mask is not None or x.k_segments is not None
    out, _ = _forward(x, scale=scale, padded=padded, pattern=(causal, window) if aligned else None, backend=backend)
    return out if query_mask is None else jnp.where(query_mask, out, 0)
