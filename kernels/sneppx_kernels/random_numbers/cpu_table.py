"""The table of normal numbers on a CPU. Other kernels draw parts of it with `draw_row`."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array
from llvmlite import ir
from numba import types

from sneppx_kernels.random_numbers.cpu import CHUNK, threefry, unsupported
from sneppx_kernels.random_numbers.xla import STEP
from sneppx_kernels.runtime.bridge import Buffer, floats, launch
from sneppx_kernels.runtime.indexed import put
from sneppx_kernels.runtime.matrix import padded
from sneppx_kernels.runtime.native import I32
from sneppx_kernels.runtime.simd import Lanes, load, splat, square_root, store, store_within
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.vector import Emitter, operation

__all__ = ["normal_table", "unsupported"]

_ROOT_OF_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))
_LOG_2 = math.log(2)

# Taylor series in the square of the argument, from the highest power. Each is exact to 1e-7 where it is used.
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in reversed(range(7)))
_SINE_OVER_X = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(6)))
_ATANH_OVER_X = tuple(1 / (2 * n + 1) for n in reversed(range(4)))

Pairs = tuple[np.ndarray, np.ndarray]
"""Numbers of an even row of the table, and those below them."""


def room_for_pairs(count: int) -> tuple[Buffer, Buffer]:
    return floats(padded(count)), floats(padded(count))


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    total = splat(coefficients[0], LANES)
    for number in range(1, len(coefficients)):
        total = total * x + coefficients[number]
    return total


@operation(lambda x: types.UniTuple(x, 2))
def _split_exponent(emit: Emitter, x: ir.Value) -> list[ir.Value]:
    """A positive `x` as a mantissa between sqrt(1/2) and sqrt(2), and a power of two."""
    builder = emit.builder
    words = ir.VectorType(I32, x.type.count)
    bits = builder.bitcast(x, words)
    exponent = builder.ashr(builder.sub(bits, words(_ROOT_OF_HALF)), words(23))
    mantissa = builder.sub(bits, builder.shl(exponent, words(23)))
    return [builder.bitcast(mantissa, x.type), builder.sitofp(exponent, x.type)]


@inlined
def _log(x: Lanes) -> Lanes:
    mantissa, exponent = _split_exponent(x)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent * _LOG_2 + 2.0 * z * _polynomial(_ATANH_OVER_X, z * z)


@inlined
def _uniform(word: np.uint32) -> np.float32:
    return np.float32(np.int32(word >> 8) + np.int32(1)) * np.float32(STEP)


@compiled
def _fill_pairs(pairs: Pairs, count: int, key: np.ndarray, first: tuple[int, int], step: tuple[int, int]) -> None:
    """Draw `count` pairs, and more up to whole vectors.

    The pair at `(i, j)` is `table[2 * i : 2 * i + 2, j]`. `first` is such a place, and `step` leads to the next.
    """
    upper, lower = pairs
    key0 = key[0]
    key1 = key[1]
    width = -(-count // LANES) * LANES
    for n in range(width):
        x, y = threefry(key0, key1, first[0] + n * step[0], first[1] + n * step[1])
        upper[n] = _uniform(x)
        lower[n] = _uniform(y)
    for n in range(0, width, LANES):
        radius = square_root(-2.0 * _log(load(upper, (n,), LANES)))
        half_angle = math.pi * (load(lower, (n,), LANES) - 0.5)
        square = half_angle * half_angle
        cosine = _polynomial(_COSINE, square)
        sine = _polynomial(_SINE_OVER_X, square) * half_angle
        store(upper, (n,), radius * (cosine * cosine - sine * sine))
        store(lower, (n,), radius * (2.0 * sine * cosine))


@inlined
def draw_row(pairs: Pairs, count: int, key: np.ndarray, i: int, j: int) -> None:
    """Have `table[i, j : j + count]` in `pairs[i % 2]`. An odd row comes with the call for the row above."""
    if i % 2 == 0:
        _fill_pairs(pairs, count, key, (i // 2, j), (0, 1))


@compiled
def _table(task: int, key: np.ndarray, result: np.ndarray, pairs: Pairs, settings: tuple[int, int]) -> None:
    height, transposed = settings
    rows, columns = result.shape
    upper, lower = pairs
    for i in range(task * height, min((task + 1) * height, rows)):
        if transposed:
            _fill_pairs(pairs, (columns + 1) // 2, key, (0, i), (1, 0))
            for n in range(columns // 2):
                put(result, (i, 2 * n), upper[n])
                put(result, (i, 2 * n + 1), lower[n])
            if columns % 2:
                result[i, -1] = upper[columns // 2]
        else:
            draw_row(pairs, columns, key, i, 0)
            row = pairs[i % 2]
            for j in range(0, columns, LANES):
                store_within(result, (i, j), load(row, (j,), LANES))


def normal_table(key: Array, *, shape: tuple[int, int], transposed: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    rows, columns = shape
    height = 2 * math.ceil(CHUNK / max(2 * columns, 1))
    table = launch(
        _table,
        batch=batch,
        tasks=math.ceil(rows / height),
        cost=100 * rows * columns,
        operands=key,
        results=floats(rows, columns),
        scratch=room_for_pairs(columns),
        settings=(height, transposed),
    )
    return [table]
