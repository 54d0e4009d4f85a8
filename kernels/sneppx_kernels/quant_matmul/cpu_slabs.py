"""One block of `dy @ w` for integer weights, which are unpacked into the cache a slab at a time.

The sum runs across the stored scales, so the codes cannot be multiplied as they lie. They become floats, or 16-bit
integers with one *step* for each group of a slab. x86 multiplies those in pairs, at up to twice the rate of floats.
"""

from collections.abc import Callable

import numpy as np
from jax import ShapeDtypeStruct
from llvmlite import ir

from sneppx_kernels.quant_matmul.layout import COLUMNS, GROUP
from sneppx_kernels.quant_matmul.xla import TINY
from sneppx_kernels.runtime import simd
from sneppx_kernels.runtime.bridge import floats
from sneppx_kernels.runtime.byte_products import word_at
from sneppx_kernels.runtime.indexed import item, prefetch
from sneppx_kernels.runtime.int16_pairs import multiply_add, paired_across, paired_along, sums_as_floats
from sneppx_kernels.runtime.matrix import PANEL, TILE_ROWS, copy, matmul
from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.simd import Index, Lanes
from sneppx_kernels.runtime.slabs import STRIP
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.tile import Tile, add_tile, outer_adder, zero_tile
from sneppx_kernels.runtime.vector import I8, Emitter, Memory, Vector, nothing, operation

Scratch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
Matrix = tuple[np.ndarray, np.ndarray]
"""The blocks of codes and their scales."""

WORDS = 128
"""The depth of a slab: so many floats, or pairs of integers."""

LARGEST = 2896
"""The largest integer on either side. The sum of `2 * WORDS` products of two just fits an int32."""

_PIECE = min(GROUP, PANEL)


@operation(lambda blocks, index, code_bits: Vector(GROUP))
def _integers(emit: Emitter, blocks: Memory, index: Index, code_bits: int) -> ir.Value:
    """One output's group of weights before their scale, as floats. `index` is the tile, the group and the output."""
    builder = emit.builder
    tile, group, output = index
    first_quad = builder.gep(blocks.address((tile, group, I64(0)), I32), [output])
    quads = ir.VectorType(I32, code_bits)(None)
    for quad in range(code_bits):
        quads = builder.insert_element(quads, builder.load(word_at(emit, first_quad, COLUMNS * quad)), I32(quad))
    codes = builder.bitcast(quads, ir.VectorType(I8, 4 * code_bits))
    if code_bits == 4:
        codes = emit.shuffle(builder.and_(codes, codes.type(15)), builder.lshr(codes, codes.type(4)), range(GROUP))
    signed = builder.add(codes, codes.type(-(2 ** (code_bits - 1))))
    return builder.sitofp(signed, Vector(GROUP).llvm)


@operation(nothing)
def _store_group(emit: Emitter, slab: Memory, index: Index, values: ir.Value) -> None:
    """Write a group to the panels that it lies in. `index` is the depth and the first column."""
    builder = emit.builder
    depth, first = index
    for start in range(0, GROUP, _PIECE):
        column = builder.add(first, I64(start))
        place = builder.udiv(column, I64(PANEL)), depth, builder.urem(column, I64(PANEL))
        slab.store(place, emit.shuffle(values, values, range(start, start + _PIECE)))


_add_outer = outer_adder(multiply_add)


@operation(lambda sums, *_: sums)
def _scaled(emit: Emitter, sums: Tile, row_steps: Memory, first_row: ir.Value, column_steps: ir.Value) -> Tile:
    """The floats that a tile of integer sums stands for."""
    builder = emit.builder
    lanes = column_steps.type.count
    tile = []
    for row, words in enumerate(sums):
        step = builder.extract_element(row_steps.load([builder.add(first_row, I64(row))], 1), I32(0))
        values = sums_as_floats(emit, words)
        tile.append(builder.fmul(builder.fmul(values, column_steps), emit.splat(step, lanes)))
    return tile


@inlined
def _step_and_inverse(magnitudes: Lanes, zeros_if_finite: Lanes, steps: float) -> tuple[np.float32, np.float32]:
    """The step that puts the largest magnitude at so many steps. It is NaN unless every value was finite."""
    top = simd.largest(magnitudes)
    inverse = np.float32(steps) / top if top > TINY else np.float32(0)
    return top / np.float32(steps) + simd.total(zeros_if_finite), inverse


@compiled
def _round_rows(words: np.ndarray, steps: np.ndarray, dy: np.ndarray) -> None:
    """Write rows of at most `2 * WORDS` values as pairs, with zeros up to a whole tile of the weights."""
    for i in range(len(dy)):
        magnitudes = zeros_if_finite = simd.splat(0.0, COLUMNS)
        for j in range(0, dy.shape[1], COLUMNS):
            prefetch(dy, (i + 4, j))
            prefetch(dy, (i + 4, j + COLUMNS // 2))
            values = simd.load_within(dy, (i, j), COLUMNS)
            magnitudes = simd.maximum(simd.absolute(values), magnitudes)
            zeros_if_finite += values * 0.0
        steps[i], inverse = _step_and_inverse(magnitudes, zeros_if_finite, LARGEST)
        for j in range(0, dy.shape[1], COLUMNS):
            simd.store(words, (i, j // 2), paired_along(simd.load_within(dy, (i, j), COLUMNS) * inverse))


@compiled
def _add_int16_product(dx: np.ndarray, strip: Matrix, slab: np.ndarray, column_steps: np.ndarray) -> None:
    words, row_steps = strip
    for j in range(0, dx.shape[1], PANEL):
        panel = slab[j // PANEL]
        for i in range(0, len(dx), TILE_ROWS):
            for row in range(i, i + TILE_ROWS):
                for line in range(0, PANEL, 16):
                    prefetch(dx, (row, j + line))
            sums = zero_tile(TILE_ROWS, PANEL)
            for depth in range(len(panel)):
                sums = _add_outer(sums, words, i, depth, simd.load(panel, (depth, 0), PANEL))
            add_tile(dx, i, j, _scaled(sums, row_steps, i, simd.load(column_steps, (j,), PANEL)))


@inlined
def _prefetch_output(blocks: np.ndarray, tile: int, group: int, output: int) -> None:
    """Each of a block's outputs fetches its share of the block two groups on."""
    prefetch(blocks, (tile, group + 2, output * (blocks.shape[2] // COLUMNS)))


def by_int16(bits: int) -> Callable[..., None]:
    """Make `dx += dy @ w[:, first_column:]`, with both sides rounded to about 12 bits."""
    scale_steps = LARGEST / 2 ** (bits - 1)

    @inlined
    def unpack(slab: np.ndarray, steps: np.ndarray, blocks: np.ndarray, scales: np.ndarray) -> None:
        for group in range(blocks.shape[1]):
            magnitudes = zeros_if_finite = simd.splat(0.0, COLUMNS)
            for tile in range(len(blocks)):
                values = simd.load(scales, (tile, group, 0), COLUMNS)
                magnitudes = simd.maximum(simd.absolute(values), magnitudes)
                zeros_if_finite += values * 0.0
            step, inverse = _step_and_inverse(magnitudes, zeros_if_finite, scale_steps)
            simd.store(steps, (group * GROUP,), simd.splat(step, GROUP))
            for tile in range(len(blocks)):
                for output in range(0, COLUMNS, 2):
                    _prefetch_output(blocks, tile, group, output)
                    first = _integers(blocks, (tile, group, output), bits)
                    second = _integers(blocks, (tile, group, output + 1), bits)
                    first *= inverse * item(scales, (tile, group, output))
                    second *= inverse * item(scales, (tile, group, output + 1))
                    place = (tile * COLUMNS + output) // 2, group * GROUP
                    _store_group(slab, place, paired_across(first, second))

    @inlined
    def add_product(dx: np.ndarray, dy: np.ndarray, matrix: Matrix, first_column: int, scratch: Scratch) -> None:
        slab, column_steps, words, row_steps = scratch
        blocks, scales = matrix
        groups = slice(first_column // GROUP, -(-(first_column + dx.shape[1]) // GROUP))
        for start in range(0, dy.shape[1], 2 * WORDS):
            tiles = slice(start // COLUMNS, (start + 2 * WORDS) // COLUMNS)
            unpack(slab, column_steps, blocks[tiles, groups], scales[tiles, groups])
            filled = slab[:, : len(blocks[tiles]) * COLUMNS // 2]
            for i in range(0, len(dx), STRIP):
                _round_rows(words, row_steps, dy[i : i + STRIP, start : start + 2 * WORDS])
                _add_int16_product(dx[i : i + STRIP], (words, row_steps), filled, column_steps)

    return add_product


def by_floats(bits: int) -> Callable[..., None]:
    """Make `dx += dy @ w[:, first_column:]`, with nothing rounded."""

    @inlined
    def unpack(slab: np.ndarray, blocks: np.ndarray, scales: np.ndarray) -> None:
        for tile in range(len(blocks)):
            for group in range(blocks.shape[1]):
                for output in range(COLUMNS):
                    _prefetch_output(blocks, tile, group, output)
                    weights = _integers(blocks, (tile, group, output), bits) * item(scales, (tile, group, output))
                    _store_group(slab, (tile * COLUMNS + output, group * GROUP), weights)

    @inlined
    def add_product(dx: np.ndarray, dy: np.ndarray, matrix: Matrix, first_column: int, scratch: Scratch) -> None:
        slab, _, strip, _ = scratch
        blocks, scales = matrix
        groups = slice(first_column // GROUP, -(-(first_column + dx.shape[1]) // GROUP))
        for start in range(0, dy.shape[1], WORDS):
            tiles = slice(start // COLUMNS, (start + WORDS) // COLUMNS)
            unpack(slab, blocks[tiles, groups], scales[tiles, groups])
            depth = min(WORDS, dy.shape[1] - start)
            for i in range(0, len(dx), STRIP):
                rows = strip[: min(STRIP, len(dx) - i), :depth]
                copy(rows, dy[i:, start:])
                for j in range(0, dx.shape[1], PANEL):
                    matmul(dx[i : i + STRIP, j : j + PANEL], rows, slab[j // PANEL, :depth], True)

    return add_product


def scratch_for(width: int) -> tuple[ShapeDtypeStruct, ...]:
    """A slab and the steps of its columns, then a strip of `dy` and the steps of its rows.

    `width` must be whole groups and whole panels. One more vector in a strip's rows spreads them over the cache's sets.
    """
    return floats(width // PANEL, WORDS, PANEL), floats(width), floats(STRIP, WORDS + LANES), floats(STRIP)
