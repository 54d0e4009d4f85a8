"""The grouped product on a CPU: pack one panel of the right-hand side into cache, then stream rows past it."""

from collections.abc import Sequence
from math import ceil, prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.runtime.bridge import CORES, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import copy, fill, matmul, transpose
from sneppx_kernels.runtime.simd import load_within, splat, total
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["outer", "product", "unsupported"]

BLOCKS = (512, 256), (256, 128), (256, 64), (64, 64)
"""Shapes for the block of the result that one task computes."""

PANEL = 128, 64
"""The depth and width of the packed panel, which fills most of the L1 cache."""

FEW_ROWS = 12
"""For this few rows, time goes to reading `w`. It is then read in place, `STREAMS` of its rows at a time."""

STREAMS = 16

FEW_DOTS = 4
"""Likewise when `w` is transposed."""

_WIDE = 2 * LANES

Arrays = tuple[np.ndarray, ...]


@inlined
def rows_of(group: int, ends: np.ndarray, low: int, high: int) -> tuple[int, int]:
    """The rows of a group that lie in [low, high), whatever `ends` holds."""
    start = min(max(ends[group - 1] if group else 0, low), high)
    return start, min(max(ends[group], start), high)


@compiled
def _dots(y: np.ndarray, x: np.ndarray, w: np.ndarray) -> None:
    """`y = x @ w.T` with the lanes along the inner axis, which reads `w` in place, four distant rows at a time."""
    quarter, last = -(-len(w) // 4), len(w) - 1
    for j in range(quarter):
        rows = j, min(j + quarter, last), min(j + 2 * quarter, last), min(j + 3 * quarter, last)
        for i in range(len(y)):
            a = b = c = d = splat(0.0, _WIDE)
            for k in range(0, x.shape[1], _WIDE):
                part = load_within(x, (i, k), _WIDE)
                a += part * load_within(w, (rows[0], k), _WIDE)
                b += part * load_within(w, (rows[1], k), _WIDE)
                c += part * load_within(w, (rows[2], k), _WIDE)
                d += part * load_within(w, (rows[3], k), _WIDE)
            y[i, rows[0]], y[i, rows[1]], y[i, rows[2]], y[i, rows[3]] = total(a), total(b), total(c), total(d)


@compiled
def multiply(y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: bool, panel: np.ndarray) -> None:
    """`y = x @ w`, or `y = x @ w.T`."""
    inner, (depth, width) = x.shape[1], PANEL
    if inner == 0:
        fill(y, 0.0)
    if len(y) <= FEW_DOTS and transposed:
        _dots(y, x, w)
        return
    if len(y) <= FEW_ROWS and not transposed and y.shape[1] % LANES == 0:
        for k in range(0, inner, STREAMS):
            matmul(y, x[:, k:], w[k : k + STREAMS], k > 0)
        return
    for k in range(0, inner, depth):
        for j in range(0, y.shape[1], width):
            block = y[:, j : j + width]
            packed = panel[: inner - k, : block.shape[1]]
            if transposed:
                transpose(packed, w[j : j + width, k : k + depth])
            else:
                copy(packed, w[k:, j:])
            matmul(block, x[:, k:], packed, k > 0)


@inlined
def place(task: int, shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, slice, slice]:
    """A task's matrix, and its rows and columns there."""
    rest, j = divmod(task, -(-shape[1] // block[1]))
    matrix, i = divmod(rest, -(-shape[0] // block[0]))
    return (matrix, slice(i * block[0], min((i + 1) * block[0], shape[0])), slice(j * block[1], (j + 1) * block[1]))


@compiled
def _product(task: int, operands: Arrays, y: np.ndarray, panel: np.ndarray, settings: Any) -> None:
    (x, w, ends), (block, transposed) = operands, settings
    _, rows, columns = place(task, y.shape, block)
    stop = rows.start
    for group in range(len(ends)):
        start, stop = rows_of(group, ends, rows.start, rows.stop)
        if start < stop:
            matrix = w[group, columns, :] if transposed else w[group, :, columns]
            multiply(y[start:stop, columns], x[start:stop], matrix, transposed != 0, panel)
    fill(y[stop : rows.stop, columns], 0.0)


@compiled
def _outer(task: int, operands: Arrays, w: np.ndarray, panel: np.ndarray, block: tuple[int, int]) -> None:
    x, y, ends = operands
    group, rows, columns = place(task, w.shape[1:], block)
    start, stop = rows_of(group, ends, 0, len(x))
    multiply(w[group, rows, columns], x[start:stop, rows].T, y[start:stop, columns], False, panel)


def choose_blocks(matrices: int, rows: int, columns: int) -> tuple[int, tuple[int, int]]:
    """How many blocks a result has, and their shape: the largest that leaves every core a few."""
    for height, width in BLOCKS:
        count = ceil(rows / height) * ceil(columns / width)
        if matrices * count >= 4 * CORES:
            break
    return count, (height, width)


def product(x: Array, w: Array, ends: Array, *, transposed: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    (rows, inner), columns = x.shape[-2:], w.shape[-2 if transposed else -1]
    count, block = choose_blocks(prod(batch), rows, columns)
    y = launch(
        _product,
        batch=batch,
        tasks=count,
        cost=2 * (rows + 16 * min(rows, ends.shape[-1])) * inner * columns,
        operands=(x.astype(jnp.float32), w, ends),
        results=floats(rows, columns),
        scratch=floats(*PANEL),
        settings=(block, transposed),
    )
    return [y.astype(x.dtype)]


def outer(x: Array, y: Array, ends: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    (rows, inner), columns, groups = x.shape[-2:], y.shape[-1], ends.shape[-1]
    count, block = choose_blocks(prod(batch) * groups, inner, columns)
    w = launch(
        _outer,
        batch=batch,
        tasks=groups * count,
        cost=2 * (rows + 16 * groups) * inner * columns,
        operands=(x.astype(jnp.float32), y, ends),
        results=floats(groups, inner, columns),
        scratch=floats(*PANEL),
        settings=block,
    )
    return [w.astype(x.dtype)]
