"""A matrix product whose left side is read in place: its entry (i, p) is `x[rows[i] + columns[p]]`."""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.matrix import PANEL
from sneppx_kernels.runtime.native import I64
from sneppx_kernels.runtime.simd import load, load_within, store
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.tile import Tile, load_tile, store_tile, zero_tile
from sneppx_kernels.runtime.vector import F32, Emitter, Memory, operation

PACKED = 96 * 64
"""Floats in the packed part of the right-hand side, which takes half of the L1 cache."""


@intrinsic
def reshaped(_: Any, array: types.Array, shape: types.UniTuple) -> Any:
    """A whole operand or result under another shape of the same size.

    XLA could reshape it, but then runs the elementwise loops on either side several times slower.
    """
    kind = array.copy(ndim=len(shape))

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: list[ir.Value]) -> ir.Value:
        source, sizes = context.make_array(array)(context, builder, args[0]), cgutils.unpack_tuple(builder, args[1])
        strides = [*itertools.accumulate(sizes[:0:-1], builder.mul, initial=source.itemsize)][::-1]
        view = context.make_array(kind)(context, builder)
        context.populate_array(
            view, data=source.data, shape=sizes, strides=strides, itemsize=source.itemsize, meminfo=None
        )
        return view._getvalue()

    return kind(array, shape), lower


@operation(lambda x, table, i, rows: types.UniTuple(types.int64, rows))
def _addresses(emit: Emitter, x: Memory, table: Memory, i: ir.Value, rows: int) -> list[ir.Value]:
    """Those of `x[table[i : i + rows]]`, repeating the table's last entry rather than passing it."""
    builder, last = emit.builder, emit.builder.sub(table.shape[0], I64(1))
    places = [emit.llvm("smin.i64", I64, builder.add(i, I64(r)), last) for r in range(rows)]
    return [builder.ptrtoint(x.address([builder.load(table.address([at], I64))], F32), I64) for at in places]


@operation(lambda tile, *_: tile)
def _add_outer(emit: Emitter, tile: Tile, addresses: list[ir.Value], shift: ir.Value, row: ir.Value) -> Tile:
    """`tile + outer(column, row)`, for the column of float32 that lies `shift` elements past the addresses."""
    builder = emit.builder
    column = [builder.load(builder.gep(builder.inttoptr(address, F32.as_pointer()), [shift])) for address in addresses]
    return [emit.multiply_add(emit.splat(x, row.type.count), row, sum_) for x, sum_ in zip(column, tile, strict=True)]


def _tiled(height: int, lanes: int) -> Any:
    @inlined
    def multiply(c: np.ndarray, a: tuple[np.ndarray, ...], b: np.ndarray, packed: np.ndarray, add: bool) -> None:
        x, rows, columns = a
        rounds = -(-len(columns) // (PACKED // lanes))
        depth = -(-len(columns) // rounds)
        for number in range(rounds):
            k = number * depth
            shifts = columns[k : k + depth]
            for p in range(len(shifts)):
                store(packed, (p * lanes,), load_within(b, (k + p, 0), lanes))
            for i in range(0, len(c), height):
                tile = load_tile(c, i, 0, height, lanes) if add or k else zero_tile(height, lanes)
                addresses = _addresses(x, rows, i, height)
                for p in range(len(shifts)):
                    tile = _add_outer(tile, addresses, item(shifts, (p,)), load(packed, (p * lanes,), lanes))
                store_tile(c, i, 0, tile)

    return multiply


_wide, _half, _narrow = _tiled(6, PANEL), _tiled(8, PANEL // 2), _tiled(10, LANES)


@compiled
def gathered_matmul(c: np.ndarray, a: tuple[np.ndarray, ...], b: np.ndarray, packed: np.ndarray, add: bool) -> None:
    """`c = a @ b`, or `c += a @ b`, for `a = (x, rows, columns)` with some columns, and `b` at most `PANEL` wide."""
    if c.shape[1] > PANEL // 2:
        _wide(c, a, b, packed, add)
    elif c.shape[1] > LANES:
        _half(c, a, b, packed, add)
    else:
        _narrow(c, a, b, packed, add)
