"""The Numba type behind `simd`, and the LLVM that moves it between registers and arrays."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model

from sneppx_kernels.runtime.arguments import BFLOAT16, FLOAT16
from sneppx_kernels.runtime.native import I32, I64, Intrinsic

F32 = ir.FloatType()
_LANE = {types.float32: F32, types.float64: ir.DoubleType(), types.int32: I32, types.boolean: ir.IntType(1)}
I8 = ir.IntType(8)
_STORED = {**_LANE, types.boolean: I8, types.int8: I8, BFLOAT16: ir.IntType(16), FLOAT16: ir.HalfType()}


class Vector(types.Type):
    def __init__(self, lanes: int, dtype: types.Type = types.float32) -> None:
        super().__init__(f"Vector({lanes}, {dtype})")
        self.lanes = lanes
        self.dtype = dtype
        self.llvm = ir.VectorType(_LANE[dtype], lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


def loaded_from(array: types.Array, lanes: int) -> Vector:
    return Vector(lanes, array.dtype if array.dtype in (types.int32, types.float64) else types.float32)


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


class Emitter:
    """Writes the vector instructions of one operation."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, kinds: Sequence[types.Type]) -> None:
        self.context = context
        self.builder = builder
        self.kinds = kinds

    def llvm(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [x.type for x in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}"), args)

    def multiply_add(self, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        return self.lanewise("fmuladd", x, y, z)

    def lanewise(self, name: str, *args: ir.Value) -> ir.Value:
        """An LLVM intrinsic whose result has the type of its arguments."""
        return self.llvm(f"{name}.{_suffix(args[0].type)}", args[0].type, *args)

    def each_register(self, write: Callable[..., ir.Value], lanes: int, *args: ir.Value) -> ir.Value:
        """`write` on each `lanes` of wider vectors, as a processor's own intrinsics need, with the results joined."""
        parts = []
        for start in range(0, args[0].type.count, lanes):
            registers = [self.shuffle(x, x, range(start, start + lanes)) for x in args]
            parts.append(write(*registers))
        while len(parts) > 1:
            parts = [self.shuffle(x, y, range(2 * x.type.count)) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def bfloat16_bits(self, value: ir.Value) -> ir.Value:
        """Round to nearest, ties to even; NaN stays NaN."""
        builder = self.builder
        words = ir.VectorType(I32, value.type.count)
        bits = builder.bitcast(value, words)
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, words(0x7FFF))), words(16))
        return builder.select(builder.fcmp_unordered("uno", value, value), words(0x7FC0), rounded)

    def from_bfloat16_bits(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(self.builder.shl(bits, bits.type(16)), ir.VectorType(F32, bits.type.count))

    def shuffle(self, x: ir.Value, y: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(list(lanes)))

    def splat(self, scalar: ir.Value, lanes: int) -> ir.Value:
        first = self.builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
        return self.shuffle(first, first, [0] * lanes)

    def as_vector(self, value: ir.Value, kind: types.Type, vector: Vector) -> ir.Value:
        if isinstance(kind, Vector):
            return value
        return self.splat(self.context.cast(self.builder, value, kind, vector.dtype), vector.lanes)

    def first_lanes(self, count: ir.Value, lanes: int) -> ir.Value:
        """A mask of the first `count` lanes, which may be negative or too many."""
        count = self.llvm("smax.i64", I64, self.llvm("smin.i64", I64, count, I64(lanes)), I64(0))
        numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
        return self.builder.icmp_signed("<", numbers, self.splat(self.builder.trunc(count, I32), lanes))

    def either(self, condition: ir.Value, emit: Callable[[bool], Sequence[ir.Value]]) -> list[ir.Value]:
        """The values of `emit(True)` if `condition` holds, as it usually does, or else of `emit(False)`."""
        outcomes = []
        with self.builder.if_else(condition, likely=True) as branches:
            for branch, holds in zip(branches, (True, False), strict=True):
                with branch:
                    outcomes.append((emit(holds), self.builder.block))
        merged = [self.builder.phi(value.type) for value in outcomes[0][0]]
        for values, block in outcomes:
            for phi, value in zip(merged, values, strict=True):
                phi.add_incoming(value, block)
        return merged


class Memory:
    """An array, as an `Emitter` sees it."""

    def __init__(self, emit: Emitter, kind: types.Array, value: ir.Value) -> None:
        self.emit = emit
        self.builder = emit.builder
        self.dtype = kind.dtype
        array = emit.context.make_array(kind)(emit.context, emit.builder, value)
        self.data = self.builder.bitcast(array.data, ir.IntType(8).as_pointer())
        self.shape = cgutils.unpack_tuple(self.builder, array.shape)
        self.strides = cgutils.unpack_tuple(self.builder, array.strides)

    def address(self, index: Sequence[ir.Value], kind: ir.Type) -> ir.Value:
        address = self.data
        for position, stride in zip(index, self.strides, strict=True):
            address = self.builder.gep(address, [self.builder.mul(position, stride)])
        return self.builder.bitcast(address, kind.as_pointer())

    def load(self, index: Sequence[ir.Value], lanes: int, mask: ir.Value | None = None) -> ir.Value:
        builder = self.builder
        kind = ir.VectorType(_STORED[self.dtype], lanes)
        address = self.address(index, kind)
        if mask is None:
            stored = builder.load(address, align=1)
        else:
            stored = self.emit.llvm(f"masked.load.{_suffix(kind)}.p0", kind, address, I32(1), mask, kind(None))
        floats = ir.VectorType(F32, lanes)
        words = ir.VectorType(I32, lanes)
        if self.dtype == BFLOAT16:
            return self.emit.from_bfloat16_bits(builder.zext(stored, words))
        if self.dtype == FLOAT16:
            return builder.fpext(stored, floats)
        if self.dtype == types.int8:
            return builder.sitofp(stored, floats)
        return builder.uitofp(stored, floats) if self.dtype == types.boolean else stored

    def store(self, index: Sequence[ir.Value], value: ir.Value, mask: ir.Value | None = None) -> None:
        kind = ir.VectorType(_STORED[self.dtype], value.type.count)
        if self.dtype == BFLOAT16:
            value = self.builder.trunc(self.emit.bfloat16_bits(value), kind)
        elif self.dtype == FLOAT16:
            value = self.builder.fptrunc(value, kind)
        address = self.address(index, kind)
        if mask is None:
            self.builder.store(value, address, align=1)
        else:
            self.emit.llvm(f"masked.store.{_suffix(kind)}.p0", ir.VoidType(), value, address, I32(1), mask)


def _value_of(kind: types.Type) -> int:
    if not isinstance(kind, types.IntegerLiteral):
        raise errors.RequireLiteralValue(f"expected a compile-time constant, got {kind}")
    return kind.literal_value


def operation(result: Callable[..., types.Type]) -> Callable[[Callable[..., Any]], Intrinsic]:
    """Make `write(emitter, *arguments)` callable from compiled code; `result` maps argument types to its type.

    Arrays reach `write` as `Memory`, tuples as lists and integers as int64. Parameters called `lanes`, `rows`
    or `code_bits` must be compile-time constants, and reach both functions as Python ints.
    """

    def decorate(write: Callable[..., Any]) -> Intrinsic:
        _emitter, *parameters = inspect.signature(write).parameters
        constant = [name in ("lanes", "rows", "code_bits") for name in parameters]

        def unpack(emit: Emitter, kind: types.Type | int, value: ir.Value) -> object:
            if isinstance(kind, types.Array):
                return Memory(emit, kind, value)
            if isinstance(kind, types.BaseTuple):
                return [
                    unpack(emit, *pair) for pair in zip(kind, cgutils.unpack_tuple(emit.builder, value), strict=True)
                ]
            if isinstance(kind, types.Integer):
                return emit.context.cast(emit.builder, value, kind, types.int64)
            return kind if isinstance(kind, int) else value

        def typer(_: object, *given: types.Type) -> tuple[object, ...]:
            kinds = [_value_of(kind) if fixed else kind for kind, fixed in zip(given, constant, strict=True)]

            def lower(
                context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
            ) -> ir.Value:
                emit = Emitter(context, builder, kinds)
                values = zip(kinds, cgutils.unpack_tuple(builder, args[0]), strict=True)
                value = write(emit, *(unpack(emit, *pair) for pair in values))
                if isinstance(value, list):
                    return context.make_tuple(builder, signature.return_type, value)
                return context.get_dummy_value() if value is None else value

            return result(*kinds)(types.StarArgTuple.from_types(given)), lower

        typer.__name__ = write.__name__
        typer.__doc__ = write.__doc__
        return intrinsic(prefer_literal=True)(typer)

    return decorate


def nothing(*_: object) -> types.Type:
    return types.none
