"""One walk over the entries of each layout, and the products that any walk gives.

`walk(layout, rows, part, parts, visit, work)` calls `visit(work, entry, row, column, next_column)` for the values of
one part of the rows, which `span` gives. Rows and entries are always in range. A visitor must check the
column, which also skips padding; `next_column` is only a hint for the prefetcher.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sneppx_kernels.runtime.indexed import item, prefetch, put, within
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import load_within, store_within, total, zeros
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.spmv.layouts import SLICE, TILE_COLUMN_BITS, TILE_ROW_BITS, Columns, Diagonals, Rows, Tiles

AHEAD = 12
"""Entries between a prefetch and its use."""

STREAM_AHEAD = 1024
"""The same for arrays that are read in order. The processor's own prefetcher stops at every page's end."""


@inlined
def extent(starts: np.ndarray, i: int, limit: int) -> tuple[int, int]:
    """Range i of those that `starts` lists, kept inside [0, limit]."""
    return max(item(starts, (i,)), 0), min(item(starts, (i + 1,)), limit)


@inlined
def cut(starts: np.ndarray, part: int, parts: int) -> int:
    """Where part `part` of the ranges begins, when each range weighs one more than its length."""
    low, high = 0, len(starts) - 1
    goal = (high + item(starts, (high,))) * part // parts
    if part == 0 or part == parts:
        return high if part else 0
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if middle + item(starts, (middle,)) <= goal else (low, middle - 1)
    return low


@inlined
def span_rows(a: Rows, rows: int, part: int, parts: int) -> tuple[int, int]:
    return cut(a.row_ptrs, part, parts), cut(a.row_ptrs, part + 1, parts)


@inlined
def _walk_rows(a: Rows, rows: int, part: int, parts: int, visit: Any, work: Any) -> None:
    entries = len(a.col_indices)
    for row in range(*span_rows(a, rows, part, parts)):
        for entry in range(*extent(a.row_ptrs, row, entries)):
            ahead = item(a.col_indices, (min(entry + AHEAD, entries - 1),))
            visit(work, entry, row, item(a.col_indices, (entry,)), ahead)


@inlined
def span_evenly(a: Any, rows: int, part: int, parts: int) -> tuple[int, int]:
    size = -(-rows // (parts * SLICE)) * SLICE
    return min(part * size, rows), min((part + 1) * size, rows)


@inlined
def _walk_columns(a: Columns, rows: int, part: int, parts: int, visit: Any, work: Any) -> None:
    low, high = span_evenly(a, rows, part, parts)
    for first in range(low, high, 4 * SLICE):
        for j in range(len(a.col_indices) // rows):
            for row in range(first, min(first + 4 * SLICE, high)):
                column = item(a.col_indices, (j * rows + row,))
                visit(work, j * rows + row, row, column, column)


@inlined
def _walk_diagonals(a: Diagonals, rows: int, part: int, parts: int, visit: Any, work: Any) -> None:
    low, high = span_evenly(a, rows, part, parts)
    for first in range(low, high, SLICE):
        for diagonal in range(*extent(a.starts, first // SLICE, len(a.columns))):
            for lane in range(SLICE):
                present = item(a.masks, (diagonal,)) >> lane & 1 and first + lane < high
                column = item(a.columns, (diagonal,)) + lane if present else -1
                visit(work, diagonal * SLICE + lane, min(first + lane, high - 1), column, column + SLICE)


@inlined
def _span_tiles(a: Tiles, rows: int, part: int, parts: int) -> tuple[int, int]:
    bands = len(a.bands) - 1
    return max(item(a.bands, (bands * part // parts,)), 0), min(item(a.bands, (bands * (part + 1) // parts,)), rows)


@inlined
def _walk_tiles(a: Tiles, rows: int, part: int, parts: int, visit: Any, work: Any) -> None:
    bands = len(a.bands) - 1
    tiles = (len(a.starts) - 1) // bands
    for band in range(bands * part // parts, bands * (part + 1) // parts):
        first = max(item(a.bands, (band,)), 0)
        for tile in range(tiles):
            for entry in range(*extent(a.starts, band * tiles + tile, len(a.places))):
                place = item(a.places, (entry,))
                row, column = (
                    first + (place & (1 << TILE_ROW_BITS) - 1),
                    (tile << TILE_COLUMN_BITS) + (place >> TILE_ROW_BITS),
                )
                prefetch(a.places, (entry + STREAM_AHEAD,))
                if within(row, rows):
                    visit(work, entry, row, column, column)


_WALKS = {
    Rows: (span_rows, _walk_rows),
    Columns: (span_evenly, _walk_columns),
    Diagonals: (span_evenly, _walk_diagonals),
    Tiles: (_span_tiles, _walk_tiles),
}


@inlined
def _multiply_one(work: Any, entry: int, row: int, column: int, _: int) -> None:
    values, x, y = work
    prefetch(values, (entry + STREAM_AHEAD,))
    prefetch(x, (column + STREAM_AHEAD,))
    if within(column, len(x)):
        put(y, (row,), item(y, (row,)) + item(values, (entry,)) * item(x, (column,)))


@inlined
def _scatter_one(work: Any, entry: int, row: int, column: int, _: int) -> None:
    values, x, y = work
    if within(column, len(y)):
        put(y, (column,), item(y, (column,)) + item(values, (entry,)) * item(x, (row,)))


@inlined
def _sample_one(work: Any, entry: int, row: int, column: int, _: int) -> None:
    y, x, values = work
    put(values, (entry,), item(y, (row,)) * item(x, (column,)) if within(column, len(x)) else 0.0)


@inlined
def prefetch_row(x: np.ndarray, row: int) -> None:
    for j in range(0, x.shape[1], 16):
        prefetch(x, (row, j))


@inlined
def _add_row(y: np.ndarray, target: int, factor: float, x: np.ndarray, source: int) -> None:
    for j in range(0, x.shape[1], LANES):
        store_within(y, (target, j), load_within(y, (target, j), LANES) + factor * load_within(x, (source, j), LANES))


@inlined
def _multiply_many(work: Any, entry: int, row: int, column: int, ahead: int) -> None:
    values, x, y = work
    prefetch_row(x, ahead)
    if within(column, len(x)):
        _add_row(y, row, item(values, (entry,)), x, column)


@inlined
def _scatter_many(work: Any, entry: int, row: int, column: int, ahead: int) -> None:
    values, x, y = work
    prefetch_row(y, ahead)
    if within(column, len(y)):
        _add_row(y, column, item(values, (entry,)), x, row)


@inlined
def _sample_many(work: Any, entry: int, row: int, column: int, ahead: int) -> None:
    y, x, values = work
    prefetch_row(x, ahead)
    product = zeros(x, LANES)
    if within(column, len(x)):
        for j in range(0, x.shape[1], LANES):
            product += load_within(y, (row, j), LANES) * load_within(x, (column, j), LANES)
    put(values, (entry,), total(product))


@functools.cache
def tasks(layout: type) -> dict[str, Callable[..., None]]:
    """The tasks of one layout. Those called `_one` take vectors, and those called `_many` matrices."""
    span, walk = _WALKS[layout]

    @compiled
    def multiply_one(part: int, operands: Any, y: np.ndarray, _: tuple[()], parts: int) -> None:
        values, x, a = operands
        for row in range(*span(a, len(y), part, parts)):
            put(y, (row,), 0.0)
        walk(a, len(y), part, parts, _multiply_one, (values, x, y))

    @compiled
    def multiply_many(part: int, operands: Any, y: np.ndarray, _: tuple[()], parts: int) -> None:
        values, x, a = operands
        fill(y[slice(*span(a, len(y), part, parts))], 0.0)
        walk(a, len(y), part, parts, _multiply_many, (values, x, y))

    @compiled
    def scatter_one(share: int, operands: Any, y: np.ndarray, _: tuple[()], __: int) -> None:
        values, x, a = operands
        fill(y[share : share + 1], 0.0)
        walk(a, len(x), share, len(y), _scatter_one, (values, x, y[share]))

    @compiled
    def scatter_precisely(share: int, operands: Any, y: np.ndarray, sums: np.ndarray, _: int) -> None:
        """Sums are float64, because a column's entries are added one by one, and a hub may have millions."""
        values, x, a = operands
        for column in range(len(sums)):
            put(sums, (column,), 0.0)
        walk(a, len(x), share, len(y), _scatter_one, (values, x, sums))
        for column in range(len(sums)):
            put(y, (share, column), item(sums, (column,)))

    @compiled
    def scatter_many(task: int, operands: Any, y: np.ndarray, _: tuple[()], width: int) -> None:
        values, x, a = operands
        group, share = divmod(task, len(y))
        mine = slice(group * width, (group + 1) * width)
        fill(y[share, :, mine], 0.0)
        walk(a, len(x), share, len(y), _scatter_many, (values, x[:, mine], y[share, :, mine]))

    @compiled
    def sample_one(part: int, operands: Any, values: np.ndarray, _: tuple[()], parts: int) -> None:
        y, x, a = operands
        walk(a, len(y), part, parts, _sample_one, (y, x, values))

    @compiled
    def sample_many(part: int, operands: Any, values: np.ndarray, _: tuple[()], parts: int) -> None:
        y, x, a = operands
        walk(a, len(y), part, parts, _sample_many, (y, x, values))

    every = multiply_one, multiply_many, scatter_one, scatter_precisely, scatter_many, sample_one, sample_many
    return {task.__name__: task for task in every}
