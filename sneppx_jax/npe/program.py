"""A program: static code, and a pytree of weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, PyTree

from sneppx_jax._core.checks import check_int
from sneppx_jax._core.sealed_files import Arrays
from sneppx_jax._settings.stages import MAX_INSTRUCTIONS
from sneppx_jax.npe import stored
from sneppx_jax.npe.instruction import Instruction, Opcode


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """An immutable pytree whose leaves are its weights, so `jax.grad` and optimizers take it whole.

    Args:
        instructions: The code. The input arrives in register 0.
        weights: Any pytree of arrays. LOAD names a leaf by its path, such as "layers/0/kernel".
        output: The register that holds the result at a HALT.
        max_instructions: The most that the program may hold.
    """

    instructions: Sequence[Instruction] = dataclasses.field(default=(), metadata={"static": True})
    weights: PyTree[ArrayLike] = dataclasses.field(default_factory=dict)
    output: int = dataclasses.field(default=0, metadata={"static": True})
    max_instructions: int = dataclasses.field(default=MAX_INSTRUCTIONS, metadata={"static": True})

    def __post_init__(self) -> None:
        check_int(0, output=self.output)
        check_int(1, max_instructions=self.max_instructions)
        if not isinstance(self.instructions, Sequence):
            raise TypeError(f"instructions must be a sequence of Instruction, got {self.instructions!r}")
        if len(self.instructions) > self.max_instructions:
            raise ValueError(f"{len(self.instructions)} instructions exceed max_instructions={self.max_instructions}")
        for pc, instruction in enumerate(self.instructions):
            if not isinstance(instruction, Instruction):
                raise TypeError(f"instructions[{pc}] must be an Instruction, got {instruction!r}")
        object.__setattr__(self, "instructions", _assign_dropout_streams(self.instructions))

    def append(self, *instructions: Instruction) -> "Program":
        """A longer program. This one is unchanged.

        Args:
            *instructions: Those to add at the end.
        """
        return self.replace(instructions=(*self.instructions, *instructions))

    def replace(self, **changes: Any) -> "Program":
        """The same program with some fields changed.

        Args:
            **changes: New `weights`, `instructions` or `output`.
        """
        return dataclasses.replace(self, **changes)

    def named_weights(self) -> dict[str, Array]:
        """Each weight under the name that LOAD gives it."""
        leaves = jax.tree.leaves_with_path(self.weights)
        named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
        if len(named) < len(leaves):
            raise ValueError(f"two weights have the same path among {list(named)}; take the '/' out of their keys")
        return named

    def save(self, path: Path | str) -> None:
        """Write the code and the weights to one file, which `sx.npe.load` reads.

        Args:
            path: The file. One that exists is replaced, or stays as it was if this fails.
        """
        arrays: Arrays = {}
        document = {
            "instructions": [stored.from_instruction(instruction, arrays) for instruction in self.instructions],
            "weights": stored.from_weights(self.weights, arrays),
            "output": int(self.output),
            "max_instructions": int(self.max_instructions),
        }
        stored.FORMAT.write(path, document, arrays)

    @functools.cached_property
    def fixed_steps(self) -> int | None:
        """How many instructions every run executes, or None if the program reaches a BRANCH."""
        for steps, instruction in enumerate(self.instructions, 1):
            if instruction.opcode is Opcode.HALT:
                return steps
            if instruction.opcode is Opcode.BRANCH:
                return None
        return None

    def __len__(self) -> int:
        return len(self.instructions)

    def __repr__(self) -> str:
        """The listing."""
        lines = [f"input r0, output r{self.output}"]
        for name, weight in self.named_weights().items():
            kind = f"{weight.dtype}{list(weight.shape)}" if hasattr(weight, "dtype") else repr(weight)
            lines.append(f"weight {name!r}: {kind}")
        for pc, instruction in enumerate(self.instructions):
            lines.append(f"{pc:>3}  {instruction}")
        return "\n".join(lines)


def load(path: Path | str) -> Program:
    """The program in a file. Loading runs no code from it.

    Args:
        path: A file that `Program.save` wrote.

    Raises:
        ValueError: If the file is damaged, of another kind, or from a later version.
    """
    with stored.FORMAT.read(path) as (document, arrays):
        instructions = [stored.to_instruction(instruction, arrays) for instruction in document["instructions"]]
        weights = stored.to_weights(document["weights"], arrays)
        return Program(instructions, weights, document["output"], document["max_instructions"])


def _assign_dropout_streams(instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Give each DROPOUT a random stream of its own, which stays with it when a pass moves the code."""
    code = list(instructions)
    dropouts = {pc: each.immediates for pc, each in enumerate(code) if each.opcode is Opcode.DROPOUT}
    # The immediates are (rate,) or (rate, stream).
    used_streams = {immediates[1] for immediates in dropouts.values() if len(immediates) > 1}
    free_streams = (stream for stream in range(len(code)) if stream not in used_streams)
    for pc, immediates in dropouts.items():
        if len(immediates) == 1:
            (rate,) = immediates
            code[pc] = dataclasses.replace(code[pc], imm=(rate, next(free_streams)))
    return tuple(code)
