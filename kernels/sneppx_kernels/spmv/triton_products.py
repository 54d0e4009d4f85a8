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
        return self.rows.bit_length()


@triton.jit
def load_pointer(row_ptrs: tl.tensor, row: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where each row starts. Rows past the last are empty."""
    return tl.minimum(tl.maximum(tl.load(row_ptrs + tl.minimum(row, S.rows)), 0), S.entries)


@triton.jit
def load_entries(
    values: tl.tensor, col_indices: tl.tensor, entry: tl.tensor, present: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Values, columns, and which of them count. They are read once, so they leave the cache to `x`."""
    column = tl.load(col_indices + entry, present, other=-1, eviction_policy="evict_first")
    value = tl.load(values + entry, present, other=0.0, eviction_policy="evict_first")
    real = (column >= 0) & (column < S.columns)
    return tl.where(real, value, 0.0), column, real


@triton.jit
def _dense_places(
    row: tl.tensor, present: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The offsets of `COUNT` columns in these rows of a dense operand, and their mask."""
    column = first + tl.arange(0, COUNT)[None, :]
    return row.to(tl.int64)[:, None] * S.width + column, present[:, None] & (column < S.width)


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
    if ELL:
        start = row
        length = tl.where(row < S.rows, S.entries // S.rows, 0)
    else:
        start = load_pointer(row_ptrs, row, S)
        length = load_pointer(row_ptrs, row + 1, S) - start

    sums = tl.zeros([ROWS * LANES] if S.width == 1 else [ROWS * LANES, DENSE], y.dtype.element_ty)
    for step in range(0, tl.max(length, 0), LANES):
        entry = start + (step + lane) * (S.rows if ELL else 1)
        value, column, real = load_entries(values, col_indices, entry, step + lane < length, S)
        if S.width == 1:
            sums += value.to(sums.dtype) * tl.load(x + column, real, other=0.0)
        else:
            places, inside = _dense_places(column, real, first_column, DENSE, S)
            sums += value.to(sums.dtype)[:, None] * tl.load(x + places, inside, other=0.0)

    own = first_row + tl.arange(0, ROWS)
    results, wanted = _dense_places(own, own < S.rows, first_column, DENSE, S)
    tl.store(y + results, tl.sum(tl.reshape(sums, [ROWS, LANES, DENSE]), 1), wanted)


@triton.jit
def spmv_sample(
    y: tl.tensor, x: tl.tensor, rows: tl.tensor, columns: tl.tensor, out: tl.tensor,
    PLACES: tl.constexpr, S: tl.constexpr, ENTRIES: tl.constexpr, DENSE: tl.constexpr,
) -> None:  # fmt: skip
    """`y @ x.T` at `ENTRIES` of the coordinates."""
    task, pointers = locate((y, x, rows, columns, out), PLACES)
    y, x, rows, columns, out = pointers
    entry = task * ENTRIES + tl.arange(0, ENTRIES)
    row = tl.load(rows + entry, entry < S.entries, other=-1)
    column = tl.load(columns + entry, entry < S.entries, other=-1)
    real = (row >= 0) & (row < S.rows) & (column >= 0) & (column < S.columns)

    sums = tl.zeros([ENTRIES, DENSE], out.dtype.element_ty)
    for first in range(0, S.width, DENSE):
        left, inside = _dense_places(row, real, first, DENSE, S)
        right, _ = _dense_places(column, real, first, DENSE, S)
        sums += tl.load(y + left, inside, other=0.0) * tl.load(x + right, inside, other=0.0)
    tl.store(out + entry, tl.sum(sums, 1), entry < S.entries)
