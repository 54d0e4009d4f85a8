"""The cross entropy of each row on a CPU, without storing the probabilities."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from sneppx_kernels.rows.cpu import Runs, largest_in, run_of, uncovered
from sneppx_kernels.runtime.bridge import Arrays, floats, unsupported
from sneppx_kernels.runtime.indexed import item, within
from sneppx_kernels.runtime.simd import exp, load_padded, load_within, splat, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled

__all__ = ["backward", "forward", "uncovered", "unsupported"]


@compiled
def _forward(task: int, operands: Arrays, results: Arrays, _: tuple[()], settings: tuple[int]) -> None:
    logits, labels = operands
    losses, tops, sums = results
    (count,) = settings
    for i in run_of(task, count, logits):
        top = largest_in(logits, i)
        weights = splat(0.0, LANES)
        for j in range(0, logits.shape[1], LANES):
            weights += exp(load_padded(logits, (i, j), -np.inf, LANES) - top)
        tops[i] = top
        sums[i] = total(weights)
        label = item(labels, (i,))
        chosen = item(logits, (i, label)) if within(label, logits.shape[1]) else 0.0
        losses[i] = np.log(sums[i]) - (chosen - top)


@compiled
def _backward(task: int, operands: Arrays, dlogits: np.ndarray, _: tuple[()], settings: tuple[int]) -> None:
    logits, labels, tops, sums, dlosses = operands
    (count,) = settings
    for i in run_of(task, count, logits):
        top = tops[i]
        factor = dlosses[i] / sums[i]
        for j in range(0, logits.shape[1], LANES):
            store_within(dlogits, (i, j), factor * exp(load_within(logits, (i, j), LANES) - top))
        label = item(labels, (i,))
        if within(label, logits.shape[1]):
            store_within(dlogits, (i, label), factor * exp(load_within(logits, (i, label), 1) - top) - dlosses[i])


def forward(logits: Array, labels: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(logits, batch)
    results = runs.launch(_forward, (runs.flat(logits), runs.flat(labels)), (floats(runs.rows),) * 3)
    return list(map(runs.whole, results))


def backward(
    logits: Array, labels: Array, losses: Array, tops: Array, sums: Array, dlosses: Array, *, batch: tuple[int, ...]
) -> Sequence[Array]:
    runs = Runs(logits, batch)
    by_row = tuple(map(runs.flat, (logits, labels, tops, sums, dlosses)))
    return [runs.whole(runs.launch(_backward, by_row, runs.like(logits)))]
