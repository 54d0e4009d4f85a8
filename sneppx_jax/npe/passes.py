"""Optimisation passes. Each returns a program with the same weights, outputs, gradients and dropout masks."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sneppx_jax.npe import flow
from sneppx_jax.npe.execution import jumps
from sneppx_jax.npe.instruction import Instruction, Opcode, Slot
from sneppx_jax.npe.operations import ACTIVATIONS, Context, bound
from sneppx_jax.npe.program import Program
from sneppx_jax.npe.verification import blaming, check_structure
from sneppx_jax.tensor import as_dtype

Edits = Mapping[int, Instruction | None]
"""Replacements for some instructions, where None deletes one."""


def jit_dce(program: Program) -> Program:
    """Delete NOPs, unreachable code, branches to the next instruction, and whatever has no live result."""
    check_structure(program)
    while True:
        reachable, live = flow.predecessors(program), flow.liveness(program, strong=True)
        dead = [
            at
            for at, instruction in enumerate(program.instructions)
            if at not in reachable
            or instruction.opcode is Opcode.NOP
            or (instruction.opcode is Opcode.BRANCH and instruction.imm == at + 1)
            or (instruction.writes is not None and instruction.writes not in flow.live_after(program, live, at))
        ]
        if not dead:
            return program
        program = _edited(program, dict.fromkeys(dead))


def jit_constant_fold(program: Program, dtype: DTypeLike = jnp.float32) -> Program:
    """Replace whatever depends on constants alone by its value, and settle the branches on such values.

    Weights are never constants. `dtype` is the floating type of the inputs that the program will get.
    """
    check_structure(program)
    context = Context(as_dtype(dtype), backend="xla")
    with jax.ensure_compile_time_eval():
        while edits := _folded(program, context):
            program = _edited(program, edits)
    return program


def _folded(program: Program, context: Context) -> Edits:
    before = flow.predecessors(program)
    values: dict[int, Array] = {}
    edits: dict[int, Instruction | None] = {}
    for at in before:
        instruction = program.instructions[at]
        operands: dict[Slot, Array] = {}
        for slot in instruction.reads:
            writer, *others = flow.writers(program, before, at, slot)
            if not others and writer in values:
                operands[slot] = values[writer]
        if len(operands) < len(set(instruction.reads)) or instruction.opcode is Opcode.DROPOUT:
            continue
        with blaming(program, at):
            if instruction.opcode is Opcode.BRANCH and operands:
                edits[at] = dataclasses.replace(instruction, srcs=()) if jumps(instruction, operands) else None
            elif instruction.writes is not None:
                values[at] = value = bound(instruction, context)(*(operands[slot] for slot in instruction.reads))
                # LOAD would convert a result of another floating type, such as a loss in a half-precision run.
                loadable = value.dtype == context.dtype or jnp.issubdtype(value.dtype, jnp.integer)
                if operands and instruction.dst is not None and loadable:
                    edits[at] = Instruction(Opcode.LOAD, instruction.dst, imm=value)
    return edits


def jit_fuse(program: Program) -> Program:
    """Merge a MATMUL with the ADD and the activation that alone use its result."""
    check_structure(program)
    while edits := _fused(program):
        program = _edited(program, edits)
    return program


def _fused(program: Program) -> Edits:
    """One merge, made at the place of the later instruction."""
    code, live = program.instructions, flow.liveness(program)
    for block in flow.blocks(program):
        for at in block:
            product = code[at]
            if product.opcode is not Opcode.MATMUL or product.immediates:
                continue
            for later in range(at + 1, block.stop):
                if product.dst in flow.reads(program, later):
                    kept = flow.live_after(program, live, later) - {code[later].dst}
                    if product.dst not in kept and (merged := _merged(product, code[later])):
                        return {at: None, later: merged}
                    break
                if code[later].writes in (product.dst, *product.srcs):
                    break
    return {}


def _merged(product: Instruction, user: Instruction) -> Instruction | None:
    others = [source for source in user.srcs if source != product.dst]
    if user.opcode is Opcode.ADD and len(product.srcs) == 2 and others:
        return Instruction(Opcode.MATMUL, user.dst, (*product.srcs, *others))
    if (name := user.opcode.name.lower()) in ACTIVATIONS:
        return Instruction(Opcode.MATMUL, user.dst, product.srcs, name)
    return None


def jit_pipeline_compose(program: Program, dtype: DTypeLike = jnp.float32) -> Program:
    """Fold constants, delete dead code, then fuse."""
    return jit_fuse(jit_dce(jit_constant_fold(program, dtype)))


def _edited(program: Program, edits: Edits) -> Program:
    """A branch to a deleted instruction goes on to the next one that remains."""
    code: list[Instruction] = []
    places = []
    for at, original in enumerate(program.instructions):
        places.append(len(code))
        if (instruction := edits.get(at, original)) is not None:
            code.append(instruction)
    moved = [dataclasses.replace(x, imm=places[x.imm]) if x.opcode is Opcode.BRANCH else x for x in code]
    return program.replace(instructions=moved)
