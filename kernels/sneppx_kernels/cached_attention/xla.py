"""The definition: put the new keys after the cached ones, and attend as usual."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from sneppx_kernels.attention import rules as attention
from sneppx_kernels.quant_matmul.layout import scaled


def _joined(new: Array, cache: Array, scales: Array, layer: Array, length: Array) -> Array:
    old = cache[layer]
    if cache.dtype == jnp.int8:
        old = scaled(old, scales[layer])
    # What lies past the length may be anything, and 0 times NaN is NaN.
    old = jnp.where((jnp.arange(len(old)) < length)[:, None, None], old.astype(new.dtype), 0)
    return lax.dynamic_update_slice_in_dim(jnp.concatenate([old, jnp.zeros_like(new)]), new, length, 0)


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
) -> list[Array]:
    length = jnp.clip(length, 0, keys.shape[1])
    k, v = _joined(k, keys, k_scales, layer, length), _joined(v, values, v_scales, layer, length)
    options = {"causal": True, "mask": None, "segment_ids": None, "backend": None}
    out = attention.attention(q[None], k[None], v[None], scale=scale, window=window, q_offset=length[None], **options)  # type: ignore[arg-type]
    return [out[0]]
