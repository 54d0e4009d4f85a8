"""The instruction sets that CPU kernels are tuned for, and what each changes in them."""

from collections.abc import Set
from typing import Literal, NamedTuple

ByteProducts = Literal["vnni", "pmadd", "i8mm", "sdot", "smull", "portable"]


class InstructionSet(NamedTuple):
    """One row of the table.

    Attributes:
        needs: The processor's features, under LLVM's names.
        lanes: float32 values in one vector register.
        float_tile: The rows and the vectors in each row of a float product's register tile.
        slab_columns: Columns of its right-hand side that are packed at once, in a part of the L2 cache.
        mask_registers: Whether masks are bits in registers of their own, and so cost nothing.
        byte_products: The instructions that multiply 8-bit integers.
        integer_tile: Like `float_tile`, for their products. Each result has an integer and a float sum.
    """

    name: str
    needs: set[str]
    lanes: int
    float_tile: tuple[int, int]
    slab_columns: int
    mask_registers: bool
    byte_products: ByteProducts
    integer_tile: tuple[int, int]


# fmt: off
INSTRUCTION_SETS = (
    #              name            needs                       lanes  float_tile  slab  masks  bytes        integer_tile
    InstructionSet("AVX-512 VNNI", {"avx512f", "avx512vnni"},  16,    (6, 4),     256,  True,  "vnni",      (6, 2)),
    InstructionSet("AVX-512",      {"avx512f", "avx512bw"},    16,    (6, 4),     256,  True,  "pmadd",     (6, 2)),
    InstructionSet("AVX2 VNNI",    {"avx2", "avxvnni"},        8,     (6, 2),     128,  False, "vnni",      (6, 2)),
    InstructionSet("AVX2",         {"avx2"},                   8,     (6, 2),     128,  False, "pmadd",     (6, 2)),
    InstructionSet("AVX",          {"avx"},                    8,     (6, 2),     128,  False, "portable",  (4, 2)),
    InstructionSet("Arm i8mm",     {"dotprod", "i8mm"},        4,     (6, 4),     128,  False, "i8mm",      (4, 2)),
    InstructionSet("Arm dotprod",  {"dotprod"},                4,     (6, 4),     128,  False, "sdot",      (4, 2)),
    InstructionSet("Arm NEON",     {"neon"},                   4,     (6, 4),     128,  False, "smull",     (4, 2)),
    InstructionSet("generic",      set(),                      4,     (6, 2),     128,  False, "portable",  (4, 2)),
)
# fmt: on


def best_for(features: Set[str]) -> InstructionSet:
    """The first row that a processor with these features can run."""
    return next(row for row in INSTRUCTION_SETS if row.needs <= features)
