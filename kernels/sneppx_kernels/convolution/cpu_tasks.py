"""The convolution and its filters' gradient, band by band, as products with an `im2col` matrix that is never built.

A band is a few whole images or a few rows of one. Once it is copied with its padding, tap `t` of pixel `p` lies at
`pixels[p] + taps[t]`, for two small tables of offsets. Swapping the tables transposes the matrix.
"""

from typing import NamedTuple

import numpy as np

from sneppx_kernels.convolution.windows import Window
from sneppx_kernels.runtime.indexed import reshaped
from sneppx_kernels.runtime.matrix import PANEL, Gathered, gathered_matmul
from sneppx_kernels.runtime.simd import load_within, splat, store_within
from sneppx_kernels.runtime.target import LANES, compiled, inlined

Arrays = tuple[np.ndarray, ...]


class Axis(NamedTuple):
    windows: int
    taps: int
    stride: int
    dilation: int
    pad: int


def axis(window: Window) -> Axis:
    return Axis(window.count, window.taps, window.stride, window.dilation, window.pad)


class Bands(NamedTuple):
    down: Axis
    across: Axis
    channels: int
    images: int  # In one band, as are the next three.
    rows: int  # Of the output.
    height: int  # Of the padded input.
    width: int
    total: int


@compiled
def _tabulate(table: np.ndarray, counts: tuple[int, int, int], steps: tuple[int, int, int]) -> None:
    n = 0
    for i in range(counts[0]):
        for j in range(counts[1]):
            for k in range(counts[2]):
                table[n] = i * steps[0] + j * steps[1] + k * steps[2]
                n += 1


@inlined
def _clear(target: np.ndarray) -> None:
    for j in range(0, len(target), LANES):
        store_within(target, (j,), splat(0.0, LANES))


@compiled
def _stage(staged: np.ndarray, images: np.ndarray, number: int, bands: Bands) -> tuple[int, int]:
    """Copy a band of the images with its padding, in float32. Gives its first output pixel, and their number."""
    down = bands.down
    line = bands.width * bands.channels
    left = bands.across.pad * bands.channels
    x = reshaped(images, (len(images), images.shape[1], images.shape[2] * bands.channels))
    group, strip = divmod(number, -(-down.windows // bands.rows))
    first_image = group * bands.images
    first_row = strip * bands.rows
    count = min(bands.images, len(x) - first_image)
    rows = min(bands.rows, down.windows - first_row)
    start = min(max(left, 0), line)
    stop = min(max(left + x.shape[2], start), line)
    for image in range(count):
        for i in range(bands.height):
            row = first_row * down.stride + i - down.pad
            target = staged[(image * bands.height + i) * line :][:line]
            if not 0 <= row < x.shape[1]:
                _clear(target)
                continue
            _clear(target[:start])
            for j in range(start, stop, LANES):
                store_within(target, (j,), load_within(x, (first_image + image, row, j - left), LANES))
            _clear(target[stop:])
    return (first_image * down.windows + first_row) * bands.across.windows, count * rows * bands.across.windows


@inlined
def _begin(task: int, outputs: np.ndarray, scratch: Arrays, bands: Bands) -> tuple[int, np.ndarray, slice]:
    """Fill the tables of offsets. Gives the task's band or part, the outputs as a matrix, and its panel's columns."""
    _, _, pixels, taps = scratch
    down = bands.down
    across = bands.across
    channels = bands.channels
    line = bands.width * channels
    steps = bands.height * line, down.stride * line, across.stride * channels
    _tabulate(pixels, (bands.images, bands.rows, across.windows), steps)
    _tabulate(taps, (down.taps, across.taps, channels), (down.dilation * line, across.dilation * channels, 1))
    y = reshaped(outputs, (len(outputs) * down.windows * across.windows, outputs.shape[3]))
    number, panel = divmod(task, -(-y.shape[1] // PANEL))
    return number, y, slice(panel * PANEL, (panel + 1) * PANEL)


@compiled
def forward(task: int, operands: Arrays, outputs: np.ndarray, scratch: Arrays, bands: Bands) -> None:
    """One band of pixels of the outputs, for one panel of filters."""
    x, w = operands
    staged, packed, pixels, taps = scratch
    number, y, filters = _begin(task, outputs, scratch, bands)
    first, count = _stage(staged, x, number, bands)
    patches = Gathered(staged, pixels[:count], taps)
    gathered_matmul(y[first : first + count, filters], patches, w[:, filters], packed, False)


@compiled
def to_filters(task: int, operands: Arrays, parts: np.ndarray, scratch: Arrays, bands: Bands) -> None:
    """The gradient in one panel of filters, summed over one part of the bands."""
    x, outputs = operands
    staged, packed, pixels, taps = scratch
    part, y, filters = _begin(task, outputs, scratch, bands)
    start = part * bands.total // len(parts)
    for number in range(start, (part + 1) * bands.total // len(parts)):
        first, count = _stage(staged, x, number, bands)
        transposed = Gathered(staged, taps, pixels[:count])
        gathered_matmul(parts[part, :, filters], transposed, y[first : first + count, filters], packed, number > start)
