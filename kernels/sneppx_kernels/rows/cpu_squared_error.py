"""The mean squared error on a CPU, in one pass that stores no differences."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from sneppx_kernels.rows.cpu import COST, MAX_WIDTH, run_of
from sneppx_kernels.runtime.bridge import floats, launch, unsupported
from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.partition import sum_parts, wanted_tasks
from sneppx_kernels.runtime.simd import load_within, splat, total
from sneppx_kernels.runtime.target import LANES, compiled

__all__ = ["forward", "unsupported"]

STEP = 4 * LANES
"""Enough separate sums to hide the latency of adding to one."""


@compiled
def _forward(task: int, operands: tuple[np.ndarray, ...], parts: np.ndarray, _: tuple[()], __: tuple[()]) -> None:
    """A task's part of the mean. Where the squares overflow, it takes them again in float64."""
    size = len(operands[0])
    run = run_of(task, len(parts), operands[0])
    pred = operands[0][run.start : run.stop]
    target = operands[1][run.start : run.stop]
    sums = splat(0.0, STEP)
    for j in range(0, len(pred), STEP):
        errors = load_within(pred, (j,), STEP) - load_within(target, (j,), STEP)
        sums += errors * errors
    squares = np.float64(total(sums))
    if squares == np.inf:
        squares = np.float64(0)
        for j in range(len(pred)):
            error = np.float64(item(pred, (j,))) - np.float64(item(target, (j,)))
            squares += error * error
    parts[task] = squares / size


def forward(pred: Array, target: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    rank = len(batch)
    size = math.prod(pred.shape[rank:])
    cost = COST * size // 2
    tasks = max(wanted_tasks(cost, math.prod(batch)), math.ceil(size / MAX_WIDTH))
    operands = tuple(x.reshape(*x.shape[:rank], size) for x in (pred, target))
    parts = launch(_forward, batch=batch, tasks=tasks, cost=cost, operands=operands, results=floats(tasks))
    return [sum_parts(parts, rank)]
