"""Dot products of small integer codes, for compiled code.

A group is 32 values along the inner axis of a product. One row's group of activations is a *record* of `RECORD`
float32-sized words: 32 signed bytes, an int32 that cancels the weights' zero point, and the float32 scale. A group of
weights for 32 columns is a *block* of unsigned codes, laid out as `quant_matmul.layout` describes.
"""

from llvmlite import ir

from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.simd import Index
from sneppx_kernels.runtime.target import ISA, LANES
from sneppx_kernels.runtime.tile import Tile
from sneppx_kernels.runtime.vector import F32, I8, Emitter, Memory, nothing, operation

GROUP = COLUMNS = 32
RECORD = 10
_CORRECTION, _SCALE = 8, 9
_WORDS = ir.VectorType(I32, COLUMNS)


def _word(emit: Emitter, start: ir.Value, number: int, kind: ir.Type = I32) -> ir.Value:
    """The address of a word after `start`, at an offset that the instruction can hold."""
    return emit.builder.bitcast(emit.builder.gep(start, [I64(number)]), kind.as_pointer())


@operation(nothing)
def store_record(
    emit: Emitter, records: Memory, index: Index, codes: ir.Value, correction: ir.Value, scale: ir.Value
) -> None:
    """`codes` is a group of whole numbers in float32 lanes, `correction` an integer and `scale` a float32."""
    builder = emit.builder
    start = records.address(index, I32)
    narrow = ir.VectorType(I8, GROUP)
    builder.store(builder.trunc(builder.fptosi(codes, _WORDS), narrow), _word(emit, start, 0, narrow), align=1)
    builder.store(builder.trunc(correction, I32), _word(emit, start, _CORRECTION))
    builder.store(scale, _word(emit, start, _SCALE, F32))


def _add_byte_products(emit: Emitter, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Add to each int32 lane the four products of the bytes in that lane."""
    builder = emit.builder
    if ISA.byte_products == "vnni":
        return emit.by_registers(f"x86.avx512.vpdpbusd.{32 * LANES}", LANES, sums, unsigned, signed)
    # Pairs of 16-bit products, in the form that LLVM turns into the processor's own instruction for them.
    halves = ir.VectorType(ir.IntType(16), 2 * COLUMNS)
    wide = ir.VectorType(I32, 2 * COLUMNS)
    unsigned = builder.bitcast(unsigned, halves)
    signed = builder.bitcast(signed, halves)
    byte = halves(8)
    low_bytes = builder.and_(unsigned, halves(255)), builder.ashr(builder.shl(signed, byte), byte)
    high_bytes = builder.lshr(unsigned, byte), builder.ashr(signed, byte)
    for weight, activation in (low_bytes, high_bytes):
        products = builder.mul(builder.sext(weight, wide), builder.sext(activation, wide))
        even = emit.shuffle(products, products, range(0, 2 * COLUMNS, 2))
        odd = emit.shuffle(products, products, range(1, 2 * COLUMNS, 2))
        sums = builder.add(sums, builder.add(even, odd))
    return sums


@operation(lambda tile, *_: tile)
def add_group(
    emit: Emitter, tile: Tile, records: Memory, blocks: Memory, group: ir.Value, scales: ir.Value, code_bits: int
) -> Tile:
    """Add one group's share of a product to a tile. `records[group]` has a record for each of the tile's rows."""
    builder = emit.builder
    x = records.address((group, I64(0)), I32)
    w = blocks.address((group, I64(0)), I32)

    def of_row(row: int, word: int, kind: ir.Type = I32) -> ir.Value:
        return emit.splat(builder.load(_word(emit, x, RECORD * row + word, kind)), COLUMNS)

    sums = [of_row(row, _CORRECTION) for row in range(len(tile))]
    for step in range(code_bits):
        words = builder.load(_word(emit, w, COLUMNS * step, _WORDS), align=1)
        quads = {step: words}
        if code_bits == 4:
            nibbles = {step: words, step + 4: builder.lshr(words, _WORDS(4))}
            quads = {quad: builder.and_(part, _WORDS(0x0F0F0F0F)) for quad, part in nibbles.items()}
        for quad, codes in quads.items():
            sums = [_add_byte_products(emit, sum_, codes, of_row(row, quad)) for row, sum_ in enumerate(sums)]
    return [
        emit.multiply_add(builder.sitofp(sum_, scales.type), builder.fmul(scales, of_row(row, _SCALE, F32)), total)
        for row, (sum_, total) in enumerate(zip(sums, tile, strict=True))
    ]
