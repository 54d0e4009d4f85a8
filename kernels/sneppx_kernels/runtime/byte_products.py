"""One group's exact integer sums, by each instruction set's own instructions. `codes` describes the operands."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from sneppx_kernels.runtime.native import I32, I64
from sneppx_kernels.runtime.target import ISA, LANES
from sneppx_kernels.runtime.tile import Tile
from sneppx_kernels.runtime.vector import I8, Emitter

GROUP = COLUMNS = 32
QUADS = 8
PAIRS = 16
SCALE, CORRECTION, FIRST_CODES = range(3)
"""Where the parts of a record start, in words."""

I16 = ir.IntType(16)
PMADDWD = "x86.avx512.pmaddw.d.512" if LANES == 16 else "x86.avx2.pmadd.wd"


def word_at(emit: Emitter, start: ir.Value, number: int, kind: ir.Type = I32) -> ir.Value:
    """The address of a word after `start`, at an offset that an instruction can hold."""
    return emit.builder.bitcast(emit.builder.gep(start, [I64(number)]), kind.as_pointer())


class Group(NamedTuple):
    """The records of a register tile's rows, and the weights of its columns."""

    emit: Emitter
    records: ir.Value
    weights: ir.Value
    rows: int
    columns: int
    code_bits: int
    is_widened: bool = False  # The weights are what `int16_pairs` gives, and not a block.

    def load(self, row: int, word: int, kind: ir.Type) -> ir.Value:
        position = row * record_words(self.code_bits) + word
        return self.emit.builder.load(word_at(self.emit, self.records, position, kind), align=1)

    def broadcast(self, row: int, word: int, kind: ir.Type = I32) -> ir.Value:
        """A word of a row's record, once for each column."""
        return self.emit.splat(self.load(row, word, kind), self.columns)

    def quads(self) -> Iterator[tuple[int, ir.Value]]:
        """Each quad's number, and its unsigned codes as a word for each column."""
        builder = self.emit.builder
        words = ir.VectorType(I32, self.columns)
        for step in range(self.code_bits):
            stored = builder.load(word_at(self.emit, self.weights, COLUMNS * step, words), align=1)
            if self.code_bits == 8:
                yield step, stored
            else:
                yield step, builder.and_(stored, words(0x0F0F0F0F))
                yield step + QUADS // 2, builder.and_(builder.lshr(stored, words(4)), words(0x0F0F0F0F))

    def signed_quads(self) -> Iterator[tuple[int, ir.Value]]:
        """Likewise without the zero point, so that the sums need no correction."""
        for quad, words in self.quads():
            codes = self.view(words, I8)
            minus_zero_point = codes.type(-(2 ** (self.code_bits - 1)))
            yield quad, self.view(self.emit.builder.add(codes, minus_zero_point), I32)

    def int16_pairs(self) -> Iterator[tuple[int, ir.Value]]:
        """Likewise for each quad's even codes and then its odd ones, as two int16s in a word."""
        builder = self.emit.builder
        if self.is_widened:
            words = ir.VectorType(I32, self.columns)
            for pair in range(PAIRS):
                yield pair, builder.load(word_at(self.emit, self.weights, self.columns * pair, words), align=1)
            return
        for quad, codes in self.quads():
            halves = self.view(codes, I16)
            yield 2 * quad, self.view(builder.and_(halves, halves.type(255)), I32)
            yield 2 * quad + 1, self.view(builder.lshr(halves, halves.type(8)), I32)

    def corrections(self) -> Tile:
        return [self.broadcast(row, CORRECTION) for row in range(self.rows)]

    def zeros(self) -> Tile:
        return [ir.VectorType(I32, self.columns)(None)] * self.rows

    def view(self, vector: ir.Value, lane: ir.IntType) -> ir.Value:
        """The same bits in lanes of another width."""
        bits = vector.type.count * vector.type.element.width
        return self.emit.builder.bitcast(vector, ir.VectorType(lane, bits // lane.width))

    def instruction(self, name: str, lanes: list[ir.IntType], *operands: ir.Value) -> ir.Value:
        """A processor's own intrinsic on each register of words. `lanes` are its result's and then each operand's."""
        result_lane, *operand_lanes = lanes
        result = ir.VectorType(result_lane, 32 * LANES // result_lane.width)

        def on_registers(*registers: ir.Value) -> ir.Value:
            typed = [self.view(x, lane) for x, lane in zip(registers, operand_lanes, strict=True)]
            return self.view(self.emit.llvm(name, result, *typed), I32)

        return self.emit.each_register(on_registers, LANES, *operands)


def settled(emit: Emitter, sums: ir.Value, register_class: str) -> ir.Value:
    """Make LLVM finish these sums here. It would regroup the additions, and run out of registers for the products."""

    def in_place(register: ir.Value) -> ir.Value:
        signature = ir.FunctionType(register.type, [register.type])
        return emit.builder.asm(signature, "", f"={register_class},0", [register], side_effect=True)

    return emit.each_register(in_place, LANES, sums)


def _settled(group: Group, sums: ir.Value) -> ir.Value:
    register_class = {"pmadd": "v", "smull": "w"}.get(ISA.byte_products)
    return sums if register_class is None else settled(group.emit, sums, register_class)


def _add_neighbours(emit: Emitter, x: ir.Value) -> ir.Value:
    even = emit.shuffle(x, x, range(0, x.type.count, 2))
    odd = emit.shuffle(x, x, range(1, x.type.count, 2))
    return emit.builder.add(even, odd)


def _by_vnni(group: Group) -> Tile:
    """`vpdpbusd` adds four products of an unsigned and a signed byte to each int32."""
    name = f"x86.avx512.vpdpbusd.{32 * LANES}"
    sums = group.corrections()
    for quad, weights in group.quads():
        for row in range(group.rows):
            activations = group.broadcast(row, FIRST_CODES + quad)
            sums[row] = group.instruction(name, [I32, I32, I8, I8], sums[row], weights, activations)
    return sums


def _pair_products(group: Group, x: ir.Value, y: ir.Value) -> ir.Value:
    """The sum of the two products of the int16s in each word."""
    if ISA.byte_products == "pmadd":
        return group.instruction(PMADDWD, [I32, I16, I16], x, y)
    emit = group.emit
    wide = ir.VectorType(I32, 2 * group.columns)
    products = emit.builder.mul(*(emit.builder.sext(group.view(words, I16), wide) for words in (x, y)))
    return _add_neighbours(emit, products)


def _by_int16(group: Group) -> Tile:
    """Both sides as int16. `pmaddubsw` would take the bytes as they are, but saturates with weights of 8 bits."""
    builder = group.emit.builder
    sums = group.corrections()
    for pair, weights in group.int16_pairs():
        for row in range(group.rows):
            activations = group.broadcast(row, FIRST_CODES + pair)
            sums[row] = _settled(group, builder.add(sums[row], _pair_products(group, weights, activations)))
    return sums


def _by_pmaddubsw(group: Group) -> Tile:
    """For weights of 4 bits, half a group's products fit an int16: 16 x 15 x 127 is 30,480."""
    builder = group.emit.builder
    name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
    sums = group.zeros()
    for quad, weights in group.quads():
        for row in range(group.rows):
            activations = group.broadcast(row, FIRST_CODES + quad)
            products = group.instruction(name, [I16, I8, I8], weights, activations)
            added = builder.add(group.view(sums[row], I16), group.view(products, I16))
            sums[row] = _settled(group, group.view(added, I32))
    ones = ir.VectorType(I32, group.columns)(0x00010001)
    pairs = zip(sums, group.corrections(), strict=True)
    return [builder.add(_pair_products(group, halves, ones), correction) for halves, correction in pairs]


def _by_smull(group: Group) -> Tile:
    """Plain NEON multiplies signed bytes into int16s, and adds neighbours into int32s: two sums for each column."""
    emit = group.emit
    builder = emit.builder
    int16s = ir.VectorType(I16, 4 * group.columns)
    halves = [ir.VectorType(I32, 2 * group.columns)(None)] * group.rows
    for quad, weights in group.signed_quads():
        for row in range(group.rows):
            factors = weights, group.broadcast(row, FIRST_CODES + quad)
            products = builder.mul(*(builder.sext(group.view(words, I8), int16s) for words in factors))
            pairs = group.instruction("aarch64.neon.saddlp.v4i32.v8i16", [I32, I16], group.view(products, I32))
            halves[row] = _settled(group, builder.add(halves[row], pairs))
    return [_add_neighbours(emit, sums) for sums in halves]


def _four_quads(group: Group, row: int, quad: int) -> ir.Value:
    """The register of a row's codes that holds this quad."""
    return group.load(row, FIRST_CODES + quad // 4 * 4, ir.VectorType(I32, 4))


def _by_sdot(group: Group) -> Tile:
    """`sdot` adds four products of signed bytes to each int32, and can take one side from a register's lane."""
    sums = group.zeros()
    for quad, weights in group.signed_quads():
        for row in range(group.rows):
            codes = _four_quads(group, row, quad)
            activations = group.emit.shuffle(codes, codes, [quad % 4] * group.columns)
            name = "aarch64.neon.sdot.v4i32.v16i8"
            sums[row] = group.instruction(name, [I32, I32, I8, I8], sums[row], weights, activations)
    return sums


def _by_smmla(group: Group) -> Tile:
    """`smmla` multiplies two rows of two quads by two columns of them. The four sums lie row by row."""
    if group.rows % 2:
        return _by_sdot(group)
    emit = group.emit
    columns = group.columns
    quads = dict(group.signed_quads())
    side_by_side = [lane for column in range(columns) for lane in (column, columns + column)]
    squares = [ir.VectorType(I32, 2 * columns)(None)] * (group.rows // 2)
    for quad in range(0, QUADS, 2):
        weights = emit.shuffle(quads[quad], quads[quad + 1], side_by_side)
        two_by_two = [quad % 4 + lane for lane in (0, 1, 4, 5)]
        for pair, square in enumerate(squares):
            upper = _four_quads(group, 2 * pair, quad)
            lower = _four_quads(group, 2 * pair + 1, quad)
            activations = emit.shuffle(upper, lower, two_by_two * (columns // 2))
            name = "aarch64.neon.smmla.v4i32.v16i8"
            squares[pair] = group.instruction(name, [I32, I32, I8, I8], square, activations, weights)

    def row_of(square: ir.Value, row: int) -> ir.Value:
        return emit.shuffle(square, square, [column // 2 * 4 + 2 * row + column % 2 for column in range(columns)])

    return [row_of(square, row) for square in squares for row in range(2)]


class Method(NamedTuple):
    """A way to get the sums, and whether it wants the records' codes as int16."""

    sums: Callable[[Group], Tile]
    widens: bool = False

    def arrange(self, emit: Emitter, codes: ir.Value) -> ir.Value:
        """A group's int8 codes as a record holds them. Widened, each quad has its even codes and then its odd ones."""
        if not self.widens:
            return codes
        order = [first + lane for first in range(0, GROUP, 4) for lane in (0, 2, 1, 3)]
        return emit.builder.sext(emit.shuffle(codes, codes, order), ir.VectorType(I16, GROUP))


def method_for(code_bits: int) -> Method:
    by_int16 = Method(_by_int16, widens=True)
    methods = {
        "vnni": Method(_by_vnni),
        "pmadd": Method(_by_pmaddubsw) if code_bits == 4 else by_int16,
        "i8mm": Method(_by_smmla),
        "sdot": Method(_by_sdot),
        "smull": Method(_by_smull),
        "portable": by_int16,
    }
    return methods[ISA.byte_products]


def record_words(code_bits: int) -> int:
    return FIRST_CODES + (PAIRS if method_for(code_bits).widens else QUADS)
