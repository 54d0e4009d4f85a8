"""Bands: boxes of windows whose pixels a task copies, with their padding, into its scratch.

A band is a few whole images, a few whole rows of one, or a part of one row. Once it is copied, tap `t` of window `p`
lies at `windows[p] + taps[t]`, for two small tables of offsets. They stand for an `im2col` matrix that is never built,
and swapping them transposes it.
"""

from math import ceil, prod
from typing import NamedTuple

import numpy as np

from sneppx_kernels.convolution.windows import Window
from sneppx_kernels.runtime.indexed import reshaped
from sneppx_kernels.runtime.partition import even_size
from sneppx_kernels.runtime.simd import load_within, splat, store
from sneppx_kernels.runtime.target import LANES, compiled, inlined

Triple = tuple[int, int, int]
"""A number of images, of rows and of columns."""


class Axis(NamedTuple):
    """Tap `i` of output `y` reads pixel `(y * stride + i * dilation - pad) / phases`, if that is a whole number.

    A convolution has one phase. Its transpose has a stride of 1, and a *window* for every `phases` outputs.
    """

    outputs: int
    taps: int
    stride: int
    dilation: int
    pad: int
    phases: int
    origin: int  # The first pixel under the first window.
    reach: int  # Pixels under one window.

    @classmethod
    def of(cls, window: Window, transposed: bool) -> "Axis":
        reach = window.pixels_under(1)
        if not transposed:
            return cls(window.count, window.taps, window.stride, window.dilation, window.pad, 1, -window.pad, reach)
        first = ceil((window.pad - reach + 1) / window.stride)
        last = ceil(window.pad / window.stride)
        return cls(window.size, window.taps, 1, -window.dilation, -window.pad, window.stride, first, last - first + 1)

    @property
    def windows(self) -> int:
        return ceil(self.outputs / self.phases)


class Bands(NamedTuple):
    down: Axis
    across: Axis
    windows: Triple  # In all.
    box: Triple  # Windows in one band.
    height: int  # Pixels under one band.
    width: int
    total: int

    @classmethod
    def of(cls, images: int, down: Axis, across: Axis, most_windows: int) -> "Bands":
        windows = images, down.windows, across.windows
        columns = even_size(across.windows, most_windows)
        rows = even_size(down.windows, max(1, most_windows // across.windows))
        box = even_size(images, max(1, most_windows // (down.windows * across.windows))), rows, columns
        height = (rows - 1) * down.stride + down.reach
        width = (columns - 1) * across.stride + across.reach
        total = prod(ceil(count / size) for count, size in zip(windows, box, strict=True))
        return cls(down, across, windows, box, height, width, total)

    def staged_floats(self, channels: int) -> int:
        """A vector may be written or read from any pixel on."""
        return self.box[0] * self.height * self.width * channels + LANES


class Band(NamedTuple):
    """A band's windows, which follow each other in row-major order."""

    corner: Triple
    counts: Triple
    start: int
    stop: int


@inlined
def locate(number: int, bands: Bands) -> Band:
    images, rows, columns = bands.windows
    box = bands.box
    rest, across = divmod(number, -(-columns // box[2]))
    group, down = divmod(rest, -(-rows // box[1]))
    image = group * box[0]
    row = down * box[1]
    column = across * box[2]
    counts = min(box[0], images - image), min(box[1], rows - row), min(box[2], columns - column)
    start = (image * rows + row) * columns + column
    return Band((image, row, column), counts, start, start + counts[0] * counts[1] * counts[2])


@compiled
def tabulate(table: np.ndarray, counts: Triple, steps: Triple) -> None:
    n = 0
    for i in range(counts[0]):
        for j in range(counts[1]):
            for k in range(counts[2]):
                table[n] = i * steps[0] + j * steps[1] + k * steps[2]
                n += 1


@inlined
def tabulate_windows(table: np.ndarray, channels: int, bands: Bands) -> None:
    """Where each window starts in a staged band."""
    line = bands.width * channels
    tabulate(table, bands.box, (bands.height * line, bands.down.stride * line, bands.across.stride * channels))


@inlined
def _clear(staged: np.ndarray, start: int, stop: int) -> None:
    for j in range(start, stop, LANES):
        store(staged, (j,), splat(0.0, LANES))


@compiled
def stage(staged: np.ndarray, x: np.ndarray, band: Band, bands: Bands) -> None:
    """Copy the pixels under a band in float32, with zeros for padding. `x` may be a range of the channels.

    Each store is of a whole vector, and the next one overwrites what that has too many.
    """
    _, height, width, channels = x.shape
    first_image, first_row, first_column = band.corner
    top = first_row * bands.down.stride + bands.down.origin
    left = first_column * bands.across.stride + bands.across.origin
    start = max(left, 0)
    stop = min(left + bands.width, width)
    line = bands.width * channels
    written = 0
    for image in range(band.counts[0]):
        for row in range(max(top, 0), min(top + bands.height, height) if start < stop else 0):
            runs = x[first_image + image, row, start:stop]
            if runs.strides[0] == channels * x.itemsize:
                runs = reshaped(runs, (1, runs.size))
            place = (image * bands.height + row - top) * line + (start - left) * channels
            _clear(staged, written, place)
            for run in range(len(runs)):
                for j in range(0, runs.shape[1], LANES):
                    store(staged, (place + j,), load_within(runs, (run, j), LANES))
                place += runs.shape[1]
            written = place
    _clear(staged, written, band.counts[0] * bands.height * line)
