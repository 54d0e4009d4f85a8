"""Layer norm and RMS norm on a CPU. The backward pass finds a row's statistics again, which is cheaper than a store."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.rows.cpu import Runs, run_of, uncovered
from sneppx_kernels.runtime.bridge import floats, unsupported
from sneppx_kernels.runtime.matrix import copy, fill, padded
from sneppx_kernels.runtime.simd import load, load_padded, load_within, splat, store, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "uncovered", "unsupported"]

Settings = tuple[int, int, float]
GAIN, BIAS = range(2)


@inlined
def _statistics(x: np.ndarray, i: int, centered: int, epsilon: float) -> tuple[np.float32, np.float32]:
    """What to take from a row, and what then to multiply it by."""
    width, sums, squares = np.float32(x.shape[1]), splat(0.0, LANES), splat(0.0, LANES)
    mean = np.float32(0)
    if centered:
        for j in range(0, x.shape[1], LANES):
            sums += load_within(x, (i, j), LANES)
        mean = total(sums) / width
    for j in range(0, x.shape[1], LANES):
        offset = load_padded(x, (i, j), mean, LANES) - mean
        squares += offset * offset
    return mean, np.float32(1) / np.sqrt(total(squares) / width + np.float32(epsilon))


@compiled
def _forward(task: int, operands: Any, y: np.ndarray, _: tuple[()], settings: Settings) -> None:
    (x, gain, bias), (count, centered, epsilon) = operands, settings
    for i in run_of(task, count, x):
        mean, factor = _statistics(x, i, centered, epsilon)
        for j in range(0, x.shape[1], LANES):
            unit = (load_within(x, (i, j), LANES) - mean) * factor
            store_within(y, (i, j), unit * load_within(gain, (j,), LANES) + load_within(bias, (j,), LANES))


@compiled
def _backward(task: int, operands: Any, results: Any, sums: np.ndarray, settings: Settings) -> None:
    """dx = factor * (dunit - mean(dunit) - unit * mean(dunit * unit)), without the second term for RMS norm."""
    (x, gain, dy), (dx, parts), (count, centered, epsilon) = operands, results, settings
    width = np.float32(x.shape[1])
    fill(sums, 0.0)
    for i in run_of(task, count, x):
        mean, factor = _statistics(x, i, centered, epsilon)
        along = across = splat(0.0, LANES)
        for j in range(0, x.shape[1], LANES):
            unit, part = (load_padded(x, (i, j), mean, LANES) - mean) * factor, load_within(dy, (i, j), LANES)
            store(sums, (GAIN, j), load(sums, (GAIN, j), LANES) + part * unit)
            store(sums, (BIAS, j), load(sums, (BIAS, j), LANES) + part)
            dunit = part * load_within(gain, (j,), LANES)
            along += dunit * unit
            across += dunit
        slope, shift = total(along) / width, total(across) / width if centered else np.float32(0)
        for j in range(0, x.shape[1], LANES):
            unit = (load_within(x, (i, j), LANES) - mean) * factor
            dunit = load_within(dy, (i, j), LANES) * load_within(gain, (j,), LANES)
            store_within(dx, (i, j), factor * (dunit - shift - slope * unit))
    copy(parts[task], sums)


def forward(
    x: Array, gain: Array, bias: Array, *, centered: bool, epsilon: float, batch: tuple[int, ...]
) -> Sequence[Array]:
    runs = Runs(x, batch)
    return [runs.whole(runs.launch(_forward, (runs.flat(x), gain, bias), runs.like(x), centered, float(epsilon)))]


def backward(
    x: Array, gain: Array, bias: Array, y: Array, dy: Array, *, centered: bool, epsilon: float, batch: tuple[int, ...]
) -> Sequence[Array]:
    runs = Runs(x, batch)
    operands, results = (runs.flat(x), gain, runs.flat(dy)), (runs.like(x), floats(runs.count, 2, runs.width))
    dx, parts = runs.launch(
        _backward, operands, results, centered, float(epsilon), scratch=floats(2, padded(runs.width))
    )
    return [runs.whole(dx), *jnp.unstack(runs.total(parts), axis=-2)]
