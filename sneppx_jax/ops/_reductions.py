"""Sums and moments, along one axis or of everything.

Args:
    a: The array to reduce.
    dim: The axis to reduce, or None for all.
    keepdims: Keep each reduced axis, with size 1.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sneppx_jax._core.eager import one_call
from sneppx_jax._core.norms import without_overflow
from sneppx_jax.ops._types import as_axis


def _axis(a: Array, dim: int | None) -> int | None:
    return None if dim is None else as_axis(a, dim)


@one_call("dim", "keepdims")
def sum(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The sum along `dim`, or of everything."""
    return jnp.sum(a, _axis(a, dim), keepdims=keepdims)


@one_call("dim", "keepdims")
def mean(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The mean along `dim`, or of everything."""
    axis = _axis(a, dim)
    return without_overflow(lambda a: jnp.mean(a, axis, keepdims=keepdims), a, degree=1)


@one_call("dim", "keepdims")
def var(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The biased variance, mean(|a - mean(a)|^2), along `dim` or of everything."""
    axis = _axis(a, dim)

    def variance(a: Array) -> Array:
        is_summed_in_own_dtype = jnp.issubdtype(a.dtype, jnp.inexact) and a.dtype.itemsize >= 4
        if a.size and is_summed_in_own_dtype:
            # Shifting by the first element keeps the rounding error of a large mean from counting as variance.
            first = a.ravel()[0] if axis is None else jax.lax.slice_in_dim(a, 0, 1, axis=axis)
            a = a - jax.lax.stop_gradient(first)
        return jnp.var(a, axis, keepdims=keepdims)

    return without_overflow(variance, a, degree=2)
