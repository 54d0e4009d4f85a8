"""Operations that move elements without changing them.

Args:
    x: An array of any dtype.
    axis: An axis, where -1 is the last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_jax._core.checks import check_array, check_broadcast, check_int, check_int32, check_kind, check_same_dtype
from sneppx_jax.ops._types import Shape, as_axis, as_shape, as_size
from sneppx_kernels.scatter.rows import take_rows


def reshape(x: Array, shape: Shape) -> Array:
    """The same elements in row-major order. Every extent is given: there is no -1.

    Args:
        shape: The shape of the result.
    """
    shape = as_shape(shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"shape must hold the {x.size} elements of x, got {shape}, which holds {math.prod(shape)}")
    return jnp.reshape(x, shape)


def broadcast(x: Array, shape: Shape) -> Array:
    """Repeat `x` along new leading axes and along those of size 1, as NumPy does.

    Args:
        shape: The shape of the result.
    """
    shape = as_shape(shape)
    return jnp.broadcast_to(check_broadcast("x", x, shape, jnp.generic), shape)


def transpose(x: Array) -> Array:
    """Swap the last two axes."""
    check_array("x", x, "*batch rows columns", jnp.generic)
    return jnp.matrix_transpose(x)


def permute(x: Array, axes: Sequence[int]) -> Array:
    """`x` with its axes in another order.

    Args:
        x: An array of any rank.
        axes: For each axis of the result, the axis of `x` that it is. -1 is the last.

    >>> permute(jnp.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    if not isinstance(axes, Sequence):
        raise TypeError(f"axes must be a sequence of integers, got {axes!r}")
    order = [as_axis(x, axis, "axes") for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"axes must name each of the {x.ndim} axes of x once, got {axes}")
    return jnp.transpose(x, order)


def slice(x: Array, axis: int, start: int, length: int) -> Array:
    """`length` elements from `start` along `axis`.

    Args:
        start: The first element.
        length: The number of elements.
    """
    size = x.shape[as_axis(x, axis, "axis")]
    start = as_size(start, "start")
    length = as_size(length, "length")
    if start + length > size:
        raise ValueError(f"start + length must be at most {size}, the size of axis {axis}; got {start} + {length}")
    return jax.lax.slice_in_dim(x, start, start + length, axis=axis)


def split(x: Array, parts: int = 2, index: int = 0, axis: int = -1) -> Array:
    """Number `index` of the equal `parts` of `x` along `axis`.

    Args:
        parts: The number of parts.
        index: The part to return, from 0.
    """
    size = x.shape[as_axis(x, axis, "axis")]
    check_int(1, parts=parts)
    check_int(0, index=index)
    if size % parts or index >= parts:
        raise ValueError(f"parts must divide {size}, the size of axis {axis}, and exceed index={index}; got {parts}")
    length = size // parts
    return slice(x, axis, index * length, length)


def concat(parts: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays of one dtype along `axis`.

    Args:
        parts: Arrays whose shapes differ only along `axis`.
    """
    if len(parts) == 0:
        raise ValueError("parts must hold at least one array, got none")
    axis = as_axis(parts[0], axis, "axis")
    other_axes = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    if len(other_axes) > 1:
        raise ValueError(f"parts may differ only along axis {axis}, got shapes {[part.shape for part in parts]}")
    check_same_dtype(**{f"parts[{number}]": part for number, part in enumerate(parts)})
    return jnp.concatenate(parts, axis)


def embedding(ids: Array, table: Array) -> Array:
    """Row `id` of `table` for each id. An id outside the table gives a row of NaN.

    Args:
        ids: Integers, in any shape.
        table: A row for each id.
    """
    check_kind("ids", ids, jnp.integer)
    check_int32("ids", ids)
    check_array("table", table, "rows columns")
    return take_rows(table, ids)
