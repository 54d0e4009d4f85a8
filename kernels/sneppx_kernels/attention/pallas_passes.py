"""FlashAttention-2 (Dao 2023) in Pallas. Each step of a grid is one block of queries against one of keys.

A `Step` says which. Sums live in scratch memory from a task's first step to its last.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from sneppx_kernels.attention.blocks import LOWEST
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.tpu import Ref, product


class Step(NamedTuple):
    first: Array  # Of its task.
    last: Array
    active: Array  # Whether its blocks can see each other at all.
    query: Array  # The first position in each block.
    key: Array
    band: tuple[Array, Array]
    keys: int
    scale: float


def _scores(step: Step, x: Operands) -> Array:
    scores = step.scale * product(x.q[...], x.k[...], transpose_b=True)
    t = step.query + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    s = step.key + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    seen = (s - t >= step.band[0]) & (s - t <= step.band[1]) & (s < step.keys)
    if x.k_segments is not None:
        seen &= x.q_segments[...] == x.k_segments[...]
    if x.mask is not None:
        seen &= jnp.broadcast_to(x.mask[...].astype(jnp.int32), seen.shape) != 0
    return jnp.where(seen, scores, -jnp.inf)


def _start(step: Step, *fills: tuple[Ref, float]) -> None:
    @pl.when(step.first)
    def _() -> None:
        for ref, value in fills:
            ref[...] = jnp.full(ref.shape, value, ref.dtype)


def attention(step: Step, x: Operands, out: Ref, top: Ref, total: Ref, values: Ref) -> None:
    _start(step, (top, LOWEST), (total, 0), (values, 0))

    @pl.when(step.active)
    def _() -> None:
        scores = _scores(step, x)
        new_top = jnp.maximum(top[...], scores.max(1, keepdims=True))
        weights = jnp.exp(scores - new_top)
        fade = jnp.exp(top[...] - new_top)
        top[...] = new_top
        total[...] = fade * total[...] + weights.sum(1, keepdims=True)
        values[...] = fade * values[...] + product(weights, x.v[...])

    @pl.when(step.last)
    def _() -> None:
        out[...] = (values[...] / jnp.where(total[...] == 0, 1, total[...])).astype(out.dtype)


def _unless_idle(block: Array, terms: Array) -> Array:
    """Zero the rows of idle queries. Older chips select only among 32-bit values."""
    log_sum = jnp.broadcast_to(terms[:, 1:2], block.shape)
    return jnp.where(log_sum == jnp.inf, 0, block.astype(jnp.float32)).astype(block.dtype)


def _weights_and_gradient(step: Step, x: Operands, dout: Ref, terms: Ref) -> tuple[Array, Array]:
    """Both are 0 for a hidden key and for an idle query, whatever they hold."""
    top = terms[:, 0:1]
    log_sum = terms[:, 1:2]
    mean = terms[:, 2:3]
    weights = _unless_idle(jnp.exp((_scores(step, x) - top) - log_sum), terms)
    dweights = product(dout[...], x.v[...], transpose_b=True)
    return weights, jnp.where(weights == 0, 0, weights * (dweights - mean))


def attention_dq(step: Step, x: Operands, dout: Ref, terms: Ref, dq: Ref, dq_sum: Ref) -> None:
    _start(step, (dq_sum, 0))

    @pl.when(step.active)
    def _() -> None:
        _, dscores = _weights_and_gradient(step, x, dout, terms)
        keys = x.k[...].astype(jnp.float32)
        dq_sum[...] += product(dscores, jnp.where(jnp.abs(keys) < jnp.inf, keys, 0).astype(x.k.dtype))

    @pl.when(step.last)
    def _() -> None:
        dq[...] = (step.scale * dq_sum[...]).astype(dq.dtype)


def attention_dkv(step: Step, x: Operands, dout: Ref, terms: Ref, dk: Ref, dv: Ref, dk_sum: Ref, dv_sum: Ref) -> None:
    _start(step, (dk_sum, 0), (dv_sum, 0))

    @pl.when(step.active)
    def _() -> None:
        weights, dscores = _weights_and_gradient(step, x, dout, terms)
        dk_sum[...] += product(dscores.T, _unless_idle(x.q[...], terms))
        dv_sum[...] += product(weights.T, _unless_idle(dout[...], terms))

    @pl.when(step.last)
    def _() -> None:
        dk[...] = (step.scale * dk_sum[...]).astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)
