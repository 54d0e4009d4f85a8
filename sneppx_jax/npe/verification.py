"""Find a program's mistakes without running it. Every error names its instruction."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from sneppx_jax._checks import check_int, check_range
from sneppx_jax.npe import flow
from sneppx_jax.npe.config import NPEOptions, check_options
from sneppx_jax.npe.instruction import Opcode, Slot, slot_name
from sneppx_jax.npe.operations import OPERATIONS, Context, bound, float_type
from sneppx_jax.npe.program import Program

Types = dict[Slot, ShapeDtypeStruct | None]
"""The shape and dtype in each live slot, or None where they depend on an input that was not given."""


def verify_program(program: Program, x: Any = None, config: NPEOptions | None = None) -> None:
    """Raise a ValueError for a malformed instruction, a bad target, a missing HALT, a read before a write or a
    shape conflict.

    Args:
        x: An input, or its `jax.ShapeDtypeStruct`. Without it, shapes are checked where they do not depend on it.
        config: The machine's limits; by default the default ones.
    """
    infer_types(program, x, check_options(config))


@contextlib.contextmanager
def blaming(program: Program, at: int, operands: str = "") -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"instruction {at} ({program.instructions[at]}){operands}: {error}") from None


def check_structure(program: Program, config: NPEOptions | None = None) -> None:
    """Everything but shapes. Without a config there are no limits."""
    if not isinstance(program, Program):
        raise TypeError(f"program must be a Program, got {program!r}")
    if config and len(program) > config.max_instructions:
        raise ValueError(f"{len(program)} instructions exceed the machine's max_instructions={config.max_instructions}")
    if len(program) == 0:
        raise ValueError("the program is empty, and so has no HALT; `append` returns the longer program")
    weights = program.named_weights()
    for at in range(len(program)):
        with blaming(program, at):
            _check_form(program, at, weights, config)

    before = flow.predecessors(program)
    if len(program) in before:
        with blaming(program, len(program) - 1):
            raise ValueError("a run can go past this last instruction; end the program with HALT")
    if all(program.instructions[at].opcode is not Opcode.HALT for at in before):
        with blaming(program, max(before)):
            raise ValueError("no run can reach a HALT, so the program never halts")
    for at in sorted(before):
        for slot in flow.reads(program, at):
            if slot != 0 and slot not in weights and flow.ENTRY in flow.writers(program, before, at, slot):
                hint = f", and it is none of the weights {list(weights)}" if isinstance(slot, str) else ""
                with blaming(program, at):
                    raise ValueError(f"it can read {slot_name(slot)} before anything is written there{hint}")


def _check_form(program: Program, at: int, weights: dict[str, Any], config: NPEOptions | None) -> None:
    instruction = program.instructions[at]
    opcode, operation, imm = instruction.opcode, OPERATIONS[instruction.opcode], instruction.imm
    if len(instruction.srcs) not in operation.sources:
        counts = dict.fromkeys((operation.sources[0], operation.sources[-1]))
        raise ValueError(f"it takes {' to '.join(map(str, counts))} sources, got {len(instruction.srcs)}")
    if (instruction.dst is None) == (operation.function is not None and opcode is not Opcode.STORE):
        raise ValueError("it needs a dst" if instruction.dst is None else "it takes no dst")
    if not operation.required <= len(instruction.immediates) <= len(operation.immediates):
        raise ValueError(f"imm must be {' and '.join(operation.immediates) or None}, got {imm!r}")
    for register in (instruction.dst, *flow.reads(program, at)):
        if config and isinstance(register, int) and register >= config.num_registers:
            raise ValueError(f"there is no r{register} in a machine of num_registers={config.num_registers}")
    if opcode is Opcode.BRANCH:
        check_int(0, target=imm)
        check_range(0, len(program), target=imm)
    if opcode is Opcode.DROPOUT:
        check_range(0, 1, rate=imm[0])
        check_int(0, stream=imm[1])
        check_range(0, 2**31, stream=imm[1])
    if opcode is Opcode.STORE and (not isinstance(imm, str) or imm in weights):
        raise ValueError(f"imm must name a memory cell, which no weight does; got {imm!r}")


def infer_types(program: Program, x: Any, config: NPEOptions) -> dict[int, Types]:
    """Verify a program, and give the types just before each reachable instruction."""
    check_structure(program, config)
    live, weights = flow.liveness(program), program.named_weights()
    start: Types = {name: _type_of(f"weight {name!r}", weight) for name, weight in weights.items()}
    start[0] = None if x is None else _type_of("x", x)
    context = Context(float_type(start[0]))
    types, output = {0: {slot: start[slot] for slot in live[0]}}, None
    for at in flow.predecessors(program):
        instruction, now = program.instructions[at], dict(types[at])
        operands = {slot: now[slot] for slot in flow.reads(program, at)}
        with blaming(program, at, "".join(f", {slot_name(slot)}: {_show(t)}" for slot, t in operands.items())):
            known = None not in operands.values()
            if instruction.writes is not None:
                arguments = [operands[slot] for slot in instruction.reads]
                now[instruction.writes] = _result(bound(instruction, context), arguments) if known else None
            elif (operand := next(iter(operands.values()), None)) is not None:
                if instruction.opcode is Opcode.BRANCH and operand.size == 0:
                    raise ValueError("its source has no first element")
                if instruction.opcode is Opcode.HALT:
                    output = _check_output(operand, output)
            for following in flow.successors(program, at):
                _merge(types.setdefault(following, {slot: now[slot] for slot in live[following]}), now, following)
    return types


def _type_of(name: str, x: Any) -> ShapeDtypeStruct:
    if not isinstance(x, ShapeDtypeStruct):
        if not hasattr(x, "dtype") and not isinstance(x, int | float):
            raise TypeError(f"{name} must be an array, got {x!r}")
        x = jax.typeof(x)
    return ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))


def _result(function: Any, arguments: list[Any]) -> ShapeDtypeStruct:
    return _type_of("the result", jax.eval_shape(function, *arguments))


def _check_output(output: ShapeDtypeStruct, other: ShapeDtypeStruct | None) -> ShapeDtypeStruct:
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise ValueError("the output must be floating")
    if other not in (None, output):
        raise ValueError(f"the output is {_show(other)} at another HALT")
    return output


def _merge(expected: Types, arriving: Types, at: int) -> None:
    for slot, kind in expected.items():
        if kind is not None and arriving[slot] not in (None, kind):
            raise ValueError(
                f"it reaches instruction {at} with {slot_name(slot)} as {_show(arriving[slot])}, "
                f"and another path brings {_show(kind)}"
            )


def _show(kind: ShapeDtypeStruct | None) -> str:
    return "unknown" if kind is None else f"{kind.dtype}{list(kind.shape)}"
