"""FlashAttention-2 (Dao 2023) in Pallas. Each step of a grid is one block of queries against one of keys.

A `Step` says which. Sums live in scratch memory from a task's first step to its last.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from sneppx_kernels.attention import dropout
from sneppx_kernels.attention.blocks import LOWEST
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.tpu import Ref, product


class Settings(NamedTuple):
    """The parameters of a call that change its arithmetic."""

    scale: float
    softcap: float | None
    dropout_rate: float


class Step(NamedTuple):
    first: Array  # Whether it is the first step of its task.
    last: Array  # Whether it is the last.
    active: Array  # Whether any of its queries may see any of its keys.
    first_query: Array  # The position at which each block starts.
    first_key: Array
    band: tuple[Array, Array]  # The least and the greatest `key_pos - query_pos` that is visible.
    keys: int  # Without the padding.
    settings: Settings


def _capped_scores(step: Step, x: Operands) -> Array:
    """The scores of a step's queries against its keys, before the bias and the masks."""
    scale, softcap, _ = step.settings
    scores = scale * product(x.q[...], x.k[...], transpose_b=True)
    return scores if softcap is None else softcap * jnp.tanh(scores / softcap)


def _is_true(mask: Ref, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(mask[...].astype(jnp.int32), shape) != 0


def _apply_masking(step: Step, x: Operands, scores: Array) -> Array:
    """Add the bias, and put -inf where a key is hidden."""
    query_pos = step.first_query + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    key_pos = step.first_key + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    band_low, band_high = step.band
    in_band = (key_pos - query_pos >= band_low) & (key_pos - query_pos <= band_high)
    seen = in_band & (key_pos < step.keys)
    if x.k_segments is not None:
        seen &= x.q_segments[...] == x.k_segments[...]
    if x.mask is not None:
        seen &= _is_true(x.mask, seen.shape)
    if x.bias is not None:
        bias = jnp.broadcast_to(x.bias[...].astype(jnp.float32), seen.shape)
        seen &= bias != -jnp.inf
        scores += bias
    return jnp.where(seen, scores, -jnp.inf)


def _after_dropout(step: Step, x: Operands, *blocks: Array) -> list[Array]:
    """Each block with zeros where a weight is dropped."""
    if x.keep is not None:
        kept = _is_true(x.keep, blocks[0].shape)
    elif x.q_seeds is not None:
        kept = dropout.kept(x.q_seeds[...], x.k_seeds[...], step.settings.dropout_rate)
    else:
        return list(blocks)
    return [jnp.where(kept, block, 0) for block in blocks]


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
        scores = _apply_masking(step, x, _capped_scores(step, x))
        new_max = jnp.maximum(running_max[...], scores.max(1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(running_max[...] - new_max)  # The sums so far are relative to the old maximum.
        running_max[...] = new_max
        running_sum[...] = rescale * running_sum[...] + weights.sum(1, keepdims=True)
        (kept_weights,) = _after_dropout(step, x, weights)
        accumulator[...] = rescale * accumulator[...] + product(kept_weights, x.v[...])

    @pl.when(step.last)
    def store() -> None:
        # A query that sees no key gets zeros.
        normalised = accumulator[...] / jnp.where(running_sum[...] == 0, 1, running_sum[...])
        out[...] = normalised.astype(out.dtype)


def _unless_idle(block: Array, terms: Array) -> Array:
    """Zero the rows of idle queries: those that see no key or have no cotangent. An infinite `log_sum` marks them.

    The block passes through float32 because older chips select only among 32-bit values.
    """
    log_sum = jnp.broadcast_to(terms[:, 1:2], block.shape)
    return jnp.where(log_sum == jnp.inf, 0, block.astype(jnp.float32)).astype(block.dtype)


def _finite_part(block: Array) -> Array:
    return jnp.where(jnp.abs(block) < jnp.inf, block, 0)


def _softmax_backward(step: Step, x: Operands, dout: Ref, terms: Ref) -> tuple[Array, Array, Array]:
    """The recomputed weights after dropout, and the gradients in the bias and in the scores before the softcap.

    All are 0 for a hidden key and for an idle query, whatever they hold.
    """
    max_score = terms[:, 0:1]
    log_sum = terms[:, 1:2]
    delta = terms[:, 2:3]
    capped = _capped_scores(step, x)
    weights = jnp.exp((_apply_masking(step, x, capped) - max_score) - log_sum)
    weights = _unless_idle(weights, terms)
    kept_weights, dweights = _after_dropout(step, x, weights, product(dout[...], x.v[...], transpose_b=True))
    dbias = jnp.where(weights == 0, 0, weights * (dweights - delta))
    if step.settings.softcap is None:
        return kept_weights, dbias, dbias
    slope = 1 - jnp.square(capped / step.settings.softcap)
    return kept_weights, dbias, jnp.where(weights == 0, 0, dbias * slope)


def attention_dq(step: Step, x: Operands, dout: Ref, terms: Ref, dq: Ref, dq_sum: Ref) -> None:
    _fill_on_first_step(step, (dq_sum, 0))

    @pl.when(step.active)
    def accumulate() -> None:
        _, _, dscores = _softmax_backward(step, x, dout, terms)
        keys = x.k[...].astype(jnp.float32)
        # A hidden key may hold NaN, and 0 * NaN is NaN.
        dq_sum[...] += product(dscores, _finite_part(keys).astype(x.k.dtype))

    @pl.when(step.last)
    def store() -> None:
        dq[...] = (step.settings.scale * dq_sum[...]).astype(dq.dtype)


def attention_dkv(step: Step, x: Operands, dout: Ref, terms: Ref, dk: Ref, dv: Ref, dk_sum: Ref, dv_sum: Ref) -> None:
    _fill_on_first_step(step, (dk_sum, 0), (dv_sum, 0))

    @pl.when(step.active)
    def accumulate() -> None:
        weights, _, dscores = _softmax_backward(step, x, dout, terms)
        dk_sum[...] += product(dscores.T, _unless_idle(x.q[...], terms))
        dv_sum[...] += product(weights.T, _unless_idle(dout[...], terms))

    @pl.when(step.last)
    def store() -> None:
        dk[...] = (step.settings.scale * dk_sum[...]).astype(dk.dtype)
        dv[...] = dv_sum[...].astype(dv.dtype)


def attention_dbias(step: Step, x: Operands, dout: Ref, terms: Ref, dbias: Ref) -> None:
    """The gradient in one head's bias. Each step has a block of its own, unless the queries share one row."""
    is_shared = dbias.shape[0] == 1
    if is_shared:
        _fill_on_first_step(step, (dbias, 0))
    else:
        dbias[...] = jnp.zeros(dbias.shape, dbias.dtype)

    @pl.when(step.active)
    def accumulate() -> None:
        _, block, _ = _softmax_backward(step, x, dout, terms)
        dbias[...] += block.sum(0, keepdims=True) if is_shared else block
