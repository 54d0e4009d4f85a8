"""The register tile: how its terms are added, and how its sums become products."""

from llvmlite import ir

from sneppx_kernels.runtime.native import I64
from sneppx_kernels.runtime.simd import Index
from sneppx_kernels.runtime.target import LANES
from sneppx_kernels.runtime.tile import Tile
from sneppx_kernels.runtime.vector import F32, Emitter, Memory, operation

ROWS = 8 if LANES == 16 else 5
COLUMNS = 2 * LANES
"""With AVX2, a tile and its operands take all 16 registers."""

EXCESS, NORM = range(2)
"""The rows of an array of statistics."""


def _accumulate(emit: Emitter, x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
    """`x * y + sums`, in place and in the order written. LLVM's own choices spill, at half the speed."""
    signature = ir.FunctionType(sums.type, [sums.type] * 3)
    return emit.builder.asm(signature, "vfmadd231ps $1, $2, $0", "=v,v,v,0", [x, y, sums], side_effect=True)


@operation(lambda tile, *_: tile)
def add_terms(emit: Emitter, tile: Tile, x: Memory, panel: Memory, terms: Index) -> Tile:
    """Add `(x0 + w1) * (x1 + w0) + x2 * w2`, for three positions along the inner axis.

    For the first two, the panel has its right half as the difference from its left half. The sums for the right then
    take the place of those for the left, which saves two registers.
    """
    builder = emit.builder
    first, second, third = terms

    def entry(row: int, term: ir.Value) -> ir.Value:
        return emit.splat(builder.load(x.address((I64(row), term), F32)), LANES)

    def halves(term: ir.Value) -> list[ir.Value]:
        return [panel.load((term, I64(start)), LANES) for start in (0, LANES)]

    sums = [[emit.shuffle(row, row, range(start, start + LANES)) for start in (0, LANES)] for row in tile]
    w0 = halves(first)
    w1 = halves(second)
    for row, own in enumerate(sums):
        left = entry(row, first)
        right = entry(row, second)
        for half in range(2):
            left = builder.fadd(left, w1[half])
            right = builder.fadd(right, w0[half])
            own[half] = _accumulate(emit, left, right, own[half])
    w2 = halves(third)
    for row, own in enumerate(sums):
        x2 = entry(row, third)
        for half in range(2):
            own[half] = _accumulate(emit, x2, w2[half], own[half])
    return [emit.shuffle(left, right, range(COLUMNS)) for left, right in sums]


@operation(lambda tile, *_: tile)
def corrected(emit: Emitter, tile: Tile, of_rows: Memory, of_columns: Memory) -> Tile:
    """Take away the excess of each row and column, and multiply by their norms."""
    builder = emit.builder

    def of_row(statistic: int, row: int) -> ir.Value:
        return emit.splat(builder.load(of_rows.address((I64(statistic), I64(row)), F32)), COLUMNS)

    column_excess = of_columns.load((I64(EXCESS), I64(0)), COLUMNS)
    column_norms = of_columns.load((I64(NORM), I64(0)), COLUMNS)
    results = []
    for row, sums in enumerate(tile):
        products = builder.fsub(builder.fsub(sums, column_excess), of_row(EXCESS, row))
        results.append(builder.fmul(builder.fmul(products, column_norms), of_row(NORM, row)))
    return results
