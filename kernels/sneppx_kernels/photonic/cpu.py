"""The rounded products on a CPU.

Rounding by bit operations takes seven instructions. For bfloat16 factors of moderate size it takes one, by
Veltkamp's splitting: `x * w * (2**16 + 1)` rounds, in float32, exactly where bfloat16 would round `x * w`, and
subtracting the exact `x * w * 2**16` leaves that rounded product. Each block of the operands is checked for this.
"""

from collections.abc import Callable, Sequence
from math import ceil, prod

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime import simd
from sneppx_kernels.runtime.bridge import Arrays, floats, launch, unsupported
from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.matrix import PANEL, copy, fill, transpose
from sneppx_kernels.runtime.partition import block_count, block_shape, wanted_tasks
from sneppx_kernels.runtime.simd import Lanes
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.tile import load_tile, store_tile

__all__ = ["linear", "multiply", "unsupported"]

DEPTH = 64
"""Two panels of this depth fit in the L1 cache."""

SMALLEST_BLOCK = 16, 64
LARGEST_BLOCK = 256, 256
"""The bounds on the block of the result that one task computes."""

CHUNK = 1 << 16
"""Elementwise products in one task."""


@inlined
def _to_integer(x: Lanes, w: Lanes, _: Lanes) -> Lanes:
    return simd.nearest_integer(x * w)


@inlined
def _to_bfloat16(x: Lanes, w: Lanes, _: Lanes) -> Lanes:
    return simd.nearest_bfloat16(x * w)


@inlined
def _split(x: Lanes, stretched: Lanes, shifted: Lanes) -> Lanes:
    return simd.multiply_add(shifted, x, stretched * x)


@compiled
def _splittable(matrix: np.ndarray) -> bool:
    """Whether every value is zero, or a bfloat16 so moderate that no product or sum overflows or is subnormal."""
    faults = simd.splat(0.0, LANES)
    for i in range(matrix.shape[0]):
        for j in range(0, matrix.shape[1], LANES):
            size = simd.absolute(simd.load_within(matrix, (i, j), LANES))
            fits = (size == simd.nearest_bfloat16(size)) & (size < 2.0**50) & (size > 2.0**-50)
            faults += simd.where(fits, 0.0, size)
    return simd.total(faults) == 0


@compiled
def _prepare_split(stretched: np.ndarray, shifted: np.ndarray) -> None:
    """Turn a panel of weights into the two multiples that `_split` takes."""
    for k in range(stretched.shape[0]):
        for j in range(0, stretched.shape[1], LANES):
            w = simd.load(stretched, (k, j), LANES)
            simd.store(stretched, (k, j), w * (2.0**16 + 1))
            simd.store(shifted, (k, j), w * -(2.0**16))


def _accumulator(product: Callable[..., Lanes]) -> Callable[..., None]:
    """Make `add(sums, x, panel, other)`, which adds each `product(x[i, k], panel[k], other[k])` to `sums[i]`."""

    def tiled(lanes: int) -> Callable[..., None]:
        @inlined
        def add_columns(sums: np.ndarray, x: np.ndarray, panel: np.ndarray, other: np.ndarray, j: int) -> None:
            last = len(x) - 1
            for i in range(0, len(x), 4):
                a, b, c, d = load_tile(sums, i, j, 4, lanes)
                for k in range(len(panel)):
                    w = simd.load(panel, (k, j), lanes)
                    v = simd.load(other, (k, j), lanes)
                    a += product(item(x, (i, k)), w, v)
                    b += product(item(x, (min(i + 1, last), k)), w, v)
                    c += product(item(x, (min(i + 2, last), k)), w, v)
                    d += product(item(x, (min(i + 3, last), k)), w, v)
                store_tile(sums, i, j, (a, b, c, d))

        return add_columns

    wide = tiled(PANEL)
    narrow = tiled(LANES)

    @compiled
    def add(sums: np.ndarray, x: np.ndarray, panel: np.ndarray, other: np.ndarray) -> None:
        if sums.shape[1] > PANEL - LANES:
            wide(sums, x, panel, other, 0)
        else:
            for j in range(0, sums.shape[1], LANES):
                narrow(sums, x, panel, other, j)

    return add


_add_integers = _accumulator(_to_integer)
_add_bfloat16s = _accumulator(_to_bfloat16)
_add_splits = _accumulator(_split)


@compiled
def _linear(task: int, operands: Arrays, y: np.ndarray, scratch: Arrays, settings: tuple[int, int]) -> None:
    x, w = operands
    sums, strip, panel, other = scratch
    integer, transposed = settings
    height, width = sums.shape
    top, left = divmod(task, -(-y.shape[1] // width))
    rows = slice(top * height, (top + 1) * height)
    columns = slice(left * width, (left + 1) * width)
    x = x[rows]
    w = w[columns] if transposed else w[:, columns]
    y = y[rows, columns]
    sums = sums[: y.shape[0], : y.shape[1]]
    fill(sums, 0.0)
    for k in range(0, x.shape[1], DEPTH):
        depth = min(DEPTH, x.shape[1] - k)
        factors = strip[: len(x), :depth]
        copy(factors, x[:, k:])
        moderate = not integer and _splittable(factors)
        for j in range(0, y.shape[1], PANEL):
            block = sums[:, j : j + PANEL]
            weights = panel[:depth, : block.shape[1]]
            if transposed:
                transpose(panel, w[j : j + PANEL, k : k + depth])
            else:
                copy(weights, w[k:, j:])
            if integer:
                _add_integers(block, factors, weights, other)
            elif moderate and _splittable(weights):
                _prepare_split(weights, other)
                _add_splits(block, factors, weights, other)
            else:
                _add_bfloat16s(block, factors, weights, other)
    copy(y, sums)


@compiled
def _multiply(task: int, operands: Arrays, z: np.ndarray, _: tuple[()], integer: int) -> None:
    xs, ys = operands
    for i in range(task * CHUNK, min((task + 1) * CHUNK, len(z)), LANES):
        x = simd.load_within(xs, (i,), LANES)
        y = simd.load_within(ys, (i,), LANES)
        simd.store_within(z, (i,), _to_integer(x, y, y) if integer else _to_bfloat16(x, y, y))


def linear(x: Array, w: Array, *, integer: bool, transposed: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    rows, inner = x.shape[-2:]
    columns = w.shape[-2 if transposed else -1]
    cost = 4 * (rows + 8) * inner * max(columns, LANES)
    tasks = wanted_tasks(cost, prod(batch)) // 2  # Each block checks its operands, so fewer are better.
    height, width = block_shape((rows, columns), tasks, SMALLEST_BLOCK, LARGEST_BLOCK)
    y = launch(
        _linear,
        batch=batch,
        tasks=block_count((rows, columns), (height, width)),
        cost=cost,
        operands=(x, w),
        results=ShapeDtypeStruct((rows, columns), x.dtype),
        scratch=(floats(height, width), floats(height, DEPTH), floats(DEPTH, PANEL), floats(DEPTH, PANEL)),
        settings=(integer, transposed),
    )
    return [y]


def multiply(x: Array, y: Array, *, integer: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    length = x.shape[-1]
    results = ShapeDtypeStruct((length,), x.dtype)
    tasks = ceil(length / CHUNK)
    return [
        launch(
            _multiply, batch=batch, tasks=tasks, cost=30 * length, operands=(x, y), results=results, settings=integer
        )
    ]
