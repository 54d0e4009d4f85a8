"""Window sums, their transpose and window maxima on a CPU: first over a few rows, and then along the line."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.convolution.cpu_bands import Axis
from sneppx_kernels.convolution.windows import Windows
from sneppx_kernels.rows.cpu import COST, run_of
from sneppx_kernels.runtime.bridge import floats, ints, launch, unsupported
from sneppx_kernels.runtime.indexed import item, reshaped
from sneppx_kernels.runtime.matrix import copy
from sneppx_kernels.runtime.partition import wanted_tasks
from sneppx_kernels.runtime.simd import Lanes, load, load_within, maximum, splat, store, store_within, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["spread", "unsupported", "window_maxima", "window_sums"]

STEP = 4 * LANES
"""Floats of a line that share one loop over the rows."""
PIXEL_STEP = 2 * LANES
"""Channels that share one loop over the pixels."""

Settings = tuple[int, Axis, Axis, float]
"""The number of tasks, the windows down and across, and a factor for the result."""


class Scratch(NamedTuple):
    line: np.ndarray  # The rows that one row of outputs reads, combined.
    rows: np.ndarray  # Their numbers.
    columns: np.ndarray  # For each output in a row, the pixels of the line that it reads.
    column_counts: np.ndarray


@inlined
def _list_pixels(pixels: np.ndarray, along: Axis, output: int, size: int) -> int:
    """Write which of `size` pixels an output reads along one axis, and return how many."""
    count = 0
    for tap in range(along.taps):
        pixel, remainder = divmod(output * along.stride + tap * along.dilation - along.pad, along.phases)
        if remainder == 0 and 0 <= pixel < size:
            pixels[count] = pixel
            count += 1
    return count


def _reduction(identity: float, combine: Callable[[Lanes, Lanes], Lanes]) -> Callable[..., None]:
    """The task, which takes a run of an image's output rows."""

    @inlined
    def combine_rows(x_lines: np.ndarray, count: int, factor: float, scratch: Scratch) -> None:
        for j in range(0, x_lines.shape[1], STEP):
            values = splat(identity, STEP)
            for k in range(count):
                values = combine(values, load_within(x_lines, (item(scratch.rows, (k,)), j), STEP))
            store(scratch.line, (j,), values * factor)

    @inlined
    def combine_pixels(y_line: np.ndarray, channels: int, scratch: Scratch) -> None:
        """A pixel's last vectors reach into the next pixels, which are written afterwards."""
        for column in range(len(scratch.columns)):
            count = item(scratch.column_counts, (column,))
            for c in range(0, channels, PIXEL_STEP):
                values = splat(identity, PIXEL_STEP)
                for k in range(count):
                    start = item(scratch.columns, (column, k)) * channels
                    values = combine(values, load(scratch.line, (start + c,), PIXEL_STEP))
                store_within(y_line, (column * channels + c,), values)

    @compiled
    def reduce_windows(task: int, x: np.ndarray, y: np.ndarray, scratch: Scratch, settings: Settings) -> None:
        tasks, down, across, factor = settings
        height, width, channels = x.shape
        x_lines = reshaped(x, (height, width * channels))
        y_lines = reshaped(y, (down.outputs, across.outputs * channels))
        for column in range(across.outputs):
            scratch.column_counts[column] = _list_pixels(scratch.columns[column], across, column, width)

        repeated = -1  # The image's row from which alone the last output row came, as in upsampling.
        for row in run_of(task, tasks, y):
            count = _list_pixels(scratch.rows, down, row, height)
            if count == 1 and scratch.rows[0] == repeated:
                copy(y_lines[row : row + 1], y_lines[row - 1 : row])
            else:
                combine_rows(x_lines, count, factor, scratch)
                combine_pixels(y_lines[row], channels, scratch)
            repeated = scratch.rows[0] if count == 1 else -1

    return reduce_windows


@inlined
def _sum(x: Lanes, y: Lanes) -> Lanes:
    return x + y


@inlined
def _maximum_or_nan(x: Lanes, y: Lanes) -> Lanes:
    return where(x == x, maximum(x, y), x)


# Only with -0 as the start is the sum of one term that very term.
_TASKS = {"sums": _reduction(-0.0, _sum), "maxima": _reduction(-math.inf, _maximum_or_nan)}


def _launch(
    kind: str, x: Array, windows: Windows, batch: tuple[int, ...], factor: float = 1.0, transposed: bool = False
) -> Array:
    _, width, channels = x.shape[-3:]
    down, across = (Axis.of(window, transposed) for window in windows)
    result = ShapeDtypeStruct((down.outputs, across.outputs, channels), x.dtype)
    if 0 in (x.size, result.size):
        return jnp.zeros(batch + result.shape, x.dtype)
    cost = COST // 2 * math.prod(window.size for window in windows) * channels
    tasks = min(wanted_tasks(cost, math.prod(batch)), down.outputs)
    buffers = floats(width * channels + STEP), ints(down.taps), ints(across.outputs, across.taps), ints(across.outputs)
    return launch(
        _TASKS[kind],
        variant=kind,
        batch=batch,
        tasks=tasks,
        cost=cost,
        operands=x,
        results=result,
        scratch=Scratch._make(buffers),
        settings=(tasks, down, across, float(factor)),
    )


def window_sums(x: Array, *, windows: Windows, factor: float, batch: tuple[int, ...]) -> Sequence[Array]:
    return [_launch("sums", x, windows, batch, factor)]


def spread(y: Array, *, windows: Windows, factor: float, batch: tuple[int, ...]) -> Sequence[Array]:
    return [_launch("sums", y, windows, batch, factor, transposed=True)]


def window_maxima(x: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    return [_launch("maxima", x, windows, batch)]
