"""Products with a dense matrix, whose rows lie along the lanes. Tasks are compiled for a few widths."""

import functools
from collections.abc import Callable

import numpy as np

from sneppx_kernels.runtime.bridge import Tree
from sneppx_kernels.runtime.indexed import item, prefetch, put, within
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import Lanes, load, load_within, store, store_within, total, zeros
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.spmv.cpu_walks import AHEAD, WALKS, extent, is_scattered, prefetch_entries
from sneppx_kernels.spmv.layouts import Rows

LINES_AHEAD = 128
"""The most cache lines of dense rows that are on their way at once."""

WIDEST = 8 * LANES
"""Dense columns that are summed at once, in half of the registers of AVX2."""

RUN = 1024
"""Entries of a long row that are added up before they join the rest."""


def lanes_for(width: int) -> int:
    return min(max(8, 1 << (width - 1).bit_length()), WIDEST)


@functools.cache
def tasks(layout: type, lanes: int, ragged: bool, large: bool, long_rows: bool) -> dict[str, Callable[..., None]]:
    """For dense rows that may end inside a vector (`ragged`), in a matrix too `large` for the cache.

    With `long_rows`, CSR adds up each row in runs, which keeps float32 accurate.
    """
    span, walk = WALKS[layout]
    read, write = (load_within, store_within) if ragged else (load, store)

    @inlined
    def fetch(x: np.ndarray, row: int, j: int) -> None:
        if large:
            for line in range(0, lanes, 16):
                prefetch(x, (row, j + line))

    @inlined
    def add_row(y: np.ndarray, target: int, factor: float, x: np.ndarray, source: int, j: int) -> None:
        term = factor * read(x, (source, j), lanes)
        write(y, (target, j), read(y, (target, j), lanes) + term)

    @inlined
    def multiply_entry(work: Tree, entry: int, row: int, column: int, ahead: int) -> None:
        values, x, y, j = work
        fetch(x, ahead, j)
        if within(column, len(x)):
            add_row(y, row, item(values, (entry,)), x, column, j)

    @inlined
    def scatter_entry(work: Tree, entry: int, row: int, column: int, ahead: int) -> None:
        values, x, y, j = work
        fetch(y, ahead, j)
        if within(column, len(y)):
            add_row(y, column, item(values, (entry,)), x, row, j)

    @inlined
    def sample_entry(work: Tree, entry: int, row: int, column: int, ahead: int) -> None:
        y, x, values, j = work
        fetch(x, ahead, j)
        sum_ = item(values, (entry,)) if j else x.dtype.type(0)
        if within(column, len(x)):
            sum_ += total(read(y, (row, j), lanes) * read(x, (column, j), lanes))
        put(values, (entry,), sum_)

    def row_summer(ahead: int) -> Callable[..., None]:
        @inlined
        def term(values: np.ndarray, x: np.ndarray, columns: np.ndarray, entry: int, j: int) -> Lanes:
            if ahead:
                fetch(x, item(columns, (min(entry + ahead, len(columns) - 1),)), j)
            column = item(columns, (entry,))
            return item(values, (entry,)) * read(x, (column, j), lanes) if within(column, len(x)) else zeros(x, lanes)

        @inlined
        def sum_run(values: np.ndarray, x: np.ndarray, columns: np.ndarray, entry: int, stop: int, j: int) -> Lanes:
            """The sums stay in registers. Narrow rows take two, so that each addition need not wait for the last."""
            even = zeros(x, lanes)
            odd = zeros(x, lanes)
            prefetch_entries(values, columns, entry)
            while entry + 3 < stop:
                prefetch_entries(values, columns, entry)
                for i in range(0, 4, 2):
                    even += term(values, x, columns, entry + i, j)
                    if lanes < WIDEST:
                        odd += term(values, x, columns, entry + i + 1, j)
                    else:
                        even += term(values, x, columns, entry + i + 1, j)
                entry += 4
            for rest in range(entry, stop):
                even += term(values, x, columns, rest, j)
            return even + odd

        @inlined
        def sum_rows(operands: Tree, y: np.ndarray, first: int, last: int, j: int) -> None:
            values, x, a = operands
            for row in range(first, last):
                start, stop = extent(a.row_ptrs, row, len(values))
                if long_rows and stop - start > RUN:
                    sums = zeros(x, lanes)
                    for run in range(start, stop, RUN):
                        sums += sum_run(values, x, a.col_indices, run, min(run + RUN, stop), j)
                else:
                    sums = sum_run(values, x, a.col_indices, start, stop, j)
                write(y, (row, j), sums)

        return sum_rows

    sum_near_rows = row_summer(0)
    sum_far_rows = row_summer(min(2 * AHEAD, LINES_AHEAD * 16 // lanes))

    @compiled
    def multiply_rows(part: int, operands: Tree, y: np.ndarray, _: tuple[()], parts: int) -> None:
        _values, _x, a = operands
        first, last = span(a, len(y), part, parts)
        begin = max(item(a.row_ptrs, (first,)), 0)
        end = min(item(a.row_ptrs, (last,)), len(a.col_indices))
        for j in range(0, y.shape[1], lanes):
            if large and is_scattered(a.col_indices, begin, end):
                sum_far_rows(operands, y, first, last, j)
            else:
                sum_near_rows(operands, y, first, last, j)

    @compiled
    def multiply(part: int, operands: Tree, y: np.ndarray, _: tuple[()], parts: int) -> None:
        values, x, a = operands
        fill(y[slice(*span(a, len(y), part, parts))], 0.0)
        for j in range(0, y.shape[1], lanes):
            walk(a, len(y), part, parts, multiply_entry, (values, x, y, j))

    @compiled
    def scatter(task: int, operands: Tree, y: np.ndarray, _: tuple[()], __: int) -> None:
        """One vector's width of dense columns, for one of `len(y)` shares of the rows."""
        values, x, a = operands
        group, share = divmod(task, len(y))
        fill(y[share, :, group * lanes : (group + 1) * lanes], 0.0)
        walk(a, len(x), share, len(y), scatter_entry, (values, x, y[share], group * lanes))

    @compiled
    def sample(part: int, operands: Tree, values: np.ndarray, _: tuple[()], parts: int) -> None:
        y, x, a = operands
        for j in range(0, x.shape[1], lanes):
            walk(a, len(y), part, parts, sample_entry, (y, x, values, j))

    return {"multiply": multiply_rows if layout is Rows else multiply, "scatter": scatter, "sample": sample}
