"""Both passes of attention from a function of another library's, which brings its own gradient."""

from collections.abc import Callable, Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_kernels.attention.operands import Operands

Pattern = tuple[bool, int | None]
"""`(causal, window)`, with query t at the position of key t."""

Attend = Callable[[Array, Array, Array], Array]
"""From queries, keys and values to the output, each as [batch, tokens, heads, channels]."""


def unknown_pattern(x: Operands, pattern: Pattern | None) -> str | None:
    """These libraries let padding reach other rows. Without it, every query also sees a key."""
    if x.mask is not None or x.k_segments is not None:
        return "it takes no mask and no segment_ids"
    if pattern is None:
        return "causal and window need as many queries as keys and no q_offset, and a window must be one number"
    if x.empty or x.q.shape[-1] == 0:
        return "it takes no empty array"
    return None


def _unshared(x: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, batch + x.shape[-3:])


def _vjp(attend: Attend, x: Operands, batch: tuple[int, ...]) -> tuple[Array, Callable[[Array], Sequence[Array]]]:
    """The output and its pullback. Both passes make this same call, so that XLA can merge the two."""

    def over_batch(*arrays: Array) -> Array:
        out = attend(*(z.reshape(prod(batch), *z.shape[-3:]) for z in arrays))
        return out.reshape(batch + out.shape[1:])

    return jax.vjp(over_batch, _unshared(x.q, batch), _unshared(x.k, batch), _unshared(x.v, batch))


def forward(attend: Attend, x: Operands, batch: tuple[int, ...]) -> Sequence[Array]:
    """The library keeps its own statistics, so ours stay zero."""
    out, _ = _vjp(attend, x, batch)
    _, statistics = x.zero_results(batch)
    return out, statistics


def backward(attend: Attend, x: Operands, dout: Array, batch: tuple[int, ...]) -> Operands:
    _, pullback = _vjp(attend, x, batch)
    dq, dk, dv = pullback(_unshared(dout, batch))
    return Operands(q=dq, k=dk, v=dv)
