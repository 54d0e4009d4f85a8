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
from sneppx_jax._numerics import widen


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

    def compress(x: Array) -> Array:
        check_array("grad", jnp.ravel(x), "size", jnp.inexact)
        count = math.ceil(compression_ratio * x.size * (1 - 1e-12))  # In floating point, 0.07 * 100 is above 7.
        _, largest = jax.lax.top_k(jnp.abs(x).ravel(), count)
        return jnp.where(jnp.zeros(x.size, bool).at[largest].set(True, unique_indices=True).reshape(x.shape), x, 0)

    return jax.tree.map(lambda x: compress(jnp.asarray(x)), grad)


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
        return ErrorFeedback(jax.tree.map(lambda x: widen(jnp.zeros_like(x)), params))

    def update(updates: PyTree, state: ErrorFeedback, params: PyTree = None) -> tuple[PyTree, ErrorFeedback]:
        sent, residual = compress_with_feedback(updates, state.residual, compression_ratio)
        return sent, ErrorFeedback(residual)

    return optax.GradientTransformation(init, update)
