"""One example's operands are

q, k, v: [new, heads or kv_heads, dim], the new tokens, which follow the cached ones.
keys, values: [layers, capacity, kv_heads, dim], each floats or the int8 of `codes`.
k_scales, v_scales: [layers, capacity, kv_heads, groups of 32 channels]; for floats there are no groups.
layer, length: which layer of the cache is read, and how many of its tokens.
"""

from collections.abc import Sequence

from jax import Array, ShapeDtypeStruct

from sneppx_kernels.cached_attention import xla
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

FEW_TOKENS = 8
"""With more new tokens than this, copying the cache for the tiled attention kernel pays."""

_forward = Kernel(
    "cached_attention",
    ranks=(3, 3, 3, 4, 4, 4, 4, 0, 0),
    results=lambda q, k, v, *_, **__: [ShapeDtypeStruct((*q.shape[:2], v.shape[2]), q.dtype)],
    xla=xla.forward,
    tuned={name: Implementation(f"sneppx_kernels.cached_attention.{name}", "forward") for name in ("cpu", "triton")},
)


def attention(operands: Sequence[Array], *, scale: float, window: int | None, backend: str | None) -> Array:
    """Each operand has one batch axis."""
    if backend is None and operands[0].shape[1] > FEW_TOKENS:
        return _forward.definition(*operands, scale=scale, window=window, attention_backend=None)[0]
    return _forward(*operands, scale=scale, window=window, backend=backend)[0]
