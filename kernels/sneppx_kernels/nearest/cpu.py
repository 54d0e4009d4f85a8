"""The nearest keys on a CPU: a task puts its queries in the lanes, and keeps their best scores as keys stream by."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from jax import Array

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import Arrays, floats, ints, launch
from sneppx_kernels.runtime.matrix import PANEL, fill, matmul, transpose
from sneppx_kernels.runtime.simd import load, splat, store, where
from sneppx_kernels.runtime.target import compiled, inlined

KEYS = 48
"""Keys whose scores exist at once, in the L1 cache."""


def unsupported(dtype: np.dtype) -> str | None:
    return bridge.unsupported(dtype, ("float32",))


@inlined
def _any_present(bias: np.ndarray) -> bool:
    count = 0
    for i in range(len(bias)):
        count += bias[i] > -np.inf
    return count > 0


@inlined
def _minus_distances(scores: np.ndarray, keys: np.ndarray, panel: np.ndarray) -> None:
    for k in range(len(scores)):
        total = splat(0.0, PANEL)
        for j in range(len(panel)):
            difference = load(panel, (j, 0), PANEL) - keys[k, j]
            total -= difference * difference
        store(scores, (k, 0), total)


@compiled
def _best(task: int, operands: Arrays, slots: np.ndarray, scratch: Arrays, _: tuple[()]) -> None:
    queries, keys, bias, first, subtract = operands
    panel, scores, lanes = scratch
    start = task * PANEL
    earliest = len(keys)
    rows = queries[start : start + PANEL]
    transpose(panel, rows)
    fill(scores, 0.0)
    fill(lanes, 0.0)
    for j in range(len(rows)):
        lanes[0, j] = first[start + j]
        earliest = min(earliest, max(first[start + j], 0))

    allowed = load(lanes, (0, 0), PANEL)
    top = splat(-np.inf, PANEL)
    slot = splat(-1.0, PANEL)
    for i in range(earliest, len(keys), KEYS):
        if _any_present(bias[i : i + KEYS]):
            block = scores[: len(keys) - i, : len(rows)]
            if subtract[0]:
                _minus_distances(scores[: len(block)], keys[i:], panel)
            else:
                matmul(block, keys[i:], panel, False)
            for k in range(len(block)):
                score = load(scores, (k, 0), PANEL) + bias[i + k]
                number = splat(np.float32(i + k), PANEL)
                better = (score > top) & (allowed <= number)
                top = where(better, score, top)
                slot = where(better, number, slot)

    store(lanes, (0, 0), slot)
    for j in range(len(rows)):
        slots[start + j] = np.int32(lanes[0, j])


def best(
    queries: Array, keys: Array, bias: Array, first: Array, subtract: Array, *, batch: tuple[int, ...]
) -> Sequence[Array]:
    rows, dim = queries.shape[-2:]
    slots = keys.shape[-2]
    return [
        launch(
            _best,
            batch=batch,
            tasks=ceil(rows / PANEL),
            cost=2 * rows * slots * (dim + 8),
            operands=(queries, keys, bias, first, subtract),
            results=ints(rows),
            scratch=(floats(dim, PANEL), floats(KEYS, PANEL), floats(1, PANEL)),
        )
    ]
