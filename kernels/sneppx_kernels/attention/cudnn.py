"""Attention through JAX's binding of cuDNN, for the calls that it covers."""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_kernels.attention.blocks import Operands
from sneppx_kernels.attention.nonfinite import broken, spoil, zeroed
from sneppx_kernels.runtime import dispatch

Pattern = tuple[bool, int | None]

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("bfloat16", "float16"))


def uncovered(*operands: Any, pattern: Pattern | None, **_: Any) -> str | None:
    x = Operands(*operands[:7])
    dim, value_dim = x.q.shape[-1], x.v.shape[-1]
    if dispatch.compute_capability() < 80:
        return "it needs a card of sm_80 or later"
    if x.mask.size or x.k_segments.size:
        return "it takes no mask and no segment_ids"
    if pattern is None or (pattern[1] is not None and not pattern[0]):
        return "causal needs as many queries as keys and no q_offset, and a window needs causal"
    if dim != value_dim or dim % 8 or dim > 128 or x.empty:
        return f"it takes no empty array, and heads of one size, a multiple of 8 up to 128; got {dim} and {value_dim}"
    return None


def confined(attention: Callable[..., Array], pattern: Pattern, q: Array, k: Array, v: Array) -> Array:
    """`attention(q, k, v)` on [batch, tokens, heads, dim], with each NaN kept to the queries that see it."""
    causal, window = pattern
    broken_so_far = jnp.cumsum(broken(k) | broken(v), axis=1)
    broken_seen = broken_so_far if causal else broken_so_far[:, -1:]
    if window is not None and window < k.shape[1]:
        broken_seen -= jnp.pad(broken_so_far[:, :-window], [(0, 0), (window, 0), (0, 0)])
    spoiled = broken(q) | jnp.repeat(broken_seen > 0, q.shape[2] // k.shape[2], axis=2)
    return spoil(attention(zeroed(q), zeroed(k), zeroed(v)), spoiled)


def _attend(x: Operands, scale: float, pattern: Pattern, batch: tuple[int, ...]) -> tuple[Array, Callable[..., Any]]:
    """The output and its pullback. Both passes make this same call, so that XLA can merge the two."""
    causal, window = pattern
    binding = functools.partial(
        jax.nn.dot_product_attention,
        scale=scale,
        is_causal=causal,
        local_window_size=None if window is None or window >= x.k.shape[-3] else (window - 1, 0),
        implementation="cudnn",
    )

    def attention(*qkv: Array) -> Array:
        out = confined(binding, pattern, *(z.reshape(prod(batch), *z.shape[-3:]) for z in qkv))
        return out.reshape(batch + out.shape[1:])

    return jax.vjp(attention, *(jnp.broadcast_to(z, batch + z.shape[-3:]) for z in x[:3]))


def forward(*operands: Array, scale: float, pattern: Pattern, batch: tuple[int, ...]) -> Sequence[Array]:
    """cuDNN keeps its own statistics, so ours stay zero."""
    x = Operands(*operands)
    return _attend(x, scale, pattern, batch)[0], x.zeros(batch)[1]


def backward(*operands: Array, scale: float, pattern: Pattern, batch: tuple[int, ...]) -> Sequence[Array]:
    dout = operands[-1]
    return _attend(Operands(*operands[:7]), scale, pattern, batch)[1](jnp.broadcast_to(dout, batch + dout.shape[-3:]))
