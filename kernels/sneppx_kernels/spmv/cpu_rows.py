"""CSR and ELL products that keep a row's sum in registers: the four strategies, and CSR times a dense matrix."""

from typing import Any

import numpy as np

from sneppx_kernels.runtime.indexed import first_lanes, gather, item, load_where, put, within
from sneppx_kernels.runtime.simd import load, load_within, store_within, total, where, zeros
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.spmv.cpu_walks import AHEAD, cut, extent, prefetch_row, span_evenly, span_rows

LONG_ROW = 64
"""From this length, the merge path sums a row in vectors."""

WIDE = 4 * LANES


@inlined
def _term(values: np.ndarray, columns: np.ndarray, x: np.ndarray, entry: int) -> Any:
    column = item(columns, (entry,))
    return item(values, (entry,)) * item(x, (column,)) if within(column, len(x)) else x.dtype.type(0)


@inlined
def _scalar_dot(values: np.ndarray, columns: np.ndarray, x: np.ndarray, entry: int, stop: int) -> Any:
    sum_ = x.dtype.type(0)
    while entry + 1 < stop:
        sum_ += _term(values, columns, x, entry) + _term(values, columns, x, entry + 1)
        entry += 2
    return sum_ + _term(values, columns, x, entry) if entry < stop else sum_


@inlined
def _vector_dot(values: np.ndarray, columns: np.ndarray, x: np.ndarray, entry: int, stop: int) -> Any:
    sums = zeros(x, LANES)
    while entry + LANES <= stop:
        first = item(columns, (entry,))
        # Columns rise, so these are neighbours if the ends are; a load is far cheaper than a gather.
        if item(columns, (entry + LANES - 1,)) == first + LANES - 1 and 0 <= first <= len(x) - LANES:
            xs = load(x, (first,), LANES)
        else:
            xs = gather(x, load(columns, (entry,), LANES), first_lanes(LANES, LANES))
        sums += load(values, (entry,), LANES) * xs
        entry += LANES
    if entry < stop:
        rest = first_lanes(stop - entry, LANES)
        sums += load_where(values, (entry,), rest) * gather(x, load_where(columns, (entry,), rest), rest)
    return total(sums)


@inlined
def _by_rows(part: int, operands: Any, y: np.ndarray, parts: int, dot: Any) -> None:
    values, x, a = operands
    for row in range(*span_rows(a, len(y), part, parts)):
        start, stop = extent(a.row_ptrs, row, len(values))
        put(y, (row,), dot(values, a.col_indices, x, start, stop))


@compiled
def scalar_csr(part: int, operands: Any, y: np.ndarray, _: tuple[()], parts: int) -> None:
    """One row at a time, one entry at a time."""
    _by_rows(part, operands, y, parts, _scalar_dot)


@compiled
def vector_csr(part: int, operands: Any, y: np.ndarray, _: tuple[()], parts: int) -> None:
    """One row at a time, with the lanes along it."""
    _by_rows(part, operands, y, parts, _vector_dot)


@inlined
def _any_dot(values: np.ndarray, columns: np.ndarray, x: np.ndarray, start: int, stop: int) -> Any:
    if stop - start < LONG_ROW:
        return _scalar_dot(values, columns, x, start, stop)
    return _vector_dot(values, columns, x, start, stop)


@compiled
def merge_path(part: int, operands: Any, results: Any, _: tuple[()], parts: int) -> None:
    """Equal shares of rows plus entries, even inside a row (Merrill and Garland 2016).

    A part finishes the rows that end in it, and leaves its sum for the row that runs on as a carry.
    """
    (values, x, a), (y, carry_rows, carries) = operands, results
    first, last = cut(a.row_ptrs, part, parts), cut(a.row_ptrs, part + 1, parts)
    length = len(y) + len(values)
    begin, end = max(length * part // parts - first, 0), min(length * (part + 1) // parts - last, len(values))
    for row in range(first, last):
        stop = min(item(a.row_ptrs, (row + 1,)), end)
        put(y, (row,), _any_dot(values, a.col_indices, x, begin, stop))
        begin = max(begin, stop)
    carry_rows[part], carries[part] = last, _any_dot(values, a.col_indices, x, begin, end)


@compiled
def ell(part: int, operands: Any, y: np.ndarray, _: tuple[()], parts: int) -> None:
    """Lanes across rows, which the column-major layout makes neighbours in memory."""
    values, x, a = operands
    low, high = span_evenly(a, len(y), part, parts)
    for first in range(low, high, 1024):
        mine = y[first : min(first + 1024, high)]
        for row in range(0, len(mine), LANES):
            store_within(mine, (row,), zeros(x, LANES))
        for j in range(len(values) // len(y)):
            for row in range(0, len(mine), LANES):
                entry, present = (j * len(y) + first + row,), first_lanes(len(mine) - row, LANES)
                columns, sums = load_where(a.col_indices, entry, present), load_within(mine, (row,), LANES)
                terms = load_where(values, entry, present) * gather(x, columns, present)
                store_within(mine, (row,), where(columns > -1, sums + terms, sums))


def _rows_times_dense(lanes: int) -> Any:
    @inlined
    def multiply(operands: Any, y: np.ndarray, row: int, j: int) -> None:
        values, x, a = operands
        sums = zeros(x, lanes)
        for entry in range(*extent(a.row_ptrs, row, len(values))):
            prefetch_row(x[:, j : j + lanes], item(a.col_indices, (min(entry + AHEAD, len(values) - 1),)))
            column = item(a.col_indices, (entry,))
            if within(column, len(x)):
                sums += item(values, (entry,)) * load_within(x, (column, j), lanes)
        store_within(y, (row, j), sums)

    return multiply


_narrow, _wide = _rows_times_dense(LANES), _rows_times_dense(WIDE)


@compiled
def rows_times_dense(part: int, operands: Any, y: np.ndarray, _: tuple[()], parts: int) -> None:
    for row in range(*span_rows(operands[2], len(y), part, parts)):
        if y.shape[1] <= LANES:
            _narrow(operands, y, row, 0)
        else:
            for j in range(0, y.shape[1], WIDE):
                _wide(operands, y, row, j)
