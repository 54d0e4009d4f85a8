"""The definition: put the new keys after the cached ones, and attend as usual."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from sneppx_kernels.attention import rules as attention
from sneppx_kernels.attention.cached import codes
from sneppx_kernels.attention.operands import Cache


def _joined(new: Array, cached: Array, scales: Array | None, layer: Array, seen: Array, length: Array) -> Array:
    """One layer's cached keys or values, with the new ones after the first `length`."""
    # A slot that no query sees may hold anything, and 0 times NaN is NaN.
    seen = seen[:, None, None]
    old = jnp.where(seen, cached[layer], 0)
    if scales is not None:
        old = codes.decode(old, jnp.where(seen, scales[layer], 0))
    room = jnp.concatenate([old.astype(new.dtype), jnp.zeros_like(new)])
    return lax.dynamic_update_slice_in_dim(room, new, length, 0)


def forward(
    q: Array,
    k: Array,
    v: Array,
    cache: Cache,
    *,
    scale: float,
    window: int | None,
    attention_backend: str | None = "xla",
) -> list[Array]:
    capacity = cache.k.shape[1]
    length = jnp.clip(cache.length, 0, capacity)
    distance = length - jnp.arange(capacity)  # From each slot to the first new token.
    seen = distance > 0
    if window is not None and window <= capacity:
        seen &= distance < window
    k = _joined(k, cache.k, cache.k_scales, cache.layer, seen, length)
    v = _joined(v, cache.v, cache.v_scales, cache.layer, seen, length)
    out = attention.attention(
        q[None],
        k[None],
        v[None],
        scale=scale,
        causal=True,
        window=window,
        q_offset=length[None],
        backend=attention_backend,
    )
    return [out[0]]
