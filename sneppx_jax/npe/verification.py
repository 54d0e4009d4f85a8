"""Find a program's mistakes without running it. Every error names its instruction."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.typing import ArrayLike

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax.npe import flow
from sneppx_jax.npe.config import NPEOptions, check_options
from sneppx_jax.npe.instruction import Instruction, Opcode, Slot, slot_name
from sneppx_jax.npe.operations import OPERATIONS, Context, bind, float_type
from sneppx_jax.npe.program import Program

Types = dict[Slot, ShapeDtypeStruct | None]
"""The shape and dtype in each live slot, or None where they depend on an input that was not given."""

Input = ArrayLike | ShapeDtypeStruct


def verify_program(program: Program, x: Input | None = None, config: NPEOptions | None = None) -> None:
    """Raise a ValueError for a malformed instruction, a bad target, a missing HALT, a read before a write or a
    shape conflict.

    Args:
        program: The program to check.
        x: An input, or its `jax.ShapeDtypeStruct`. Without it, shapes are checked where they do not depend on it.
        config: The machine's limits; by default the default ones.
    """
    infer_types(program, x, check_options(config))


@contextlib.contextmanager
def error_context(program: Program, pc: int, operands: str = "") -> Iterator[None]:
    """Put the instruction, and any description of its operands, in front of an error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"instruction {pc} ({program.instructions[pc]}){operands}: {error}") from None


def check_structure(program: Program, config: NPEOptions | None = None) -> None:
    """Everything but shapes. Without a config there are no limits."""
    if not isinstance(program, Program):
        raise TypeError(f"program must be a Program, got {program!r}")
    if config and len(program) > config.max_instructions:
        raise ValueError(f"{len(program)} instructions exceed the machine's max_instructions={config.max_instructions}")
    if len(program) == 0:
        raise ValueError("the program is empty, and so has no HALT; `append` returns the longer program")
    weights = program.named_weights()
    for pc in range(len(program)):
        with error_context(program, pc):
            _check_form(program, pc, weights, config)
    predecessors = flow.find_predecessors(program)
    _check_halts(program, reachable=predecessors)
    _check_writes_precede_reads(program, predecessors, weights)


def _check_form(program: Program, pc: int, weights: Collection[str], config: NPEOptions | None) -> None:
    """Check what can be seen from one instruction alone."""
    instruction = program.instructions[pc]
    _check_operand_counts(instruction)
    if config is not None:
        for slot in (instruction.dst, *flow.reads(program, pc)):
            if isinstance(slot, int) and slot >= config.num_registers:
                raise ValueError(f"there is no r{slot} in a machine of num_registers={config.num_registers}")

    imm = instruction.imm
    if instruction.opcode is Opcode.BRANCH:
        check_int(0, target=imm)
        check_range(0, len(program), target=imm)
    elif instruction.opcode is Opcode.DROPOUT:
        rate, stream = imm
        check_range(0, 1, rate=rate)
        check_int(0, stream=stream)
        check_range(0, 2**31, stream=stream)
    elif instruction.opcode is Opcode.STORE and (not isinstance(imm, str) or imm in weights):
        raise ValueError(f"imm must name a memory cell, which no weight does; got {imm!r}")


def _check_operand_counts(instruction: Instruction) -> None:
    operation = OPERATIONS[instruction.opcode]
    if len(instruction.srcs) not in operation.source_counts:
        fewest, most = min(operation.source_counts), max(operation.source_counts)
        expected = str(fewest) if fewest == most else f"{fewest} to {most}"
        raise ValueError(f"it takes {expected} sources, got {len(instruction.srcs)}")

    writes_register = operation.function is not None and instruction.opcode is not Opcode.STORE
    if writes_register and instruction.dst is None:
        raise ValueError("it needs a dst")
    if not writes_register and instruction.dst is not None:
        raise ValueError("it takes no dst")

    if not operation.required <= len(instruction.immediates) <= len(operation.immediates):
        expected = " and ".join(operation.immediates) or "None"
        raise ValueError(f"imm must be {expected}, got {instruction.imm!r}")


def _check_halts(program: Program, reachable: Collection[int]) -> None:
    if len(program) in reachable:
        with error_context(program, len(program) - 1):
            raise ValueError("a run can go past this last instruction; end the program with HALT")
    if not any(program.instructions[pc].opcode is Opcode.HALT for pc in reachable):
        with error_context(program, max(reachable)):
            raise ValueError("no run can reach a HALT, so the program never halts")


def _check_writes_precede_reads(program: Program, predecessors: flow.Predecessors, weights: Collection[str]) -> None:
    filled_at_start = {0, *weights}
    for pc in sorted(predecessors):
        for slot in flow.reads(program, pc):
            if slot in filled_at_start:
                continue
            if flow.ENTRY in flow.reaching_writers(program, predecessors, pc, slot):
                hint = f", and it is none of the weights {list(weights)}" if isinstance(slot, str) else ""
                with error_context(program, pc):
                    raise ValueError(f"it can read {slot_name(slot)} before anything is written there{hint}")


def infer_types(program: Program, x: Input | None, config: NPEOptions) -> dict[int, Types]:
    """Verify a program, and give the types just before each reachable instruction."""
    check_structure(program, config)
    live = flow.liveness(program)
    initial: Types = {name: _type_of(f"weight {name!r}", weight) for name, weight in program.named_weights().items()}
    initial[0] = None if x is None else _type_of("x", x)
    context = Context(float_type(initial[0]))

    types_before = {0: {slot: initial[slot] for slot in live[0]}}
    output_type = None
    for pc in flow.find_predecessors(program):  # In this order, an earlier instruction has filled `types_before[pc]`.
        instruction = program.instructions[pc]
        types = dict(types_before[pc])
        operands = "".join(f", {slot_name(slot)}: {_describe(types[slot])}" for slot in _distinct_reads(program, pc))
        with error_context(program, pc, operands):
            if instruction.writes is not None:
                types[instruction.writes] = _result_type(instruction, types, context)
            elif instruction.opcode is Opcode.BRANCH and instruction.srcs:
                _check_condition(types[instruction.srcs[0]])
            elif instruction.opcode is Opcode.HALT:
                output_type = _check_output(types[program.output], output_type)

            for successor in flow.successors(program, pc):
                if successor in types_before:
                    _check_paths_agree(types_before[successor], types, successor)
                else:
                    types_before[successor] = {slot: types[slot] for slot in live[successor]}
    return types_before


def _distinct_reads(program: Program, pc: int) -> list[Slot]:
    return list(dict.fromkeys(flow.reads(program, pc)))


def _type_of(name: str, x: Input) -> ShapeDtypeStruct:
    """The shape and dtype that JAX would give `x`."""
    if not hasattr(x, "dtype") and not isinstance(x, int | float):
        raise TypeError(f"{name} must be an array, got {x!r}")
    abstract = x if isinstance(x, ShapeDtypeStruct) else jax.typeof(x)
    return ShapeDtypeStruct(abstract.shape, jax.dtypes.canonicalize_dtype(abstract.dtype))


def _result_type(instruction: Instruction, types: Types, context: Context) -> ShapeDtypeStruct | None:
    arguments = [types[slot] for slot in instruction.reads]
    if None in arguments:
        return None
    return _type_of("the result", jax.eval_shape(bind(instruction, context), *arguments))


def _check_condition(condition: ShapeDtypeStruct | None) -> None:
    if condition is not None and condition.size == 0:
        raise ValueError("its source has no first element")


def _check_output(output: ShapeDtypeStruct | None, earlier: ShapeDtypeStruct | None) -> ShapeDtypeStruct | None:
    """Check the output at one HALT against that at the `earlier` ones. Returns its type, as far as it is known."""
    if output is None:
        return earlier
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise ValueError("the output must be floating")
    if earlier not in (None, output):
        raise ValueError(f"the output is {_describe(earlier)} at another HALT")
    return output


def _check_paths_agree(expected: Types, arriving: Types, pc: int) -> None:
    """Where two paths meet, each live slot must have the same type on both."""
    for slot, expected_type in expected.items():
        if expected_type is not None and arriving[slot] not in (None, expected_type):
            raise ValueError(
                f"it reaches instruction {pc} with {slot_name(slot)} as {_describe(arriving[slot])}, "
                f"and another path brings {_describe(expected_type)}"
            )


def _describe(slot_type: ShapeDtypeStruct | None) -> str:
    return "unknown" if slot_type is None else f"{slot_type.dtype}{list(slot_type.shape)}"
