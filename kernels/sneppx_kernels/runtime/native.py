"""Raw memory, atomics and C calls for compiled code. An address is an int64."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

Intrinsic: TypeAlias = Callable[..., Any]
"""A function that only compiled code can call."""

WORD = 8
I32, I64 = ir.IntType(32), ir.IntType(64)


def pointer(builder: ir.IRBuilder, address: ir.Value, element: ir.Type = I64) -> ir.Value:
    return builder.inttoptr(address, element.as_pointer())


def _on_words(result: types.Type) -> Callable[[Callable[..., ir.Value | None]], Intrinsic]:
    """Make `emit(builder, *words)` callable from compiled code, with any number of integer arguments."""

    def decorate(emit: Callable[..., ir.Value | None]) -> Intrinsic:
        def typer(_: object, *words: types.Type) -> tuple[object, ...]:
            def lower(context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
                given = zip(cgutils.unpack_tuple(builder, args[0]), words, strict=True)
                as_int64 = [context.cast(builder, word, kind, types.int64) for word, kind in given]
                value = emit(builder, *as_int64)
                return context.get_dummy_value() if result is types.none else value

            return result(types.StarArgTuple.from_types(words)), lower

        return intrinsic(typer)

    return decorate


@_on_words(types.int64)
def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(pointer(builder, address))


@_on_words(types.int32)
def read32(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(pointer(builder, address, I32))


@_on_words(types.none)
def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, pointer(builder, address))


@_on_words(types.none)
def write32(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(builder.trunc(value, I32), pointer(builder, address, I32))


@_on_words(types.int64)
def atomic_read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(pointer(builder, address), "acquire", WORD)


@_on_words(types.int64)
def atomic_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Add to a word and return what it held before."""
    return builder.atomic_rmw("add", pointer(builder, address), amount, "acq_rel")


@_on_words(types.none)
def atomic_write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, pointer(builder, address), "release", WORD)


@_on_words(types.boolean)
def compare_and_swap(builder: ir.IRBuilder, address: ir.Value, expected: ir.Value, value: ir.Value) -> ir.Value:
    """Write `value` if the word holds `expected`, and return whether it did."""
    return builder.extract_value(builder.cmpxchg(pointer(builder, address), expected, value, "acq_rel", "acquire"), 1)


@_on_words(types.int64)
def stack_words(builder: ir.IRBuilder) -> ir.Value:
    """The address of two zeroed words that live until the calling function returns."""
    return builder.ptrtoint(cgutils.alloca_once_value(builder, ir.ArrayType(I64, 2)(None)), I64)


def _call(builder: ir.IRBuilder, function: ir.Value, *words: ir.Value) -> ir.Value:
    return builder.call(pointer(builder, function, ir.FunctionType(I64, [I64] * len(words))), words)


call = _on_words(types.int64)(_call)
"""Call the C function at an address with integer or pointer arguments."""


@_on_words(types.int64)
def call_xla(builder: ir.IRBuilder, function: ir.Value, *fields: ir.Value) -> ir.Value:
    """Call a function of XLA's with a struct of these fields. Returns an error, or 0."""
    struct = cgutils.pack_array(builder, [I64(WORD * (2 + len(fields))), I64(0), *fields])
    return _call(builder, function, builder.ptrtoint(cgutils.alloca_once_value(builder, struct), I64))


def symbol(name: str) -> Intrinsic:
    """A compiled function that returns the address of `name`, which the linker supplies."""

    @_on_words(types.int64)
    def address(builder: ir.IRBuilder) -> ir.Value:
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, []), name), I64)

    return address


def c_function(name: str, arity: int) -> Intrinsic:
    """The C library's function `name`, for integer or pointer arguments."""

    @_on_words(types.int64)
    def function(builder: ir.IRBuilder, *words: ir.Value) -> ir.Value:
        signature = ir.FunctionType(I64, [I64] * arity)
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), words)

    return function


def c_string(text: str) -> Intrinsic:
    """A compiled function that returns the address of `text`."""

    @_on_words(types.int64)
    def address(builder: ir.IRBuilder) -> ir.Value:
        constant = cgutils.make_bytearray(text.encode() + b"\0")
        name = builder.module.get_unique_name("text")
        return builder.ptrtoint(cgutils.global_constant(builder.module, name, constant), I64)

    return address
