"""The instruction sets that CPU kernels are tuned for, and what each changes in them."""

from collections.abc import Set
from typing import Literal, NamedTuple

ByteProducts = Literal["vnni", "pmadd", "i8mm", "sdot", "portable"]


class InstructionSet(NamedTuple):
    """One row of the table.

    Attributes:
        needs: The processor's features, under LLVM's names.
        lanes: float32 values in one vector register.
        float_tile: The rows and the vectors in each row of a float product's register tile.
        byte_products: The instructions that multiply 8-bit integers.
    """

    name: str
    needs: set[str]
    lanes: int
    float_tile: tuple[int, int]
    byte_products: ByteProducts


# fmt: off
INSTRUCTION_SETS = (
    #              name             needs                        lanes  float_tile  byte_products
    InstructionSet("AVX-512 VNNI",  {"avx512f", "avx512vnni"},   16,    (6, 4),     "vnni"),
    InstructionSet("AVX-512",       {"avx512f", "avx512bw"},     16,    (6, 4),     "pmadd"),
    InstructionSet("AVX2 VNNI",     {"avx2", "avxvnni"},         8,     (6, 2),     "vnni"),
    InstructionSet("AVX2",          {"avx2"},                    8,     (6, 2),     "pmadd"),
    InstructionSet("AVX",           {"avx"},                     8,     (6, 2),     "portable"),
    InstructionSet("Arm i8mm",      {"dotprod", "i8mm"},         4,     (6, 4),     "i8mm"),
    InstructionSet("Arm dotprod",   {"dotprod"},                 4,     (6, 4),     "sdot"),
    InstructionSet("Arm NEON",      {"neon"},                    4,     (6, 4),     "portable"),
    InstructionSet("generic",       set(),                       4,     (6, 2),     "portable"),
)
# fmt: on


def best_for(features: Set[str]) -> InstructionSet:
    """The first row that a processor with these features can run."""
    return next(row for row in INSTRUCTION_SETS if row.needs <= features)
