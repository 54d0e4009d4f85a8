"""New tensors. A value that the dtype cannot hold is refused.

Args:
    shape: The size of each axis.
    dtype: A `DType`, its name or a NumPy type.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PRNGKeyArray

from sneppx_jax._core.checks import check_int
from sneppx_jax.ops._types import DType, Shape, as_dtype, as_shape


def zeros(shape: Shape, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """A tensor of zeros."""
    return full(shape, dtype, 0)


def ones(shape: Shape, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """A tensor of ones."""
    return full(shape, dtype, 1)


def full(shape: Shape, dtype: DTypeLike, value: ArrayLike) -> Array:
    """A tensor filled with `value`, which `dtype` must be able to hold.

    Args:
        value: The value of every element.
    """
    return jnp.full(as_shape(shape), _convert("value", value, dtype))


def randn(shape: Shape, dtype: DTypeLike = DType.FLOAT32, *, key: PRNGKeyArray) -> Array:
    """Standard normal samples.

    Args:
        key: The random key.
    """
    dtype = as_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating or complex type, got {dtype}")
    # Drawn directly in a narrow type, the samples would be biased and have no tails.
    wide = dtype if dtype.itemsize >= 4 else jnp.float32
    return jax.random.normal(key, as_shape(shape), wide).astype(dtype)


def from_buffer(
    data: ArrayLike | Sequence | bytes | bytearray | memoryview, shape: Shape, dtype: DTypeLike = DType.FLOAT32
) -> Array:
    """Copy `data` in row-major order. Raw bytes are read as `dtype`; arrays and lists are converted to it.

    Args:
        data: An array, a nested list or raw bytes, with as many elements as `shape`.
    """
    shape = as_shape(shape)
    dtype = as_dtype(dtype)
    size = math.prod(shape)
    if isinstance(data, bytes | bytearray | memoryview):
        data = bytes(data)
        needed = size * dtype.itemsize
        if len(data) != needed:
            raise ValueError(f"data has {len(data)} bytes, but shape {shape} of {dtype} needs {needed}")
        data = np.frombuffer(data, dtype)
    values = _convert("data", data, dtype)
    if values.size != size:
        raise ValueError(f"data has {values.size} elements, but shape {shape} needs {size}")
    return values.reshape(shape)


def arange(start: float | Array, step: float | Array, n: int, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """The `n` values start + i * step. Unlike NumPy's, this takes a count and no end point.

    Args:
        start: The first value.
        step: The difference between neighbours.
        n: The number of values.
    """
    check_int(0, n=n)
    return _convert("start + i * step", start + np.arange(n) * step, dtype)


def identity(n: int, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """The n x n identity matrix.

    Args:
        n: The number of rows and of columns.
    """
    check_int(0, n=n)
    return jnp.identity(n, as_dtype(dtype))


def copy(src: ArrayLike) -> Array:
    """The same values in a new buffer, which survives the donation of `src`.

    Args:
        src: The array to copy.
    """
    return jnp.copy(src)


def _convert(name: str, values: ArrayLike | Sequence, dtype: DTypeLike) -> Array:
    """Copy `values` into `dtype`. Floats may round, but nothing known may wrap, truncate or overflow."""
    dtype = as_dtype(dtype)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return jnp.array(values, dtype)
    values = np.asarray(values)
    if np.iscomplexobj(values) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex, so dtype must be too; got {dtype}")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        lost = ~np.isfinite(converted)
        if lost.any():  # An infinity or a NaN that was there before is no loss.
            lost &= (converted != values) & ~np.isnan(values)
    else:
        lost = converted != values
    if lost.any():
        raise ValueError(f"{name} has {values[lost][0]}, which {dtype} cannot hold; use a dtype that can")
    return jnp.array(converted)
