"""Products of activations and weights as small integers, for compiled code.

A group is 32 values along the inner axis of a product. One row's group of activations is a *record* of int32-sized
words: the float32 scale, the correction that cancels the weights' zero point, and the signed codes. A group of weights
for 32 columns is a *block* of unsigned codes, laid out as `quant_matmul.layout` describes.
"""

from llvmlite import ir
from numba import types

from sneppx_kernels.runtime import byte_products
from sneppx_kernels.runtime.byte_products import CORRECTION, FIRST_CODES, GROUP, SCALE, Group, word_at
from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.simd import Index
from sneppx_kernels.runtime.tile import Tile
from sneppx_kernels.runtime.vector import F32, I8, Emitter, Memory, nothing, operation

_WORDS = ir.VectorType(I32, GROUP)
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer, ties to even, in the low bits.


@operation(lambda values: types.float32)
def largest_magnitude(emit: Emitter, values: ir.Value) -> ir.Value:
    """Of a group. It is NaN if any value is, as the bits of floats sort in that order."""
    bits = emit.builder.bitcast(emit.lanewise("fabs", values), _WORDS)
    return emit.builder.bitcast(emit.llvm(f"vector.reduce.smax.v{GROUP}i32", I32, bits), F32)


@operation(nothing)
def store_record(
    emit: Emitter, records: Memory, index: Index, steps: ir.Value, scale: ir.Value, code_bits: int
) -> None:
    """Round `steps`, a group that was divided by its `scale`, for a product with weights of `code_bits`."""
    builder = emit.builder
    rounded = builder.bitcast(builder.fadd(steps, steps.type(_ROUNDER)), _WORDS)
    codes = builder.trunc(rounded, ir.VectorType(I8, GROUP))
    total = emit.llvm(f"vector.reduce.add.v{GROUP}i32", I32, builder.sext(codes, _WORDS))
    zero_point = 2 ** (code_bits - 1)
    stored = byte_products.method_for(code_bits).arrange(emit, codes)

    start = records.address(index, I32)
    builder.store(scale, word_at(emit, start, SCALE, F32))
    builder.store(builder.mul(total, I32(-zero_point)), word_at(emit, start, CORRECTION))
    builder.store(stored, word_at(emit, start, FIRST_CODES, stored.type), align=1)


def _first_weights(blocks: Memory, group: ir.Value, column: ir.Value) -> ir.Value:
    return blocks.builder.gep(blocks.address((group, I64(0)), I32), [column])


@operation(nothing)
def widen_group(emit: Emitter, panel: Memory, blocks: Memory, index: Index, lanes: int, code_bits: int) -> None:
    """Write `lanes` columns of a block, from the group and column in `index`, to that group's row of an int32 panel."""
    number, column = index
    group = Group(emit, None, _first_weights(blocks, number, column), 0, lanes, code_bits)
    for pair, words in group.int16_pairs():
        panel.store((number, I64(pair * lanes)), words)


@operation(lambda tile, *_: tile)
def add_group(
    emit: Emitter, tile: Tile, records: Memory, blocks: Memory, index: Index, scales: ir.Value, code_bits: int
) -> Tile:
    """Add one group's share of a product to a tile.

    `index` is the group and the tile's first column in the block. `records[group]` has a record for each of its rows.
    In place of the blocks, it takes the panel that `widen_group` has filled for the tile's columns.
    """
    builder = emit.builder
    number, column = index
    first_record = records.address((number, I64(0)), I32)
    is_widened = blocks.dtype == types.int32
    first_weights = _first_weights(blocks, number, I64(0) if is_widened else column)
    group = Group(emit, first_record, first_weights, len(tile), scales.type.count, code_bits, is_widened)

    sums = byte_products.method_for(code_bits).sums(group)
    added = []
    for row, (integers, total) in enumerate(zip(sums, tile, strict=True)):
        both_scales = builder.fmul(scales, group.broadcast(row, SCALE, F32))
        added.append(emit.multiply_add(builder.sitofp(integers, scales.type), both_scales, total))
    return added
