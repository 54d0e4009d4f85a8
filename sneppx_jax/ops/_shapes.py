"""Operations that move elements without changing them."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from sneppx_jax import tensor
from sneppx_jax._checks import check_array, check_broadcast, check_int, check_int32, check_same_dtype


def reshape(x: Array, shape: tensor.Shape) -> Array:
    """The same elements in row-major order. Every extent is given: there is no -1."""
    if math.prod(shape := tensor.as_shape(shape)) != x.size:
        raise ValueError(f"shape must hold the {x.size} elements of x, got {shape}, which holds {math.prod(shape)}")
    return jnp.reshape(x, shape)


def broadcast(x: Array, shape: tensor.Shape) -> Array:
    """Repeat `x` along new leading axes and along those of size 1, as NumPy does."""
    shape = tensor.as_shape(shape)
    return tensor.expand(check_broadcast("x", x, shape, jnp.generic), shape)


def transpose(x: Array) -> Array:
    """Swap the last two axes."""
    check_array("x", x, "*batch rows columns", jnp.generic)
    return jnp.matrix_transpose(x)


def slice(x: Array, axis: int, start: int, length: int) -> Array:
    """`length` elements from `start` along `axis`."""
    size = x.shape[tensor.as_axis(x, axis, "axis")]
    check_int(0, start=start, length=length)
    if start + length > size:
        raise ValueError(f"start + length must be at most {size}, the size of axis {axis}; got {start} + {length}")
    return tensor.slice(x, axis, start, start + length)


def split(x: Array, parts: int = 2, index: int = 0, axis: int = -1) -> Array:
    """Number `index` of the equal `parts` of `x` along `axis`."""
    size = x.shape[tensor.as_axis(x, axis, "axis")]
    check_int(1, parts=parts)
    check_int(0, index=index)
    if size % parts or index >= parts:
        raise ValueError(f"parts must divide {size}, the size of axis {axis}, and exceed index={index}; got {parts}")
    return slice(x, axis, index * (size // parts), size // parts)


def concat(parts: Sequence[Array], axis: int = 0) -> Array:
    """Join arrays of one dtype along `axis`."""
    if len(parts) == 0:
        raise ValueError("parts must hold at least one array, got none")
    axis = tensor.as_axis(parts[0], axis, "axis")
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"parts may differ only along axis {axis}, got shapes {[part.shape for part in parts]}")
    check_same_dtype(**{f"parts[{number}]": part for number, part in enumerate(parts)})
    return tensor.concat(parts, axis)


def embedding(ids: Array, table: Array) -> Array:
    """Row `id` of `table` for each id. An id outside the table gives a row of NaN."""
    check_array("ids", ids, "axis " * getattr(ids, "ndim", 0), jnp.integer)
    check_int32("ids", ids)
    check_array("table", table, "rows columns")
    return jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
