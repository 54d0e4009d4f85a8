"""Products with a vector for the layouts whose lanes lie across a slice of rows."""

import numpy as np
from llvmlite import ir

from sneppx_kernels.runtime.bridge import Tree
from sneppx_kernels.runtime.indexed import (
    first_lanes,
    gather,
    item,
    lanes_of,
    likely,
    load_where,
    prefetch,
    put,
    store_where,
    within,
)
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import Lanes, load, load_within, store, store_within, where, zeros
from sneppx_kernels.runtime.target import ISA, compiled, inlined
from sneppx_kernels.runtime.vector import Emitter, operation
from sneppx_kernels.spmv.cpu_walks import STREAM_AHEAD, extent, prefetch_entries, sorted_row, span_evenly, span_windows
from sneppx_kernels.spmv.layouts import SLICE, Diagonals

_EVERY_ROW = (1 << SLICE) - 1
_MASKS_ARE_FREE = ISA.mask_registers


@inlined
def _present(terms: Lanes, mask_bits: int) -> Lanes:
    """The terms of the rows that have an entry, and zero elsewhere. Most steps have one in every row."""
    if not _MASKS_ARE_FREE and likely(mask_bits == _EVERY_ROW):
        return terms
    return where(lanes_of(mask_bits, SLICE), terms, 0.0)


@inlined
def _is_inside(column: int, columns: int) -> bool:
    """Whether all of a diagonal lies in the matrix. It then needs no masked load or store, which are slow."""
    return within(column, max(columns - SLICE + 1, 0))


@inlined
def _clipped_mask(a: Diagonals, diagonal: int, columns: int) -> Lanes:
    """The mask of a diagonal's entries that lie inside the matrix."""
    column = item(a.columns, (diagonal,))
    before_first_column = min(max(-column, 0), SLICE)
    bits = item(a.masks, (diagonal,)) & (-1 << before_first_column)
    return lanes_of(bits, SLICE) & first_lanes(columns - column, SLICE)


@inlined
def _product(a: Diagonals, diagonal: int, factors: Lanes, x: np.ndarray) -> Lanes:
    """`factors` times `x` at a diagonal's entries, and zero elsewhere."""
    column = item(a.columns, (diagonal,))
    if _is_inside(column, len(x)):
        return where(lanes_of(item(a.masks, (diagonal,)), SLICE), factors * load(x, (column,), SLICE), 0.0)
    mask = _clipped_mask(a, diagonal, len(x))
    return where(mask, factors * load_where(x, (column,), mask), 0.0)


@compiled
def diagonals_multiply(part: int, operands: Tree, y: np.ndarray, _: tuple[()], parts: int) -> None:
    values, x, a = operands
    low, high = span_evenly(a, len(y), part, parts)
    for row in range(low, high, SLICE):
        sums = zeros(x, SLICE)
        for diagonal in range(*extent(a.starts, row // SLICE, len(a.columns))):
            prefetch(values, (diagonal * SLICE + STREAM_AHEAD,))
            sums += _product(a, diagonal, load(values, (diagonal * SLICE,), SLICE), x)
        store_within(y, (row,), sums)


@compiled
def diagonals_scatter(share: int, operands: Tree, y: np.ndarray, _: tuple[()], __: int) -> None:
    values, x, a = operands
    fill(y[share : share + 1], 0.0)
    sums = y[share]
    low, high = span_evenly(a, len(x), share, len(y))
    for row in range(low, high, SLICE):
        xs = load_within(x, (row,), SLICE)
        for diagonal in range(*extent(a.starts, row // SLICE, len(a.columns))):
            column = item(a.columns, (diagonal,))
            prefetch(values, (diagonal * SLICE + STREAM_AHEAD,))
            terms = load(values, (diagonal * SLICE,), SLICE) * xs
            if _is_inside(column, len(sums)):
                terms = where(lanes_of(item(a.masks, (diagonal,)), SLICE), terms, 0.0)
                store(sums, (column,), load(sums, (column,), SLICE) + terms)
            else:
                mask = _clipped_mask(a, diagonal, len(sums))
                store_where(sums, (column,), load_where(sums, (column,), mask) + terms, mask)


@compiled
def diagonals_sample(part: int, operands: Tree, values: np.ndarray, _: tuple[()], parts: int) -> None:
    y, x, a = operands
    low, high = span_evenly(a, len(y), part, parts)
    for row in range(low, high, SLICE):
        ys = load_within(y, (row,), SLICE)
        for diagonal in range(*extent(a.starts, row // SLICE, len(a.columns))):
            store(values, (diagonal * SLICE,), _product(a, diagonal, ys, x))


@operation(lambda vector, number: vector.dtype)
def _lane(emit: Emitter, vector: ir.Value, number: ir.Value) -> ir.Value:
    return emit.builder.extract_element(vector, number)


@compiled
def slices_multiply(part: int, operands: Tree, y: np.ndarray, _: tuple[()], parts: int) -> None:
    values, x, a = operands
    low, high = span_windows(a, len(y), part, parts)
    for first in range(low, high, SLICE):
        sums = zeros(x, SLICE)
        for step in range(*extent(a.starts, first // SLICE, len(a.columns))):
            entry = step * SLICE
            column = item(a.columns, (step,))
            prefetch_entries(values, a.offsets, entry)
            if within(column, len(x)):
                terms = load(values, (entry,), SLICE) * gather(x, column, a.offsets, entry, SLICE)
                sums += _present(terms, item(a.masks, (step,)))
        for lane in range(SLICE):
            row = sorted_row(a, first + lane)
            if row < high:
                put(y, (row,), _lane(sums, lane))
