"""The instruction set. Instructions are hashable, so a program's code is static under `jax.jit`."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sneppx_jax._core.checks import check_choice, check_int, check_int32

Slot = int | str
"""A register's number, or the name of a weight or a memory cell."""

Immediate = Any
"""Its type depends on the opcode, as the manual lists, and is checked when a program is verified."""


class Opcode(enum.IntEnum):
    """What an instruction does."""

    NOP = 0
    LOAD = enum.auto()
    STORE = enum.auto()
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()
    MATMUL = enum.auto()
    RELU = enum.auto()
    SOFTMAX = enum.auto()
    LAYERNORM = enum.auto()
    ATTENTION = enum.auto()
    BRANCH = enum.auto()
    HALT = enum.auto()
    NEG = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    SQRT = enum.auto()
    POW = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TANH = enum.auto()
    SIGMOID = enum.auto()
    GELU = enum.auto()
    SILU = enum.auto()
    DROPOUT = enum.auto()
    CONV2D = enum.auto()
    POOL2D = enum.auto()
    BATCHNORM = enum.auto()
    EMBEDDING = enum.auto()
    CROSSENTROPY = enum.auto()
    MSE = enum.auto()
    CONCAT = enum.auto()
    SPLIT = enum.auto()


@dataclass(frozen=True)
class Constant:
    """An array that is part of the code, and so never trains."""

    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, value: ArrayLike) -> "Constant":
        if isinstance(value, jax.core.Tracer):
            raise TypeError("imm is traced, but instructions are static; put the array in the program's weights")
        array = np.asarray(float(value) if isinstance(value, Real) else value)
        check_int32("imm", array)
        if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
            raise TypeError(f"imm of LOAD must be a name, a number or an array of real numbers; got {value!r}")
        return cls(array.tobytes(), array.shape, array.dtype)

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.shape else f"{self.value.item():g}"


@dataclass(frozen=True, init=False)
class Instruction:
    """`dst = opcode(*srcs, imm)`.

    Args:
        opcode: The operation, or its name.
        dst: The number of the register that gets the result.
        srcs: The numbers of the registers that it reads.
        imm: An immediate value, or a tuple for an opcode that takes several.

    >>> print(Instruction(Opcode.SOFTMAX, 1, 0, imm=-1))
    r1 = SOFTMAX r0, -1
    """

    opcode: Opcode
    dst: int | None
    srcs: tuple[int, ...]
    imm: Immediate

    def __init__(
        self, opcode: Opcode | str, dst: int | None = None, srcs: int | Sequence[int] = (), imm: Immediate = None
    ) -> None:
        if not isinstance(opcode, Opcode):
            check_choice(tuple(Opcode.__members__), opcode=opcode)
            opcode = Opcode[opcode]
        srcs = tuple(srcs) if isinstance(srcs, Sequence) else (srcs,)
        if dst is not None:
            check_int(0, dst=dst)
            dst = int(dst)
        check_int(0, **{f"srcs[{i}]": source for i, source in enumerate(srcs)})
        if opcode is Opcode.LOAD and not isinstance(imm, str | Constant | None):
            imm = Constant.of(imm)
        try:
            hash(imm)
        except TypeError:
            raise TypeError(f"imm of {opcode.name} must be a number, a name or a tuple; got {imm!r}") from None
        # The class is frozen, so its fields cannot be assigned.
        vars(self).update(opcode=opcode, dst=dst, srcs=tuple(map(int, srcs)), imm=imm)

    @property
    def immediates(self) -> tuple[Immediate, ...]:
        """`imm` as a tuple of any length."""
        if self.imm is None:
            return ()
        return self.imm if isinstance(self.imm, tuple) else (self.imm,)

    @property
    def reads(self) -> tuple[Slot, ...]:
        """Its source registers, or the weight or memory cell that a LOAD names."""
        if self.opcode is Opcode.LOAD and isinstance(self.imm, str):
            return (self.imm,)
        return self.srcs

    @property
    def writes(self) -> Slot | None:
        """Its destination register, or the memory cell that a STORE names."""
        return self.imm if self.opcode is Opcode.STORE else self.dst

    def __str__(self) -> str:
        operands = [slot_name(source) for source in self.srcs]
        if self.opcode is Opcode.BRANCH:
            operands.append(f"to {self.imm!r}")
        else:
            operands += [repr(immediate) for immediate in self.immediates]
        assignment = "" if self.dst is None else f"r{self.dst} = "
        return f"{assignment}{self.opcode.name} {', '.join(operands)}".strip()


def slot_name(slot: Slot) -> str:
    return repr(slot) if isinstance(slot, str) else f"r{slot}"
