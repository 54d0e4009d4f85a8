"""Register tiles: tuples of equally wide vectors, one for each row of a small block of a matrix.

Tiles may hang over a matrix's last row or column. What lies outside is never read or written.
"""

import copy
import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types

from sneppx_kernels.runtime.native import I64, Intrinsic
from sneppx_kernels.runtime.vector import F32, I8, Emitter, Memory, Vector, nothing, operation

Tile = list[ir.Value]


def _rows(emit: Emitter, matrix: Memory, i: ir.Value, count: int) -> list[ir.Value]:
    """Row numbers from `i`, repeating the last row of the matrix rather than passing it."""
    last = emit.builder.sub(matrix.shape[0], I64(1))
    return [emit.llvm("smin.i64", I64, emit.builder.add(i, I64(r)), last) for r in range(count)]


@operation(lambda rows, lanes: types.UniTuple(Vector(lanes), rows))
def zero_tile(_: Emitter, rows: int, lanes: int) -> Tile:
    return [Vector(lanes).llvm(None)] * rows


@operation(lambda matrix, i, j, rows, lanes: types.UniTuple(Vector(lanes), rows))
def load_tile(emit: Emitter, matrix: Memory, i: ir.Value, j: ir.Value, rows: int, lanes: int) -> Tile:
    """The block from `matrix[i, j]`, with zeros outside the matrix."""
    builder = emit.builder
    height = builder.sub(matrix.shape[0], i)
    width = builder.sub(matrix.shape[1], j)

    def mask(r: int) -> ir.Value:
        return emit.first_lanes(builder.select(builder.icmp_signed(">", height, I64(r)), width, I64(0)), lanes)

    def load(whole: bool) -> Tile:
        return [matrix.load((builder.add(i, I64(r)), j), lanes, None if whole else mask(r)) for r in range(rows)]

    fits = builder.and_(builder.icmp_signed(">=", height, I64(rows)), builder.icmp_signed(">=", width, I64(lanes)))
    return emit.either(fits, load)


def _row_views(emit: Emitter, matrix: Memory, i: ir.Value, count: int) -> list[Memory]:
    """Like `_rows`, as matrices that start at each row. Only a tile that hangs over pays for the comparisons."""
    builder = emit.builder

    def starts(fits: bool) -> list[ir.Value]:
        rows = [builder.add(i, I64(r)) for r in range(count)] if fits else _rows(emit, matrix, i, count)
        return [matrix.address((row, I64(0)), I8) for row in rows]

    views = []
    for start in emit.either(builder.icmp_signed("<=", builder.add(i, I64(count)), matrix.shape[0]), starts):
        views.append(copy.copy(matrix))
        views[-1].data = start
    return views


def _write(emit: Emitter, matrix: Memory, i: ir.Value, j: ir.Value, tile: Tile, add: bool) -> None:
    """Only a tile over the last column takes masked stores, which are slow before AVX-512 and absent on Arm."""
    builder = emit.builder
    lanes = tile[0].type.count
    width = builder.sub(matrix.shape[1], j)
    place = I64(0), j

    def write(rows: list[Memory], whole: bool) -> Tile:
        mask = None if whole else emit.first_lanes(width, lanes)
        pairs = list(zip(rows, tile, strict=True))
        if add:
            pairs = [(row, builder.fadd(value, row.load(place, lanes, mask))) for row, value in pairs]
        # From the bottom up, so that the matrix's last row overwrites the rows that hang over it.
        for row, value in reversed(pairs):
            row.store(place, value, mask)
        return []

    with builder.if_then(builder.icmp_signed("<", i, matrix.shape[0]), likely=True):
        rows = _row_views(emit, matrix, i, len(tile))
        emit.either(builder.icmp_signed(">=", width, I64(lanes)), functools.partial(write, rows))


@operation(nothing)
def store_tile(emit: Emitter, matrix: Memory, i: ir.Value, j: ir.Value, tile: Tile) -> None:
    _write(emit, matrix, i, j, tile, add=False)


@operation(nothing)
def add_tile(emit: Emitter, matrix: Memory, i: ir.Value, j: ir.Value, tile: Tile) -> None:
    """Add a tile to the block from `matrix[i, j]`."""
    _write(emit, matrix, i, j, tile, add=True)


def _column(emit: Emitter, matrix: Memory | list[Memory], i: ir.Value, j: ir.Value, rows: int) -> list[ir.Value]:
    """The addresses of `matrix[i : i + rows, j]`, for a float32 matrix with any strides or for a `matrix.Gathered`."""
    builder = emit.builder
    if isinstance(matrix, Memory):
        return [matrix.address((r, j), F32) for r in _rows(emit, matrix, i, rows)]
    source, row_offsets, column_offsets = matrix
    column_offset = builder.load(column_offsets.address([j], I64))
    column = []
    for r in _rows(emit, row_offsets, i, rows):
        row_start = source.address([builder.load(row_offsets.address([r], I64))], F32)
        # Through an integer, so that LLVM keeps each row's start in a register and does not regroup the sum.
        row_start = builder.inttoptr(builder.ptrtoint(row_start, I64), F32.as_pointer())
        column.append(builder.gep(row_start, [column_offset]))
    return column


def outer_adder(multiply_add: Callable[..., ir.Value]) -> Intrinsic:
    """Make `add_outer`, given the way to emit `x * y + z`."""

    @operation(lambda tile, *_: tile)
    def add_outer(
        emit: Emitter, tile: Tile, matrix: Memory | list[Memory], i: ir.Value, j: ir.Value, row: ir.Value
    ) -> Tile:
        """`tile + outer(matrix[i:, j], row)`."""
        column = map(emit.builder.load, _column(emit, matrix, i, j, len(tile)))
        pairs = zip(column, tile, strict=True)
        return [multiply_add(emit, emit.splat(x, row.type.count), row, sum_) for x, sum_ in pairs]

    return add_outer


@operation(lambda tile, *_: tile)
def add_lanewise(emit: Emitter, tile: Tile, matrix: list[Memory], i: ir.Value, j: ir.Value, row: ir.Value) -> Tile:
    """Like `add_outer`, where each entry of the matrix is the first lane of a vector."""
    builder = emit.builder
    addresses = _column(emit, matrix, i, j, len(tile))
    column = [builder.load(builder.bitcast(address, row.type.as_pointer()), align=1) for address in addresses]
    return [emit.multiply_add(x, row, sum_) for x, sum_ in zip(column, tile, strict=True)]


@operation(lambda tile: tile)
def transposed(emit: Emitter, tile: Tile) -> Tile:
    """A square tile's transpose: swap the off-diagonal blocks of size 1, then 2, 4 and so on."""
    tile = list(tile)
    size = len(tile)
    step = 1
    while step < size:
        upper = [size + lane - step if lane & step else lane for lane in range(size)]
        lower = [size + lane if lane & step else lane + step for lane in range(size)]
        for r in range(size):
            if not r & step:
                x = tile[r]
                y = tile[r + step]
                tile[r] = emit.shuffle(x, y, upper)
                tile[r + step] = emit.shuffle(x, y, lower)
        step *= 2
    return tile
