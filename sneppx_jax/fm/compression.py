"""Top-k gradient compression, with the error feedback of Stich et al. (2018).

Args:
    grad: A pytree of gradients.
    residual: What earlier steps did not send, in the structure of `grad`. It starts as zeros.
    compression_ratio: The share of each array to keep.

>>> compress_gradients(jnp.array([1.0, -4.0, 2.0, 3.0]), 0.5).tolist()
[0.0, -4.0, 0.0, 3.0]
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from sneppx_jax._core.checks import check_array, check_share
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import cutoff, widen
from sneppx_jax._core.trees import floating

_TOP_K_BELOW = 4096
"""The size from which searching for a threshold is faster than `lax.top_k`."""


class ErrorFeedback(NamedTuple):
    residual: PyTree  # What has not been sent yet, in float32 or better.


def compress_gradients(grad: PyTree, compression_ratio: float) -> PyTree:
    """Zero all but the `ceil(compression_ratio * size)` largest magnitudes of each array.

    Ties go to the first. NaN counts as largest, so compression never hides it.
    """
    check_share(open_low=True, compression_ratio=compression_ratio)
    share = compression_ratio * (1 - 1e-12)  # In floating point, 0.07 * 100 is above 7.

    def compress(x: Array) -> Array:
        return _keep_largest(x, math.ceil(share * jnp.size(x)))

    return jax.tree.map(compress, grad)


@one_call("count")
def _keep_largest(x: Array, count: int) -> Array:
    check_array("grad", x.ravel(), "size", jnp.inexact)
    magnitudes = jax.lax.stop_gradient(jnp.abs(widen(x)).ravel())
    if x.size < _TOP_K_BELOW:
        flat = x.ravel()
        _, indices = jax.lax.top_k(magnitudes, count)
        return jnp.zeros_like(flat).at[indices].set(flat[indices], unique_indices=True).reshape(x.shape)

    # Floats without a sign are ordered as their bits are, with NaN above all.
    bits = jax.lax.bitcast_convert_type(magnitudes, f"int{8 * magnitudes.itemsize}")
    threshold = cutoff(bits, 1, count)
    above = bits > threshold
    tied = bits == threshold
    room_for_ties = count - above.sum()
    kept = above | (tied & (tied.cumsum() <= room_for_ties))
    return jnp.where(kept.reshape(x.shape), x, 0)


def compress_with_feedback(grad: PyTree, residual: PyTree, compression_ratio: float) -> tuple[PyTree, PyTree]:
    """Compress `grad + residual`. Returns what to send and the next residual, which add up to that sum."""
    total = jax.tree.map(lambda g, r: widen(g) + r, grad, residual)
    compressed = compress_gradients(total, compression_ratio)
    sent = jax.tree.map(lambda x, g: x.astype(g.dtype), compressed, grad)
    return sent, jax.tree.map(_unsent, total, sent)


def _unsent(total: Array, sent: Array) -> Array:
    """A gradient that is not finite shows in what is sent, and must not spoil later steps too."""
    return jnp.nan_to_num(total - sent, posinf=0, neginf=0)


def top_k_compression(compression_ratio: float = 0.1) -> optax.GradientTransformation:
    """`compress_with_feedback` as an Optax transform, to chain before an optimizer."""
    check_share(open_low=True, compression_ratio=compression_ratio)

    def init(params: PyTree) -> ErrorFeedback:
        return ErrorFeedback(jax.tree.map(lambda x: widen(jnp.zeros_like(x)), floating(params)))

    def update(updates: PyTree, state: ErrorFeedback, params: PyTree = None) -> tuple[PyTree, ErrorFeedback]:
        sent, residual = compress_with_feedback(updates, state.residual, compression_ratio)
        return sent, ErrorFeedback(residual)

    return optax.GradientTransformation(init, update)
