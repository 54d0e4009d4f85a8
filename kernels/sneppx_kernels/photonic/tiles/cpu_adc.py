"""The noise and the ADC on a CPU, for a block of one tile's sums."""

import numpy as np

from sneppx_kernels.photonic.converters import NO_RANGE
from sneppx_kernels.photonic.tiles.cpu_dac import clipped, nonzero
from sneppx_kernels.photonic.tiles.xla import Readout
from sneppx_kernels.random_numbers.cpu_table import Pairs, draw_row
from sneppx_kernels.runtime import simd
from sneppx_kernels.runtime.bridge import Arrays, Tree
from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.simd import Lanes, load, load_within, splat, store_within, total, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

SCALE, LIMIT, NOISE_STD = range(3)
"""The order of the gradients in a readout's settings."""


@inlined
def _converted(sums: Lanes, limit: Lanes, step: Lanes) -> Lanes:
    return simd.nearest_integer(clipped(sums, limit) / step) * step


@inlined
def _noise(noise: np.ndarray, j: int, x_range: Lanes, w_range: Lanes) -> Lanes:
    """A line of zeros has no range, and so no noise."""
    return where((x_range > NO_RANGE) & (w_range > NO_RANGE), load(noise, (j,), LANES), 0.0)


@compiled
def add_converted(
    y: np.ndarray,
    sums: np.ndarray,
    ranges: Arrays,
    readout: Readout,
    tile: int,
    corner: tuple[int, int],
    pairs: Pairs,
) -> None:
    """Turn sums of codes into what the ADC gets, in place, and add its results to `y`. The first tile sets `y`.

    `corner` is the place of the block's first sum in the whole result.
    """
    x_ranges, w_ranges = ranges
    top, left = corner
    scale = readout.scale[()]
    limit = splat(readout.limits[tile], LANES)
    step = limit / readout.largest_code[()]
    noise_std = readout.noise_stds[tile] if len(readout.keys) else np.float32(0)
    for i in range(len(y)):
        x_range = splat(item(x_ranges, (i,)), LANES)
        if noise_std != 0:
            draw_row(pairs, y.shape[1], readout.keys[tile], top + i, left)
        noise = pairs[i % 2]
        for j in range(0, y.shape[1], LANES):
            w_range = load_within(w_ranges, (j,), LANES)
            value = scale * load_within(sums, (i, j), LANES)
            if noise_std != 0:
                value += noise_std * _noise(noise, j, x_range, w_range)
            store_within(sums, (i, j), value)
            result = _converted(value, limit, step) * nonzero(x_range) * nonzero(w_range)
            store_within(y, (i, j), result + load_within(y, (i, j), LANES) if tile > 0 else result)


@compiled
def backward(task: int, operands: Tree, results: Arrays, pairs: Pairs, settings: tuple[int, int]) -> None:
    """The gradients in a strip of one tile's sums of codes, and the strip's share of those in the ranges and settings.

    Only the gradients in the scale and in the noise's level need the noise, which is then drawn again.
    """
    x_ranges, w_ranges, readout, sums, dy = operands
    dsums, dx_ranges, dw_ranges, dsettings = results
    height, needs_noise = settings
    strip, tile = divmod(task, len(sums))
    rows, columns = dy.shape
    scale = readout.scale[()]
    limit = splat(readout.limits[tile], LANES)
    step = limit / readout.largest_code[()]

    dw_ranges[strip, tile] = 0
    by_sums = by_results = by_noise = splat(0.0, LANES)  # The gradient in each of them, times it.
    for i in range(strip * height, min((strip + 1) * height, rows)):
        x_range = splat(item(x_ranges, (tile, i)), LANES)
        dx_range = splat(0.0, LANES)
        if needs_noise:
            draw_row(pairs, columns, readout.keys[tile], i, 0)
        noise = pairs[i % 2]
        for j in range(0, columns, LANES):
            w_range = load_within(w_ranges, (tile, j), LANES)
            value = load_within(sums, (tile, i, j), LANES)
            cotangent = load_within(dy, (i, j), LANES)
            dvalue = where(simd.absolute(value) > limit, 0.0, cotangent * nonzero(x_range) * nonzero(w_range))
            store_within(dsums, (tile, i, j), dvalue * scale)

            dranges = cotangent * _converted(value, limit, step)  # In the product of the two ranges.
            dx_range += dranges * nonzero(w_range)
            dw_range = where(w_range > NO_RANGE, dranges * nonzero(x_range), 0.0)
            store_within(dw_ranges, (strip, tile, j), load_within(dw_ranges, (strip, tile, j), LANES) + dw_range)
            by_sums += dvalue * value
            if needs_noise:
                by_noise += dvalue * _noise(noise, j, x_range, w_range)
        by_results += dx_range * nonzero(x_range)
        dx_ranges[tile, i] = total(where(x_range > NO_RANGE, dx_range, 0.0))

    noise_std = readout.noise_stds[tile] if needs_noise else np.float32(0)
    dsettings[strip, tile, SCALE] = total(by_sums - noise_std * by_noise) / scale
    dsettings[strip, tile, LIMIT] = total((by_results - by_sums) / limit)
    dsettings[strip, tile, NOISE_STD] = total(by_noise)
