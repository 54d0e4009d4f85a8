"""JAX's general products and convolutions as batches of matrix products."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

from sneppx_jax.rewrite.programs import channels_last
from sneppx_kernels.convolution.windows import Window

PRODUCT_PRIMITIVES = "dot_general", "conv_general_dilated"

Multiply = Callable[[Shaped[Array, "batch rows inner"], Shaped[Array, "batch _ _"], bool], Array]
"""`multiply(x, w, transposed)` gives `x @ w.mT` or `x @ w`, so that weights need not be moved."""


class DotAxes(NamedTuple):
    """The axes of one operand of a `dot_general`, by what happens to them."""

    batch: Sequence[int]
    free: Sequence[int]
    inner: Sequence[int]


def dot_axes(dimension_numbers: lax.DotDimensionNumbers, side: int, ndim: int) -> DotAxes:
    """The axes of the left operand for side 0, and of the right one for side 1."""
    inner_axes, batch_axes = dimension_numbers
    inner = inner_axes[side]
    batch = batch_axes[side]
    free = [axis for axis in range(ndim) if axis not in inner and axis not in batch]
    return DotAxes(batch, free, inner)


def matrix_shape(shape: Sequence[int], axes: DotAxes) -> list[int]:
    """The batch, free and inner sizes of an operand, with the axes of each kind merged."""
    return [math.prod(_sizes(shape, group)) for group in axes]


def is_matrix(shape: Sequence[int]) -> bool:
    """Whether two or more axes are longer than 1."""
    return sum(size not in (0, 1) for size in shape) >= 2  # A symbolic size cannot be ordered.


def _sizes(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [shape[axis] for axis in axes]


def _as_matrices(x: Array, axes: DotAxes) -> Shaped[Array, "batch free inner"]:
    return x.transpose(*axes.batch, *axes.free, *axes.inner).reshape(matrix_shape(x.shape, axes))


def dot_general(multiply: Multiply, lhs: Array, rhs: Array, dimension_numbers: lax.DotDimensionNumbers) -> Array:
    """`lax.dot_general`, computed by `multiply`."""
    lhs_axes = dot_axes(dimension_numbers, 0, lhs.ndim)
    rhs_axes = dot_axes(dimension_numbers, 1, rhs.ndim)
    x = _as_matrices(lhs, lhs_axes)
    w = _as_matrices(rhs, rhs_axes)
    chex.assert_equal_shape([x, w], dims=(0, 2))

    # If `_as_matrices` has transposed the weights, undoing that at once lets XLA drop both transpositions.
    transposed = rhs.ndim - 1 in rhs_axes.inner
    y = multiply(x, w if transposed else w.mT, transposed)

    batch = _sizes(lhs.shape, lhs_axes.batch)
    rows = _sizes(lhs.shape, lhs_axes.free)
    columns = _sizes(rhs.shape, rhs_axes.free)
    return y.reshape(batch + rows + columns)


def with_operands_swapped(multiply: Multiply) -> Multiply:
    """The same product, for which `multiply` gets the second operand first."""

    def swapped(x: Array, w: Array, transposed: bool) -> Array:
        rows_of_w = w if transposed else w.mT
        return multiply(rows_of_w, x, True).mT

    return swapped


def in_column_groups(multiply: Multiply, width: int) -> Multiply:
    """The same product, with one call of `multiply` for every `width` columns."""

    def grouped(x: Array, w: Array, transposed: bool) -> Array:
        if transposed:
            w = w.mT
        batch, inner, columns = w.shape
        chex.assert_is_divisible(columns, width)
        groups = columns // width
        w = w.reshape(batch, inner, groups, width).swapaxes(1, 2)
        w = w.reshape(batch * groups, inner, width)
        y = multiply(jnp.repeat(x, groups, 0), w, False)
        y = y.reshape(batch, groups, -1, width).swapaxes(1, 2)
        return y.reshape(batch, -1, columns)

    return grouped


def convolution(multiply: Multiply, lhs: Array, rhs: Array, params: Mapping[str, Any]) -> Array:
    """`lax.conv_general_dilated` with the parameters of its equation, computed by `multiply`.

    Each window becomes a row, with the channel varying fastest, and each group a matrix.
    """
    layout = params["dimension_numbers"]
    x = lhs.transpose(channels_last(layout.lhs_spec))
    w = rhs.transpose(channels_last(layout.rhs_spec))
    features, *window_shape, channels = w.shape

    x = _pad(x, params["padding"], params["lhs_dilation"])
    for number, size in enumerate(window_shape):
        x = _windows(x, 1 + number, size, params["window_strides"][number], params["rhs_dilation"][number])

    feature_groups = params["feature_group_count"]
    batch_groups = params["batch_group_count"]
    groups = feature_groups * batch_groups  # JAX allows only one of them above 1.
    batch = x.shape[0] // batch_groups
    output_space = x.shape[1 : 1 + len(window_shape)]
    rows = batch * math.prod(output_space)
    taps = math.prod(window_shape)

    x = x.reshape(batch_groups, rows, taps, feature_groups, channels)
    x = jnp.moveaxis(x, 3, 0).reshape(groups, rows, taps * channels)
    w = w.reshape(groups, features // groups, taps * channels)
    y = multiply(x, w.mT, False)
    y = y.transpose(1, 0, 2).reshape(batch, *output_space, features)
    return jnp.moveaxis(y, range(y.ndim), channels_last(layout.out_spec))


def _pad(
    x: Shaped[Array, "batch *space channels"], padding: Sequence[tuple[int, int]], dilation: Sequence[int]
) -> Array:
    """Put zeros around each spatial axis and, where it is dilated, between its elements."""
    unpadded = 0, 0, 0
    spatial = [(before, after, step - 1) for (before, after), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), [unpadded, *spatial, unpadded])


def _windows(x: Array, axis: int, size: int, stride: int, dilation: int) -> Array:
    """Replace an axis by the windows along it, whose own axis comes just before the channels."""
    window = Window.fitting(x.shape[axis], size, stride, dilation, 0)
    if window.count > 0:
        return jnp.stack(window.read(x, axis), -2)
    *shape, channels = x.shape
    shape[axis] = 0
    return jnp.zeros((*shape, size, channels), x.dtype)
