"""Sparse products in Triton. Every index is checked, since a matrix's arrays can be swapped for any others."""

from dataclasses import dataclass

import triton
import triton.language as tl

from sneppx_kernels.runtime.gpu import locate


@dataclass(frozen=True)
class Shape:
    """`A` is [rows, columns] with `entries` stored values, and the dense operand has `width` columns."""

    rows: int
    columns: int
    entries: int
    width: int

    @property
    def row_bits(self) -> int:
        """The steps of a binary search over the rows."""
        return self.rows.bit_length()


@triton.jit
def load_pointer(row_ptrs: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where each row starts. Rows past the last are empty."""
    start = tl.load(row_ptrs + tl.minimum(row, S.rows))
    return tl.minimum(tl.maximum(start, 0), S.entries)


@triton.jit
def load_entries(
    values: tl.tensor, col_indices: tl.tensor, entry: tl.tensor, present: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Values, columns, and which are valid. Each is read once, so it is evicted first to keep `x` in cache."""
    column = tl.load(col_indices + entry, present, other=-1, eviction_policy="evict_first")
    value = tl.load(values + entry, present, other=0.0, eviction_policy="evict_first")
    valid = (column >= 0) & (column < S.columns)
    return tl.where(valid, value, 0.0), column, valid


@triton.jit
def _dense_tile(
    row: tl.tensor, present: tl.tensor, first_column: tl.tensor, COUNT: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The offsets of `COUNT` columns in these rows of a dense operand, and their mask."""
    column = first_column + tl.arange(0, COUNT)[None, :]
    offsets = row.to(tl.int64)[:, None] * S.width + column
    in_bounds = present[:, None] & (column < S.width)
    return offsets, in_bounds


@triton.jit
def spmv_rows(
    values: tl.tensor, x: tl.tensor, row_ptrs: tl.tensor, col_indices: tl.tensor, y: tl.tensor,
    PLACES: tl.constexpr, S: tl.constexpr, ELL: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:  # fmt: skip
    """`ROWS` rows by `DENSE` columns of the product, with `LANES` threads walking along each row.

    One lane is scalar CSR, or ELL, and several are vector CSR (Bell and Garland 2009).
    """
    task, pointers = locate((values, x, row_ptrs, col_indices, y), PLACES)
    values, x, row_ptrs, col_indices, y = pointers
    panels = (S.width + DENSE - 1) // DENSE
    first_row = task // panels * ROWS
    first_column = task % panels * DENSE
    thread = tl.arange(0, ROWS * LANES)
    row = first_row + thread // LANES
    lane = thread % LANES
    if ELL:  # Column-major: all rows have one length, and a row's entries lie `S.rows` apart.
        start = row
        length = tl.where(row < S.rows, S.entries // S.rows, 0)
    else:
        start = load_pointer(row_ptrs, row, S)
        length = load_pointer(row_ptrs, row + 1, S) - start

    sums = tl.zeros([ROWS * LANES] if S.width == 1 else [ROWS * LANES, DENSE], y.dtype.element_ty)
    for step in range(0, tl.max(length, 0), LANES):
        entry = start + (step + lane) * (S.rows if ELL else 1)
        in_row = step + lane < length
        value, column, valid = load_entries(values, col_indices, entry, in_row, S)
        if S.width == 1:
            sums += value.to(sums.dtype) * tl.load(x + column, valid, other=0.0)
        else:
            offsets, in_bounds = _dense_tile(column, valid, first_column, DENSE, S)
            sums += value.to(sums.dtype)[:, None] * tl.load(x + offsets, in_bounds, other=0.0)

    out_row = first_row + tl.arange(0, ROWS)
    out_offsets, out_mask = _dense_tile(out_row, out_row < S.rows, first_column, DENSE, S)
    out_pointers = y + out_offsets
    lane_sums = tl.reshape(sums, [ROWS, LANES, DENSE])
    tl.store(out_pointers, tl.sum(lane_sums, 1), out_mask)


@triton.jit
def spmv_sample(
    y: tl.tensor, x: tl.tensor, rows: tl.tensor, columns: tl.tensor, out: tl.tensor,
    PLACES: tl.constexpr, S: tl.constexpr, ENTRIES: tl.constexpr, DENSE: tl.constexpr,
) -> None:  # fmt: skip
    """The sampled dense product (SDDMM): `y @ x.T` at `ENTRIES` of the matrix's coordinates."""
    task, pointers = locate((y, x, rows, columns, out), PLACES)
    y, x, rows, columns, out = pointers
    entry = task * ENTRIES + tl.arange(0, ENTRIES)
    row = tl.load(rows + entry, entry < S.entries, other=-1)
    column = tl.load(columns + entry, entry < S.entries, other=-1)
    valid = (row >= 0) & (row < S.rows) & (column >= 0) & (column < S.columns)

    sums = tl.zeros([ENTRIES, DENSE], out.dtype.element_ty)
    for first_column in range(0, S.width, DENSE):
        y_offsets, in_bounds = _dense_tile(row, valid, first_column, DENSE, S)
        x_offsets, _ = _dense_tile(column, valid, first_column, DENSE, S)
        y_tile = tl.load(y + y_offsets, in_bounds, other=0.0)
        x_tile = tl.load(x + x_offsets, in_bounds, other=0.0)
        sums += y_tile * x_tile
    tl.store(out + entry, tl.sum(sums, 1), entry < S.entries)
