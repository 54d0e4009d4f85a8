"""Cross entropy on a CPU, without storing the probabilities. Masked rows are never read."""

from collections.abc import Sequence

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
def _forward(
    task: int, operands: tuple[np.ndarray, ...], results: tuple[np.ndarray, ...], _: tuple[()], settings: tuple[int]
) -> None:
    logits, labels, mask = operands
    parts, tops, sums = results
    (count,) = settings
    loss = 0.0
    counted = 0
    for i in run_of(task, count, logits):
        tops[i] = sums[i] = 0
        if mask[i]:
            top = largest_in(logits, i)
            weights = splat(0.0, LANES)
            label = item(labels, (i,))
            for j in range(0, logits.shape[1], LANES):
                weights += exp(load_padded(logits, (i, j), -np.inf, LANES) - top)
            tops[i] = top
            sums[i] = total(weights)
            if within(label, logits.shape[1]):
                loss += np.log(sums[i]) - (item(logits, (i, label)) - top)
            else:
                loss = np.nan
            counted += 1
    parts[task, 0] = loss
    parts[task, 1] = counted


@compiled
def _backward(
    task: int, operands: tuple[np.ndarray, ...], dlogits: np.ndarray, _: tuple[()], settings: tuple[int]
) -> None:
    logits, labels, mask, tops, sums, row_weight = operands
    (count,) = settings
    for i in run_of(task, count, logits):
        label = item(labels, (i,))
        if mask[i] and within(label, logits.shape[1]):
            top = tops[i]
            factor = row_weight[()] / sums[i]
            for j in range(0, logits.shape[1], LANES):
                store_within(dlogits, (i, j), factor * exp(load_within(logits, (i, j), LANES) - top))
            store_within(dlogits, (i, label), factor * exp(load_within(logits, (i, label), 1) - top) - row_weight[()])
        else:
            fill(dlogits[i : i + 1], np.nan if mask[i] else 0.0)


def forward(logits: Array, labels: Array, mask: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    runs = Runs(logits, batch)
    results = floats(runs.count, 2), floats(runs.rows), floats(runs.rows)
    parts, *statistics = runs.launch(_forward, (runs.flat(logits), runs.flat(labels), runs.flat(mask)), results)
    loss, counted = jnp.unstack(runs.total(parts), axis=-1)
    count = jnp.maximum(counted, 1)
    return [loss / count, count, *map(runs.whole, statistics)]


def backward(
    logits: Array,
    labels: Array,
    mask: Array,
    loss: Array,
    count: Array,
    tops: Array,
    sums: Array,
    dloss: Array,
    *,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    runs = Runs(logits, batch)
    by_row = map(runs.flat, (logits, labels, mask, tops, sums))
    return [runs.whole(runs.launch(_backward, (*by_row, dloss / count), runs.like(logits)))]
