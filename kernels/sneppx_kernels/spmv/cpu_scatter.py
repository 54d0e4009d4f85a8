"""The transpose of CSR times a vector.

The rows of a scattered matrix vary in length, and a walk mispredicts the end of each. So its terms are laid out first,
and then added in one loop over the entries.
"""

import numpy as np

from sneppx_kernels.runtime.bridge import Tree
from sneppx_kernels.runtime.indexed import item, prefetch, put, within
from sneppx_kernels.runtime.simd import load_within, store
from sneppx_kernels.runtime.target import LANES, inlined
from sneppx_kernels.spmv.cpu_rows import share_of
from sneppx_kernels.spmv.cpu_walks import (
    AHEAD,
    CACHED_BYTES,
    is_scattered,
    prefetch_entries,
    scatter_by_walk,
    scatter_tasks,
)
from sneppx_kernels.spmv.layouts import Rows

CHUNK = 512
"""Entries whose terms the transposed product lays out at a time."""

_by_walk = scatter_by_walk(Rows)


@inlined
def _lay_out(terms: np.ndarray, operands: Tree, row: int, begin: int, end: int) -> int:
    """Write each entry times its `x[row]`. A short row is one store, and the next overwrites what that has too many.

    Returns the row that is left open.
    """
    values, x, a = operands
    entry = begin
    while row < len(x):
        stop = item(a.row_ptrs, (row + 1,))
        factor = item(x, (row,))
        store(terms, (entry - begin,), factor * load_within(values, (entry,), LANES))
        for more in range(entry + LANES, min(stop, end), LANES):
            store(terms, (more - begin,), factor * load_within(values, (more,), LANES))
        if stop >= end:
            return row
        row = row + 1
        entry = max(entry, stop)
    for rest in range(entry, end):
        put(terms, (rest - begin,), 0.0)
    return row


@inlined
def _add(sums: np.ndarray, columns: np.ndarray, terms: np.ndarray, i: int) -> None:
    column = item(columns, (i,))
    if within(column, len(sums)):
        put(sums, (column,), item(sums, (column,)) + item(terms, (i,)))


@inlined
def _scatter(sums: np.ndarray, share: int, shares: int, operands: Tree, terms: np.ndarray) -> None:
    values, _x, a = operands
    if not is_scattered(a.col_indices, 0, len(values)):
        _by_walk(sums, share, shares, operands, terms)
        return
    row, _, first, last = share_of(a, share, shares)
    for begin in range(first, last, CHUNK):
        count = min(CHUNK, last - begin)
        columns = a.col_indices[begin:]
        row = _lay_out(terms, operands, row, begin, begin + count)
        far = sums.nbytes > CACHED_BYTES // 4 and count + AHEAD <= len(columns)
        for start in range(0, count - 7, 8):
            prefetch_entries(values, a.col_indices, begin + start)
            for i in range(8):
                if far:
                    prefetch(sums, (item(columns, (start + i + AHEAD,)),))
                _add(sums, columns, terms, start + i)
        for i in range(count - count % 8, count):
            _add(sums, columns, terms, i)


scatter, scatter_precisely = scatter_tasks(_scatter)
