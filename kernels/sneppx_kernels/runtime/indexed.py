"""Irregular memory access for compiled code: single items, masks, gathers and prefetches.

As in `simd`, an index is a tuple, negative positions do not wrap, and only `gather` checks bounds.
"""

import numpy as np
from llvmlite import ir
from numba import types

from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.simd import Index
from sneppx_kernels.runtime.target import inlined
from sneppx_kernels.runtime.vector import Emitter, Memory, Vector, loaded_from, nothing, operation, suffix


@inlined
def within(position: int, size: int) -> bool:
    """`0 <= position < size`, in one comparison. `size` must not be negative."""
    return bool(np.uint64(np.int64(position)) < np.uint64(size))


@operation(lambda array, index: types.int64 if isinstance(array.dtype, types.Integer) else loaded_from(array, 1).dtype)
def item(emit: Emitter, array: Memory, index: Index) -> ir.Value:
    """One element. Integers become int64, and 16-bit floats float32."""
    if isinstance(array.dtype, types.Integer):
        value = emit.builder.load(array.address(index, ir.IntType(array.dtype.bitwidth)))
        return emit.context.cast(emit.builder, value, array.dtype, types.int64)
    return emit.builder.extract_element(array.load(index, 1), I32(0))


@operation(nothing)
def put(emit: Emitter, array: Memory, index: Index, value: ir.Value) -> None:
    """Set one element of a float32 or float64 array."""
    value = emit.context.cast(emit.builder, value, emit.kinds[2], array.dtype)
    emit.builder.store(value, array.address(index, value.type))


@operation(lambda count, lanes: Vector(lanes, types.boolean))
def first_lanes(emit: Emitter, count: ir.Value, lanes: int) -> ir.Value:
    return emit.first_lanes(count, lanes)


@operation(lambda bits, lanes: Vector(lanes, types.boolean))
def lanes_of(emit: Emitter, bits: ir.Value, lanes: int) -> ir.Value:
    """The mask whose lane i is bit i."""
    return emit.builder.bitcast(emit.builder.trunc(bits, ir.IntType(lanes)), Vector(lanes, types.boolean).llvm)


@operation(lambda array, index, mask: loaded_from(array, mask.lanes))
def load_where(_: Emitter, array: Memory, index: Index, mask: ir.Value) -> ir.Value:
    """Lanes outside the mask are zero, and their memory is not touched."""
    return array.load(index, mask.type.count, mask)


@operation(nothing)
def store_where(_: Emitter, array: Memory, index: Index, value: ir.Value, mask: ir.Value) -> None:
    array.store(index, value, mask)


@operation(lambda array, positions, mask: Vector(mask.lanes, array.dtype))
def gather(emit: Emitter, array: Memory, positions: ir.Value, mask: ir.Value) -> ir.Value:
    """`array[positions]` from a float vector, with zeros outside the mask and outside the array."""
    builder, kind = emit.builder, Vector(mask.type.count, array.dtype).llvm
    size = emit.splat(builder.trunc(array.shape[0], I32), kind.count)
    mask = builder.and_(mask, builder.icmp_unsigned("<", positions, size))
    pointers = builder.gep(array.data, [positions], source_etype=kind.element)
    pointers.type = ir.VectorType(ir.PointerType(), kind.count)  # llvmlite does not infer this.
    return emit.llvm(f"masked.gather.{suffix(kind)}.v{kind.count}p0", kind, pointers, I32(1), mask, kind(None))


@operation(nothing)
def prefetch(emit: Emitter, array: Memory, index: Index) -> None:
    """Start loading a cache line. Any index is safe."""
    emit.llvm("prefetch.p0", ir.VoidType(), array.address(index, ir.IntType(8)), I32(0), I32(3), I32(1))
