"""One block of the product, a slab of the inner axis at a time, and the choice of the block."""

import itertools
from math import ceil
from typing import NamedTuple

import numpy as np

from sneppx_kernels.grouped_matmul.winograd.operands import pack, pack_transposed, prefetch_row, prepare_rows
from sneppx_kernels.grouped_matmul.winograd.tile import COLUMNS, ROWS, add_terms, corrected
from sneppx_kernels.runtime.bridge import Buffer, floats
from sneppx_kernels.runtime.indexed import prefetch, reshaped
from sneppx_kernels.runtime.matrix import fill, transpose
from sneppx_kernels.runtime.partition import Shape, block_count, even_size
from sneppx_kernels.runtime.target import LANES, LINE_FLOATS, compiled, inlined
from sneppx_kernels.runtime.tile import add_tile, load_tile, store_tile, zero_tile

DEPTH = 288
WIDTH = 512
"""The largest slab, which takes over half of the L2 cache."""

STRIP = 48 if LANES == 16 else 80
"""The rows of a transposed `x` that are turned at a time: whole tiles, and whole cache lines."""

TALLEST = 2048
"""The most rows in a task's block."""

SMALLEST = 128
"""With fewer rows, columns or terms than this, preparing the operands takes what the pairs save."""

_PREPARING = 32
"""A block takes about as long to prepare as to multiply so many more rows and columns."""

_ROW_STRIDE = DEPTH + LINE_FLOATS


class Scratch(NamedTuple):
    slab: Buffer
    of_panels: Buffer  # Their statistics.
    rows: Buffer  # A tile's.
    of_rows: Buffer
    strip: Buffer
    sums: Buffer  # Tile after tile. Summing in the result is a quarter slower if another core has the next columns.


Upcoming = tuple[np.ndarray, int, int]
"""A block that is needed soon, which share of it to prefetch now, and of how many."""


@inlined
def _prefetch_share(upcoming: Upcoming, panel: int, panels: int) -> None:
    """Each panel fetches a few of the share's rows. All at once, they would stall the processor."""
    block, share, shares = upcoming
    i = share * panels + panel
    while i < len(block):
        prefetch_row(block, i)
        i += shares * panels


@inlined
def _prefetch_tile(matrix: np.ndarray, j: int) -> None:
    for i in range(ROWS):
        for line in range(0, COLUMNS, LINE_FLOATS):
            prefetch(matrix, (i, j + line))


@compiled
def _multiply_rows(
    y: np.ndarray,
    sums: np.ndarray,
    scratch: Scratch,
    third: int,
    place: tuple[bool, bool],
    next_x: Upcoming,
    next_w: Upcoming,
) -> None:
    """A tile's prepared rows, by the whole slab. `place` tells whether that is the first, and whether the last."""
    is_first, is_last = place
    rows = reshaped(scratch.rows, (ROWS, _ROW_STRIDE))  # With constant strides, all rows share an address register.
    panels = -(-y.shape[1] // COLUMNS)
    for number in range(panels):
        panel = reshaped(scratch.slab[number], (DEPTH, COLUMNS))
        own_sums = reshaped(sums[number], (ROWS, COLUMNS))
        _prefetch_tile(own_sums, 0)
        if is_last:
            _prefetch_tile(y, number * COLUMNS)
        _prefetch_share(next_x, number, panels)
        _prefetch_share(next_w, number, panels)

        tile = zero_tile(ROWS, COLUMNS)
        for k in range(third):
            tile = add_terms(tile, rows, panel, (k, third + k, 2 * third + k))
        tile = corrected(tile, scratch.of_rows, scratch.of_panels[number])

        if is_first:
            store_tile(own_sums, 0, 0, tile)
        else:
            add_tile(own_sums, 0, 0, tile)
        if is_last:
            store_tile(y, 0, number * COLUMNS, load_tile(own_sums, 0, 0, ROWS, COLUMNS))


@compiled
def multiply(y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: tuple[bool, bool], scratch: Scratch) -> None:
    """`y = x @ w` for a block of at most `WIDTH` columns. It takes both as they lie, and whether each is transposed."""
    x_transposed, w_transposed = transposed
    inner = len(x) if x_transposed else x.shape[1]
    if inner == 0:
        fill(y, 0.0)
    slabs = -(-inner // DEPTH)
    depth = -(-inner // (3 * LINE_FLOATS * max(slabs, 1))) * 3 * LINE_FLOATS  # Each third has whole cache lines.
    tiles = -(-len(y) // ROWS)
    for number in range(slabs):
        part = slice(number * depth, min((number + 1) * depth, inner))
        following = slice(part.stop, part.stop + depth)
        third = -(-(part.stop - part.start) // 3)
        place = number == 0, number == slabs - 1
        if w_transposed:
            pack_transposed(scratch.slab, scratch.of_panels, w[:, part], third)
        else:
            pack(scratch.slab, scratch.of_panels, w[part], third)
        next_slab = w[:, following] if w_transposed else w[following]
        for tile in range(tiles):
            i = tile * ROWS
            if x_transposed:
                within = i % STRIP
                if within == 0:
                    transpose(scratch.strip, x[part, i : i + STRIP])
                own = scratch.strip[within : within + ROWS, : part.stop - part.start]
                next_strip = i - within + STRIP
                next_x = x[part, next_strip : next_strip + STRIP], within // ROWS, STRIP // ROWS
            else:
                own = x[i : i + ROWS, part]
                next_x = x[i + ROWS : i + 2 * ROWS, part], 0, 1
            prepare_rows(scratch.rows, scratch.of_rows, own, third)
            _multiply_rows(y[i : i + ROWS], scratch.sums[tile], scratch, third, place, next_x, (next_slab, tile, tiles))


def scratch_for(block: Shape) -> Scratch:
    height, width = block
    panels = ceil(width / COLUMNS)
    return Scratch(
        slab=floats(panels, DEPTH + 1, COLUMNS),  # One more row spreads the panels over the cache.
        of_panels=floats(panels, 2, COLUMNS),
        rows=floats(ROWS, _ROW_STRIDE),
        of_rows=floats(2, ROWS),
        strip=floats(STRIP, _ROW_STRIDE),
        sums=floats(ceil(height / ROWS), panels, ROWS, COLUMNS),
    )


def block_for(shape: Shape, threads: int) -> Shape:
    """The block with which the threads finish first. Large ones are prepared least often, but may divide unevenly."""

    def sizes(size: int, largest: int, multiple: int) -> list[int]:
        fewest = ceil(size / largest)
        return [even_size(size, ceil(size / pieces), multiple) for pieces in range(fewest, fewest + threads)]

    def duration(block: Shape) -> int:
        height, width = block
        return ceil(block_count(shape, block) / threads) * (height + _PREPARING) * (width + _PREPARING)

    rows, columns = shape
    return min(itertools.product(sizes(rows, TALLEST, ROWS), sizes(columns, WIDTH, COLUMNS)), key=duration)
