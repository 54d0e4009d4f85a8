"""Optimisation passes. Each returns a program with the same weights, outputs, gradients and dropout masks.

Args:
    program: The program to optimise. It is not changed.
    dtype: The floating type of the inputs that the program will get.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sneppx_jax.npe import flow
from sneppx_jax.npe.execution import Slots, branch_is_taken
from sneppx_jax.npe.instruction import Instruction, Opcode
from sneppx_jax.npe.operations import ACTIVATIONS, Context, bind
from sneppx_jax.npe.program import Program
from sneppx_jax.npe.verification import check_structure, error_context
from sneppx_jax.tensor import as_dtype

Edits = Mapping[int, Instruction | None]
"""Replacements for some instructions, where None deletes one."""


def jit_dce(program: Program) -> Program:
    """Delete NOPs, unreachable code, branches to the next instruction, and whatever has no live result."""
    check_structure(program)
    return _until_unchanged(program, _dead_code_edits)


def _dead_code_edits(program: Program) -> Edits:
    reachable = flow.find_predecessors(program)
    live = flow.liveness(program, strong=True)

    def is_dead(pc: int, instruction: Instruction) -> bool:
        if pc not in reachable or instruction.opcode is Opcode.NOP:
            return True
        if instruction.opcode is Opcode.BRANCH and instruction.imm == pc + 1:
            return True
        return instruction.writes is not None and instruction.writes not in flow.live_after(program, live, pc)

    return {pc: None for pc, instruction in enumerate(program.instructions) if is_dead(pc, instruction)}


def jit_constant_fold(program: Program, dtype: DTypeLike = jnp.float32) -> Program:
    """Replace whatever depends on constants alone by its value, and settle the branches on such values.

    Weights are never constants.
    """
    check_structure(program)
    context = Context(as_dtype(dtype), backend="xla")
    with jax.ensure_compile_time_eval():
        return _until_unchanged(program, lambda program: _folding_edits(program, context))


def _folding_edits(program: Program, context: Context) -> Edits:
    predecessors = flow.find_predecessors(program)
    constants: dict[int, Array] = {}  # The result of each instruction that always gives the same.
    edits: dict[int, Instruction | None] = {}
    for pc in predecessors:
        instruction = program.instructions[pc]
        operands: Slots = {}
        for slot in instruction.reads:
            writers = list(flow.reaching_writers(program, predecessors, pc, slot))
            if len(writers) == 1 and writers[0] in constants:
                operands[slot] = constants[writers[0]]
        reads_only_constants = all(slot in operands for slot in instruction.reads)
        if not reads_only_constants or instruction.opcode is Opcode.DROPOUT:
            continue

        with error_context(program, pc):
            if instruction.opcode is Opcode.BRANCH and operands:
                unconditional = dataclasses.replace(instruction, srcs=())
                edits[pc] = unconditional if branch_is_taken(instruction, operands) else None
            elif instruction.writes is not None:
                arguments = [operands[slot] for slot in instruction.reads]
                value = bind(instruction, context)(*arguments)
                constants[pc] = value
                # LOAD would convert a result of another floating type, such as a loss in a half-precision run.
                is_loadable = value.dtype == context.dtype or jnp.issubdtype(value.dtype, jnp.integer)
                if operands and instruction.dst is not None and is_loadable:
                    edits[pc] = Instruction(Opcode.LOAD, instruction.dst, imm=value)
    return edits


def jit_fuse(program: Program) -> Program:
    """Merge a MATMUL with the ADD and the activation that alone use its result."""
    check_structure(program)
    return _until_unchanged(program, _fusion_edits)


def _fusion_edits(program: Program) -> Edits:
    """The first possible merge, which takes the place of the later instruction."""
    code = program.instructions
    live = flow.liveness(program)
    for block in flow.blocks(program):
        for pc in block:
            matmul = code[pc]
            if matmul.opcode is not Opcode.MATMUL or matmul.immediates:
                continue
            reader_pc = _first_reader(program, pc, block)
            if reader_pc is None:
                continue
            reader = code[reader_pc]
            is_read_again = reader.dst != matmul.dst and matmul.dst in flow.live_after(program, live, reader_pc)
            fused = None if is_read_again else _fuse(matmul, reader)
            if fused is not None:
                return {pc: None, reader_pc: fused}
    return {}


def _first_reader(program: Program, pc: int, block: range) -> int | None:
    """The next instruction in the block to read the result of number `pc`, if that could be moved down to there."""
    instruction = program.instructions[pc]
    for later in range(pc + 1, block.stop):
        if instruction.dst in flow.reads(program, later):
            return later
        if program.instructions[later].writes in (instruction.dst, *instruction.srcs):
            return None
    return None


def _fuse(matmul: Instruction, reader: Instruction) -> Instruction | None:
    """One MATMUL that does the work of both, if there is one."""
    has_bias = len(matmul.srcs) == 3
    addends = [source for source in reader.srcs if source != matmul.dst]
    if reader.opcode is Opcode.ADD and addends and not has_bias:
        return Instruction(Opcode.MATMUL, reader.dst, (*matmul.srcs, *addends))
    activation = reader.opcode.name.lower()
    if activation in ACTIVATIONS:
        return Instruction(Opcode.MATMUL, reader.dst, matmul.srcs, activation)
    return None


def jit_pipeline_compose(program: Program, dtype: DTypeLike = jnp.float32) -> Program:
    """Fold constants, delete dead code, then fuse."""
    return jit_fuse(jit_dce(jit_constant_fold(program, dtype)))


def _until_unchanged(program: Program, find_edits: Callable[[Program], Edits]) -> Program:
    """Apply edits until there are none, since each may make room for more."""
    while True:
        edits = find_edits(program)
        if not edits:
            return program
        program = _apply_edits(program, edits)


def _apply_edits(program: Program, edits: Edits) -> Program:
    """The edited program. A branch to a deleted instruction goes on to the next one that remains."""
    code: list[Instruction] = []
    new_pcs = []
    for pc, original in enumerate(program.instructions):
        new_pcs.append(len(code))
        instruction = edits.get(pc, original)
        if instruction is not None:
            code.append(instruction)
    for pc, instruction in enumerate(code):
        if instruction.opcode is Opcode.BRANCH:
            code[pc] = dataclasses.replace(instruction, imm=new_pcs[instruction.imm])
    return program.replace(instructions=code)
