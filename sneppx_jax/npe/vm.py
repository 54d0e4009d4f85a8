"""The virtual machine: load a program, then run it whole or watch it instruction by instruction.

Args:
    config: The machine's limits. By default those of `NPEOptions()`.
    program: The instructions and their weights.
    x: The input, which starts in register 0.
    key: The random key, which turns on DROPOUT.
"""

from __future__ import annotations

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from sneppx_jax._core.checks import check_int32
from sneppx_jax.npe import execution
from sneppx_jax.npe.config import NPEOptions, check_options
from sneppx_jax.npe.execution import DropoutCounts, Slots
from sneppx_jax.npe.instruction import Instruction, Opcode
from sneppx_jax.npe.operations import Context, float_type
from sneppx_jax.npe.passes import jit_pipeline_compose
from sneppx_jax.npe.program import Program
from sneppx_jax.npe.verification import error_context, verify_program
from sneppx_kernels.runtime.dispatch import BackendName


class Snapshot(NamedTuple):
    """The machine just after one instruction."""

    steps: int  # Executed so far, this one included.
    pc: int  # This instruction's number.
    instruction: Instruction
    registers: dict[int, Array]  # Those written so far.
    memory: dict[str, Array]  # The weights, and the cells written so far.
    output: Array | None  # The result, after a HALT.

    @property
    def halted(self) -> bool:
        return self.instruction.opcode is Opcode.HALT


class _Paused(NamedTuple):
    """A run that has stopped just before instruction `pc`."""

    pc: int
    steps: int
    slots: Slots
    dropout_counts: DropoutCounts
    context: Context


class VM:
    """Holds a program, and the place that `step` has reached in it. `run` and `trace` change nothing."""

    def __init__(self, config: NPEOptions | None = None) -> None:
        self.config = check_options(config)
        self._program: Program | None = None
        self._paused: _Paused | None = None

    @property
    def program(self) -> Program:
        if self._program is None:
            raise ValueError("no program is loaded; call load(program) first")
        return self._program

    def load(self, program: Program) -> Self:
        """Verify `program` and take it in place of the current one, which stays if this raises."""
        verify_program(program, config=self.config)
        self._program = program
        self._paused = None
        return self

    def optimize(self) -> Self:
        """Replace the program by the result of `jit_pipeline_compose`."""
        return self.load(jit_pipeline_compose(self.program))

    def run(self, x: ArrayLike, *, key: PRNGKeyArray | None = None, backend: BackendName | None = None) -> Array:
        """The program's output. Reaching the step limit raises, or gives NaN if the run is traced."""
        result = execution.run(self.program, x, self.config, key=key, backend=backend)
        return checked_output(result, self.config)

    def step(self, x: ArrayLike | None = None, *, key: PRNGKeyArray | None = None) -> Snapshot:
        """Execute one instruction. The first step after `load`, `reset` or a HALT starts a run on `x` and `key`."""
        paused = self._paused or self._start(x, key)
        snapshot, self._paused = self._advance(paused)
        return snapshot

    def reset(self) -> None:
        """Abandon the run that `step` is in."""
        self._paused = None

    def trace(self, x: ArrayLike, *, key: PRNGKeyArray | None = None) -> list[Snapshot]:
        """Every step of a run on `x`."""
        snapshots = []
        paused: _Paused | None = self._start(x, key)
        while paused is not None:
            snapshot, paused = self._advance(paused)
            snapshots.append(snapshot)
        return snapshots

    def _start(self, x: ArrayLike | None, key: PRNGKeyArray | None) -> _Paused:
        if x is None:
            raise ValueError("x must be given to start a run")
        verify_program(self.program, x, self.config)
        slots: Slots = {name: jnp.asarray(weight) for name, weight in self.program.named_weights().items()}
        slots[0] = jnp.asarray(check_int32("x", x))
        return _Paused(pc=0, steps=0, slots=slots, dropout_counts={}, context=Context(float_type(slots[0]), key))

    def _advance(self, paused: _Paused) -> tuple[Snapshot, _Paused | None]:
        """Execute one instruction. Returns its snapshot, and the run after it unless that has halted."""
        instruction = self.program.instructions[paused.pc]
        steps = paused.steps + 1
        # Copies, so that an instruction that raises leaves the run as it was.
        slots = dict(paused.slots)
        dropout_counts = dict(paused.dropout_counts)
        with error_context(self.program, paused.pc):
            if steps > self.config.max_steps:
                raise _step_limit_error(self.config)
            execution.execute(instruction, slots, dropout_counts, paused.context)

        registers = {slot: value for slot, value in slots.items() if isinstance(slot, int)}
        memory = {slot: value for slot, value in slots.items() if isinstance(slot, str)}
        halted = instruction.opcode is Opcode.HALT
        output = slots[self.program.output] if halted else None
        snapshot = Snapshot(steps, paused.pc, instruction, registers, memory, output)
        if halted:
            return snapshot, None

        jumps = instruction.opcode is Opcode.BRANCH and execution.branch_is_taken(instruction, slots)
        next_pc = instruction.imm if jumps else paused.pc + 1
        return snapshot, _Paused(next_pc, steps, slots, dropout_counts, paused.context)


def checked_output(result: execution.Result, config: NPEOptions) -> Array:
    """The output of one run or a batch of them. This raises if one is known to have reached the step limit."""
    halted = result.halted
    needs_check = halted is not True and not isinstance(halted, jax.core.Tracer)
    if needs_check and not np.all(np.asarray(halted)):
        raise _step_limit_error(config)
    return result.output


def _step_limit_error(config: NPEOptions) -> ValueError:
    return ValueError(f"the program did not halt within max_steps={config.max_steps}; raise the limit or fix its loop")
