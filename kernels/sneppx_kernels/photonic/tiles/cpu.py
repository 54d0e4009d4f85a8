"""The product in tiles on a CPU: how it and its gradients are cut into tasks."""

from collections.abc import Sequence
from math import ceil, prod

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.grouped_matmul.cpu import place
from sneppx_kernels.photonic.tiles import cpu_adc, cpu_blocks
from sneppx_kernels.photonic.tiles.cpu_blocks import CODES, LEFT_GRADIENT, RIGHT_GRADIENT, Scratch
from sneppx_kernels.photonic.tiles.xla import Readout
from sneppx_kernels.random_numbers.cpu_table import room_for_pairs
from sneppx_kernels.runtime.bridge import Tree, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import copy, padded
from sneppx_kernels.runtime.partition import block_count, block_shape, even_size, sum_parts, wanted_tasks
from sneppx_kernels.runtime.target import compiled

__all__ = ["backward", "forward", "unsupported"]

SMALLEST_BLOCK = 16, 64
LARGEST_BLOCK = 256, 256
"""The bounds on the block of a result that one task computes. Its rows start evenly, as `draw_row` needs."""


def _block(shape: tuple[int, int], cost: int, examples: int) -> tuple[int, int]:
    tasks = wanted_tasks(cost, examples) // 2  # Each block packs its factors, so fewer are better.
    return block_shape(shape, tasks, SMALLEST_BLOCK, LARGEST_BLOCK)


@compiled
def _forward(task: int, operands: Tree, results: Tree, scratch: Tree, settings: Tree) -> None:
    x, w, x_ranges, w_ranges, readout = operands
    whole_y, kept_sums = results
    buffer, pairs, for_products = scratch
    block, tile_size, transposed = settings
    _, rows, columns = place(task, whole_y.shape, block)
    y = whole_y[rows, columns]
    sums = buffer[: y.shape[0], : y.shape[1]]
    for tile in range(len(x_ranges)):
        terms = slice(tile * tile_size, (tile + 1) * tile_size)
        weights = w[columns, terms] if transposed else w[terms, columns].T
        cpu_blocks.multiply(sums, x[rows, terms], weights, CODES, for_products)
        ranges = x_ranges[tile, rows], w_ranges[tile, columns]
        cpu_adc.add_converted(y, sums, ranges, readout, tile, (rows.start, columns.start), pairs)
        copy(kept_sums[tile, rows, columns], sums)


@compiled
def _gradient(task: int, operands: Tree, result: np.ndarray, scratch: Scratch, settings: Tree) -> None:
    """A block of one tile of the gradient in an operand, from the other operand's codes."""
    dsums, codes = operands
    block, tile_shape, sums_axis, codes_axis, result_axis = settings
    tile, rows, columns = place(task, tile_shape, block)
    tile_size = tile_shape[0] if result_axis == 0 else tile_shape[1]
    terms = slice(tile * tile_size, (tile + 1) * tile_size)
    gradient = dsums[tile, :, :] if sums_axis == 0 else dsums[tile, :, :].T
    factor = codes[terms, :] if codes_axis == 0 else codes[:, terms].T
    if result_axis == 0:
        cpu_blocks.multiply(result[terms, :][rows, columns], factor[rows], gradient[columns], RIGHT_GRADIENT, scratch)
    else:
        cpu_blocks.multiply(result[:, terms][rows, columns], gradient[rows], factor[columns], LEFT_GRADIENT, scratch)


def _with_stand_ins(readout: Readout, batch: tuple[int, ...]) -> Readout:
    """Without noise its arrays are empty, which spares compiling another task."""
    if readout.keys is not None:
        return readout
    empty = *[1] * len(batch), 0
    return readout._replace(noise_stds=jnp.zeros(empty, jnp.float32), keys=jnp.zeros((*empty, 2), jnp.uint32))


def forward(
    x: Array,
    w: Array,
    x_ranges: Array,
    w_ranges: Array,
    readout: Readout,
    *,
    tile_size: int,
    transposed: bool,
    batch: tuple[int, ...],
    **varies: bool,
) -> Sequence[Array]:
    rows, inner = x.shape[-2:]
    tiles, columns = w_ranges.shape[-2:]
    cost = (rows + 32) * padded(columns) * (inner + 200 * tiles)
    height, width = block = _block((rows, columns), cost, prod(batch))
    return launch(
        _forward,
        batch=batch,
        tasks=block_count((rows, columns), block),
        cost=cost,
        operands=(x, w, x_ranges, w_ranges, _with_stand_ins(readout, batch)),
        results=(floats(rows, columns), floats(tiles, rows if any(varies.values()) else 0, columns)),
        scratch=(floats(height, width), room_for_pairs(width), Scratch.for_block(height, width)),
        settings=(block, tile_size, transposed),
    )


def _gradient_in(
    operand: Array, dsums: Array, codes: Array, axes: tuple[int, int, int], tile_size: int, batch: tuple[int, ...]
) -> Array:
    """`axes` are that of a tile's sums which the operand has too, and those along which the codes and it have tiles."""
    sums_axis, _, result_axis = axes
    tiles, *sums_shape = dsums.shape[-3:]
    shape = operand.shape[-2:]
    terms = min(tile_size, shape[result_axis])
    lines = sums_shape[sums_axis]
    tile_shape = (terms, lines) if result_axis == 0 else (lines, terms)
    cost = (sums_shape[1 - sums_axis] + 32) * prod(shape)
    block = _block(tile_shape, cost // tiles, prod(batch) * tiles)
    return launch(
        _gradient,
        batch=batch,
        tasks=tiles * block_count(tile_shape, block),
        cost=cost,
        operands=(dsums, codes),
        results=floats(*shape),
        scratch=Scratch.for_block(*block),
        settings=(block, tile_shape, *axes),
    )


def backward(
    x: Array,
    w: Array,
    x_ranges: Array,
    w_ranges: Array,
    readout: Readout,
    _: Array,
    sums: Array,
    dy: Array,
    *,
    tile_size: int,
    transposed: bool,
    batch: tuple[int, ...],
    **varies: bool,
) -> Sequence[Array]:
    tiles, rows, columns = sums.shape[-3:]
    cost = 60 * tiles * rows * padded(columns)
    height = even_size(rows, max(ceil(rows * tiles / wanted_tasks(cost, prod(batch))), 1), multiple=2)
    strips = ceil(rows / height)
    needs_noise = readout.keys is not None and (varies["scale_varies"] or varies["noise_varies"])
    dsums, dx_ranges, dw_ranges, dsettings = launch(
        cpu_adc.backward,
        batch=batch,
        tasks=strips * tiles,
        cost=cost,
        operands=(x_ranges, w_ranges, _with_stand_ins(readout, batch), sums, dy),
        results=(
            floats(tiles, rows, columns),
            floats(tiles, rows),
            floats(strips, tiles, columns),
            floats(strips, tiles, 3),
        ),
        scratch=room_for_pairs(columns),
        settings=(height, needs_noise),
    )
    dsettings = sum_parts(dsettings, axis=-3)
    w_axis = 1 if transposed else 0
    gradients = {  # In the order of the operands. XLA removes those that are left out.
        "x_varies": _gradient_in(x, dsums, w, (0, w_axis, 1), tile_size, batch),
        "w_varies": _gradient_in(w, dsums, x, (1, 1, w_axis), tile_size, batch),
        "x_ranges_vary": dx_ranges,
        "w_ranges_vary": sum_parts(dw_ranges, axis=-3),
        "scale_varies": dsettings[..., cpu_adc.SCALE].sum(-1),
        "limits_vary": dsettings[..., cpu_adc.LIMIT],
        "noise_varies": dsettings[..., cpu_adc.NOISE_STD],
    }
    return [gradient for flag, gradient in gradients.items() if varies[flag]]
