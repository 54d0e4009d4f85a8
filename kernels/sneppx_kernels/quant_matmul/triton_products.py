"""The Triton kernels of the product with integer weights, which read the stored blocks as 32-bit *words*.

A word holds one quad of one column, and at 4 bits two: in its low nibbles a quad from the first half of the group, and
in its high nibbles the same quad of the second half. `C` is a grouped product's `Call`, whose `inner` is padded to
whole groups, and `W` is the `Stack`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from sneppx_kernels.grouped_matmul.triton_products import find_matrix, find_rows, in_bands, within
from sneppx_kernels.quant_matmul import layout
from sneppx_kernels.runtime.gpu import locate

GROUP = tl.constexpr(layout.GROUP)
COLUMNS = tl.constexpr(layout.COLUMNS)
QUAD = tl.constexpr(layout.QUAD)
QUADS = tl.constexpr(layout.GROUP // layout.QUAD)


@dataclass(frozen=True)
class Stack:
    """The stored weights."""

    matrices: int
    tiles: int
    groups: int  # Along the inner axis.
    bits: int
    zero_point: int

    @property
    def words(self) -> int:
        """In one column of a block."""
        return self.bits * layout.GROUP // 32

    @property
    def quads_in_word(self) -> int:
        return 8 // self.bits

    @property
    def code_mask(self) -> int:
        return 2**self.bits - 1


@triton.jit
def _matrix(values: tl.tensor, scales: tl.tensor, matrix: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """Pointers to a matrix's words and to its scales."""
    first_scale = matrix * (W.tiles * W.groups * COLUMNS)
    return values.to(tl.pointer_type(tl.int32)) + first_scale * W.words, scales + first_scale


@triton.jit
def _add_byte_products(unsigned: tl.tensor, signed: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` plus the dot product of two words' bytes, in one instruction."""
    operands = unsigned, signed, total
    return tl.inline_asm_elementwise("dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _group_products(words: tl.tuple, x: tl.tensor, present: tl.tensor, total: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """`total` plus each column's codes times the group of one row's integers that `x` points to."""
    for part in tl.static_range(tl.constexpr(W.quads_in_word)):
        for word in tl.static_range(tl.constexpr(W.words)):
            codes = words[word] if W.bits == 8 else (words[word] >> 4 * part) & 0x0F0F0F0F
            total = _add_byte_products(codes, tl.load(x + part * W.words + word, present, other=0), total)
    return total


@triton.jit
def quant_decode(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_sums: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    first: tl.tensor,
    y: tl.tensor,
    PLACES: tl.constexpr,
    C: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """A few rows of INT8 times one tile of columns, in integers. Each thread has four columns of one block a step."""
    task, pointers = locate((x, x_scales, x_sums, values, scales, ends, first, y), PLACES)
    x, x_scales, x_sums, values, scales, ends, first, y = pointers
    x = x.to(tl.pointer_type(tl.int32))
    tile = task // C.row_tiles
    expert, start, end = find_rows(ends, task % C.row_tiles, C)
    values, scales = _matrix(values, scales, find_matrix(first, expert, W.matrices, C), W)
    column = tl.arange(0, COLUMNS)[None, :]

    step: tl.constexpr = C.step // GROUP
    totals: tl.tuple = ()
    for _ in tl.static_range(tl.constexpr(C.height)):
        totals += (tl.full([step, COLUMNS], 0.0, tl.float32),)
    for offset in range(0, tl.where(expert < C.groups, W.groups, 0), step):
        group = offset + tl.arange(0, step)[:, None]
        present = within(group, W.groups, step)
        block = tile * W.groups + group
        scale = tl.load(scales + block * COLUMNS + column, present, other=0).to(tl.float32)
        words: tl.tuple = ()
        for word in tl.static_range(tl.constexpr(W.words)):
            place = values + (block * W.words + word) * COLUMNS + column
            words += (tl.load(place, present, other=0, eviction_policy="evict_first"),)

        updated: tl.tuple = ()
        for row in tl.static_range(tl.constexpr(C.height)):
            x_group = tl.minimum(start + row, C.rows - 1) * W.groups + group
            # The zero point comes off once for the whole group.
            zero_points = -W.zero_point * tl.load(x_sums + x_group, present, other=0)
            products = _group_products(words, x + x_group * QUADS, present, zero_points, W)
            x_scale = tl.load(x_scales + x_group, present, other=0)
            updated += (totals[row] + products.to(tl.float32) * scale * x_scale,)
        totals = updated

    columns = tile * COLUMNS + column
    for row in tl.static_range(tl.constexpr(C.height)):
        total = tl.sum(totals[row], 0, keep_dims=True).to(y.dtype.element_ty)
        tl.store(y + (start + row) * C.columns + columns, total, (start + row < end) & (columns < C.columns))


@triton.jit
def _load_scales(scales: tl.tensor, first_group: tl.tensor, C: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """One step's, given a pointer to each column's first."""
    group = first_group + tl.arange(0, C.step // GROUP)[None, :]
    return tl.load(scales + tl.minimum(group, W.groups - 1) * COLUMNS)


@triton.jit
def _load_weights(
    values: tl.tensor, scale: tl.tensor, first_group: tl.tensor, C: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """One step's, in float32, given a pointer to each column's first word."""
    step: tl.constexpr = C.step // GROUP
    word = first_group * W.words + tl.arange(0, step * W.words)[None, :]
    words = tl.load(values + word * COLUMNS, within(word, W.groups * W.words, step * W.words), other=0)

    # The axes are column, group, half of the group, word and byte.
    words = tl.reshape(words, [C.width, step, 1, W.words, 1])
    shifts = 4 * tl.arange(0, W.quads_in_word)[:, None, None] + 8 * tl.arange(0, QUAD)[None, None, :]
    codes = tl.reshape((words >> shifts[None, None, :, :, :]) & W.code_mask, [C.width, step, GROUP])
    scale = scale.to(tl.float32)[:, :, None]
    return tl.reshape(codes.to(tl.float32) * scale - W.zero_point * scale, [C.width, C.step])


@triton.jit
def quant_prefill(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    first: tl.tensor,
    y: tl.tensor,
    PLACES: tl.constexpr,
    C: tl.constexpr,
    W: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A tile of floats times the weights, over one of `SPLITS` equal parts of the inner axis, on the tensor cores.

    It computes the transpose, `w @ x.T`: only the left factor can come from registers, where the weights are unpacked.
    """
    task, pointers = locate((x, values, scales, ends, first, y), PLACES)
    x, values, scales, ends, first, y = pointers
    split = task % SPLITS
    row_tile, column_tile = in_bands(task // SPLITS, C.row_tiles, C.column_tiles)
    expert, start, end = find_rows(ends, row_tile, C)
    values, scales = _matrix(values, scales, find_matrix(first, expert, W.matrices, C), W)
    rows = start + tl.arange(0, C.height)[None, :]
    columns = column_tile * C.width + tl.arange(0, C.width)[:, None]
    y += (split * C.rows + rows) * C.columns + columns
    is_stored = (rows < end) & within(columns, C.columns, C.width)
    if expert >= C.groups:
        tl.store(y, 0.0, is_stored)
        return

    x += tl.minimum(rows, C.rows - 1) * C.inner
    first_block = tl.minimum(columns // COLUMNS, W.tiles - 1) * W.groups
    values += first_block * (W.words * COLUMNS) + columns % COLUMNS
    scales += first_block * COLUMNS + columns % COLUMNS
    steps: tl.constexpr = (C.inner + C.step - 1) // C.step // SPLITS
    total = tl.full([C.width, C.height], 0.0, tl.float32)
    scale = _load_scales(scales, split * steps * C.step // GROUP, C, W)
    for step in range(steps):
        offset = (split * steps + step) * C.step
        inner = offset + tl.arange(0, C.step)[:, None]
        right = tl.load(x + inner, within(inner, C.inner, C.step), other=0)
        left = _load_weights(values, scale, offset // GROUP, C, W)
        # Triton prefetches the other operands, but not one so small.
        scale = _load_scales(scales, (offset + C.step) // GROUP, C, W)
        total = tl.dot(left.to(right.dtype), right, total, input_precision=C.precision)
    tl.store(y, total.to(y.dtype.element_ty), is_stored)
