"""Run a program as one JAX computation, which `jit`, `vmap` and `grad` can transform.

Straight code is traced as it stands. Each block after a BRANCH becomes a `lax.cond` on the program counter, and
the blocks that a backward branch spans form a loop, and each round of it runs those that control reaches.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from sneppx_jax._core.checks import check_int32
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import in_any_example
from sneppx_jax.npe import flow
from sneppx_jax.npe.config import NPEOptions, check_options
from sneppx_jax.npe.instruction import Instruction, Opcode, Slot
from sneppx_jax.npe.operations import Context, bind, float_type
from sneppx_jax.npe.program import Program
from sneppx_jax.npe.verification import infer_types
from sneppx_kernels.runtime.dispatch import BackendName

HALTED = -1
"""The program counter after a HALT."""

Counter = int | Array
"""A Python integer for as long as its value is known while tracing."""

Slots = dict[Slot, Array]
DropoutCounts = dict[int, Counter]
"""How often each DROPOUT's random stream has been used."""


class Result(NamedTuple):
    """The outcome of a run."""

    output: Array  # NaN, with NaN gradients, unless the run halted.
    steps: Int[ArrayLike, ""]
    halted: Bool[ArrayLike, ""]  # False if the run stopped at the step limit.


class State(NamedTuple):
    """What passes from block to block. Its structure and types are the same everywhere, as `lax.cond` requires."""

    pc: Counter
    steps: Counter
    values: dict[str, Array]  # One entry for each slot and each type that the slot has between blocks.
    dropout_counts: DropoutCounts
    output: Array


class Region(NamedTuple):
    """One block, or all the blocks that overlapping backward branches span."""

    blocks: list[range]
    is_loop: bool


def run(
    program: Program,
    x: ArrayLike,
    config: NPEOptions | None = None,
    *,
    key: PRNGKeyArray | None = None,
    backend: BackendName | None = None,
) -> Result:
    """Verify a program and run it.

    Args:
        program: The instructions and their weights.
        x: The input, which starts in register 0.
        config: The machine's limits. By default those of `NPEOptions()`.
        key: The random key, which turns on DROPOUT.
    """
    if not isinstance(program, Program):
        raise TypeError(f"program must be a Program, got {program!r}")
    config = check_options(config)
    check_int32("x", x)
    output, counters = _run(program, cast(Array, x), key, config, backend)
    if counters is not None:
        return Result(output, *counters)
    # Without branches the counters are known here, which saves fetching them from the device.
    assert program.fixed_steps is not None
    steps = min(program.fixed_steps, config.max_steps)
    return Result(output, steps, halted=program.fixed_steps <= config.max_steps)


def execute(instruction: Instruction, slots: Slots, dropout_counts: DropoutCounts, context: Context) -> None:
    """Apply an instruction to `slots` and `dropout_counts`, in place."""
    if instruction.opcode is Opcode.DROPOUT and context.key is not None:
        _, stream = instruction.imm
        count = dropout_counts.get(stream, 0)
        dropout_counts[stream] = count + 1
        stream_key = jax.random.fold_in(context.key, stream)
        context = context._replace(key=jax.random.fold_in(stream_key, count))
    if instruction.writes is not None:
        operands = [slots[slot] for slot in instruction.reads]
        slots[instruction.writes] = bind(instruction, context)(*operands)


def branch_is_taken(branch: Instruction, slots: Slots) -> bool | Array:
    """A BRANCH jumps if it has no source, or if the first element of its source is positive."""
    if not branch.srcs:
        return True
    condition = slots[branch.srcs[0]]
    return condition.ravel()[0] > 0


@one_call("config", "backend")
def _run(
    program: Program, x: Array, key: Array | None, config: NPEOptions, backend: BackendName | None
) -> tuple[Array, tuple[Array, Array] | None]:
    """The output, and for a program with branches also its steps and whether it halted."""
    machine = _Machine(program, x, key, config, backend)
    state = machine.initial_state(x)
    for blocks, is_loop in _regions(program, machine.blocks):
        if is_loop:
            state = _loop(functools.partial(machine.run_if_reached, blocks), blocks, config.max_steps, state)
        elif blocks[0].start == 0:  # Every run starts here, so this block needs no `lax.cond`.
            state = machine.run_block(blocks[0], state)
        else:
            state = machine.run_if_reached(blocks, state)

    halted = (state.pc == HALTED) & (state.steps <= config.max_steps)
    output = state.output
    if halted is not True:
        output = _nan_unless(halted, output, inputs=(x, machine.weights))
    if program.fixed_steps:
        return output, None
    return output, (jnp.minimum(state.steps, config.max_steps), cast(Array, halted))


class _Machine:
    """Traces the basic blocks of one verified program as functions from `State` to `State`."""

    def __init__(
        self, program: Program, x: Array, key: Array | None, config: NPEOptions, backend: BackendName | None
    ) -> None:
        self.program = program
        # With `x` given, no type is unknown.
        self.types = cast(dict[int, dict[Slot, ShapeDtypeStruct]], infer_types(program, x, config))
        self.context = Context(float_type(x), key, backend)
        self.weights = program.named_weights()
        self.blocks = flow.blocks(program)

    def live_entries(self, pc: int) -> dict[Slot, str]:
        """The entry of `State.values` for each slot that is live before this instruction, except the weights."""
        live = self.types[pc]
        return {slot: repr((slot, live[slot].shape, live[slot].dtype)) for slot in live if slot not in self.weights}

    def initial_state(self, x: Array) -> State:
        """`x` in register 0, and zeros of the right type everywhere else."""
        entry_types = {}
        for block in self.blocks:
            for slot, entry in self.live_entries(block.start).items():
                entry_types[entry] = self.types[block.start][slot]
        values = {entry: _zeros(entry_type) for entry, entry_type in entry_types.items()}
        for entry in self.live_entries(0).values():  # Only register 0 can be live at the start.
            values[entry] = x.astype(x.dtype)  # This drops the weak type of a Python number.

        code = self.program.instructions
        dropout_counts: DropoutCounts = {each.imm[1]: 0 for each in code if each.opcode is Opcode.DROPOUT}
        halt = next(pc for pc in self.types if code[pc].opcode is Opcode.HALT)
        output = _zeros(self.types[halt][self.program.output])
        return State(pc=0, steps=0, values=values, dropout_counts=dropout_counts, output=output)

    def run_block(self, block: range, state: State) -> State:
        """Execute a block's instructions, and set the program counter to wherever its last one leads."""
        slots: Slots = {}
        slots.update(self.weights.items())
        for slot, entry in self.live_entries(block.start).items():
            slots[slot] = state.values[entry]
        dropout_counts = dict(state.dropout_counts)
        for pc in block:
            execute(self.program.instructions[pc], slots, dropout_counts, self.context)
        state = state._replace(steps=state.steps + len(block), dropout_counts=dropout_counts)

        last = self.program.instructions[block[-1]]
        if last.opcode is Opcode.HALT:
            output = slots[self.program.output]
            chex.assert_equal_shape([output, state.output])
            return state._replace(pc=HALTED, output=output)
        values = dict(state.values)
        for successor in flow.successors(self.program, block[-1]):
            for slot, entry in self.live_entries(successor).items():
                chex.assert_equal_shape([slots[slot], values[entry]])
                values[entry] = slots[slot]
        next_pc: Counter = block.stop
        if last.opcode is Opcode.BRANCH:
            next_pc = jnp.where(branch_is_taken(last, slots), last.imm, block.stop)
        return state._replace(pc=next_pc, values=values)

    def run_if_reached(self, blocks: list[range], state: State) -> State:
        """Go through the blocks in order, and run each one that the program counter then points to."""
        for block in blocks:
            state = jax.lax.cond(state.pc == block.start, functools.partial(self.run_block, block), _unchanged, state)
        return state


def _zeros(like: ShapeDtypeStruct) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def _unchanged(state: State) -> State:
    return state


def _regions(program: Program, blocks: list[range]) -> list[Region]:
    """The blocks in order. One that branches backward absorbs the earlier regions, back to its target."""
    regions: list[Region] = []
    for block in blocks:
        earliest_target = min(flow.successors(program, block[-1]), default=block.stop)
        members = [block]
        while regions and regions[-1].blocks[-1].start >= earliest_target:
            members = regions.pop().blocks + members
        regions.append(Region(members, is_loop=earliest_target < block.stop))
    return regions


def _loop(one_round: Callable[[State], State], blocks: list[range], max_steps: int, state: State) -> State:
    """Repeat `one_round` while control stays in the blocks. Unlike `lax.while_loop`, this has a reverse derivative.

    Two nested scans that skip their finished rounds make the idle time, and the states kept for the backward pass,
    grow with the square root of the step limit.
    """
    shortest_block = min(len(block) for block in blocks)
    scan_length = math.isqrt(max_steps // shortest_block) + 1

    def repeated(body: Callable[[State], State]) -> Callable[[State], State]:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(state: State, _: None) -> tuple[State, None]:
            is_inside = (blocks[0].start <= state.pc) & (state.pc < blocks[-1].stop)
            is_running = is_inside & (state.steps < max_steps)
            return jax.lax.cond(in_any_example(is_running), body, _unchanged, state), None

        def scan(state: State) -> State:
            state, _ = jax.lax.scan(step, state, length=scan_length)
            return state

        return scan

    inner_scan = repeated(one_round)
    outer_scan = repeated(inner_scan)
    return outer_scan(state)


def _nan_unless(halted: bool | Array, output: Array, inputs: PyTree[Array]) -> Array:
    """`output` if the run halted, and otherwise NaN with a NaN gradient in every floating input."""
    floating = [leaf for leaf in jax.tree.leaves(inputs) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    total = sum(leaf.sum() for leaf in floating)
    # This is exactly 0 after a HALT, and otherwise a NaN that depends on every input.
    poison = jnp.where(halted, 0, total) * jnp.where(halted, 0, jnp.nan)
    return output + poison.astype(output.dtype)
