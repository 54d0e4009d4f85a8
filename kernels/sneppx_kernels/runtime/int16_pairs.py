"""Products of 16-bit integers, which x86 multiplies at up to twice the float32 rate.

Two neighbours along the inner axis share a *word*, as in `pairs`. Words and their int32 sums are typed as floats, so
they lie in float32 scratch and go through the tiles of a float product.
"""

from llvmlite import ir

from sneppx_kernels.runtime.byte_products import I16, PMADDWD, settled
from sneppx_kernels.runtime.native import I32
from sneppx_kernels.runtime.target import ISA, LANES
from sneppx_kernels.runtime.vector import Emitter, Vector, operation

IS_FAST = ISA.byte_products in ("vnni", "pmadd")
"""Whether this processor has the instructions."""

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.


def _rounded(emit: Emitter, x: ir.Value) -> ir.Value:
    """int32 lanes whose low halves are the nearest int16s."""
    shifted = emit.builder.fadd(x, x.type(_ROUNDER), flags=("contract",))
    return emit.builder.bitcast(shifted, ir.VectorType(I32, x.type.count))


@operation(lambda x: Vector(x.lanes // 2))
def paired_along(emit: Emitter, x: ir.Value) -> ir.Value:
    """Round a vector, and join neighbours in a word."""
    halves = emit.builder.trunc(_rounded(emit, x), ir.VectorType(I16, x.type.count))
    return emit.builder.bitcast(halves, Vector(x.type.count // 2).llvm)


@operation(lambda first, second: first)
def paired_across(emit: Emitter, first: ir.Value, second: ir.Value) -> ir.Value:
    """Round two vectors, and join each lane of the two in a word."""
    builder = emit.builder
    low = _rounded(emit, first)
    high = _rounded(emit, second)
    words = builder.or_(builder.and_(low, low.type(0xFFFF)), builder.shl(high, high.type(16)))
    return builder.bitcast(words, first.type)


def multiply_add(emit: Emitter, x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
    """Add both products of each word of `x` and `y` to its sum."""
    builder = emit.builder
    int32s = ir.VectorType(I32, LANES)
    int16s = ir.VectorType(I16, 2 * LANES)

    def on_registers(sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        integers = builder.bitcast(sums, int32s)
        factors = builder.bitcast(x, int16s), builder.bitcast(y, int16s)
        if ISA.byte_products == "vnni":
            added = emit.llvm(f"x86.avx512.vpdpwssd.{32 * LANES}", int32s, integers, *factors)
        else:
            added = builder.add(integers, emit.llvm(PMADDWD, int32s, *factors))
        return builder.bitcast(settled(emit, added, "v"), sums.type)

    return emit.each_register(on_registers, LANES, sums, x, y)


def sums_as_floats(emit: Emitter, sums: ir.Value) -> ir.Value:
    """The numbers that int32 sums stand for."""
    return emit.builder.sitofp(emit.builder.bitcast(sums, ir.VectorType(I32, sums.type.count)), sums.type)
