"""The Triton kernels of the grouped product. `C` is always a `Call`."""

from dataclasses import dataclass
from math import ceil

import triton
import triton.language as tl

from sneppx_kernels.runtime.gpu import locate, power_of_two

BAND = tl.constexpr(8)
"""Tiles of rows that visit the columns together, so that the tasks in flight share their operands in the L2 cache."""


@dataclass(frozen=True)
class Call:
    """What a kernel is compiled for. A task makes one tile of the result, in steps along the summed axis."""

    rows: int
    inner: int
    columns: int
    groups: int
    height: int
    width: int
    step: int
    precision: str
    dense: bool = False  # One group holds every row, and `ends` is not read.

    @property
    def padded_groups(self) -> int:
        """With room for the rows after the last group, which are one more."""
        return power_of_two(self.groups + 1)

    @property
    def row_tiles(self) -> int:
        """The most that any sizes of the groups can need, since each group starts a new tile."""
        if self.dense:
            return ceil(self.rows / self.height)
        return min(self.rows, ceil(self.rows / self.height) + self.groups)

    @property
    def column_tiles(self) -> int:
        return ceil(self.columns / self.width)

    @property
    def inner_tiles(self) -> int:
        return ceil(self.inner / self.height)


@triton.jit
def group_bounds(ends: tl.tensor, group: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The first row, and the row after the last. Whatever `ends` holds, both lie within the rows."""
    start = tl.load(ends + group - 1, (group > 0) & (group <= C.groups), other=0)
    start = tl.where(group > C.groups, C.rows, tl.minimum(tl.maximum(start, 0), C.rows))
    end = tl.load(ends + group, group < C.groups, other=C.rows)
    return start, tl.minimum(tl.maximum(end, start), C.rows)


@triton.jit
def find_rows(ends: tl.tensor, tile: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A tile's group, its first row and its group's end. From `C.groups` on, a group has no matrix."""
    if C.dense:
        group = tile * 0
        start = tile * C.height
        end = group + C.rows
    else:
        groups = tl.arange(0, C.padded_groups)
        starts, stops = group_bounds(ends, groups, C)
        tiles = tl.cdiv(stops - starts, C.height)
        tiles_before = tl.cumsum(tiles, 0) - tiles
        group = tl.sum((tiles_before + tiles <= tile).to(tl.int32))
        is_own = groups == group
        start = tl.sum(tl.where(is_own, starts + (tile - tiles_before) * C.height, 0))
        end = tl.sum(tl.where(is_own, stops, 0))
    return group, start, end


@triton.jit
def in_bands(task: tl.tensor, ROW_TILES: tl.constexpr, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """A task's tile of rows and of columns."""
    return tl.swizzle2d(task // COLUMN_TILES, task % COLUMN_TILES, ROW_TILES, COLUMN_TILES, BAND)


@triton.jit
def find_matrix(first: tl.tensor, group: tl.tensor, MATRICES: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """A group's place in a stack whose groups start at `first`."""
    if C.groups < MATRICES:
        group += tl.minimum(tl.maximum(tl.load(first), 0), MATRICES - C.groups)
    return tl.minimum(group, MATRICES - 1).to(tl.int64)


@triton.jit
def within(positions: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Which of a block's positions exist. Where blocks divide the axis, the compiler can drop the mask."""
    return tl.full(positions.shape, True, tl.int1) if SIZE // BLOCK * BLOCK == SIZE else positions < SIZE


@triton.jit
def grouped_product(
    x: tl.tensor,
    w: tl.tensor,
    ends: tl.tensor,
    first: tl.tensor,
    y: tl.tensor,
    PLACES: tl.constexpr,
    C: tl.constexpr,
    MATRICES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """One tile of `x @ w[first + group]`."""
    task, pointers = locate((x, w, ends, first, y), PLACES)
    x, w, ends, first, y = pointers
    row_tile, column_tile = in_bands(task, C.row_tiles, C.column_tiles)
    group, start, end = find_rows(ends, row_tile, C)
    rows = start + tl.arange(0, C.height)[:, None]
    columns = column_tile * C.width + tl.arange(0, C.width)[None, :]
    has_column = within(columns, C.columns, C.width)
    y += rows * C.columns + columns
    is_stored = (rows < end) & has_column
    if group >= C.groups:
        tl.store(y, 0.0, is_stored)
        return

    # A tile that overhangs its group reads other rows, whose results it does not store.
    x += tl.minimum(rows, C.rows - 1) * C.inner
    w += find_matrix(first, group, MATRICES, C) * (C.inner * C.columns)
    w += columns * C.inner if TRANSPOSED else columns
    total = tl.full([C.height, C.width], 0.0, tl.float32)
    for offset in range(0, C.inner, C.step):
        inner = offset + tl.arange(0, C.step)
        present = within(inner, C.inner, C.step)
        left = tl.load(x + inner[None, :], present[None, :], other=0)
        right = tl.load(w + inner[:, None] * (1 if TRANSPOSED else C.columns), present[:, None] & has_column, other=0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision=C.precision)
    tl.store(y, total.to(y.dtype.element_ty), is_stored)


@triton.jit
def grouped_outer(
    x: tl.tensor, y: tl.tensor, ends: tl.tensor, w: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr
) -> None:
    """One tile of `x[group].T @ y[group]`. A task adds up all of the group's rows, so no two share a result."""
    task, pointers = locate((x, y, ends, w), PLACES)
    x, y, ends, w = pointers
    tiles: tl.constexpr = C.inner_tiles * C.column_tiles
    group = task // tiles
    inner_tile, column_tile = in_bands(task % tiles, C.inner_tiles, C.column_tiles)
    start, end = group_bounds(ends, group, C)
    inner = inner_tile * C.height + tl.arange(0, C.height)[:, None]
    columns = column_tile * C.width + tl.arange(0, C.width)[None, :]
    has_inner = within(inner, C.inner, C.height)
    has_column = within(columns, C.columns, C.width)

    total = tl.full([C.height, C.width], 0.0, tl.float32)
    for offset in range(start, end, C.step):
        rows = offset + tl.arange(0, C.step)
        left = tl.load(x + rows[None, :] * C.inner + inner, (rows < end)[None, :] & has_inner, other=0)
        right = tl.load(y + rows[:, None] * C.columns + columns, (rows < end)[:, None] & has_column, other=0)
        total = tl.dot(left, right, total, input_precision=C.precision)
    w += group.to(tl.int64) * (C.inner * C.columns)
    tl.store(w + inner * C.columns + columns, total.to(w.dtype.element_ty), has_inner & has_column)
