"""Vectors for compiled code, in portable LLVM: `+ - * /`, comparisons, `&`, and the functions below.

A vector has float32, float64, int32 or bool lanes; a scalar operand fills every lane. A vector may be wider than a
register (`target.LANES`), and then takes several. Loads and stores go along an array's last axis, which must
be contiguous, and convert bfloat16, float16 and bool to and from float32. Loads also convert int8.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, type_callable

from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.target import inlined
from sneppx_kernels.runtime.vector import Emitter, Memory, Vector, loaded_from, nothing, operation

Lanes: TypeAlias = Any
"""A vector, as compiled code sees it."""

Index = Sequence[ir.Value]


def _either_vector(x: types.Type, y: types.Type) -> Vector:
    return x if isinstance(x, Vector) else y


def _binary(
    functions: Sequence[Callable[..., object]], write: Callable[..., ir.Value], dtype: types.Type | None = None
) -> None:
    def typer(x: types.Type, y: types.Type) -> Vector | None:
        kind = _either_vector(x, y)
        return Vector(kind.lanes, dtype or kind.dtype) if isinstance(kind, Vector) else None

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        emit = Emitter(context, builder, signature.args)
        kind = _either_vector(*signature.args)
        return write(builder, *(emit.as_vector(*pair, kind) for pair in zip(args, signature.args, strict=True)))

    for function in functions:
        type_callable(function)(lambda _: typer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *kinds)(lower)


def _compare(symbol: str) -> Callable[..., ir.Value]:
    def write(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        if isinstance(x.type.element, ir.IntType):
            return builder.icmp_signed(symbol, x, y)
        return builder.fcmp_ordered(symbol, x, y)

    return write


_FUSABLE = ("contract",)  # x * y + z may round once; nothing is reordered.
_binary((operator.add, operator.iadd), lambda builder, x, y: builder.fadd(x, y, flags=_FUSABLE))
_binary((operator.sub, operator.isub), lambda builder, x, y: builder.fsub(x, y, flags=_FUSABLE))
_binary((operator.mul, operator.imul), lambda builder, x, y: builder.fmul(x, y, flags=_FUSABLE))
_binary((operator.truediv,), ir.IRBuilder.fdiv)
_binary((operator.and_, operator.iand), ir.IRBuilder.and_)
for _function, _symbol in ((operator.lt, "<"), (operator.le, "<="), (operator.gt, ">"), (operator.eq, "==")):
    _binary((_function,), _compare(_symbol), types.boolean)


@operation(lambda value, lanes: Vector(lanes))
def splat(emit: Emitter, value: ir.Value, lanes: int) -> ir.Value:
    """A float in every lane."""
    return emit.as_vector(value, emit.kinds[0], Vector(lanes))


@operation(lambda like, lanes: loaded_from(like, lanes))
def zeros(emit: Emitter, like: Memory, lanes: int) -> ir.Value:
    """Zeros of the type that `load` gives for an array."""
    return loaded_from(emit.kinds[0], lanes).llvm(None)


@operation(lambda condition, x, y: _either_vector(x, y))
def where(emit: Emitter, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    kind = _either_vector(*emit.kinds[1:])
    return emit.builder.select(
        condition, emit.as_vector(x, emit.kinds[1], kind), emit.as_vector(y, emit.kinds[2], kind)
    )


def _by_halves(emit: Emitter, combine: Callable[..., ir.Value], x: ir.Value) -> ir.Value:
    while x.type.count > 1:
        half = x.type.count // 2
        x = combine(emit.shuffle(x, x, range(half)), emit.shuffle(x, x, range(half, 2 * half)))
    return emit.builder.extract_element(x, I32(0))


def _larger(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@operation(lambda x: x.dtype)
def total(emit: Emitter, x: ir.Value) -> ir.Value:
    """The sum of the lanes."""
    return _by_halves(emit, emit.builder.fadd, x)


@operation(lambda x: x.dtype)
def largest(emit: Emitter, x: ir.Value) -> ir.Value:
    return _by_halves(emit, functools.partial(_larger, emit.builder), x)


@operation(lambda array, index, lanes: loaded_from(array, lanes))
def load(_: Emitter, array: Memory, index: Index, lanes: int) -> ir.Value:
    """`lanes` values from a tuple index on. Bounds are not checked."""
    return array.load(index, lanes)


@operation(nothing)
def store(_: Emitter, array: Memory, index: Index, value: ir.Value) -> None:
    """Bounds are not checked."""
    array.store(index, value)


def _within(
    emit: Emitter, array: Memory, index: Index, lanes: int, access: Callable[..., list[ir.Value]]
) -> list[ir.Value]:
    room = emit.builder.sub(array.shape[-1], index[-1])
    fits = emit.builder.icmp_signed(">=", room, I64(lanes))
    return emit.either(fits, lambda whole: access(None if whole else emit.first_lanes(room, lanes)))


@operation(lambda array, index, lanes: loaded_from(array, lanes))
def load_within(emit: Emitter, array: Memory, index: Index, lanes: int) -> ir.Value:
    """Like `load`, with zeros for the lanes past the end of the last axis."""
    return _within(emit, array, index, lanes, lambda mask: [array.load(index, lanes, mask)])[0]


@operation(lambda array, index, filler, lanes: loaded_from(array, lanes))
def load_padded(emit: Emitter, array: Memory, index: Index, filler: ir.Value, lanes: int) -> ir.Value:
    """Like `load_within`, with another value than zero past the end."""

    def access(mask: ir.Value | None) -> list[ir.Value]:
        value = array.load(index, lanes, mask)
        rest = emit.as_vector(filler, emit.kinds[2], Vector(lanes))
        return [value if mask is None else emit.builder.select(mask, value, rest)]

    return _within(emit, array, index, lanes, access)[0]


@operation(nothing)
def store_within(emit: Emitter, array: Memory, index: Index, value: ir.Value) -> None:
    """Like `store`, dropping the lanes past the end of the last axis."""

    def access(mask: ir.Value | None) -> list[ir.Value]:
        array.store(index, value, mask)
        return []

    _within(emit, array, index, value.type.count, access)


@operation(lambda x, y: y)
def maximum(emit: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """The larger of each pair of lanes, or `y` where either is NaN."""
    return _larger(emit.builder, emit.as_vector(x, *emit.kinds), y)


@operation(lambda x, y, z: x)
def multiply_add(emit: Emitter, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """`x * y + z` as one instruction where there is one, even if the product has other uses."""
    return emit.multiply_add(
        *(emit.as_vector(*pair, emit.kinds[0]) for pair in zip((x, y, z), emit.kinds, strict=True))
    )


@operation(lambda x: x)
def absolute(emit: Emitter, x: ir.Value) -> ir.Value:
    return emit.lanewise("fabs", x)


@operation(lambda x: x)
def square_root(emit: Emitter, x: ir.Value) -> ir.Value:
    return emit.lanewise("sqrt", x)


@operation(lambda x: x)
def nearest_integer(emit: Emitter, x: ir.Value) -> ir.Value:
    """Ties go to even."""
    return emit.lanewise("rint", x)


@operation(lambda x: x)
def nearest_bfloat16(emit: Emitter, x: ir.Value) -> ir.Value:
    """Ties go to even. The lanes stay float32."""
    return emit.from_bfloat16_bits(emit.bfloat16_bits(x))


@operation(lambda x: x)
def _low_bits_as_exponent(emit: Emitter, x: ir.Value) -> ir.Value:
    words = ir.VectorType(I32, x.type.count)
    return emit.builder.bitcast(emit.builder.shl(emit.builder.bitcast(x, words), words(23)), x.type)


_LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23 + 127  # Adding this leaves round(x) + 127, a biased exponent, in the low bits.


@inlined
def exp(x: Lanes) -> Lanes:
    """e ** x for x below 88, as 2 ** n times a minimax polynomial for 2 ** f. Exactly 0 from -88 down."""
    x = maximum(-88.0, x)
    n = multiply_add(x, _LOG2_E, _ROUNDER)
    f = multiply_add(x, _LOG2_E, _ROUNDER - n)
    p = (((0.00132647273 * f + 0.00967151299) * f + 0.0555073358) * f + 0.240222424) * f + 0.693147004
    return (p * f + 1.0) * _low_bits_as_exponent(n)
