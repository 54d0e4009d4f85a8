"""Top-k gradient compression, with the error feedback of Stich et al. (2018).

>>> compress_gradients(jnp.array([1.0, -4.0, 2.0, 3.0]), 0.5).tolist()
[0.0, -4.0, 0.0, 3.0]
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from sneppx_jax._checks import check_array, check_range
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import cutoff, widen
from sneppx_jax._trees import floating

_SORTED_BELOW = 4096


class ErrorFeedback(NamedTuple):
    residual: PyTree  # What has not been sent yet, in float32 or better.


def check_ratio(compression_ratio: float) -> None:
    check_range(-math.inf, compression_ratio=compression_ratio)
    if not 0 < compression_ratio <= 1:
        raise ValueError(f"compression_ratio must be in (0, 1], got {compression_ratio}")


def compress_gradients(grad: PyTree, compression_ratio: float) -> PyTree:
    """Zero all but the `ceil(compression_ratio * size)` largest magnitudes of each array.

    Ties go to the first. NaN counts as largest, so compression never hides it.
    """
    check_ratio(compression_ratio)
    share = compression_ratio * (1 - 1e-12)  # In floating point, 0.07 * 100 is above 7.
    return jax.tree.map(lambda x: _keep_largest(x, math.ceil(share * jnp.size(x))), grad)


@one_call("count")
def _keep_largest(x: Array, count: int) -> Array:
    check_array("grad", x.ravel(), "size", jnp.inexact)
    magnitudes = jax.lax.stop_gradient(jnp.abs(widen(x)).ravel())
    if x.size < _SORTED_BELOW:
        flat, places = x.ravel(), jax.lax.top_k(magnitudes, count)[1]
        return jnp.zeros_like(flat).at[places].set(flat[places], unique_indices=True).reshape(x.shape)
    bits = jax.lax.bitcast_convert_type(magnitudes, f"int{8 * magnitudes.itemsize}")
    least = cutoff(bits, 1, count)
    kept = (bits > least) | ((bits == least) & ((bits == least).cumsum() <= count - (bits > least).sum()))
    return jnp.where(kept.reshape(x.shape), x, 0)


def compress_with_feedback(grad: PyTree, residual: PyTree, compression_ratio: float) -> tuple[PyTree, PyTree]:
    """Compress `grad + residual`. Returns what to send and the next residual, which add up to that sum."""
    owed = jax.tree.map(lambda g, r: widen(g) + r, grad, residual)
    sent = jax.tree.map(lambda x, g: x.astype(g.dtype), compress_gradients(owed, compression_ratio), grad)
    # A bad gradient shows in what is sent, and must not spoil later steps too.
    return sent, jax.tree.map(lambda x, s: jnp.nan_to_num(x - s, posinf=0, neginf=0), owed, sent)


def top_k_compression(compression_ratio: float = 0.1) -> optax.GradientTransformation:
    """`compress_with_feedback` as an Optax transform, to chain before an optimizer."""
    check_ratio(compression_ratio)

    def init(params: PyTree) -> ErrorFeedback:
        return ErrorFeedback(jax.tree.map(lambda x: widen(jnp.zeros_like(x)), floating(params)))

    def update(updates: PyTree, state: ErrorFeedback, params: PyTree = None) -> tuple[PyTree, ErrorFeedback]:
        sent, residual = compress_with_feedback(updates, state.residual, compression_ratio)
        return sent, ErrorFeedback(residual)

    return optax.GradientTransformation(init, update)
