"""The definition: put the new keys after the cached ones, and attend as usual."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from sneppx_kernels.attention import rules as attention
from sneppx_kernels.cached_attention import codes


def _joined(new: Array, cache: Array, scales: Array, seen: Array, length: Array) -> Array:
    """One layer's cached keys or values, with the new ones after the first `length`."""
    # A slot that no query sees may hold anything, and 0 times NaN is NaN.
    seen = seen[:, None, None]
    old = jnp.where(seen, cache, 0)
    if cache.dtype == jnp.int8:
        old = codes.decode(old, jnp.where(seen, scales, 0))
    room = jnp.concatenate([old.astype(new.dtype), jnp.zeros_like(new)])
    return lax.dynamic_update_slice_in_dim(room, new, length, 0)


def forward(
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    k_scales: Array,
    v_scales: Array,
    layer: Int[Array, ""],
    length: Int[Array, ""],
    *,
    scale: float,
    window: int | None,
    attention_backend: str | None = "xla",
) -> list[Array]:
    capacity = keys.shape[1]
    length = jnp.clip(length, 0, capacity)
    distance = length - jnp.arange(capacity)  # From each slot to the first new token.
    seen = distance > 0
    if window is not None and window <= capacity:
        seen &= distance < window
    k = _joined(k, keys[layer], k_scales[layer], seen, length)
    v = _joined(v, values[layer], v_scales[layer], seen, length)
    out = attention.attention(
        q[None],
        k[None],
        v[None],
        scale=scale,
        causal=True,
        window=window,
        q_offset=length[None],
        mask=None,
        segment_ids=None,
        backend=attention_backend,
    )
    return [out[0]]
