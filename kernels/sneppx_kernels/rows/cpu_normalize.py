"""Layer norm and RMS norm on a CPU. The backward pass finds a row's statistics again, which is cheaper than a store."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.rows.cpu import BLOCK_ROWS, Runs, block_at, blocks_of, uncovered
from sneppx_kernels.runtime.bridge import Arrays, floats, unsupported
from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.matrix import copy, fill, padded
from sneppx_kernels.runtime.simd import Lanes, load, load_padded, load_within, splat, store, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "uncovered", "unsupported"]

Settings = tuple[int, int, float]
GAIN, BIAS = range(2)

_TABLE = floats(BLOCK_ROWS, 7)
"""These numbers for each row of a block."""
MEAN, SCALE, FACTOR, SHIFT, VARIANCE, MEAN_PRODUCT, MEAN_DUNIT = range(7)

FEW_RUNS = 8
FEWEST_ROWS = 32
"""Each run of the backward pass has its own sums for the gain and the bias, so many runs must not be short."""

LARGEST_MEAN = 8
"""In standard deviations. The rounding of a larger float32 mean would show in the result."""
SMALLEST_VARIANCE = 2.0**-100
"""Squares that underflow may matter to a smaller one."""


class Statistics(NamedTuple):
    """A row is normalised as `(x * scale - mean * scale) * factor - shift`."""

    mean: np.float32
    scale: np.float32  # A power of two, which keeps the difference and `factor` in range.
    factor: np.float32
    shift: np.float32  # Makes up for the rounding of `mean`.


@compiled
def _wide_statistics(x: np.ndarray, i: int, centered: int, epsilon: float) -> Statistics:
    """In float64, which has the range and the precision for any row."""
    width = x.shape[1]
    mean = variance = 0.0
    if centered:
        for j in range(width):
            mean += np.float64(item(x, (i, j)))
        mean /= width
    for j in range(width):
        offset = np.float64(item(x, (i, j))) - mean
        variance += offset * offset
    deviation = np.sqrt(variance / width + epsilon)
    scale = 2.0**-64 if deviation > 2.0**64 else 1.0
    shift = (mean - np.float32(mean)) / deviation
    return Statistics(np.float32(mean), np.float32(scale), np.float32(1 / (scale * deviation)), np.float32(shift))


@inlined
def _find_statistics(x: np.ndarray, centered: int, epsilon: float, table: np.ndarray) -> None:
    """Write those of each row of a block to its row of the table."""
    width = np.float32(x.shape[1])
    for i in range(len(x)):
        sums = splat(0.0, LANES)
        if centered:
            for j in range(0, x.shape[1], LANES):
                sums += load_within(x, (i, j), LANES)
        table[i, MEAN] = total(sums) / width if centered else 0
    for i in range(len(x)):
        mean = table[i, MEAN]
        squares = splat(0.0, LANES)
        for j in range(0, x.shape[1], LANES):
            offset = load_padded(x, (i, j), mean, LANES) - mean
            squares += offset * offset
        table[i, VARIANCE] = total(squares) / width
    for i in range(len(x)):
        mean = table[i, MEAN]
        variance = table[i, VARIANCE]
        denominator = variance + np.float32(epsilon)
        is_in_range = SMALLEST_VARIANCE < denominator < np.inf
        has_small_mean = mean == 0 or mean * mean < np.float32(LARGEST_MEAN**2) * variance  # Both may underflow.
        if is_in_range and has_small_mean:
            row = Statistics(mean, np.float32(1), np.float32(1) / np.sqrt(denominator), np.float32(0))
        else:
            row = _wide_statistics(x, i, centered, epsilon)
        table[i, MEAN], table[i, SCALE], table[i, FACTOR], table[i, SHIFT] = row


@inlined
def _statistics(table: np.ndarray, i: int) -> Statistics:
    return Statistics(table[i, MEAN], table[i, SCALE], table[i, FACTOR], table[i, SHIFT])


@inlined
def _unit(values: Lanes, row: Statistics) -> Lanes:
    return (values * row.scale - row.mean * row.scale) * row.factor - row.shift


@compiled
def _forward(task: int, operands: Arrays, y: np.ndarray, table: np.ndarray, settings: Settings) -> None:
    all_rows, gain, bias = operands
    count, centered, epsilon = settings
    blocks = blocks_of(task, count, all_rows)
    for first in blocks:
        x = all_rows[block_at(first, blocks)]
        _find_statistics(x, centered, epsilon, table)
        for i in range(len(x)):
            row = _statistics(table, i)
            for j in range(0, x.shape[1], LANES):
                unit = _unit(load_within(x, (i, j), LANES), row)
                store_within(y, (first + i, j), unit * load_within(gain, (j,), LANES) + load_within(bias, (j,), LANES))


@inlined
def _block_gradient(
    x: np.ndarray, gain: np.ndarray, dy: np.ndarray, dx: np.ndarray, centered: int, scratch: Arrays
) -> None:
    """dx = factor * (dunit - mean(dunit) - unit * mean(dunit * unit)), without the second term for RMS norm."""
    table, sums = scratch
    width = np.float32(x.shape[1])
    for i in range(len(x)):
        row = _statistics(table, i)
        products = dunit_sums = splat(0.0, LANES)
        for j in range(0, x.shape[1], LANES):
            unit = _unit(load_padded(x, (i, j), row.mean, LANES), row)
            part = load_within(dy, (i, j), LANES)
            store(sums, (GAIN, j), load(sums, (GAIN, j), LANES) + part * unit)
            store(sums, (BIAS, j), load(sums, (BIAS, j), LANES) + part)
            dunit = part * load_within(gain, (j,), LANES)
            products += dunit * unit
            dunit_sums += dunit
        table[i, MEAN_PRODUCT] = total(products) / width
        table[i, MEAN_DUNIT] = total(dunit_sums) / width if centered else 0
    for i in range(len(x)):
        row = _statistics(table, i)
        factor = row.scale * row.factor
        mean_product = table[i, MEAN_PRODUCT]
        mean_dunit = table[i, MEAN_DUNIT]
        for j in range(0, x.shape[1], LANES):
            unit = _unit(load_within(x, (i, j), LANES), row)
            dunit = load_within(dy, (i, j), LANES) * load_within(gain, (j,), LANES)
            store_within(dx, (i, j), factor * (dunit - mean_dunit - mean_product * unit))


@compiled
def _backward(task: int, operands: Arrays, results: Arrays, scratch: Arrays, settings: Settings) -> None:
    all_rows, gain, dy = operands
    dx, parts = results
    table, sums = scratch
    count, centered, epsilon = settings
    fill(sums, 0.0)
    blocks = blocks_of(task, count, all_rows)
    for first in blocks:
        x = all_rows[block_at(first, blocks)]
        _find_statistics(x, centered, epsilon, table)
        _block_gradient(x, gain, dy[first:], dx[first:], centered, scratch)
    copy(parts[task], sums)


def forward(
    x: Array, gain: Array, bias: Array, *, centered: bool, epsilon: float, batch: tuple[int, ...]
) -> Sequence[Array]:
    runs = Runs(x, batch)
    y = runs.launch(_forward, (runs.flat(x), gain, bias), runs.like(x), centered, float(epsilon), scratch=_TABLE)
    return [runs.whole(y)]


def backward(
    x: Array, gain: Array, bias: Array, y: Array, dy: Array, *, centered: bool, epsilon: float, batch: tuple[int, ...]
) -> Sequence[Array]:
    runs = Runs(x, batch, most_runs=max(FEW_RUNS, math.prod(x.shape[len(batch) : -1]) // FEWEST_ROWS))
    operands = runs.flat(x), gain, runs.flat(dy)
    results = runs.like(x), floats(runs.count, 2, runs.width)
    scratch = _TABLE, floats(2, padded(runs.width))
    dx, parts = runs.launch(_backward, operands, results, centered, float(epsilon), scratch=scratch)
    return [runs.whole(dx), *jnp.unstack(runs.total(parts), axis=-2)]
