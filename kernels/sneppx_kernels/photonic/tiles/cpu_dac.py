"""The DAC on a CPU. A task takes some lines of one tile, and sweeps them in the order of memory.

What it knows of each line lies in a row of scratch. A line has one lane there if it is a column. If it is a row,
it has a whole vector. `_slot` finds it either way.
"""

from collections.abc import Sequence
from math import ceil

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.photonic.converters import NO_RANGE
from sneppx_kernels.photonic.tiling import tile_terms
from sneppx_kernels.runtime import simd
from sneppx_kernels.runtime.bridge import Arrays, Tree, floats, launch, unsupported
from sneppx_kernels.runtime.indexed import item, prefetch
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import Lanes, absolute, load, load_within, store, store_within, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "unsupported"]

SLOTS = 512
"""Lanes in a row of scratch."""

_ROWS_AHEAD = 4

Settings = tuple[int, int, int]
"""The size of a tile, whether its lines are columns, and whether codes are rounded."""


@inlined
def nonzero(ranges: Lanes) -> Lanes:
    return where(ranges > NO_RANGE, ranges, 1.0)


@inlined
def clipped(x: Lanes, limit: Lanes) -> Lanes:
    """NaN stays NaN."""
    return where(x > limit, limit, simd.maximum(0.0 - limit, x))


@inlined
def _slot(i: int, j: int, in_columns: int) -> tuple[int]:
    return (j if in_columns else i * LANES,)


@inlined
def _place(task: int, ranges: np.ndarray, settings: Settings) -> tuple[int, slice, tuple[slice, slice]]:
    """A task's tile, its lines, and its block of the matrix."""
    tile_size, in_columns, _ = settings
    count = SLOTS if in_columns else SLOTS // LANES
    strip, tile = divmod(task, len(ranges))
    lines = slice(strip * count, (strip + 1) * count)
    terms = slice(tile * tile_size, (tile + 1) * tile_size)
    return tile, lines, (terms, lines) if in_columns else (lines, terms)


@inlined
def _to_slots(slots: np.ndarray, values: np.ndarray, in_columns: int) -> None:
    for line in range(0, len(values), LANES if in_columns else 1):
        vector = load_within(values, (line,), LANES) if in_columns else simd.splat(item(values, (line,)), LANES)
        store(slots, _slot(line, line, in_columns), vector)


@inlined
def _from_slots(values: np.ndarray, slots: np.ndarray, in_columns: int) -> None:
    for line in range(len(values)):
        values[line] = item(slots, _slot(line, line, in_columns))


@compiled
def find_peaks(peaks: np.ndarray, x: np.ndarray, in_columns: int) -> None:
    """The largest magnitude of each column, or of each row. NaN is passed over."""
    if in_columns:
        peaks[:] = 0
    for i in range(len(x)):
        peak = simd.splat(0.0, LANES)
        for j in range(0, x.shape[1], LANES):
            prefetch(x, (i + _ROWS_AHEAD, j))
            size = absolute(load_within(x, (i, j), LANES))
            if in_columns:
                store_within(peaks, (j,), simd.maximum(size, load_within(peaks, (j,), LANES)))
            else:
                peak = simd.maximum(size, peak)
        if not in_columns:
            peaks[i] = simd.largest(peak)


@compiled
def _forward(task: int, operands: Arrays, results: Arrays, scratch: np.ndarray, settings: Settings) -> None:
    matrix, fixed_ranges, largest_code = operands
    all_codes, all_peaks, all_ranges = results
    _, in_columns, rounds = settings
    tile, lines, block = _place(task, all_ranges, settings)
    x = matrix[block]
    codes = all_codes[block]
    peaks = all_peaks[tile, lines]
    limits = scratch[0]
    slopes = scratch[1]

    if len(fixed_ranges):
        peaks[:] = fixed_ranges[tile]
    else:
        find_peaks(peaks, x, in_columns)
    _to_slots(limits, peaks, in_columns)
    for start in range(0, SLOTS, LANES):
        peak = load(limits, (start,), LANES)
        limit = peak if len(fixed_ranges) else simd.nearest_bfloat16(peak)
        store(limits, (start,), limit)
        store(slopes, (start,), largest_code[()] / nonzero(limit))
    _from_slots(all_ranges[tile, lines], limits, in_columns)

    for i in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            slot = _slot(i, j, in_columns)
            value = clipped(simd.nearest_bfloat16(load_within(x, (i, j), LANES)), load(limits, slot, LANES))
            steps = value * load(slopes, slot, LANES)
            store_within(codes, (i, j), simd.nearest_integer(steps) if rounds else steps)


@compiled
def _backward(task: int, operands: Arrays, results: Arrays, scratch: np.ndarray, settings: Settings) -> None:
    """Unclipped codes shrink as their range grows, which takes their `moments` from its gradient."""
    matrix, fixed_ranges, largest_code, all_peaks, all_dcodes, dranges = operands
    all_dx, dfixed = results
    _, in_columns, _ = settings
    tile, lines, block = _place(task, all_peaks, settings)
    x = matrix[block]
    dcodes = all_dcodes[block]
    dx = all_dx[block]
    is_fixed = len(fixed_ranges) > 0
    peaks, slopes, moments, ties, dpeaks = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]

    fill(scratch, 0.0)
    _to_slots(peaks, all_peaks[tile, lines], in_columns)
    _to_slots(dpeaks, dranges[tile, lines], in_columns)
    for start in range(0, SLOTS, LANES):
        peak = load(peaks, (start,), LANES)
        store(slopes, (start,), largest_code[()] / nonzero(peak if is_fixed else simd.nearest_bfloat16(peak)))

    for i in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            prefetch(x, (i + _ROWS_AHEAD, j))
            prefetch(dcodes, (i + _ROWS_AHEAD, j))
            slot = _slot(i, j, in_columns)
            value = load_within(x, (i, j), LANES)
            dcode = load_within(dcodes, (i, j), LANES)
            peak = load(peaks, slot, LANES)
            slope = load(slopes, slot, LANES)
            if is_fixed:
                value = simd.nearest_bfloat16(value)
                dcode = where(absolute(value) > peak, 0.0, dcode)
                store_within(dx, (i, j), dcode * slope)
            else:
                count = load(ties, slot, LANES)
                store(ties, slot, where(absolute(value) == peak, count + 1.0, count))
            store(moments, slot, load(moments, slot, LANES) + dcode * (value * slope))

    for start in range(0, SLOTS, LANES):
        moment = load(moments, (start,), LANES)
        count = load(ties, (start,), LANES)
        if not in_columns:
            moment = simd.splat(simd.total(moment), LANES)
            count = simd.splat(simd.total(count), LANES)
        through_codes = moment * (load(slopes, (start,), LANES) / largest_code[()])
        dpeak = load(dpeaks, (start,), LANES) - where(load(peaks, (start,), LANES) > NO_RANGE, through_codes, 0.0)
        store(dpeaks, (start,), dpeak / simd.maximum(1.0, count))
    _from_slots(dfixed[tile, lines], dpeaks, in_columns)
    if not is_fixed:
        _with_peaks(dx, x, dcodes, (peaks, slopes, dpeaks), in_columns)


@inlined
def _with_peaks(dx: np.ndarray, x: np.ndarray, dcodes: np.ndarray, of_lines: Arrays, in_columns: int) -> None:
    """The gradient of values whose range is their largest magnitude. Those that have it share the range's gradient."""
    peaks, slopes, dpeaks = of_lines
    for i in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            slot = _slot(i, j, in_columns)
            value = load_within(x, (i, j), LANES)
            dpeak = load(dpeaks, slot, LANES)
            signed = where(value > 0.0, dpeak, where(value < 0.0, 0.0 - dpeak, 0.0))
            share = where(absolute(value) == load(peaks, slot, LANES), signed, 0.0)
            store_within(dx, (i, j), load_within(dcodes, (i, j), LANES) * load(slopes, slot, LANES) + share)


def _launch(
    task: Tree, operands: Sequence[Array | None], results: int, tile_size: int, axis: int, batch: tuple[int, ...]
) -> Tree:
    """The results are a matrix and arrays with a number for each line. An absent operand has a stand-in."""
    x, fixed_ranges, largest_code, *others = operands
    assert x is not None
    shape = x.shape[-2:]
    tiles = len(tile_terms(shape[axis], tile_size))
    lines = shape[1 - axis]
    shared = (1,) * len(batch)
    return launch(
        task,
        batch=batch,
        tasks=tiles * ceil(lines / (SLOTS if axis == 0 else SLOTS // LANES)),
        cost=40 * shape[0] * shape[1],
        operands=(
            x,
            jnp.zeros((*shared, 0), jnp.float32) if fixed_ranges is None else fixed_ranges,
            jnp.ones(shared, jnp.float32) if largest_code is None else largest_code,
            *others,
        ),
        results=(floats(*shape), *[floats(tiles, lines)] * (results - 1)),
        scratch=floats(5, SLOTS),
        settings=(tile_size, axis == 0, largest_code is not None),
    )


def forward(*operands: Array | None, tile_size: int, axis: int, batch: tuple[int, ...]) -> Sequence[Array]:
    return _launch(_forward, operands, 3, tile_size, axis, batch)


def backward(*operands: Array | None, tile_size: int, axis: int, batch: tuple[int, ...]) -> Sequence[Array]:
    x, fixed_ranges, largest_code, _, peaks, dcodes, dranges = operands
    dx, dfixed = _launch(_backward, (x, fixed_ranges, largest_code, peaks, dcodes, dranges), 2, tile_size, axis, batch)
    return [dx] if fixed_ranges is None else [dx, dfixed.sum(-1)]
