"""The grouped product on a CPU: pack one panel of the right-hand side into cache, then stream rows past it."""

from collections.abc import Sequence
from math import ceil

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.runtime.bridge import floats, launch, unsupported
from sneppx_kernels.runtime.matrix import copy, fill, matmul, transpose
from sneppx_kernels.runtime.target import compiled, inlined

__all__ = ["outer", "product", "unsupported"]

ROWS, COLUMNS = 512, 256
"""The block of the result that one task computes."""

DEPTH, WIDTH = 256, 64
"""The packed panel."""

Arrays = tuple[np.ndarray, ...]


@inlined
def _rows_of(group: int, ends: np.ndarray, low: int, high: int) -> tuple[int, int]:
    """The rows of a group that lie in [low, high), whatever `ends` holds."""
    start = min(max(ends[group - 1] if group else 0, low), high)
    return start, min(max(ends[group], start), high)


@compiled
def _multiply(y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: bool, panel: np.ndarray) -> None:
    """`y = x @ w`, or `y = x @ w.T`."""
    inner = x.shape[1]
    if inner == 0:
        fill(y, 0.0)
    for k in range(0, inner, DEPTH):
        depth = min(DEPTH, inner - k)
        for j in range(0, y.shape[1], WIDTH):
            block = y[:, j : j + WIDTH]
            packed = panel[:depth, : block.shape[1]]
            if transposed:
                transpose(packed, w[j : j + WIDTH, k : k + depth])
            else:
                copy(packed, w[k:, j:])
            matmul(block, x[:, k:], packed, k > 0)


@compiled
def _product(task: int, operands: Arrays, y: np.ndarray, panel: np.ndarray, transposed: int) -> None:
    x, w, ends = operands
    i, j = divmod(task, -(-y.shape[1] // COLUMNS))
    low, high = i * ROWS, min((i + 1) * ROWS, len(y))
    columns = slice(j * COLUMNS, (j + 1) * COLUMNS)
    stop = low
    for group in range(len(ends)):
        start, stop = _rows_of(group, ends, low, high)
        if start < stop:
            matrix = w[group, columns, :] if transposed else w[group, :, columns]
            _multiply(y[start:stop, columns], x[start:stop], matrix, transposed != 0, panel)
    fill(y[stop:high, columns], 0.0)


@compiled
def _outer(task: int, operands: Arrays, w: np.ndarray, panel: np.ndarray, _: tuple[()]) -> None:
    x, y, ends = operands
    rest, j = divmod(task, -(-w.shape[2] // COLUMNS))
    group, i = divmod(rest, -(-w.shape[1] // ROWS))
    rows, columns = slice(i * ROWS, (i + 1) * ROWS), slice(j * COLUMNS, (j + 1) * COLUMNS)
    start, stop = _rows_of(group, ends, 0, len(x))
    _multiply(w[group, rows, columns], x[start:stop, rows].T, y[start:stop, columns], False, panel)


def product(x: Array, w: Array, ends: Array, *, transposed: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    (rows, inner), columns = x.shape[-2:], w.shape[-2 if transposed else -1]
    y = launch(
        _product,
        batch=batch,
        tasks=ceil(rows / ROWS) * ceil(columns / COLUMNS),
        cost=2 * (rows + 16 * min(rows, ends.shape[-1])) * inner * columns,
        operands=(x.astype(jnp.float32), w, ends),
        results=floats(rows, columns),
        scratch=floats(DEPTH, WIDTH),
        settings=transposed,
    )
    return [y.astype(x.dtype)]


def outer(x: Array, y: Array, ends: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    (rows, inner), columns, groups = x.shape[-2:], y.shape[-1], ends.shape[-1]
    w = launch(
        _outer,
        batch=batch,
        tasks=groups * ceil(inner / ROWS) * ceil(columns / COLUMNS),
        cost=2 * (rows + 16 * groups) * inner * columns,
        operands=(x.astype(jnp.float32), y, ends),
        results=floats(groups, inner, columns),
        scratch=floats(DEPTH, WIDTH),
    )
    return [w.astype(x.dtype)]
