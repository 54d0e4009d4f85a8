"""Register tiles whose rows start at arbitrary offsets in one flat array."""

from llvmlite import ir
from numba import types

from sneppx_kernels.runtime.native import I64
from sneppx_kernels.runtime.tile import Tile
from sneppx_kernels.runtime.vector import F32, Emitter, Memory, operation


@operation(lambda table, i, rows: types.UniTuple(types.int64, rows))
def offsets_from(emit: Emitter, table: Memory, i: ir.Value, rows: int) -> list[ir.Value]:
    """`table[i : i + rows]`, repeating its last entry rather than passing it."""
    last = emit.builder.sub(table.shape[0], I64(1))
    places = [emit.llvm("smin.i64", I64, emit.builder.add(i, I64(r)), last) for r in range(rows)]
    return [emit.builder.load(table.address([place], I64)) for place in places]


@operation(lambda tile, *_: tile)
def add_gathered_outer(
    emit: Emitter, tile: Tile, x: Memory, starts: list[ir.Value], shift: ir.Value, row: ir.Value
) -> Tile:
    """`tile + outer(x[starts + shift], row)`, for a contiguous float32 vector `x`."""
    builder, first = emit.builder, x.address([I64(0)], F32)
    column = [builder.load(builder.gep(builder.gep(first, [start]), [shift])) for start in starts]
    return [emit.multiply_add(emit.splat(a, row.type.count), row, sum_) for a, sum_ in zip(column, tile, strict=True)]
