"""The virtual machine: load a program, then run it whole or watch it instruction by instruction."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from sneppx_jax._checks import check_int32
from sneppx_jax.npe import execution
from sneppx_jax.npe.config import NPEOptions, check_options
from sneppx_jax.npe.instruction import Instruction, Opcode, Slot
from sneppx_jax.npe.operations import Context, float_type
from sneppx_jax.npe.passes import jit_pipeline_compose
from sneppx_jax.npe.program import Program
from sneppx_jax.npe.verification import blaming, verify_program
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
    pc: int
    steps: int
    slots: dict[Slot, Array]
    draws: dict[int, int]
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
        self._program, self._paused = program, None
        return self

    def optimize(self) -> Self:
        """Replace the program by the result of `jit_pipeline_compose`."""
        return self.load(jit_pipeline_compose(self.program))

    def run(self, x: ArrayLike, *, key: PRNGKeyArray | None = None, backend: BackendName | None = None) -> Array:
        """The program's output. Reaching the step limit raises, or gives NaN if the run is traced."""
        return checked_output(execution.run(self.program, x, self.config, key=key, backend=backend), self.config)

    def step(self, x: ArrayLike | None = None, *, key: PRNGKeyArray | None = None) -> Snapshot:
        """Execute one instruction. The first step after `load`, `reset` or a HALT starts a run on `x` and `key`."""
        snapshot, self._paused = self._advance(self._paused or self._start(x, key))
        return snapshot

    def reset(self) -> None:
        """Abandon the run that `step` is in."""
        self._paused = None

    def trace(self, x: ArrayLike, *, key: PRNGKeyArray | None = None) -> list[Snapshot]:
        """Every step of a run on `x`."""
        snapshots, paused = [], self._start(x, key)
        while True:
            snapshot, following = self._advance(paused)
            snapshots.append(snapshot)
            if following is None:
                return snapshots
            paused = following

    def _start(self, x: ArrayLike | None, key: PRNGKeyArray | None) -> _Paused:
        if x is None:
            raise ValueError("x must be given to start a run")
        verify_program(self.program, x, self.config)
        slots: dict[Slot, Array] = {name: jnp.asarray(weight) for name, weight in self.program.named_weights().items()}
        slots[0] = jnp.asarray(check_int32("x", x))
        return _Paused(0, 0, slots, {}, Context(float_type(slots[0]), key))

    def _advance(self, paused: _Paused) -> tuple[Snapshot, _Paused | None]:
        pc, steps, slots, draws = paused.pc, paused.steps + 1, dict(paused.slots), dict(paused.draws)
        instruction = self.program.instructions[pc]
        with blaming(self.program, pc):
            if steps > self.config.max_steps:
                raise _step_limit(self.config)
            execution.execute(instruction, slots, draws, paused.context)
        registers = {slot: value for slot, value in slots.items() if isinstance(slot, int)}
        memory = {slot: value for slot, value in slots.items() if isinstance(slot, str)}
        if instruction.opcode is Opcode.HALT:
            return Snapshot(steps, pc, instruction, registers, memory, slots[self.program.output]), None
        jumped = instruction.opcode is Opcode.BRANCH and execution.jumps(instruction, slots)
        following = _Paused(instruction.imm if jumped else pc + 1, steps, slots, draws, paused.context)
        return Snapshot(steps, pc, instruction, registers, memory, None), following


def checked_output(result: execution.Result, config: NPEOptions) -> Array:
    """The output of one run or a batch of them. This raises if one is known to have reached the step limit."""
    halted = result.halted
    if halted is not True and not isinstance(halted, jax.core.Tracer) and not np.all(np.asarray(halted)):
        raise _step_limit(config)
    return result.output


def _step_limit(config: NPEOptions) -> ValueError:
    return ValueError(f"the program did not halt within max_steps={config.max_steps}; raise the limit or fix its loop")
