"""JAX's general products and convolutions as batches of matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

from sneppx_kernels.convolution.windows import Window

AS_MATRICES = "dot_general", "conv_general_dilated"
"""The primitives that a function of the same name here computes."""

Multiply = Callable[[Shaped[Array, "batch rows inner"], Shaped[Array, "batch _ _"], bool], Array]
"""`multiply(x, w, transposed)` gives `x @ w.mT` or `x @ w`, so that weights need not be moved."""


def dot_general(multiply: Multiply, lhs: Array, rhs: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    def matrices(x: Array, inner: Sequence[int], batch: Sequence[int]) -> tuple[Array, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*inner, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, inner)]
        return x.transpose(*batch, *free, *inner).reshape(sizes), [x.shape[axis] for axis in free]

    (x, rows), (w, columns) = map(matrices, (lhs, rhs), *dimension_numbers)
    # Undoing the transposition at once lets XLA drop both.
    transposed = rhs.ndim - 1 in dimension_numbers[0][1]
    return multiply(x, w if transposed else w.mT, transposed).reshape(
        *(lhs.shape[axis] for axis in dimension_numbers[1][0]), *rows, *columns
    )


def swapped_dot_general(multiply: Multiply, lhs: Array, rhs: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    """`dot_general`, for which `multiply` gets the operands in the other order."""

    def swapped(x: Array, w: Array, transposed: bool) -> Array:
        return multiply(w if transposed else w.mT, x, True).mT

    return dot_general(swapped, lhs, rhs, dimension_numbers=dimension_numbers)


def in_column_groups(multiply: Multiply, width: int) -> Multiply:
    """`multiply`, with a product of its own for every `width` columns. It gets `transposed` as False."""

    def grouped(x: Array, w: Array, transposed: bool) -> Array:
        w = w.mT if transposed else w
        batch, inner, columns = w.shape
        groups = columns // width
        w = w.reshape(batch, inner, groups, width).swapaxes(1, 2).reshape(batch * groups, inner, width)
        y = multiply(jnp.repeat(x, groups, 0), w, False)
        return y.reshape(batch, groups, -1, width).swapaxes(1, 2).reshape(batch, -1, columns)

    return grouped


def _windows(x: Array, axis: int, size: int, stride: int, dilation: int) -> Array:
    """Replace an axis by the windows along it, whose own axis comes just before the channels."""
    window = Window.fitting(x.shape[axis], size, stride, dilation, 0)
    if window.count <= 0:
        return jnp.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 : -1], size, x.shape[-1]), x.dtype)
    return jnp.stack(window.read(x, axis), -2)


def conv_general_dilated(
    multiply: Multiply,
    lhs: Array,
    rhs: Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    """Each window becomes a row, with the channel varying fastest, and each group a matrix."""
    x, w = (a.transpose(s[0], *s[2:], s[1]) for a, s in zip((lhs, rhs), dimension_numbers[:2], strict=True))
    edges = [(low, high, gap - 1) for (low, high), gap in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    for axis, steps in enumerate(zip(window_strides, rhs_dilation, strict=True), 1):
        x = _windows(x, axis, w.shape[axis], *steps)

    groups = feature_group_count * batch_group_count  # JAX allows only one of them above 1.
    positions = len(x) // batch_group_count, *x.shape[1 : w.ndim - 1]
    rows, columns, window, channels = math.prod(positions), len(w) // groups, math.prod(w.shape[1:-1]), w.shape[-1]
    x = jnp.moveaxis(x.reshape(batch_group_count, rows, window, feature_group_count, channels), 3, 0)
    y = multiply(x.reshape(groups, rows, window * channels), w.reshape(groups, columns, window * channels).mT, False)
    y = y.transpose(1, 0, 2).reshape(*positions, len(w))
    batch, feature, *space = dimension_numbers.out_spec
    return jnp.moveaxis(y, range(y.ndim), (batch, *space, feature))
