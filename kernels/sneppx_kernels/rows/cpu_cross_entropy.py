"""Cross entropy on a CPU, without storing the probabilities. Masked rows are never read."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.rows.cpu import Runs, largest_in, run_of, uncovered
from sneppx_kernels.runtime.bridge import floats, unsupported
from sneppx_kernels.runtime.indexed import item, within
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import exp, load_padded, load_within, splat, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled

__all__ = ["backward", "forward", "uncovered", "unsupported"]


@compiled
def _forward(task: int, operands: Any, results: Any, _: tuple[()], settings: tuple[int]) -> None:
    (logits, labels, mask), (parts, tops, sums) = operands, results
    loss, counted = 0.0, 0
    for i in run_of(task, settings[0], logits):
        tops[i] = sums[i] = 0
        if mask[i]:
            top, weights, label = largest_in(logits, i), splat(0.0, LANES), item(labels, (i,))
            for j in range(0, logits.shape[1], LANES):
                weights += exp(load_padded(logits, (i, j), -np.inf, LANES) - top)
            tops[i], sums[i] = top, total(weights)
            loss += np.log(sums[i]) - (item(logits, (i, label)) - top) if within(label, logits.shape[1]) else np.nan
            counted += 1
    parts[task, 0], parts[task, 1] = loss, counted


@compiled
def _backward(task: int, operands: Any, dlogits: np.ndarray, _: tuple[()], settings: tuple[int]) -> None:
    logits, labels, mask, tops, sums, share = operands
    for i in run_of(task, settings[0], logits):
        label = item(labels, (i,))
        if mask[i] and within(label, logits.shape[1]):
            top, factor = tops[i], share[()] / sums[i]
            for j in range(0, logits.shape[1], LANES):
                store_within(dlogits, (i, j), factor * exp(load_within(logits, (i, j), LANES) - top))
            store_within(dlogits, (i, label), factor * exp(load_within(logits, (i, label), 1) - top) - share[()])
        else:
            fill(dlogits[i : i + 1], np.nan if mask[i] else 0.0)


def forward(*operands: Array, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(operands[0], batch)
    results = floats(runs.count, 2), floats(runs.rows), floats(runs.rows)
    parts, *statistics = runs.launch(_forward, tuple(map(runs.flat, operands)), results)
    loss, counted = jnp.unstack(runs.total(parts), axis=-1)
    count = jnp.maximum(counted, 1)
    return [loss / count, count, *map(runs.whole, statistics)]


def backward(*operands: Array, batch: tuple[int, ...]) -> Sequence[Array]:
    logits, labels, mask, _, count, tops, sums, dloss = operands
    runs = Runs(logits, batch)
    by_row = map(runs.flat, (logits, labels, mask, tops, sums))
    return [runs.whole(runs.launch(_backward, (*by_row, dloss / count), runs.like(logits)))]
