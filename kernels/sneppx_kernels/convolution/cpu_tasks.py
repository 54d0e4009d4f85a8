"""The tasks of a convolution, of its transpose and of its filters' gradient.

Each takes a block of the channels and of the filters of one group. A depthwise convolution counts as one group, whose
lanes do not mix.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sneppx_kernels.convolution.cpu_bands import Axis, Band, Bands, locate, stage, tabulate, tabulate_windows
from sneppx_kernels.runtime import slabs
from sneppx_kernels.runtime.bridge import Arrays
from sneppx_kernels.runtime.indexed import reshaped
from sneppx_kernels.runtime.matrix import Gathered, copy, fill, matmul
from sneppx_kernels.runtime.simd import load_within, store_within
from sneppx_kernels.runtime.slabs import DEPTH, STRIP
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.tile import add_lanewise, add_tile, store_tile, zero_tile

LANEWISE_ROWS = 9
"""Rows in a depthwise register tile: the taps of a 3 x 3 filter."""
LANEWISE_DEPTH = 64
"""Windows whose pixels stay in the L1 cache while each vector of their channels is summed."""


class Scratch(NamedTuple):
    staged: np.ndarray
    windows: np.ndarray  # Offsets into `staged`, as are the taps.
    taps: np.ndarray
    packed: np.ndarray
    sums: np.ndarray


class Blocks(NamedTuple):
    """How many channels one task reads and writes."""

    groups: int
    inputs: int
    outputs: int


_multiply_strip = slabs.strip_product(matmul)


@compiled
def _multiply(c: np.ndarray, a: Gathered, slab: np.ndarray, accumulate: bool) -> None:
    for i in range(0, len(c), STRIP):
        strip = Gathered(a.source, a.row_offsets[i : len(c)], a.column_offsets)
        _multiply_strip(c[i : i + STRIP], strip, slab, accumulate)


@compiled
def _multiply_lanewise(c: np.ndarray, a: Gathered, b: np.ndarray, accumulate: bool) -> None:
    """`c[i, j]` is the sum over `k` of `b[k, j]` times the float that lies `j` after `a[i, k]`."""
    for i in range(0, len(c), LANEWISE_ROWS):
        for j in range(0, c.shape[1], LANES):
            shifted = Gathered(a.source[j:], a.row_offsets[: len(c)], a.column_offsets)
            tile = zero_tile(LANEWISE_ROWS, LANES)
            for k in range(len(b)):
                tile = add_lanewise(tile, shifted, i, k, load_within(b, (k, j), LANES))
            if accumulate:
                add_tile(c, i, j, tile)
            else:
                store_tile(c, i, j, tile)


@inlined
def _shift(along: Axis, phase: int, tap: int) -> int:
    """The pixel of a window that a tap reads, or -1 if the tap has no part in this phase."""
    pixel, remainder = divmod(phase + tap * along.dilation - along.pad, along.phases)
    return pixel - along.origin if remainder == 0 else -1


@inlined
def _tap_pixel(tap: int, phase: tuple[int, int], bands: Bands) -> int:
    """Likewise along both axes, for a tap in row-major order."""
    i, j = divmod(tap, bands.across.taps)
    row = _shift(bands.down, phase[0], i)
    column = _shift(bands.across, phase[1], j)
    return row * bands.width + column if min(row, column) >= 0 else -1


@inlined
def _dense_phase(
    sums: np.ndarray, w: np.ndarray, transposed: int, phase: tuple[int, int], scratch: Scratch, bands: Bands
) -> None:
    """`w` has a matrix for each tap. A slab takes as many of the phase's as fit, or a part of one."""
    channels = w.shape[2] if transposed else w.shape[1]
    piece = slabs.even_depth(channels)
    slab = reshaped(scratch.packed, slabs.slab_shape(sums.shape[1]))
    patches = Gathered(scratch.staged, scratch.windows, scratch.taps)
    depth = 0
    has_sums = False
    for tap in range(len(w)):
        pixel = _tap_pixel(tap, phase, bands)
        start = 0
        while pixel >= 0 and start < channels:
            stop = min(start + piece, channels)
            if depth + stop - start > DEPTH:
                _multiply(sums, patches, slab[:, :depth], has_sums)
                depth = 0
                has_sums = True
            if transposed:
                slabs.pack_transposed(slab[:, depth:], w[tap, :, start:stop])
            else:
                slabs.pack(slab[:, depth:], w[tap, start:stop])
            for channel in range(start, stop):
                scratch.taps[depth] = pixel * channels + channel
                depth += 1
            start = stop
    _multiply(sums, patches, slab[:, :depth], has_sums)


@inlined
def _depthwise_phase(sums: np.ndarray, w: np.ndarray, phase: tuple[int, int], scratch: Scratch, bands: Bands) -> None:
    channels = sums.shape[1]
    weights = reshaped(scratch.packed, (len(w), channels))
    depth = 0
    for tap in range(len(w)):
        pixel = _tap_pixel(tap, phase, bands)
        if pixel >= 0:
            copy(weights[depth : depth + 1], w[tap])
            scratch.taps[depth] = pixel * channels
            depth += 1
    _multiply_lanewise(sums, Gathered(scratch.staged, scratch.windows, scratch.taps), weights[:depth], False)


@compiled
def _interleave(y: np.ndarray, sums: np.ndarray, phase: tuple[int, int], band: Band, bands: Bands) -> None:
    """Put each window's output for one phase in its place."""
    first_image, first_row, first_column = band.corner
    images, rows, columns = band.counts
    for line in range(images * rows):
        image, i = divmod(line, rows)
        row = (first_row + i) * bands.down.phases + phase[0]
        for j in range(columns):
            column = (first_column + j) * bands.across.phases + phase[1]
            if row < y.shape[1] and column < y.shape[2]:
                for c in range(0, y.shape[3], LANES):
                    value = load_within(sums, (line * columns + j, c), LANES)
                    store_within(y, (first_image + image, row, column, c), value)


@inlined
def _block(number: int, size: int, block: int, groups: int) -> tuple[int, slice, slice]:
    """Of `size` channels in groups: a block's group, its channels in the group, and its channels among all."""
    in_group = size // groups
    group, part = divmod(number, -(-in_group // block))
    start = part * block
    stop = min(start + block, in_group)
    return group, slice(start, stop), slice(group * in_group + start, group * in_group + stop)


@inlined
def _group(group: int, size: int, groups: int) -> slice:
    return slice(group * size // groups, (group + 1) * size // groups)


@compiled
def _add_bias(sums: np.ndarray, bias: np.ndarray) -> None:
    for i in range(len(sums)):
        for j in range(0, len(bias), LANES):
            store_within(sums, (i, j), load_within(sums, (i, j), LANES) + load_within(bias, (j,), LANES))


@functools.cache
def convolution(depthwise: bool, in_place: bool) -> Callable[..., None]:
    """The task. `in_place` is for a float32 result, in which a convolution with one phase can add up its sums."""

    @compiled
    def convolve(
        task: int, operands: Arrays, y: np.ndarray, scratch: Scratch, settings: tuple[Bands, Blocks, int]
    ) -> None:
        """One band of the outputs, for one block of their channels. An absent bias has a length of 0."""
        x, filters, bias = operands
        bands, blocks, transposed = settings
        block_count = blocks.groups * -(-y.shape[3] // (blocks.groups * blocks.outputs))
        number, block = divmod(task, block_count)
        band = locate(number, bands)
        group, in_group, outputs = _block(block, y.shape[3], blocks.outputs, blocks.groups)
        inputs = outputs if depthwise else _group(group, x.shape[3], blocks.groups)
        stage(scratch.staged, x[:, :, :, inputs], band, bands)
        tabulate_windows(scratch.windows, inputs.stop - inputs.start, bands)

        w = reshaped(filters, (filters.shape[0] * filters.shape[1], filters.shape[2], filters.shape[3]))
        w = w[:, in_group, inputs] if transposed and not depthwise else w[:, :, outputs]
        phases = bands.down.phases * bands.across.phases
        sums = scratch.sums[: band.stop - band.start, : outputs.stop - outputs.start]
        if in_place:  # noqa: SIM102 (Numba drops a branch only where its condition is a constant.)
            if phases == 1:
                sums = reshaped(y, (y.size // y.shape[3], y.shape[3]))[band.start : band.stop, outputs]
        for phase_number in range(phases):
            phase = divmod(phase_number, bands.across.phases)
            if depthwise:
                _depthwise_phase(sums, w, phase, scratch, bands)
            else:
                _dense_phase(sums, w, transposed, phase, scratch, bands)
            if len(bias):
                _add_bias(sums, bias[outputs])
            if phases > 1 or not in_place:
                _interleave(y[:, :, :, outputs], sums, phase, band, bands)

    return convolve


@inlined
def _add_dense(sums: np.ndarray, y: np.ndarray, scratch: Scratch) -> None:
    slab = reshaped(scratch.packed, slabs.slab_shape(y.shape[1]))
    depth = slabs.even_depth(len(y))
    for number in range(-(-len(y) // depth)):
        part = y[number * depth : (number + 1) * depth]
        slabs.pack(slab, part)
        transposed = Gathered(scratch.staged, scratch.taps, scratch.windows[number * depth :])
        _multiply(sums, transposed, slab[:, : len(part)], True)


@inlined
def _add_depthwise(sums: np.ndarray, y: np.ndarray, scratch: Scratch) -> None:
    for start in range(0, len(y), LANEWISE_DEPTH):
        transposed = Gathered(scratch.staged, scratch.taps, scratch.windows[start:])
        _multiply_lanewise(sums, transposed, y[start : start + LANEWISE_DEPTH], True)


@functools.cache
def filters_gradient(depthwise: bool) -> Callable[..., None]:
    add = _add_depthwise if depthwise else _add_dense

    @compiled
    def to_filters(
        task: int, operands: Arrays, shares: np.ndarray, scratch: Scratch, settings: tuple[Bands, Blocks]
    ) -> None:
        """One block of the gradient, summed over one share of the bands. `shares` has a matrix for each tap."""
        x, y = operands
        bands, blocks = settings
        _, taps, group_inputs, filters = shares.shape
        rest, output_block = divmod(task, blocks.groups * -(-filters // (blocks.groups * blocks.outputs)))
        share, input_block = divmod(rest, -(-group_inputs // blocks.inputs))
        group, _, outputs = _block(output_block, filters, blocks.outputs, blocks.groups)
        _, in_group, _ = _block(input_block, group_inputs, blocks.inputs, 1)
        images = x[:, :, :, outputs if depthwise else _group(group, x.shape[3], blocks.groups)]
        if not depthwise:
            images = images[:, :, :, in_group]

        channels = images.shape[3]
        rows = in_group.stop - in_group.start
        steps = bands.down.dilation * bands.width * channels, bands.across.dilation * channels, 1
        tabulate(scratch.taps, (bands.down.taps, bands.across.taps, rows), steps)
        tabulate_windows(scratch.windows, channels, bands)
        sums = scratch.sums[: taps * rows, : outputs.stop - outputs.start]
        fill(sums, 0.0)
        by_window = reshaped(y, (y.size // filters, filters))
        for number in range(share * bands.total // len(shares), (share + 1) * bands.total // len(shares)):
            band = locate(number, bands)
            stage(scratch.staged, images, band, bands)
            add(sums, by_window[band.start : band.stop, outputs], scratch)
        for tap in range(taps):
            copy(shares[share, tap, in_group, outputs], sums[tap * rows :])

    return to_filters
