"""Attention under the signatures of JAX and of Flax, with their results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from sneppx_jax._core.checks import check_array, check_broadcast, check_choice, check_range
from sneppx_jax._core.eager import one_call
from sneppx_jax.ops._attention import check_qkv, split_scale, with_scale
from sneppx_kernels.attention import rules
from sneppx_kernels.runtime.batch import over_batch
from sneppx_kernels.runtime.dispatch import BackendName

if TYPE_CHECKING:
    from flax import linen, nnx

HIDDEN_SCORE = -0.7 * float(np.finfo(np.float32).max)
"""What JAX gives a hidden key, and so its log-sum-exp for a query that sees none."""


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Array | tuple[Array, Array]:
    """`jax.nn.dot_product_attention`, with its arguments and its results, in memory linear in the length.

    As in JAX, and unlike `attention`, `is_causal` aligns the first query with the first key, and a query that sees no
    key gives the mean of all values. -inf in `bias` hides a key, so a row of it gives that mean too, and not NaN.

    Args:
        query: `[batch, queries, heads, dim]`. The batch axis may be left out.
        key: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        value: In the shape of `key`.
        bias: Added to the scores, broadcast to `[batch, heads, queries, keys]`.
        mask: False hides a key from a query. It broadcasts as `bias` does.
        scale: Multiplies the scores. By default `dim ** -0.5`.
        is_causal: Hide the keys after a query's position.
        query_seq_lengths: For each example, how many queries are not padding.
        key_value_seq_lengths: For each example, how many keys are not padding.
        local_window_size: How many keys a query sees to its left and to its right: a pair, or one number for both.
        implementation: "xla" forces that backend. With "cudnn" or None, the library chooses.
        return_residual: Also return the log-sum-exp of each query's scores.

    >>> q, v = jnp.zeros((2, 1, 1)), jnp.array([1.0, 3.0]).reshape(2, 1, 1)
    >>> dot_product_attention(q, q, v, is_causal=True).ravel().tolist()
    [1.0, 2.0]
    """
    check_choice((None, "xla", "cudnn"), implementation=implementation)
    static_scale, traced_scale = split_scale(scale)
    causal, window = _causal_and_window(bool(is_causal), local_window_size)
    return _dot_product_attention(
        jnp.asarray(query),
        jnp.asarray(key),
        jnp.asarray(value),
        *(None if x is None else jnp.asarray(x) for x in (bias, mask, query_seq_lengths, key_value_seq_lengths)),
        traced_scale=traced_scale,
        scale=static_scale,
        causal=causal,
        window=window,
        return_residual=bool(return_residual),
        backend="xla" if implementation == "xla" else None,
    )


def _causal_and_window(is_causal: bool, size: int | tuple[int, int] | None) -> tuple[bool, rules.Window]:
    """JAX counts the keys on each side of the query. A causal or a symmetric window is named so, for cuDNN."""
    if size is None:
        return is_causal, None
    left, right = (size, size) if isinstance(size, int) else map(int, size)
    if min(left, right) >= 0 and (is_causal or right in (0, left)):
        return is_causal or right == 0, left + 1
    return is_causal, (left + 1, right + 1)


@one_call("scale", "causal", "window", "return_residual", "backend")
def _dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    query_lengths: Array | None,
    key_lengths: Array | None,
    *,
    traced_scale: ArrayLike | None,
    scale: float | None,
    causal: bool,
    window: rules.Window,
    return_residual: bool,
    backend: BackendName | None,
) -> Array | tuple[Array, Array]:
    q, k, v = (jnp.expand_dims(x, range(4 - x.ndim)) for x in (query, key, value))
    batch, heads, queries, keys = check_qkv(q, k, v)
    q, scale = with_scale(q, scale, traced_scale)
    if bias is not None:
        bias = check_broadcast(
            "bias", bias.astype(jnp.result_type(bias, q)), (batch, heads, queries, keys), jnp.floating
        )
    if mask is not None:
        mask = check_broadcast("mask", mask, (batch, heads, queries, keys), jnp.bool)
    segment_ids = None
    if query_lengths is not None or key_lengths is not None:
        is_real_query = _within("query_seq_lengths", query_lengths, batch, queries)
        is_real_key = _within("key_value_seq_lengths", key_lengths, batch, keys)
        # Padded queries and padded keys get ids that match nothing.
        segment_ids = jnp.where(is_real_query, np.int32(0), 1), jnp.where(is_real_key, np.int32(0), 2)
    results = rules.attention(
        q,
        k,
        v,
        scale=scale,
        causal=causal,
        window=window,
        q_offset=0,
        mask=mask,
        segment_ids=segment_ids,
        bias=bias,
        uniform_if_blind=True,
        return_lse=return_residual,
        backend=backend,
    )
    out, lse = results if isinstance(results, tuple) else (results, None)
    if query_lengths is not None:
        out = jnp.where(is_real_query[..., None, None], out, 0)
    out = out.reshape(*query.shape[:-1], v.shape[-1])
    if lse is None:
        return out
    residual = jnp.where(lse == -jnp.inf, HIDDEN_SCORE, lse).astype(out.dtype)
    return out, lax.stop_gradient(residual).reshape(query.shape[:-1])


def _within(name: str, lengths: Array | None, batch: int, tokens: int) -> Array:
    """Whether each position of each example lies before that example's length."""
    if lengths is None:
        return jnp.ones((batch, tokens), bool)
    check_array(name, lengths, "batch", jnp.integer, batch=batch)
    return jnp.arange(tokens)[None] < lengths[:, None]


def flax_attention(
    query: Float[Array, "*batch queries heads dim"],
    key: Float[Array, "*batch keys kv_heads dim"],
    value: Float[Array, "*batch keys kv_heads value_dim"],
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: PRNGKeyArray | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: "nnx.Module | linen.Module | None" = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    backend: BackendName | None = None,
) -> Float[Array, "*batch queries heads value_dim"]:
    """`attention_fn=` for Flax's `MultiHeadAttention`, in NNX and in Linen, with the results of Flax's own function.

    Dropout draws the same mask as Flax does. A query that sees no key gives the mean of all values.

    Flax's own function runs, in quadratic memory, for what a fused kernel cannot do: sowing the weights, Linen's custom
    einsums, and a `precision` on a GPU or a TPU.

    Args:
        query: The queries.
        key: The keys.
        value: The values.
        bias: Added to the scores, broadcast to `[batch, heads, queries, keys]`.
        mask: False hides a key from a query. It broadcasts as `bias` does.
        broadcast_dropout: Use one dropout mask for all examples and heads.
        dropout_rng: The random key for dropout.
        dropout_rate: The probability that a weight is dropped.
        deterministic: Turn dropout off.
        dtype: The dtype to compute in. By default that of the inputs.
        precision: The precision of the products on a GPU or TPU.
        module: The module into which to sow the attention weights.
        is_causal: Hide the keys after a query's position.
        force_fp32_for_softmax: Linen's option for a float32 softmax, which the kernels always use.
        qk_attn_weights_einsum: Linen's replacement for the product of queries and keys.
        attn_weights_value_einsum: Linen's replacement for the product of weights and values.

    >>> from flax import nnx
    >>> layer = nnx.MultiHeadAttention(2, 8, decode=False, attention_fn=flax_attention, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 5, 8))).shape
    (3, 5, 8)
    """
    rate = 0.0 if deterministic else dropout_rate
    check_range(0, 1, dropout_rate=rate)
    if rate and dropout_rng is None:
        raise ValueError("dropout_rate needs a dropout_rng, or deterministic=True")
    has_einsums = qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None
    needs_precision = precision is not None and jax.default_backend() != "cpu"
    if module is not None or has_einsums or needs_precision:
        from flax import linen, nnx

        original: Callable[..., Array]
        if isinstance(module, nnx.Module) or is_causal or query.shape[-2] != key.shape[-2]:
            original = functools.partial(nnx.dot_product_attention, is_causal=is_causal)
        else:
            original = functools.partial(
                linen.dot_product_attention,
                force_fp32_for_softmax=force_fp32_for_softmax,
                qk_attn_weights_einsum=qk_attn_weights_einsum,
                attn_weights_value_einsum=attn_weights_value_einsum,
            )
        dropout = broadcast_dropout, dropout_rng, rate, deterministic
        return original(query, key, value, bias, mask, *dropout, dtype, precision, module)

    dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
    q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    out = _flax_attention(q, k, v, bias, mask, dropout_rng, float(rate), broadcast_dropout, is_causal, backend)
    # Linen's float32 weights make its output float32.
    return out.astype(jnp.promote_types(dtype, jnp.float32)) if force_fp32_for_softmax else out


@one_call("rate", "broadcast_dropout", "causal", "backend")
def _flax_attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    mask: Array | None,
    rng: Array | None,
    rate: float,
    broadcast_dropout: bool,
    causal: bool,
    backend: BackendName | None,
) -> Array:
    out_shape = *q.shape[:-1], v.shape[-1]
    if q.ndim == 3:
        q, k, v = q[None], k[None], v[None]
    scores_shape = check_qkv(q, k, v, batch_axes=q.ndim - 3)
    if bias is not None:
        bias = check_broadcast("bias", bias.astype(jnp.result_type(bias, q)), scores_shape, jnp.floating)
    if mask is not None:
        mask = check_broadcast("mask", mask.astype(bool), scores_shape, jnp.bool)
    keep = None
    if rate and rng is not None:
        keep = jax.random.bernoulli(rng, 1 - rate, scores_shape[-2:] if broadcast_dropout else scores_shape)
        keep = check_broadcast("keep", keep, scores_shape, jnp.bool)
    attend = functools.partial(
        rules.attention,
        scale=max(q.shape[-1], 1) ** -0.5,
        causal=causal,
        q_offset=0,
        dropout_rate=rate,
        uniform_if_blind=True,
        backend=backend,
    )
    arrays = {"q": q, "k": k, "v": v, "bias": bias, "mask": mask, "keep": keep}
    # The kernel takes the last batch axis, and the others are mapped.
    out = over_batch(lambda arrays: attend(**arrays), q.shape[:-4], arrays)
    return cast(Array, out).reshape(out_shape)
