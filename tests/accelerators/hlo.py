"""Read the text of a program that XLA has optimised."""

import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    dtype: str  # As XLA spells it: f32, bf16, s8.
    size: int


class Instruction(NamedTuple):
    computation: str
    opcode: str
    results: list[Array]
    operands: list[Array]
    attributes: str


@dataclass(frozen=True)
class Program:
    text: str
    temporary_bytes: int

    @functools.cached_property
    def instructions(self):
        found = []
        for computation, body in _COMPUTATION.findall(self.text):
            arrays = {}
            for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(body):
                arrays[name] = [_array(*parts) for parts in _ARRAY.findall(shape)]
                inputs = [array for operand in _NAME.findall(operands) for array in arrays[operand]]
                found.append(Instruction(computation, opcode, arrays[name], inputs, attributes))
        return found

    def named(self, opcode):
        return [x for x in self.instructions if x.opcode == opcode]

    def library_calls(self, pattern):
        return [x for x in self.named("custom-call") if re.search(f'custom_call_target="[^"]*{pattern}', x.attributes)]

    def called_by(self, callers):
        """The instructions that these run, at any depth."""
        names = {name for caller in callers for name in _NAME.findall(caller.attributes)}
        called = [x for x in self.instructions if x.computation in names]
        return called + self.called_by(called) if called else []

    @property
    def in_loops(self):
        return self.called_by(self.named("while"))

    @property
    def branches_in_loops(self):
        """For each, the card waits while the host reads the condition."""
        inside = self.in_loops
        return [x for x in self.named("conditional") if x in inside]

    @property
    def products(self):
        return self.named("dot") + self.library_calls("cublas")

    @property
    def product_dtypes(self):
        return [operand.dtype for product in self.products for operand in product.operands[:2]]

    @property
    def sorts(self):
        return self.named("sort") + self.library_calls("(?i:sort)")

    @property
    def unordered_scatters(self):
        """Scatters that add floats into one place with atomics, in an order that changes from run to run."""

        def is_unordered(scatter):
            adds = any(x.opcode == "add" for x in self.called_by([scatter]))
            is_inexact = scatter.results[0].dtype.startswith(("f", "bf", "c"))
            return adds and is_inexact and "unique_indices=true" not in scatter.attributes

        return [x for x in self.named("scatter") if is_unordered(x)]

    @property
    def largest_float_array(self):
        """The elements in the largest that a kernel writes. What stays inside a fusion never reaches memory."""
        fused = {x.computation for x in self.called_by(self.named("fusion"))}
        kernels = [x for x in self.instructions if x.opcode in ("fusion", "custom-call", "copy")]
        written = [array for x in kernels if x.computation not in fused for array in x.results]
        return max((array.size for array in written if array.dtype.startswith(("f", "bf"))), default=0)


def _array(dtype, sides):
    return Array(dtype, math.prod(int(side) for side in sides.split(",") if side))
