"""Softmax and its logarithm on a CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from sneppx_kernels.rows.cpu import BLOCK_ELEMENTS, BLOCK_ROWS, Runs, block_at, blocks_of, largest_in, run_of, uncovered
from sneppx_kernels.runtime.bridge import floats, unsupported
from sneppx_kernels.runtime.simd import exp, load, load_padded, load_within, splat, store, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "uncovered", "unsupported"]


class Scratch(NamedTuple):
    """For the rows of one block."""

    tops: np.ndarray
    sums: np.ndarray
    weights: np.ndarray  # Row after row, each padded to whole vectors.


@inlined
def _softmax(x: np.ndarray, y: np.ndarray, log: int, scratch: Scratch) -> None:
    tops, sums, weights = scratch
    width = x.shape[1]
    stride = -(-width // LANES) * LANES
    for i in range(len(x)):
        tops[i] = largest_in(x, i)
    for i in range(len(x)):
        top = tops[i]
        row_sum = splat(0.0, LANES)
        for j in range(0, width, LANES):
            weight = exp(load_padded(x, (i, j), -np.inf, LANES) - top)
            store(weights, (i * stride + j,), weight)
            row_sum += weight
        sums[i] = total(row_sum)
    for i in range(len(x)):
        if log:
            top = tops[i]
            shift = np.log(sums[i])
            for j in range(0, width, LANES):
                store_within(y, (i, j), load_within(x, (i, j), LANES) - top - shift)
        else:
            factor = np.float32(1) / sums[i]
            for j in range(0, width, LANES):
                store_within(y, (i, j), factor * load(weights, (i * stride + j,), LANES))


@compiled
def _forward(task: int, x: np.ndarray, y: np.ndarray, scratch: Scratch, settings: tuple[int, int]) -> None:
    count, log = settings
    blocks = blocks_of(task, count, x)
    for first in blocks:
        _softmax(x[block_at(first, blocks)], y[first:], log, scratch)


@compiled
def _backward(
    task: int, operands: tuple[np.ndarray, ...], dx: np.ndarray, _: tuple[()], settings: tuple[int, int]
) -> None:
    y, dy = operands
    count, log = settings
    for i in run_of(task, count, y):
        sums = splat(0.0, LANES)
        for j in range(0, y.shape[1], LANES):
            part = load_within(dy, (i, j), LANES)
            sums += part if log else part * load_within(y, (i, j), LANES)
        shift = total(sums)
        for j in range(0, y.shape[1], LANES):
            value = load_within(y, (i, j), LANES)
            part = load_within(dy, (i, j), LANES)
            store_within(dx, (i, j), part - shift * exp(value) if log else value * (part - shift))


def forward(x: Array, *, log: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(x, batch)
    weights = floats(max(runs.width, BLOCK_ELEMENTS) + BLOCK_ROWS * LANES)
    scratch = Scratch._make((floats(BLOCK_ROWS), floats(BLOCK_ROWS), weights))
    y = runs.launch(_forward, runs.flat(x), runs.like(x), log, scratch=scratch)
    return [runs.whole(y)]


def backward(x: Array, y: Array, dy: Array, *, log: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(x, batch)
    return [runs.whole(runs.launch(_backward, (runs.flat(y), runs.flat(dy)), runs.like(x), log))]
