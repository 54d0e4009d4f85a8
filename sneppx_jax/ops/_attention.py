"""Attention and its rotary positions."""

from __future__ import annotations

from numbers import Real
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax._core.checks import (
    check_array,
    check_broadcast,
    check_int,
    check_int32,
    check_range,
    check_same_dtype,
    known,
)
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import cos_and_sin
from sneppx_kernels.attention import rules
from sneppx_kernels.attention.nonfinite import zeroed
from sneppx_kernels.pointwise.xla import rotate
from sneppx_kernels.runtime.dispatch import BackendName, check_backend

SegmentIds = Int[Array, "batch keys"] | tuple[Int[Array, "batch queries"], Int[Array, "batch keys"]]


class _Options(TypedDict, total=False):
    """Those that do not change the form of the result."""

    scale: ArrayLike | None
    causal: bool
    window: int | None
    q_offset: ArrayLike | None
    mask: Array | None
    segment_ids: SegmentIds | None
    bias: Array | None
    softcap: float | None
    sinks: Array | None
    dropout_rate: float
    key: PRNGKeyArray | None
    backend: BackendName | None


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Array: ...


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Array, Array]: ...


def attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    *,
    scale: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    q_offset: ArrayLike | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    segment_ids: SegmentIds | None = None,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " #heads"] | None = None,
    dropout_rate: float = 0.0,
    key: PRNGKeyArray | None = None,
    return_lse: bool = False,
    backend: BackendName | None = None,
) -> rules.Attended:
    """`softmax(scale * q @ k.T + bias) @ v` over the visible keys, in memory linear in the length.

    Query head `h` reads key head `h // (heads // kv_heads)`. A key is visible if every option allows it; a
    query that sees none gives zeros. Softmax and sums are at least float32. The method is FlashAttention
    (Dao et al. 2022).

    Padding that `mask` or `segment_ids` sets apart may hold anything, as may any key that no query sees: a NaN or
    an infinity there reaches no other result and no gradient.

    Args:
        q: The queries.
        k: The keys. Their number of heads must divide that of the queries.
        v: The values.
        scale: By default `dim ** -0.5`.
        causal: Hide the keys after a query's position.
        window: Hide keys this many or more positions from the query, on either side.
        q_offset: The position of the first query: a scalar or one for each example, which may be traced.
            By default `keys - queries`, which aligns the last query with the last key.
        mask: False hides a key from a query.
        segment_ids: A query sees only keys with its own id. One array serves both when they are equally long.
        bias: Added to the scores. -inf hides a key, as `mask` does.
        softcap: Replace each score `s` by `softcap * tanh(s / softcap)`, before the bias is added.
        sinks: For each head, a score that joins every softmax and has no value.
        dropout_rate: Zero each weight with this probability, and divide the rest by `1 - dropout_rate`.
        key: The random key for dropout. It drops the same weights on every backend.
        return_lse: Also return the log-sum-exp of each query's scores, sinks included, as `[batch, queries, heads]`
            in at least float32. It is -inf over no scores, and differentiable.
        backend: Force a backend.

    >>> q, k = jnp.zeros((1, 1, 1, 1)), jnp.ones((1, 3, 1, 1))
    >>> attention(q, k, jnp.arange(1.0, 4.0).reshape(k.shape), causal=True).item()
    2.0
    """
    if window is not None:
        check_int(1, window=window)
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal must be a Python bool, got {causal!r}")
    if softcap is not None:
        check_range(0, open_low=True, softcap=softcap)
    check_range(0, 1, dropout_rate=dropout_rate)
    if dropout_rate and key is None:
        raise ValueError("dropout_rate needs a random `key`; in a Flax layer, use attention_fn=sx.ops.flax_attention")
    check_backend(backend)
    check_int32("segment_ids", segment_ids)
    check_int32("q_offset", q_offset)
    static_scale, traced_scale = split_scale(scale)
    return _attention(
        q,
        k,
        v,
        traced_scale=traced_scale,
        q_offset=q_offset,
        mask=mask,
        segment_ids=segment_ids,
        bias=bias,
        sinks=sinks,
        key=key,
        scale=static_scale,
        causal=bool(causal),
        window=window,
        softcap=None if softcap is None else float(softcap),
        dropout_rate=float(dropout_rate),
        return_lse=bool(return_lse),
        backend=backend,
    )


def split_scale(scale: ArrayLike | None) -> tuple[float | None, ArrayLike | None]:
    """A Python number is compiled in, and comes first. Any other scale is an operand, which may be traced."""
    return (float(scale), None) if isinstance(scale, Real) else (None, scale)


def with_scale(q: Array, static_scale: float | None, traced_scale: ArrayLike | None) -> tuple[Array, float]:
    """The queries and the scale for the kernel, which takes only a number."""
    if traced_scale is None:
        return q, max(q.shape[-1], 1) ** -0.5 if static_scale is None else static_scale
    check_array("scale", traced_scale, "", jnp.number)
    # A padded query's NaN must not reach the gradient in the scale.
    return jnp.where(jnp.isfinite(q), (zeroed(q) * traced_scale).astype(q.dtype), q), 1.0


def check_qkv(q: Array, k: Array, v: Array, batch_axes: int = 1) -> tuple[int, ...]:
    """Returns the shape of the scores, [*batch, heads, queries, keys]."""
    names = ["batch", *(f"batch_{axis}" for axis in range(1, batch_axes))]
    leading = " ".join(names)
    *batch, queries, heads, dim = check_array("q", q, f"{leading} queries heads dim")
    sizes = dict(zip(names, batch, strict=True))
    *_, keys, kv_heads, _ = check_array("k", k, f"{leading} keys kv_heads dim", jnp.floating, dim=dim, **sizes)
    check_array("v", v, f"{leading} keys kv_heads value_dim", jnp.floating, keys=keys, kv_heads=kv_heads, **sizes)
    check_same_dtype(q=q, k=k, v=v)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads, which must divide the {heads} heads of q")
    return *batch, heads, queries, keys


@one_call("scale", "causal", "window", "softcap", "dropout_rate", "return_lse", "backend")
def _attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    traced_scale: ArrayLike | None,
    q_offset: ArrayLike | None,
    mask: Array | None,
    segment_ids: SegmentIds | None,
    bias: Array | None,
    sinks: Array | None,
    key: Array | None,
    scale: float | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    dropout_rate: float,
    return_lse: bool,
    backend: BackendName | None,
) -> rules.Attended:
    batch, heads, queries, keys = check_qkv(q, k, v)
    if window is not None and window > rules.MAX_WINDOW:
        raise ValueError(f"window must be at most {rules.MAX_WINDOW}, got {window}; None means no window")
    q, scale = with_scale(q, scale, traced_scale)
    if q_offset is not None:
        q_offset = check_broadcast("q_offset", q_offset, (batch,), jnp.integer)
    if mask is not None:
        mask = check_broadcast("mask", mask, (batch, heads, queries, keys), jnp.bool)
    if segment_ids is not None:
        segment_ids = _segment_id_pair(segment_ids, batch, queries, keys)
    if bias is not None:
        bias = check_broadcast("bias", bias, (batch, heads, queries, keys), jnp.floating)
    if sinks is not None:
        sinks = check_broadcast("sinks", sinks, (heads,), jnp.floating)
    return rules.attention(
        q,
        k,
        v,
        scale=scale,
        causal=causal,
        window=window,
        q_offset=q_offset,
        mask=mask,
        segment_ids=segment_ids,
        bias=bias,
        softcap=softcap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        key=key,
        return_lse=return_lse,
        backend=backend,
    )


def _segment_id_pair(ids: SegmentIds, batch: int, queries: int, keys: int) -> tuple[Array, Array]:
    """The ids of the queries and those of the keys, in int32."""
    if not isinstance(ids, tuple | list) and queries == keys:
        ids = (ids, ids)
    if not isinstance(ids, tuple | list) or len(ids) != 2:
        raise ValueError(f"segment_ids must be a pair (query ids, key ids) for {queries} queries and {keys} keys")
    query_ids, key_ids = ids
    check_array("segment_ids", query_ids, "batch queries", jnp.integer, batch=batch, queries=queries)
    check_array("segment_ids", key_ids, "batch keys", jnp.integer, batch=batch, keys=keys)
    if jnp.result_type(query_ids, key_ids).itemsize > 4:
        # Replace 64-bit ids by their ranks, which fit 32 bits and are equal exactly where the ids are.
        ordered = jnp.sort(jnp.concatenate([query_ids, key_ids], axis=1))
        query_ids = jax.vmap(jnp.searchsorted)(ordered, query_ids)
        key_ids = jax.vmap(jnp.searchsorted)(ordered, key_ids)
    return query_ids.astype(jnp.int32), key_ids.astype(jnp.int32)


def rope(
    x: Float[Array, "batch time heads dim"],
    theta: float = 10000.0,
    position_offset: ArrayLike = 0,
    *,
    positions: Int[Array, "#batch time"] | None = None,
) -> Float[Array, "batch time heads dim"]:
    """Rotary positions (Su et al. 2021): turn channels `i` and `i + dim/2` by `position * theta ** (-2i/dim)`.

    Args:
        x: Queries or keys, with an even `dim`.
        theta: The base of the frequencies.
        position_offset: The position of the first token: a scalar or one for each example, which may be traced.
        positions: Each token's own position, for packed or padded sequences. The offset is added to it.
    """
    _, _, _, dim = check_array("x", x, "batch time heads dim")
    if dim % 2:
        raise ValueError(f"x must have an even last axis, got shape {x.shape}")
    check_range(0, open_low=True, **known(theta=theta))
    check_int32("position_offset", position_offset)
    check_int32("positions", positions)
    frequencies = theta ** -(np.arange(0, dim, 2) / dim)
    return _rope(x, frequencies, position_offset, positions)


@one_call()
def _rope(x: Array, frequencies: ArrayLike, position_offset: ArrayLike, positions: Array | None) -> Array:
    batch, time = x.shape[:2]
    offset = check_broadcast("position_offset", jnp.asarray(position_offset), (batch,), jnp.integer)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    positions = check_broadcast(
        "positions", jnp.arange(time) if positions is None else positions, (batch, time), jnp.integer
    )
    shifted = (offset[:, None] + positions.astype(int)).astype(wide)
    angles = shifted[:, :, None, None] * jnp.asarray(frequencies, wide)[None, None, None]
    return rotate(x, cos_and_sin(angles))
