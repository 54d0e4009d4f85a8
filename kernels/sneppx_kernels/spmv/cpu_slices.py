"""Products with a vector for the layouts whose lanes lie across a slice of rows."""

import numpy as np

from sneppx_kernels.runtime.bridge import Tree
from sneppx_kernels.runtime.indexed import (
    first_lanes,
    gather,
    item,
    lanes_of,
    load_where,
    prefetch,
    store_where,
    within,
)
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import Lanes, load, load_within, store, store_within, where, zeros
from sneppx_kernels.runtime.target import compiled, inlined
from sneppx_kernels.spmv.cpu_walks import STREAM_AHEAD, extent, prefetch_entries, span_evenly
from sneppx_kernels.spmv.layouts import SLICE, Diagonals


@inlined
def _diagonal(a: Diagonals, diagonal: int, columns: int) -> tuple[int, Lanes]:
    """A diagonal's first column, and the mask of its entries that lie inside the matrix."""
    column = item(a.columns, (diagonal,))
    bits = item(a.masks, (diagonal,))
    if within(column, max(columns - SLICE + 1, 0)):
        return column, lanes_of(bits, SLICE)
    before_first_column = min(max(-column, 0), SLICE)
    bits &= -1 << before_first_column
    return column, lanes_of(bits, SLICE) & first_lanes(columns - column, SLICE)


@compiled
def diagonals_multiply(part: int, operands: Tree, y: np.ndarray, _: tuple[()], parts: int) -> None:
    values, x, a = operands
    low, high = span_evenly(a, len(y), part, parts)
    for row in range(low, high, SLICE):
        sums = zeros(x, SLICE)
        for diagonal in range(*extent(a.starts, row // SLICE, len(a.columns))):
            column, mask = _diagonal(a, diagonal, len(x))
            prefetch(values, (diagonal * SLICE + STREAM_AHEAD,))
            sums = where(mask, sums + load(values, (diagonal * SLICE,), SLICE) * load_where(x, (column,), mask), sums)
        store_within(y, (row,), sums)


@compiled
def diagonals_scatter(share: int, operands: Tree, y: np.ndarray, _: tuple[()], __: int) -> None:
    values, x, a = operands
    fill(y[share : share + 1], 0.0)
    low, high = span_evenly(a, len(x), share, len(y))
    for row in range(low, high, SLICE):
        xs = load_within(x, (row,), SLICE)
        for diagonal in range(*extent(a.starts, row // SLICE, len(a.columns))):
            column, mask = _diagonal(a, diagonal, y.shape[1])
            prefetch(values, (diagonal * SLICE + STREAM_AHEAD,))
            terms = load(values, (diagonal * SLICE,), SLICE) * xs
            store_where(y, (share, column), load_where(y, (share, column), mask) + terms, mask)


@compiled
def diagonals_sample(part: int, operands: Tree, values: np.ndarray, _: tuple[()], parts: int) -> None:
    y, x, a = operands
    low, high = span_evenly(a, len(y), part, parts)
    for row in range(low, high, SLICE):
        ys = load_within(y, (row,), SLICE)
        for diagonal in range(*extent(a.starts, row // SLICE, len(a.columns))):
            column, mask = _diagonal(a, diagonal, len(x))
            store(values, (diagonal * SLICE,), where(mask, ys * load_where(x, (column,), mask), 0.0))


@compiled
def slices_multiply(part: int, operands: Tree, y: np.ndarray, _: tuple[()], parts: int) -> None:
    values, x, a = operands
    low, high = span_evenly(a, len(y), part, parts)
    for row in range(low, high, SLICE):
        sums = zeros(x, SLICE)
        for step in range(*extent(a.starts, row // SLICE, len(a.columns))):
            entry = step * SLICE
            column = item(a.columns, (step,))
            prefetch_entries(values, a.offsets, entry)
            if within(column, len(x)):
                terms = load(values, (entry,), SLICE) * gather(x[column:], a.offsets, entry, SLICE)
                sums = where(lanes_of(item(a.masks, (step,)), SLICE), sums + terms, sums)
        store_within(y, (row,), sums)
