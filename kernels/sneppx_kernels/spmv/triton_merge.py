"""Merge-path SpMV (Merrill and Garland 2016) in Triton: every task takes `PART` entries and row ends together.

The path passes each entry and, after a row's entries, its end. Three kernels find where the parts begin, multiply,
and add up what a row left in the parts before the one that ends it. Each sum has a fixed order.
"""

import triton
import triton.language as tl

from sneppx_kernels.runtime.gpu import locate
from sneppx_kernels.spmv.triton_products import load_entries, load_pointer

WORD = tl.constexpr(32)


@triton.jit
def spmv_merge_split(
    row_ptrs: tl.tensor, first_rows: tl.tensor,
    PLACES: tl.constexpr, S: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The number of rows that end before each part, and after the last, by bisection."""
    task, pointers = locate((row_ptrs, first_rows), PLACES)
    row_ptrs, first_rows = pointers
    part = task * BLOCK + tl.arange(0, BLOCK)
    low = tl.zeros([BLOCK], tl.int32)
    high = tl.full([BLOCK], S.rows, tl.int32)
    for _ in range(S.row_bits):
        middle = low + (high - low) // 2
        ended = (middle < high) & (
            load_pointer(row_ptrs, middle + 1, S).to(tl.int64) + middle < part.to(tl.int64) * PART
        )
        low = tl.where(ended, middle + 1, low)
        high = tl.where(ended, high, middle)
    tl.store(first_rows + part, low, part <= PARTS)


@triton.jit
def _add_within_row(sum_a: tl.tensor, starts_a: tl.tensor, sum_b: tl.tensor, starts_b: tl.tensor) -> tl.tuple:
    return tl.where(starts_b != 0, sum_b, sum_a + sum_b), starts_a | starts_b


@triton.jit
def _row_ranges(row_ptrs: tl.tensor, row: tl.tensor, first: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Which of the part's `count` entries belong to each row."""
    begin = load_pointer(row_ptrs, row, S) - first
    end = load_pointer(row_ptrs, row + 1, S) - first
    return tl.maximum(begin, 0), tl.minimum(end, count)


@triton.jit
def spmv_merge(
    values: tl.tensor, x: tl.tensor, row_ptrs: tl.tensor, col_indices: tl.tensor, first_rows: tl.tensor,
    y: tl.tensor, carries: tl.tensor, PLACES: tl.constexpr, S: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum this part's share of each row. That of the row which it leaves unfinished is its carry."""
    part, pointers = locate((values, x, row_ptrs, col_indices, first_rows, y, carries), PLACES)
    values, x, row_ptrs, col_indices, first_rows, y, carries = pointers
    first_row = tl.load(first_rows + part)
    open_row = tl.load(first_rows + part + 1)
    first = tl.minimum(tl.maximum(part.to(tl.int64) * PART - first_row, 0), S.entries).to(tl.int32)
    count = tl.minimum(tl.minimum(PART - (open_row - first_row), PART), S.entries - first)
    place = tl.arange(0, PART)
    value, column, real = load_entries(values + first, col_indices + first, place, place < count, S)
    terms = value.to(y.dtype.element_ty) * tl.load(x + column, real, other=0.0)

    # Registers cannot be scattered to, so each row marks its first entry in a bit set.
    words = tl.zeros([PART // WORD], tl.int32)
    for row in range(first_row, open_row + 1, ROWS):
        begin, end = _row_ranges(row_ptrs, row + tl.arange(0, ROWS), first, count, S)
        bit = tl.where(begin < end, 1 << (begin % WORD), 0)
        words += tl.sum(tl.where((begin // WORD)[:, None] == tl.arange(0, PART // WORD)[None, :], bit[:, None], 0), 0)
    starts = tl.reshape((words[:, None] >> tl.arange(0, WORD)[None, :]) & 1, [PART])
    running, _starts = tl.associative_scan((terms, starts), 0, _add_within_row)

    for row in range(first_row, open_row + 1, ROWS):
        rows = row + tl.arange(0, ROWS)
        begin, end = _row_ranges(row_ptrs, rows, first, count, S)
        sums = tl.where(begin < end, tl.gather(running, tl.maximum(end - 1, 0), 0), 0.0)
        tl.store(tl.where(rows < open_row, y + rows, carries + part), sums, rows <= open_row)


@triton.jit
def spmv_merge_carries(
    row_ptrs: tl.tensor, first_rows: tl.tensor, carries: tl.tensor, rows: tl.tensor, sums: tl.tensor,
    PLACES: tl.constexpr, S: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """For each part: the first row that it ends, or one past the last, and the carries into that row."""
    task, pointers = locate((row_ptrs, first_rows, carries, rows, sums), PLACES)
    row_ptrs, first_rows, carries, rows, sums = pointers
    part = task * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(first_rows + part, part < PARTS, other=0)
    ends = row < tl.load(first_rows + part + 1, part < PARTS, other=0)
    earliest = ((load_pointer(row_ptrs, row, S).to(tl.int64) + row) // PART).to(tl.int32)
    count = tl.where(ends, part - earliest, 0)

    total = tl.zeros([BLOCK, LANES], sums.dtype.element_ty)
    for step in range(0, tl.max(count, 0), LANES):
        lane = step + tl.arange(0, LANES)[None, :]
        total += tl.load(carries + earliest[:, None] + lane, lane < count[:, None], other=0.0)
    tl.store(rows + part, tl.where(ends, row, S.rows), part < PARTS)
    tl.store(sums + part, tl.sum(total, 1), part < PARTS)
