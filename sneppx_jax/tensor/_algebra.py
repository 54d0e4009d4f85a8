"""Shapes, arithmetic and reductions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from sneppx_jax._checks import check_int
from sneppx_jax._eager import one_call
from sneppx_jax._norms import without_overflow
from sneppx_jax.tensor._types import Shape, as_axis, as_shape

# Shapes

reshape = jnp.reshape
transpose = jnp.transpose
permute = jnp.transpose
squeeze = jnp.squeeze
unsqueeze = jnp.expand_dims


def expand(a: ArrayLike, shape: Shape) -> Array:
    """Broadcast `a` to `shape`."""
    return jnp.broadcast_to(a, as_shape(shape))


def slice(a: Array, dim: int, start: int, end: int) -> Array:
    """Elements start, ..., end - 1 along `dim`. Bounds outside the axis raise instead of being clamped."""
    dim = as_axis(a, dim)
    check_int(0, start=start, end=end)
    if not start <= end <= a.shape[dim]:
        raise ValueError(f"dim {dim} needs start <= end <= {a.shape[dim]}, got start={start}, end={end}")
    return jax.lax.slice_in_dim(a, start, end, axis=dim)


def pad(a: Array, pad_before: Shape, pad_after: Shape) -> Array:
    """Add `pad_before[i]` zeros before axis i and `pad_after[i]` after it."""
    before, after = as_shape(pad_before, "pad_before"), as_shape(pad_after, "pad_after")
    if not len(before) == len(after) == a.ndim:
        raise ValueError(f"pad_before and pad_after need {a.ndim} entries each, got {before} and {after}")
    return jnp.pad(a, list(zip(before, after, strict=True)))


def concat(vars: Sequence[Array], dim: int = 0) -> Array:
    """Join tensors along the existing axis `dim`."""
    if len(vars) == 0:
        raise ValueError("vars must hold at least one tensor, got none")
    return jnp.concatenate(vars, as_axis(vars[0], dim))


# Arithmetic

add = jnp.add
sub = jnp.subtract
mul = jnp.multiply
div = jnp.divide
pow = jnp.power
neg = jnp.negative
sqrt = jnp.sqrt
exp = jnp.exp
log = jnp.log
matmul = jnp.matmul


@one_call()
def batch_matmul(a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"]) -> Float[Array, "*batch m n"]:
    """One matrix product per batch entry. Unlike in `matmul`, the batch axes must be equal."""
    if not a.ndim == b.ndim >= 3 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a and b must be [*batch, m, k] and [*batch, k, n], got {a.shape} and {b.shape}")
    return jnp.matmul(a, b)


# Reductions

max = jnp.max
min = jnp.min
argmax = jnp.argmax
argmin = jnp.argmin


@one_call("dim", "keepdims")
def sum(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The sum along `dim`, or of everything."""
    return jnp.sum(a, None if dim is None else as_axis(a, dim), keepdims=keepdims)


@one_call("dim", "keepdims")
def mean(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The mean along `dim`, or of everything."""
    axis = None if dim is None else as_axis(a, dim)
    return without_overflow(lambda a: jnp.mean(a, axis, keepdims=keepdims), a, degree=1)


@one_call("dim", "keepdims")
def var(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The biased variance, mean(|a - mean(a)|^2), along `dim` or of everything."""
    axis = None if dim is None else as_axis(a, dim)

    def variance(a: Array) -> Array:
        if a.size and jnp.issubdtype(a.dtype, jnp.inexact) and a.dtype.itemsize >= 4:
            # Otherwise the rounding error of a large mean would count as variance.
            first = a.ravel()[0] if axis is None else jax.lax.slice_in_dim(a, 0, 1, axis=axis)
            a = a - jax.lax.stop_gradient(first)
        return jnp.var(a, axis, keepdims=keepdims)

    return without_overflow(variance, a, degree=2)
