"""Run a program as one JAX computation, which `jit`, `vmap` and `grad` can transform.

Straight code is traced as it stands. Each block after a BRANCH becomes a `lax.cond` on the program counter, and
blocks that a backward branch spans are swept again and again.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from sneppx_jax._checks import check_int32
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import in_any_example
from sneppx_jax.npe import flow
from sneppx_jax.npe.config import NPEOptions, check_options
from sneppx_jax.npe.instruction import Instruction, Opcode, Slot
from sneppx_jax.npe.operations import Context, bound, float_type
from sneppx_jax.npe.program import Program
from sneppx_jax.npe.verification import infer_types
from sneppx_kernels.runtime.dispatch import BackendName

HALTED = -1
"""The program counter after a HALT."""


class Result(NamedTuple):
    """The outcome of a run."""

    output: Array  # NaN, with NaN gradients, unless the run halted.
    steps: Int[ArrayLike, ""]
    halted: Bool[ArrayLike, ""]  # False if the run stopped at the step limit.


class State(NamedTuple):
    pc: Any
    steps: Any
    values: dict[str, Array]  # One for each slot and each type that it has between blocks.
    draws: dict[int, Any]  # How often each random stream has been used.
    output: Array


def run(
    program: Program,
    x: ArrayLike,
    config: NPEOptions | None = None,
    *,
    key: PRNGKeyArray | None = None,
    backend: BackendName | None = None,
) -> Result:
    """Verify `program` and run it on `x`. A `key` turns on DROPOUT."""
    if not isinstance(program, Program):
        raise TypeError(f"program must be a Program, got {program!r}")
    config = check_options(config)
    output, counters = _run(program, check_int32("x", x), key, config, backend)
    if counters is not None:
        return Result(output, *counters)
    assert program.fixed_steps is not None
    return Result(output, min(program.fixed_steps, config.max_steps), program.fixed_steps <= config.max_steps)


def execute(instruction: Instruction, slots: dict[Slot, Array], draws: dict[int, Any], context: Context) -> None:
    """Apply an instruction to `slots` and `draws`, in place."""
    if instruction.opcode is Opcode.DROPOUT and context.key is not None:
        stream = instruction.imm[1]
        count = draws.get(stream, 0)
        draws[stream] = count + 1
        context = context._replace(key=jax.random.fold_in(jax.random.fold_in(context.key, stream), count))
    if instruction.writes is not None:
        slots[instruction.writes] = bound(instruction, context)(*(slots[slot] for slot in instruction.reads))


def jumps(branch: Instruction, slots: dict[Slot, Array]) -> Any:
    return not branch.srcs or slots[branch.srcs[0]].ravel()[0] > 0


@one_call("config", "backend")
def _run(
    program: Program, x: Any, key: Array | None, config: NPEOptions, backend: BackendName | None
) -> tuple[Array, tuple[Array, Array] | None]:
    types: dict[int, Any] = infer_types(program, x, config)
    weights, blocks, context = program.named_weights(), flow.blocks(program), Context(float_type(x), key, backend)

    def carried(at: int) -> dict[Slot, str]:
        return {slot: repr((slot, t.shape, t.dtype)) for slot, t in types[at].items() if slot not in weights}

    def run_block(block: range, state: State) -> State:
        slots: dict[Any, Array] = weights | {slot: state.values[name] for slot, name in carried(block.start).items()}
        draws, last = dict(state.draws), program.instructions[block[-1]]
        for at in block:
            execute(program.instructions[at], slots, draws, context)
        state = state._replace(pc=block.stop, steps=state.steps + len(block), draws=draws)
        if last.opcode is Opcode.HALT:
            return state._replace(pc=HALTED, output=slots[program.output])
        exits = flow.successors(program, block[-1])
        leaving = {name: slots[slot] for at in exits for slot, name in carried(at).items()}
        pc = jnp.where(jumps(last, slots), last.imm, block.stop) if last.opcode is Opcode.BRANCH else block.stop
        return state._replace(pc=pc, values=state.values | leaving)

    def sweep(blocks: list[range], state: State) -> State:
        for block in blocks:
            state = jax.lax.cond(state.pc == block.start, functools.partial(run_block, block), lambda x: x, state)
        return state

    kinds = {name: types[block.start][slot] for block in blocks for slot, name in carried(block.start).items()}
    values = {name: jnp.zeros(kind.shape, kind.dtype) for name, kind in kinds.items()}
    values |= {name: x.astype(x.dtype) for name in carried(0).values()}
    streams = {each.imm[1]: 0 for each in program.instructions if each.opcode is Opcode.DROPOUT}
    output = next(types[at][program.output] for at in types if program.instructions[at].opcode is Opcode.HALT)
    state = State(0, 0, values, streams, jnp.zeros(output.shape, output.dtype))
    for group, loops in _groups(program, blocks):
        if loops:
            state = _repeat(functools.partial(sweep, group), group, config.max_steps, state)
        else:
            state = run_block(group[0], state) if group[0].start == 0 else sweep(group, state)

    halted = (state.pc == HALTED) & (state.steps <= config.max_steps)
    result = state.output if halted is True else _spoiled_unless(halted, state.output, (x, weights))
    return result, None if program.fixed_steps else (jnp.minimum(state.steps, config.max_steps), halted)


def _groups(program: Program, blocks: list[range]) -> list[tuple[list[range], bool]]:
    """The blocks in order: each alone, or together with all those that overlapping backward branches span."""
    groups: list[tuple[list[range], bool]] = []
    for block in blocks:
        group, target = [block], min(flow.successors(program, block[-1]), default=block.stop)
        while groups and groups[-1][0][-1].start >= target:
            group = groups.pop()[0] + group
        groups.append((group, target < block.stop))
    return groups


def _repeat(sweep: Callable[[State], State], blocks: list[range], max_steps: int, state: State) -> State:
    """Sweep while control stays in the blocks. Unlike `lax.while_loop`, this has a reverse derivative.

    Two nested scans that skip their finished rounds make the idle time, and the states kept for the backward pass,
    grow with the square root of the step limit.
    """
    rounds = math.isqrt(max_steps // min(map(len, blocks))) + 1

    def many(function: Callable[[State], State]) -> Callable[[State], State]:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def once(state: State, _: None) -> tuple[State, None]:
            inside = (blocks[0].start <= state.pc) & (state.pc < blocks[-1].stop) & (state.steps < max_steps)
            return jax.lax.cond(in_any_example(inside), function, lambda x: x, state), None

        return lambda state: jax.lax.scan(once, state, length=rounds)[0]

    return many(many(sweep))(state)


def _spoiled_unless(halted: Any, output: Array, inputs: Any) -> Array:
    """`output` if the run halted, and otherwise NaN with a NaN gradient in every floating input."""
    total = sum(leaf.sum() for leaf in jax.tree.leaves(inputs) if jnp.issubdtype(leaf.dtype, jnp.floating))
    return output + (jnp.where(halted, 0, total) * jnp.where(halted, 0, jnp.nan)).astype(output.dtype)
