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
    first: Array  # Whether it is the first step of its task.
    last: Array  # Whether it is the last.
    active: Array  # Whether any of its queries may see any of its keys.
    first_query: Array  # The position at which each block starts.
    first_key: Array
    band: tuple[Array, Array]  # The least and the greatest `key_pos - query_pos` that is visible.
    keys: int  # Without the padding.
    scale: float


def _scores(step: Step, x: Operands) -> Array:
    """The scaled scores of a step's queries against its keys, with -inf where a key is hidden."""
    scores = step.scale * product(x.q[...], x.k[...], transpose_b=True)
    query_pos = step.first_query + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    key_pos = step.first_key + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    band_low, band_high = step.band
    in_band = (key_pos - query_pos >= band_low) & (key_pos - query_pos <= band_high)
    seen = in_band & (key_pos < step.keys)
    if x.k_segments is not None:
        seen &= x.q_segments[...] == x.k_segments[...]
    if x.mask is not None:
        seen &= jnp.broadcast_to(x.mask[...].astype(jnp.int32), seen.shape) != 0
    return jnp.where(seen, scores, -jnp.inf)


def _fill_on_first_step(step: Step, *fills: tuple[Ref, float]) -> None:
    @pl.when(step.first)
    def fill() -> None:
        for ref, value in fills:
            ref[...] = jnp.full(ref.shape, value, ref.dtype)


def attention(step: Step, x: Operands, out: Ref, running_max: Ref, running_sum: Ref, accumulator: Ref) -> None:
    """The forward pass: each step adds a block of keys to the online softmax of a block of queries."""
    _fill_on_first_step(step, (running_max, LOWEST), (running_sum, 0), (accumulator, 0))

    @pl.when(step.active)
    def accumulate() -> None:
        scores = _scores(step, x)
        new_max = jnp.maximum(running_max[...], scores.max(1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(running_max[...] - new_max)  # The sums so far are relative to the old maximum.
        running_max[...] = new_max
        running_sum[...] = rescale * running_sum[...] + weights.sum(1, keepdims=True)
        accumulator[...] = rescale * accumulator[...] + product(weights, x.v[...])

    @pl.when(step.last)
    def store() -> None:
        # A query that sees no key gets zeros.
        normalised = accumulator[...] / jnp.where(running_sum[...] == 0, 1, running_sum[...])
        out[...] = normalised.astype(out.dtype)


def _unless_idle(block: Array, terms: Array) -> Array:
    """Zero the rows of idle queries: those that see no key or whose `dout` is zero. An infinite `log_sum` marks them.

    The block passes through float32 because older chips select only among 32-bit values.
    """
    log_sum = jnp.broadcast_to(terms[:, 1:2], block.shape)
    return jnp.where(log_sum == jnp.inf, 0, block.astype(jnp.float32)).astype(block.dtype)


def _finite_part(block: Array) -> Array:
    return jnp.where(jnp.abs(block) < jnp.inf, block, 0)


def _softmax_backward(step: Step, x: Operands, dout: Ref, terms: Ref) -> tuple[Array, Array]:
    """The recomputed weights and the scores' gradient.

    Both are 0 for a hidden key and for an idle query, whatever they hold.
    """
    max_score = terms[:, 0:1]
    log_sum = terms[:, 1:2]
    delta = terms[:, 2:3]  # Each query's sum(out * dout).
    scores = _scores(step, x)
    weights = jnp.exp((scores - max_score) - log_sum)
    weights = _unless_idle(weights, terms)
    dweights = product(dout[...], x.v[...], transpose_b=True)
    dscores = jnp.where(weights == 0, 0, weights * (dweights - delta))
    return weights, dscores


def attention_dq(step: Step, x: Operands, dout: Ref, terms: Ref, dq: Ref, dq_sum: Ref) -> None:
    _fill_on_first_step(step, (dq_sum, 0))

    @pl.when(step.active)
    def accumulate() -> None:
        _, dscores = _softmax_backward(step, x, dout, terms)
        keys = x.k[...].astype(jnp.float32)
        # A hidden key may hold NaN, and 0 * NaN is NaN.
        dq_sum[...] += product(dscores, _finite_part(keys).astype(x.k.dtype))

    @pl.when(step.last)
    def store() -> None:
        dq[...] = (step.scale * dq_sum[...]).astype(dq.dtype)


def attention_dkv(step: Step, x: Operands, dout: Ref, terms: Ref, dk: Ref, dv: Ref, dk_sum: Ref, dv_sum: Ref) -> None:
    _fill_on_first_step(step, (dk_sum, 0), (dv_sum, 0))

    @pl.when(step.active)
    def accumulate() -> None:
        weights, dscores = _softmax_backward(step, x, dout, terms)
        dk_sum[...] += product(dscores.T, _unless_idle(x.q[...], terms))
        dv_sum[...] += product(weights.T, _unless_idle(dout[...], terms))

    @pl.when(step.last)
    def store() -> None:
        dk[...] = (step.scale * dk_sum[...]).astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)
