"""Merge-path SpMV (Merrill and Garland 2016) in Triton.

The merge path walks through a CSR matrix with one step for each entry and one for the end of each row. After
`diagonal` steps, the rows ended and the entries passed add up to `diagonal`. A task takes a part of `PART` steps, so
all tasks have the same work however uneven the rows are.

Three kernels find where the parts begin, multiply, and add up the carries: what a row has summed in the parts before
the one that ends it. Each sum has a fixed order.
"""

import triton
import triton.language as tl

from sneppx_kernels.runtime.gpu import locate
from sneppx_kernels.spmv.triton_products import load_entries, load_pointer

WORD = tl.constexpr(32)
"""The bits in a word of a bit set."""


@triton.jit
def spmv_merge_split(
    row_ptrs: tl.tensor, first_rows: tl.tensor,
    PLACES: tl.constexpr, S: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The row in which each part begins, and one more for the path's end, by binary search along each diagonal."""
    task, pointers = locate((row_ptrs, first_rows), PLACES)
    row_ptrs, first_rows = pointers
    part = task * BLOCK + tl.arange(0, BLOCK)
    low = tl.zeros([BLOCK], tl.int32)
    high = tl.full([BLOCK], S.rows, tl.int32)
    for _ in range(S.row_bits):
        middle = low + (high - low) // 2
        searching = middle < high
        row_end_step = load_pointer(row_ptrs, middle + 1, S).to(tl.int64) + middle
        diagonal = part.to(tl.int64) * PART
        ended = searching & (row_end_step < diagonal)
        low = tl.where(ended, middle + 1, low)
        high = tl.where(ended, high, middle)
    tl.store(first_rows + part, low, part <= PARTS)


@triton.jit
def _add_within_row(sum_a: tl.tensor, starts_a: tl.tensor, sum_b: tl.tensor, starts_b: tl.tensor) -> tl.tuple:
    """The operator of a segmented prefix sum: the sum restarts where a row starts."""
    total = tl.where(starts_b != 0, sum_b, sum_a + sum_b)
    return total, starts_a | starts_b


@triton.jit
def _row_ranges(
    row_ptrs: tl.tensor, row: tl.tensor, first_entry: tl.tensor, count: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Where each row begins and ends among the part's `count` entries, counted from `first_entry`."""
    begin = load_pointer(row_ptrs, row, S) - first_entry
    end = load_pointer(row_ptrs, row + 1, S) - first_entry
    return tl.maximum(begin, 0), tl.minimum(end, count)


@triton.jit
def spmv_merge(
    values: tl.tensor, x: tl.tensor, row_ptrs: tl.tensor, col_indices: tl.tensor, first_rows: tl.tensor,
    y: tl.tensor, carries: tl.tensor, PLACES: tl.constexpr, S: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum this part's entries by row. Rows that end here go to `y`, and the row left open goes to `carries`."""
    part, pointers = locate((values, x, row_ptrs, col_indices, first_rows, y, carries), PLACES)
    values, x, row_ptrs, col_indices, first_rows, y, carries = pointers
    first_row = tl.load(first_rows + part)
    open_row = tl.load(first_rows + part + 1)
    diagonal = part.to(tl.int64) * PART
    first_entry = tl.minimum(tl.maximum(diagonal - first_row, 0), S.entries).to(tl.int32)
    rows_ended = open_row - first_row
    entry_steps = tl.minimum(PART - rows_ended, PART)
    count = tl.minimum(entry_steps, S.entries - first_entry)

    entry = tl.arange(0, PART)
    value, column, valid = load_entries(values + first_entry, col_indices + first_entry, entry, entry < count, S)
    products = value.to(y.dtype.element_ty) * tl.load(x + column, valid, other=0.0)

    # Flag the entries that start a row. Registers cannot be scattered to, so the flags are built as a bit set.
    words = tl.zeros([PART // WORD], tl.int32)
    for row in range(first_row, open_row + 1, ROWS):
        rows = row + tl.arange(0, ROWS)
        begin, end = _row_ranges(row_ptrs, rows, first_entry, count, S)
        bit = tl.where(begin < end, 1 << (begin % WORD), 0)
        word_of_row = begin // WORD
        in_word = word_of_row[:, None] == tl.arange(0, PART // WORD)[None, :]
        words += tl.sum(tl.where(in_word, bit[:, None], 0), 0)
    bits = (words[:, None] >> tl.arange(0, WORD)[None, :]) & 1
    starts_row = tl.reshape(bits, [PART])
    prefix_sums, _starts = tl.associative_scan((products, starts_row), 0, _add_within_row)

    # A row's sum is the prefix sum at its last entry.
    for row in range(first_row, open_row + 1, ROWS):
        rows = row + tl.arange(0, ROWS)
        begin, end = _row_ranges(row_ptrs, rows, first_entry, count, S)
        has_entries = begin < end
        last_entry = tl.maximum(end - 1, 0)
        sums = tl.where(has_entries, tl.gather(prefix_sums, last_entry, 0), 0.0)
        destination = tl.where(rows < open_row, y + rows, carries + part)
        tl.store(destination, sums, rows <= open_row)


@triton.jit
def spmv_merge_carries(
    row_ptrs: tl.tensor, first_rows: tl.tensor, carries: tl.tensor, rows: tl.tensor, sums: tl.tensor,
    PLACES: tl.constexpr, S: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """For each part: the first row that it ends, and the sum of the earlier parts' carries into that row.

    A part that ends no row gives `S.rows`, which is out of bounds and so is dropped.
    """
    task, pointers = locate((row_ptrs, first_rows, carries, rows, sums), PLACES)
    row_ptrs, first_rows, carries, rows, sums = pointers
    part = task * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(first_rows + part, part < PARTS, other=0)
    open_row = tl.load(first_rows + part + 1, part < PARTS, other=0)
    ends_row = row < open_row
    # Every part from the one in which the row starts, up to this one, has a carry for it.
    row_start_step = load_pointer(row_ptrs, row, S).to(tl.int64) + row
    first_part = (row_start_step // PART).to(tl.int32)
    count = tl.where(ends_row, part - first_part, 0)

    total = tl.zeros([BLOCK, LANES], sums.dtype.element_ty)
    for step in range(0, tl.max(count, 0), LANES):
        lane = step + tl.arange(0, LANES)[None, :]
        total += tl.load(carries + first_part[:, None] + lane, lane < count[:, None], other=0.0)
    tl.store(rows + part, tl.where(ends_row, row, S.rows), part < PARTS)
    tl.store(sums + part, tl.sum(total, 1), part < PARTS)
