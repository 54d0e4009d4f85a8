"""Max pooling on a CPU: a task for each run of rows of an image, and a vector of channels at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.convolution.cpu_bands import Axis
from sneppx_kernels.convolution.windows import Windows
from sneppx_kernels.rows.cpu import run_of
from sneppx_kernels.runtime.bridge import Arrays, Tree, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.partition import wanted_tasks
from sneppx_kernels.runtime.simd import Lanes, load_within, splat, store_within, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "tangent", "unsupported"]

Position = tuple[int, int, int]
Settings = tuple[int, Axis, Axis]
State = tuple[Lanes, Lanes]
"""For a vector of channels in one window: a value, and the number of the winning tap."""


@inlined
def _inside(along: Axis, window: int, low: int, high: int) -> tuple[int, range]:
    """The pixel under a window's first tap, and the taps whose pixels lie in [low, high)."""
    origin = window * along.stride - along.pad
    if origin >= low and origin + along.reach <= high:
        return origin, range(along.taps)
    first = max(0, -((origin - low) // along.dilation))
    stop = min(along.taps, -((origin - high) // along.dilation))
    return origin, range(first, stop)


def _sweep(begin: Callable[..., State], visit: Callable[..., State], end: Callable[..., None]) -> Callable[..., None]:
    """A task that folds `visit` over the taps of every window, for each vector of channels."""

    @inlined
    def sweep(image: np.ndarray, pooled: Arrays, lines: range, seen: range, down: Axis, across: Axis) -> None:
        """Takes these rows of windows, and of their taps only those in the rows `seen`."""
        for y in lines:
            top, rows = _inside(down, y, seen.start, seen.stop)
            if rows.start >= rows.stop and len(seen) < len(image):
                continue
            for x in range(across.outputs):
                left, columns = _inside(across, x, 0, image.shape[1])
                for c in range(0, image.shape[2], LANES):
                    state = begin(pooled, (y, x, c), float(rows.start * across.taps + columns.start))
                    for i in rows:
                        for j in columns:
                            pixel = top + i * down.dilation, left + j * across.dilation, c
                            state = visit(state, image, pixel, float(i * across.taps + j))
                    end(pooled, (y, x, c), state)

    return sweep


@inlined
def _lowest(pooled: Arrays, at: Position, first_tap: float) -> State:
    return splat(-math.inf, LANES), splat(first_tap, LANES)


@inlined
def _compete(state: State, x: np.ndarray, pixel: Position, tap: float) -> State:
    best, winner = state
    value = load_within(x, pixel, LANES)
    is_number = best == best
    stays = value <= best
    new_best = where(is_number, where(stays, best, value), best)
    new_winner = where(is_number, where(stays, winner, tap), winner)
    return new_best, new_winner


@inlined
def _store_both(pooled: Arrays, at: Position, state: State) -> None:
    store_within(pooled[0], at, state[0])
    store_within(pooled[1], at, state[1])


@inlined
def _load_winner(pooled: Arrays, at: Position, _: float) -> State:
    return splat(0.0, LANES), load_within(pooled[1], at, LANES)


@inlined
def _pick(state: State, dx: np.ndarray, pixel: Position, tap: float) -> State:
    picked, winner = state
    return where(winner == tap, load_within(dx, pixel, LANES), picked), winner


@inlined
def _store_value(pooled: Arrays, at: Position, state: State) -> None:
    store_within(pooled[0], at, state[0])


@inlined
def _load_both(pooled: Arrays, at: Position, _: float) -> State:
    return load_within(pooled[0], at, LANES), load_within(pooled[1], at, LANES)


@inlined
def _scatter(state: State, dx: np.ndarray, pixel: Position, tap: float) -> State:
    dy, winner = state
    store_within(dx, pixel, load_within(dx, pixel, LANES) + where(winner == tap, dy, 0.0))
    return state


@inlined
def _store_nothing(pooled: Arrays, at: Position, state: State) -> None:
    pass


_maxima = _sweep(_lowest, _compete, _store_both)
_picked = _sweep(_load_winner, _pick, _store_value)
_scattered = _sweep(_load_both, _scatter, _store_nothing)


@compiled
def _forward(task: int, x: np.ndarray, results: Arrays, _: tuple[()], settings: Settings) -> None:
    tasks, down, across = settings
    _maxima(x, results, run_of(task, tasks, results[0]), range(len(x)), down, across)


@compiled
def _tangent(task: int, operands: Arrays, dy: np.ndarray, _: tuple[()], settings: Settings) -> None:
    dx, taps = operands
    tasks, down, across = settings
    _picked(dx, (dy, taps), run_of(task, tasks, dy), range(len(dx)), down, across)


@compiled
def _backward(task: int, operands: Arrays, dx: np.ndarray, _: tuple[()], settings: Settings) -> None:
    """Windows may overlap, so a task takes rows of the image and not of the windows."""
    tasks, down, across = settings
    own_rows = run_of(task, tasks, dx)
    for row in own_rows:
        fill(dx[row], 0.0)
    _scattered(dx, operands, range(down.outputs), own_rows, down, across)


def _launch(
    task: Callable[..., None], operands: Tree, results: Tree, channels: int, windows: Windows, batch: tuple[int, ...]
) -> Tree:
    cost = 20 * math.prod(window.count * window.taps for window in windows) * max(channels, LANES)
    tasks = max(1, min(wanted_tasks(cost, math.prod(batch)), windows[0].count))
    settings = tasks, *(Axis.of(window, transposed=False) for window in windows)
    return launch(task, batch=batch, tasks=tasks, cost=cost, operands=operands, results=results, settings=settings)


def forward(x: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    shape = windows[0].count, windows[1].count, x.shape[-1]
    return _launch(_forward, x, (ShapeDtypeStruct(shape, x.dtype), floats(*shape)), x.shape[-1], windows, batch)


def tangent(x: Array, y: Array, taps: Array, dx: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    return [_launch(_tangent, (dx, taps), ShapeDtypeStruct(y.shape[-3:], y.dtype), x.shape[-1], windows, batch)]


def backward(
    x: Array, y: Array, taps: Array, dy: Array, *, windows: Windows, batch: tuple[int, ...]
) -> Sequence[Array]:
    return [_launch(_backward, (dy, taps), floats(*x.shape[-3:]), x.shape[-1], windows, batch).astype(x.dtype)]
