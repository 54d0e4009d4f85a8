"""Reduce attention's options to the operands that every backend takes.

For one example these are `q`, `k`, `v` and
    band: [2]. Query t may see keys band[0] + t to band[1] + t, both included.
    mask: [heads or 1, queries or 1, keys], or empty.
    q_segments, k_segments: [queries] and [keys], or both empty.
The results are the output and, as [2, queries, heads], each softmax's largest score and sum, in the backend's units.
The parameter `pattern` repeats the band as `(causal, window)` where that is known, for cuDNN.

On every backend, a NaN or an infinity in a key or a value reaches only the queries that see it. A query is *idle* if it
sees no key or its cotangent is zero, and then adds nothing to any gradient, whatever it holds or sees.
"""

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, Bool, Float, Int

from sneppx_kernels.attention import xla
from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

MAX_WINDOW = 2**30


def _results(
    q: ShapeDtypeStruct, k: ShapeDtypeStruct, v: ShapeDtypeStruct, *_: object, **__: object
) -> list[ShapeDtypeStruct]:
    return [
        ShapeDtypeStruct((*q.shape[:2], v.shape[2]), q.dtype),
        ShapeDtypeStruct((2, *q.shape[:2]), jnp.promote_types(q.dtype, jnp.float32)),
    ]


_forward = Kernel(
    "attention",
    ranks=(3, 3, 3, 1, 3, 1, 1),
    results=_results,
    xla=xla.forward,
    xla_shortcut=xla.decode,
    tuned={
        "cpu": Implementation("sneppx_kernels.attention.cpu", "forward", ignores=("pattern",)),
        "cudnn": Implementation("sneppx_kernels.attention.cudnn", "forward", has_tangent=False),
        "triton": Implementation("sneppx_kernels.attention.triton", "forward", ignores=("pattern",), has_tangent=False),
        "pallas": Implementation("sneppx_kernels.attention.pallas", "forward", ignores=("pattern",), has_tangent=False),
    },
)
define_derivatives(_forward, variables=3, result_ranks=(3, 3))


def _band(offset: Array, queries: int, keys: int, causal: bool, window: int | None) -> Int[Array, "#batch 2"]:
    def edge(shift: int | None, otherwise: int) -> Array:
        """`offset + shift`, clipped without overflow to the range in which it still makes a difference."""
        if shift is None:
            return jnp.full(offset.shape, otherwise, jnp.int32)
        limits = jnp.iinfo(offset.dtype)
        low, high = max(-queries - shift, limits.min), min(keys - shift, limits.max)
        return jnp.clip(offset, low, high).astype(jnp.int32) + shift

    first = edge(None if window is None else 1 - window, -queries)
    last = edge(0 if causal else None if window is None else window - 1, keys)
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
    hides_queries = mask is not None and mask.shape[-1] != k.shape[1]
    aligned = (q_offset is None and q.shape[1] == k.shape[1]) or (not causal and window is None)
    offset = jnp.asarray([k.shape[1] - q.shape[1]]) if q_offset is None else q_offset
    out = _forward(
        q,
        k,
        v,
        _band(offset, q.shape[1], k.shape[1], causal, window),
        jnp.zeros((1, 0, 0, 0), bool) if mask is None or hides_queries else mask,
        *(segment_ids or [jnp.zeros((1, 0), jnp.int32)] * 2),
        scale=scale,
        pattern=(causal, window) if aligned else None,
        backend=backend,
    )[0]
    # Spreading such a mask over the keys would take quadratic memory.
    return jnp.where(mask.swapaxes(1, 2), out, 0) if mask is not None and hides_queries else out
