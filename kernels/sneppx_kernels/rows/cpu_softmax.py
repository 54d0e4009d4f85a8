"""Softmax and its logarithm on a CPU."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from sneppx_kernels.rows.cpu import Runs, largest_in, run_of, uncovered
from sneppx_kernels.runtime.bridge import floats, unsupported
from sneppx_kernels.runtime.matrix import padded
from sneppx_kernels.runtime.simd import exp, load, load_padded, load_within, splat, store, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled

__all__ = ["backward", "forward", "uncovered", "unsupported"]


@compiled
def _forward(task: int, x: np.ndarray, y: np.ndarray, weights: np.ndarray, settings: tuple[int, int]) -> None:
    count, log = settings
    for i in run_of(task, count, x):
        top = largest_in(x, i)
        sums = splat(0.0, LANES)
        for j in range(0, x.shape[1], LANES):
            weight = exp(load_padded(x, (i, j), -np.inf, LANES) - top)
            store(weights, (j,), weight)
            sums += weight
        if log:
            shift = np.log(total(sums))
            for j in range(0, x.shape[1], LANES):
                store_within(y, (i, j), load_within(x, (i, j), LANES) - top - shift)
        else:
            factor = np.float32(1) / total(sums)
            for j in range(0, x.shape[1], LANES):
                store_within(y, (i, j), factor * load(weights, (j,), LANES))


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
    y = runs.launch(_forward, runs.flat(x), runs.like(x), log, scratch=floats(padded(runs.width)))
    return [runs.whole(y)]


def backward(x: Array, y: Array, dy: Array, *, log: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(x, batch)
    return [runs.whole(runs.launch(_backward, (runs.flat(y), runs.flat(dy)), runs.like(x), log))]
