"""Products of a few rows with a long matrix that is read once, in place, for compiled code.

The matrix has floats of any width, or INT8 codes with a scale for each `GROUP` columns, where a negative scale means
that the codes are cubed. Each of its rows is read up to the next whole `GROUP`. Vectors lie along those rows, so
nothing is transposed, and each is converted once for all of the few rows.

Both products prefetch as many bytes as they read, in order, from `ahead` bytes after the matrix's first element.
With 0 for `ahead`, they prefetch nothing new.
"""

import functools
from collections.abc import Callable, Sequence

from llvmlite import ir

from sneppx_kernels.runtime.byte_products import GROUP
from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.target import CACHE_LINE, ISA, LANES
from sneppx_kernels.runtime.vector import F32, I8, Emitter, Memory, nothing, operation

SIDE = 4
"""The products form a matrix with this many columns, one for each of the few rows. A square of it is one vector."""

SQUARE = SIDE * SIDE

_ACCUMULATORS = ISA.float_tile[0] * ISA.float_tile[1]
MAX_ROWS = min(SIDE, _ACCUMULATORS // max(SIDE, GROUP // LANES))
"""As many of the few rows as keep their sums in registers."""

Sums = list[ir.Value]


def _loop(emit: Emitter, stop: ir.Value, step: int, sums: Sums, body: Callable[[ir.Value, Sums], Sums]) -> Sums:
    """`for i in range(0, stop, step): sums = body(i, sums)`, which LLVM is told not to unroll."""
    builder = emit.builder
    before = builder.block
    test, inside, after = (builder.append_basic_block(name) for name in ("test", "inside", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    first = [I64(0), *sums]
    i, *carried = variables = [builder.phi(value.type) for value in first]
    builder.cbranch(builder.icmp_signed("<", i, stop), inside, after)

    builder.position_at_end(inside)
    following = [builder.add(i, I64(step)), *body(i, carried)]
    for variable, first_value, next_value in zip(variables, first, following, strict=True):
        variable.add_incoming(first_value, before)
        variable.add_incoming(next_value, builder.block)
    # A loop's metadata starts with a reference to itself.
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    node = builder.module.add_metadata([builder.module.get_unique_name("loop"), hint])
    node.operands = node, hint
    builder.branch(test).set_metadata("llvm.loop", node)
    builder.position_at_end(after)
    return carried


def _for_height(emit: Emitter, few: Memory, write: Callable[[int], object]) -> None:
    """Emit `write(height)` for each height that `few` may have, and branch to the right one."""
    builder = emit.builder
    after = builder.append_basic_block("after")
    switch = builder.switch(few.shape[0], after)
    for height in range(1, MAX_ROWS + 1):
        case = builder.append_basic_block("height")
        switch.add_case(I64(height), case)
        builder.position_at_end(case)
        write(height)
        builder.branch(after)
    builder.position_at_end(after)


def _prefetch(emit: Emitter, matrix: Memory, ahead: ir.Value, elements_read: ir.Value, elements: int) -> None:
    builder = emit.builder
    item_bytes = emit.context.get_abi_sizeof(emit.context.get_data_type(matrix.dtype))
    pace = builder.select(builder.icmp_signed("==", ahead, I64(0)), I64(0), I64(item_bytes))
    start = builder.gep(matrix.data, [builder.add(ahead, builder.mul(elements_read, pace))])
    for offset in range(0, elements * item_bytes, CACHE_LINE):
        line = builder.bitcast(builder.gep(start, [I64(offset)]), I8.as_pointer())
        emit.llvm("prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


def _with_scale(
    emit: Emitter, scales: Memory | ir.Value, i: ir.Value, j: ir.Value, write: Callable[[ir.Value | None, bool], Sums]
) -> Sums:
    """The values of `write(scale, is_linear)` for the matrix's element (i, j). Floats have no scale."""
    if not isinstance(scales, Memory):
        return write(None, True)
    builder = emit.builder
    scale = builder.load(scales.address((i, builder.udiv(j, I64(GROUP))), F32))
    is_linear = builder.icmp_signed(">=", builder.bitcast(scale, I32), I32(0))
    return emit.either(is_linear, functools.partial(write, emit.splat(scale, LANES)))


def _unscaled(emit: Emitter, matrix: Memory, i: ir.Value, j: ir.Value, is_linear: bool) -> ir.Value:
    x = matrix.load((i, j), LANES)
    return x if is_linear else emit.builder.fmul(x, emit.builder.fmul(x, x))


def _decoded(emit: Emitter, matrix: Memory, scales: Memory | ir.Value, i: ir.Value, j: ir.Value) -> ir.Value:
    def write(scale: ir.Value | None, is_linear: bool) -> Sums:
        x = _unscaled(emit, matrix, i, j, is_linear)
        return [x if scale is None else emit.builder.fmul(scale, x)]

    return _with_scale(emit, scales, i, j, write)[0]


def _fold(emit: Emitter, x: ir.Value, y: ir.Value, distance: int) -> ir.Value:
    """Add the lanes that lie `distance` apart. The lower of each pair gets the sum for `x`, the upper that for `y`."""
    same = [LANES + lane if lane & distance else lane for lane in range(LANES)]
    return emit.builder.fadd(emit.shuffle(x, y, same), emit.shuffle(x, y, [lane ^ distance for lane in same]))


def _interleave(emit: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Like `_fold` at a distance of 2, but `x` gets the even lanes and `y` the odd ones."""
    lower = [lane % 2 * LANES + lane // 4 * 4 + lane % 4 // 2 for lane in range(LANES)]
    return emit.builder.fadd(emit.shuffle(x, y, lower), emit.shuffle(x, y, [lane + 2 for lane in lower]))


def _totals(emit: Emitter, columns: Sequence[Sums]) -> Sums:
    """The registers of a square, given a vector to be summed for each element of its columns."""
    distance = SIDE
    while distance < LANES:
        columns = [[_fold(emit, x, y, distance) for x, y in zip(c[::2], c[1::2], strict=True)] for c in columns]
        distance *= 2
    return [
        _fold(emit, _interleave(emit, first, second), _interleave(emit, third, fourth), 2)
        for first, second, third, fourth in zip(*columns, strict=True)
    ]


@operation(nothing)
def dot_rows(
    emit: Emitter, products: Memory, few: Memory, matrix: Memory, scales: Memory | ir.Value, ahead: ir.Value
) -> None:
    """`products = matrix @ few.T`, in whole squares that repeat the last row and column. `few` is padded with zeros."""
    builder = emit.builder
    length, width = matrix.shape
    last = builder.sub(length, I64(1))

    def square(height: int, first: ir.Value, _: Sums) -> Sums:
        rows = [emit.llvm("smin.i64", I64, builder.add(first, I64(i)), last) for i in range(SIDE)]

        def add_columns(j: ir.Value, sums: Sums) -> Sums:
            elements_read = builder.add(builder.mul(first, width), builder.mul(j, I64(SIDE)))
            _prefetch(emit, matrix, ahead, elements_read, SIDE * LANES)
            factors = [few.load((I64(r), j), LANES) for r in range(height)]
            added = []
            for i, row in enumerate(rows):
                x = _decoded(emit, matrix, scales, row, j)
                added += [emit.multiply_add(factors[r], x, sums[i * height + r]) for r in range(height)]
            return added

        zeros = [ir.VectorType(F32, LANES)(None)] * (SIDE * height)
        sums = _loop(emit, width, LANES, zeros, add_columns)
        columns = [sums[min(r, height - 1) :: height] for r in range(SIDE)]
        for number, register in enumerate(_totals(emit, columns)):
            products.store((first, I64(number * LANES)), register)
        return []

    _for_height(emit, few, lambda height: _loop(emit, length, SIDE, [], functools.partial(square, height)))


@operation(nothing)
def add_rows(
    emit: Emitter,
    few: Memory,
    fades: Memory,
    weights: Memory,
    matrix: Memory,
    scales: Memory | ir.Value,
    ahead: ir.Value,
) -> None:
    """`few = fades[:, None] * few + weights.T @ matrix`. The rows of `few` have room for whole groups."""
    builder = emit.builder
    length, width = matrix.shape

    def group(height: int, j: ir.Value, _: Sums) -> Sums:
        columns = [builder.add(j, I64(offset)) for offset in range(0, GROUP, LANES)]
        places = [(I64(r), column) for column in columns for r in range(height)]

        def add_row(i: ir.Value, sums: Sums) -> Sums:
            _prefetch(emit, matrix, ahead, builder.add(builder.mul(j, length), builder.mul(i, I64(GROUP))), GROUP)

            def write(scale: ir.Value | None, is_linear: bool) -> Sums:
                factors = [emit.splat(builder.load(weights.address((i, I64(r)), F32)), LANES) for r in range(height)]
                if scale is not None:
                    factors = [builder.fmul(scale, factor) for factor in factors]
                added = []
                for number, column in enumerate(columns):
                    x = _unscaled(emit, matrix, i, column, is_linear)
                    added += [emit.multiply_add(factors[r], x, sums[number * height + r]) for r in range(height)]
                return added

            return _with_scale(emit, scales, i, j, write)

        def faded(r: ir.Value, column: ir.Value) -> ir.Value:
            fade = emit.splat(builder.load(fades.address([r], F32)), LANES)
            return builder.fmul(fade, few.load((r, column), LANES))

        sums = _loop(emit, length, 1, [faded(*place) for place in places], add_row)
        for place, register in zip(places, sums, strict=True):
            few.store(place, register)
        return []

    _for_height(emit, few, lambda height: _loop(emit, width, GROUP, [], functools.partial(group, height)))


@operation(lambda square: square)
def column_maxima(emit: Emitter, square: ir.Value) -> ir.Value:
    """Give each lane of a square the largest value in its column."""
    for distance in (2 * SIDE, SIDE):
        other = emit.shuffle(square, square, [lane ^ distance for lane in range(SQUARE)])
        square = emit.builder.select(emit.builder.fcmp_ordered(">", other, square), other, square)
    return square
