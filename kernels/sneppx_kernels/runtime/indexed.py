"""Irregular memory access for compiled code: single items, masks, gathers, prefetches and reshaped views.

As in `simd`, an index is a tuple, negative positions do not wrap, and only `gather` keeps its reads of data in bounds.
"""

import functools
import operator
from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context
from numba.extending import intrinsic

from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.simd import Index
from sneppx_kernels.runtime.target import ISA
from sneppx_kernels.runtime.vector import Emitter, Memory, Vector, loaded_from, nothing, operation


def _expected(emit: Emitter, holds: ir.Value) -> ir.Value:
    return emit.llvm("expect.i1", holds.type, holds, holds.type(1))


likely = operation(lambda holds: types.boolean)(_expected)
"""A condition, with the code around it laid out for its being true."""


@operation(lambda position, size: types.boolean)
def within(emit: Emitter, position: ir.Value, size: ir.Value) -> ir.Value:
    """`0 <= position < size` in one comparison, laid out for being true. `size` must not be negative."""
    return _expected(emit, emit.builder.icmp_unsigned("<", position, size))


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
    builder = emit.builder
    if ISA.mask_registers:
        return builder.bitcast(builder.trunc(bits, ir.IntType(lanes)), Vector(lanes, types.boolean).llvm)
    own_bits = ir.VectorType(I32, lanes)([1 << lane for lane in range(lanes)])
    return builder.icmp_unsigned("==", builder.and_(emit.splat(builder.trunc(bits, I32), lanes), own_bits), own_bits)


@operation(lambda x, lanes: Vector(lanes, x.dtype))
def folded(emit: Emitter, x: ir.Value, lanes: int) -> ir.Value:
    """The sum of a vector's pieces of so many lanes."""
    pieces = [emit.shuffle(x, x, range(start, start + lanes)) for start in range(0, x.type.count, lanes)]
    return functools.reduce(emit.builder.fadd, pieces)


@operation(lambda array, index, mask: loaded_from(array, mask.lanes))
def load_where(_: Emitter, array: Memory, index: Index, mask: ir.Value) -> ir.Value:
    """Lanes outside the mask are zero, and their memory is not touched."""
    return array.load(index, mask.type.count, mask)


@operation(nothing)
def store_where(_: Emitter, array: Memory, index: Index, value: ir.Value, mask: ir.Value) -> None:
    array.store(index, value, mask)


def _each_position(emit: Emitter, positions: Memory, start: ir.Value, lanes: int) -> Iterator[ir.Value]:
    """Positions as int32s. Those of 16 bits are loaded in pairs, since loads are what limits a gather."""
    builder = emit.builder
    in_pairs = positions.dtype.bitwidth == 16
    for lane in range(0, lanes, 2 if in_pairs else 1):
        # An atomic load stays a load; LLVM would otherwise extract it from a vector of them all, which is slower.
        word = builder.load_atomic(positions.address([builder.add(start, I64(lane))], I32), "monotonic", 4)
        if in_pairs:
            yield builder.and_(word, I32(0xFFFF))
            yield builder.lshr(word, I32(16))
        else:
            yield word


@operation(lambda array, first, positions, start, lanes: Vector(lanes, array.dtype))
def gather(emit: Emitter, array: Memory, first: ir.Value, positions: Memory, start: ir.Value, lanes: int) -> ir.Value:
    """`array[first + positions[start : start + lanes]]`, for `first` in the array. A position outside gives its last.

    Positions have 32 bits, or 16 bits and an even `start`. Separate loads are faster than a gather instruction on AMD
    and on Intel processors with the Downfall microcode, and work everywhere.
    """
    builder = emit.builder
    index_type = ir.IntType(positions.dtype.bitwidth)
    kind = Vector(lanes, array.dtype).llvm
    origin = array.address([first], kind.element)
    last = builder.sub(builder.sub(array.shape[0], I64(1)), first)
    is_far_from_end = builder.icmp_unsigned(">=", last, I64(2**index_type.width - 1))
    last = builder.trunc(last, I32)

    def lanes_loaded(in_range: bool) -> list[ir.Value]:
        vector = kind(None)
        for lane, position in enumerate(_each_position(emit, positions, start, lanes)):
            place = position if in_range else emit.llvm("umin.i32", I32, position, last)
            value = builder.load(builder.gep(origin, [builder.zext(place, I64)]))
            vector = builder.insert_element(vector, value, I32(lane))
        return [vector]

    def are_in_range(surely: bool) -> list[ir.Value]:
        if surely:
            return [cgutils.true_bit]
        every = builder.load(positions.address([start], ir.VectorType(index_type, lanes)), align=1)
        outside = builder.icmp_unsigned(">", every, emit.splat(builder.trunc(last, index_type), lanes))
        bits = builder.bitcast(outside, ir.IntType(lanes))
        return [builder.icmp_unsigned("==", bits, bits.type(0))]

    (in_range,) = emit.either(is_far_from_end, are_in_range)
    return emit.either(in_range, lanes_loaded)[0]


@operation(nothing)
def prefetch(emit: Emitter, array: Memory, index: Index) -> None:
    """Start loading a cache line. Any index is safe."""
    emit.llvm("prefetch.p0", ir.VoidType(), array.address(index, ir.IntType(8)), I32(0), I32(3), I32(1))


@intrinsic
def reshaped(_: object, array: types.Array, shape: types.UniTuple) -> tuple[object, ...]:
    """The start of a contiguous array under another shape, which must not be larger.

    XLA could reshape an operand or a result, but then runs the elementwise loops on either side several times slower.
    """
    kind = array.copy(ndim=len(shape), layout="A")

    def lower(context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        source = context.make_array(array)(context, builder, args[0])
        sizes = cgutils.unpack_tuple(builder, args[1])
        item_bytes = I64(context.get_abi_sizeof(context.get_data_type(array.dtype)))
        strides = [item_bytes]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        view = context.make_array(kind)(context, builder)
        context.populate_array(view, data=source.data, shape=sizes, strides=strides, itemsize=item_bytes, meminfo=None)
        return view._getvalue()

    return kind(array, shape), lower


@intrinsic
def optional_view(typing: Context, array: types.Type, index: types.Type) -> tuple[object, ...]:
    """`array[index]`, or None for an absent operand. An ordinary compiled function cannot return an array."""
    if array is types.none:
        return types.none(array, index), lambda context, *_: context.get_dummy_value()
    getitem = typing.resolve_value_type(operator.getitem)
    signature = getitem.get_call_type(typing, (array, index), {})

    def lower(context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        return context.get_function(getitem, signature)(builder, args)

    return signature, lower
