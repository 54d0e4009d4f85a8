"""Attention through JAX's binding of cuDNN, for the calls that it covers."""

import functools
from collections.abc import Callable, Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_kernels.attention.operands import Operands, unread_option
from sneppx_kernels.runtime import dispatch

Pattern = tuple[bool, int | None]

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("bfloat16", "float16"))


def uncovered(x: Operands, *_: object, pattern: Pattern | None, **params: object) -> str | None:
    if reason := unread_option(x, params):
        return reason
    dim = x.q.shape[-1]
    value_dim = x.v.shape[-1]
    if dispatch.compute_capability() < 80:
        return "it needs a card of sm_80 or later"
    if x.mask is not None or x.k_segments is not None:
        return "it takes no mask and no segment_ids"
    causal, window = pattern or (False, None)
    if pattern is None or (window is not None and not causal):
        return "causal needs as many queries as keys and no q_offset, and a window needs causal"
    if dim != value_dim or dim % 8 or dim > 128 or x.empty:
        return f"it takes no empty array, and heads of one size, a multiple of 8 up to 128; got {dim} and {value_dim}"
    return None


def _attend(
    x: Operands, scale: float, pattern: Pattern, batch: tuple[int, ...]
) -> tuple[Array, Callable[[Array], Sequence[Array]]]:
    """The output and its pullback. Both passes make this same call, so that XLA can merge the two."""
    causal, window = pattern
    binding = functools.partial(
        jax.nn.dot_product_attention,
        scale=scale,
        is_causal=causal,
        local_window_size=None if window is None or window >= x.k.shape[-3] else (window - 1, 0),
        implementation="cudnn",
    )

    def with_one_batch_axis(z: Array) -> Array:
        return z.reshape(prod(batch), *z.shape[-3:])

    def attention(q: Array, k: Array, v: Array) -> Array:
        out = binding(with_one_batch_axis(q), with_one_batch_axis(k), with_one_batch_axis(v))
        return out.reshape(batch + out.shape[1:])

    return jax.vjp(attention, _unshared(x.q, batch), _unshared(x.k, batch), _unshared(x.v, batch))


def _unshared(x: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, batch + x.shape[-3:])


def forward(x: Operands, *, scale: float, pattern: Pattern, batch: tuple[int, ...]) -> Sequence[Array]:
    """cuDNN keeps its own statistics, so ours stay zero."""
    out, _ = _attend(x, scale, pattern, batch)
    _, statistics = x.zero_results(batch)
    return out, statistics


def backward(
    x: Operands,
    out: Array,
    statistics: Array,
    dout: Array,
    dlse: None,
    *,
    scale: float,
    pattern: Pattern,
    batch: tuple[int, ...],
) -> Operands:
    _, pullback = _attend(x, scale, pattern, batch)
    dq, dk, dv = pullback(_unshared(dout, batch))
    return Operands(q=dq, k=dk, v=dv)
