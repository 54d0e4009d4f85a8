"""Keys and values as symmetric INT8, with a float32 scale for each token, head and 32 channels.

Args:
    x: Keys or values, with their channels last.
    integers: From `quantize_cache`.
    scales: Their scales.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int8, Shaped

from sneppx_jax._core.checks import check_array, check_broadcast, check_int, check_same_dtype
from sneppx_jax._core.eager import one_call
from sneppx_jax.lm.cache import KVCache, read
from sneppx_kernels.attention.cached import codes
from sneppx_kernels.quant_matmul import layout
from sneppx_kernels.runtime.dispatch import BackendName


@jax.jit
def quantize_cache(x: Float[Array, "*batch dim"]) -> tuple[Int8[Array, "*batch dim"], Float[Array, "*batch groups"]]:
    """Keys or values as integers and their scales.

    An integer `c` stands for `scale * c`. A group of 32 channels with an outlier has a negative scale instead, and
    there `c` stands for `scale * c**3`, which keeps the small channels.
    """
    check_array("x", x, "*batch dim")
    return codes.encode(x)


def _check_scales(name: str, scales: Array, integers: Array) -> None:
    wanted = *integers.shape[:-1], -(-integers.shape[-1] // layout.GROUP)
    if check_array(name, scales, "*batch groups", jnp.float32) != wanted:
        raise ValueError(f"{name} must have shape {wanted}, one for each {layout.GROUP} channels; got {scales.shape}")


@jax.jit
def dequantize_cache(integers: Int8[Array, "*batch dim"], scales: Float[Array, "*batch groups"]) -> Array:
    """The float32 keys or values that `quantize_cache`'s results stand for."""
    check_array("integers", integers, "*batch dim", jnp.int8)
    _check_scales("scales", scales, integers)
    return codes.decode(integers, scales)


def attention_int8_hybrid(
    query: Float[Array, "batch new heads dim"],
    key_new: Float[Array, "batch new kv_heads dim"],
    value_new: Float[Array, "batch new kv_heads value_dim"],
    cached_keys: Shaped[Array, "batch capacity kv_heads dim"],
    cached_values: Int8[Array, "batch capacity kv_heads value_dim"],
    k_scales: Float[Array, "batch capacity kv_heads groups"] | None,
    v_scales: Float[Array, "batch capacity kv_heads value_groups"],
    *,
    cache_len: ArrayLike | None = None,
    scale: float | None = None,
    window: int | None = None,
    backend: BackendName | None = None,
) -> Float[Array, "batch new heads value_dim"]:
    """Causal attention over the first `cache_len` cached tokens, followed by the new, unquantised ones.

    Args:
        query: The new tokens' queries.
        key_new: Their keys.
        value_new: Their values.
        cached_keys: Integers from `quantize_cache`, or floats. Slots past the length or before the window may hold NaN.
        cached_values: Integers from `quantize_cache`.
        k_scales: The scales of the keys, or None if they are floats.
        v_scales: The scales of the values.
        cache_len: A scalar or one for each example, and by default the capacity. If it is traced and lies outside the
            cache, the result is NaN.
        scale: Multiplies the scores. By default `dim ** -0.5`.
        window: How many keys a query sees, its own included. By default all.
    """
    batch, new, heads, dim = check_array("query", query, "batch new heads dim")
    kv_heads = check_array("key_new", key_new, "batch new kv_heads dim", batch=batch, new=new, dim=dim)[2]
    shared = {"batch": batch, "kv_heads": kv_heads}
    value_dim = check_array("value_new", value_new, "batch new kv_heads dim", jnp.floating, new=new, **shared)[3]
    axes = "batch capacity kv_heads dim"
    key_kind = jnp.floating if k_scales is None else jnp.int8
    capacity = check_array("cached_keys", cached_keys, axes, key_kind, dim=dim, **shared)[1]
    check_array("cached_values", cached_values, axes, jnp.int8, capacity=capacity, dim=value_dim, **shared)
    if k_scales is not None:
        _check_scales("k_scales", k_scales, cached_keys)
    _check_scales("v_scales", v_scales, cached_values)
    check_same_dtype(query=query, key_new=key_new, value_new=value_new)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"key_new has {kv_heads} heads, which must divide the {heads} heads of query")
    if window is not None:
        check_int(1, window=window)
    length = capacity if cache_len is None else cache_len
    if not isinstance(length, jax.core.Tracer) and not 0 <= np.min(length) <= np.max(length) <= capacity:
        raise ValueError(f"cache_len must be in [0, {capacity}], got {cache_len}")
    scale = max(dim, 1) ** -0.5 if scale is None else float(scale)
    stored = cached_keys, cached_values, k_scales, v_scales
    return _attend(query, key_new, value_new, stored, length, scale, window, backend)


@one_call("scale", "window", "backend")
def _attend(
    q: Array,
    k: Array,
    v: Array,
    stored: tuple[Array, Array, Array | None, Array],
    cache_len: ArrayLike,
    scale: float,
    window: int | None,
    backend: BackendName | None,
) -> Array:
    length = check_broadcast("cache_len", cache_len, q.shape[:1], jnp.integer)
    keys, values, k_scales, v_scales = jax.tree.map(lambda x: x[:, None], stored)  # A cache of one layer.
    cache = KVCache(keys, values, None, length.astype(jnp.int32), k_scales, v_scales)
    mixed = read(cache, q, k, v, 0, scale, window, backend)
    is_within = (length >= 0) & (length <= cache.capacity)
    return jnp.where(is_within[:, None, None, None], mixed, jnp.nan)
