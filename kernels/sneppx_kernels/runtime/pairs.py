"""Products of bfloat16 matrices at twice the float32 rate, where `target.MULTIPLIES_PAIRS`.

Two neighbours along the inner axis share one float32-sized *word*. Words are copied and transposed as floats are, and
one instruction adds both of their exact products to a float32 sum.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

from sneppx_kernels.runtime.matrix import product_by
from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.simd import load_within, splat, store
from sneppx_kernels.runtime.target import LANES, compiled
from sneppx_kernels.runtime.vector import F32, Emitter, Vector, operation


def _bits(emit: Emitter, x: ir.Value) -> ir.Value:
    return emit.builder.bitcast(x, ir.VectorType(I32, x.type.count))


@operation(lambda first, second: first)
def _joined(emit: Emitter, first: ir.Value, second: ir.Value) -> ir.Value:
    low = _bits(emit, first)
    high = _bits(emit, second)
    return emit.builder.bitcast(emit.builder.or_(emit.builder.lshr(low, low.type(16)), high), first.type)


@operation(lambda x: Vector(x.lanes // 2))
def _halved(emit: Emitter, x: ir.Value) -> ir.Value:
    bits = _bits(emit, x)
    lanes = x.type.count
    halves = emit.builder.trunc(emit.builder.lshr(bits, bits.type(16)), ir.VectorType(ir.IntType(16), lanes))
    return emit.builder.bitcast(halves, Vector(lanes // 2).llvm)


@intrinsic
def as_words(_: object, matrix: types.Array) -> tuple[object, ...]:
    """A view of the pairs along a matrix's rows, which must be contiguous and of even length."""
    kind = matrix.copy(dtype=types.float32, layout="A")

    def lower(context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        source = context.make_array(matrix)(context, builder, args[0])
        rows, columns = cgutils.unpack_tuple(builder, source.shape)
        row_bytes, _ = cgutils.unpack_tuple(builder, source.strides)
        view = context.make_array(kind)(context, builder)
        context.populate_array(
            view,
            data=builder.bitcast(source.data, F32.as_pointer()),
            shape=[rows, builder.lshr(columns, I64(1))],
            strides=[row_bytes, I64(4)],
            itemsize=I64(4),
            meminfo=None,
        )
        return view._getvalue()

    return kind(matrix), lower


_TWICE = 2 * LANES


@compiled
def along_rows(words: np.ndarray, source: np.ndarray) -> None:
    """Pair the neighbours in each row. `words` must lie in padded scratch."""
    for i in range(len(source)):
        for j in range(0, source.shape[1], _TWICE):
            store(words, (i, j // 2), _halved(load_within(source, (i, j), _TWICE)))


@compiled
def down_columns(words: np.ndarray, source: np.ndarray) -> None:
    """Likewise for the neighbours in each column."""
    for i in range(0, len(source), 2):
        for j in range(0, source.shape[1], LANES):
            below = load_within(source, (i + 1, j), LANES) if i + 1 < len(source) else splat(0.0, LANES)
            store(words, (i // 2, j), _joined(load_within(source, (i, j), LANES), below))


def _multiply_add(emit: Emitter, x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
    def on_registers(*registers: ir.Value) -> ir.Value:
        return emit.llvm("x86.avx512bf16.dpbf16ps.512", registers[0].type, *registers)

    return emit.each_register(on_registers, LANES, sums, _bits(emit, x), _bits(emit, y))


matmul = product_by(_multiply_add)
