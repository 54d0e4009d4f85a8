"""Control-flow and data-flow analysis, for programs whose branch targets are valid."""

from collections import defaultdict
from collections.abc import Iterator

from sneppx_jax.npe.instruction import Opcode, Slot
from sneppx_jax.npe.program import Program

ENTRY = -1
"""Stands for the writer of whatever a slot holds when a run starts."""


Predecessors = dict[int, list[int]]
Liveness = dict[int, set[Slot]]


def successors(program: Program, pc: int) -> list[int]:
    """The instructions that can follow number `pc`. The program's length stands for running off its end."""
    instruction = program.instructions[pc]
    if instruction.opcode is Opcode.HALT:
        return []
    if instruction.opcode is not Opcode.BRANCH:
        return [pc + 1]
    is_conditional = bool(instruction.srcs)
    return [pc + 1, instruction.imm] if is_conditional else [instruction.imm]


def reads(program: Program, pc: int) -> tuple[Slot, ...]:
    """The slots that an instruction reads. A HALT reads the output register."""
    instruction = program.instructions[pc]
    return (program.output,) if instruction.opcode is Opcode.HALT else instruction.reads


def find_predecessors(program: Program) -> Predecessors:
    """For each instruction that a run can reach, those that can come just before it.

    The keys are in the order of their discovery, so each but the first comes after one of its predecessors.
    """
    predecessors = {0: [ENTRY]}
    worklist = [0]
    while worklist:
        pc = worklist.pop()
        if pc >= len(program):
            continue
        for successor in successors(program, pc):
            if successor not in predecessors:
                predecessors[successor] = []
                worklist.append(successor)
            predecessors[successor].append(pc)
    return predecessors


def blocks(program: Program) -> list[range]:
    """The basic blocks: the reachable code in order, in runs that are entered at the top and left at the bottom."""
    found: list[range] = []
    for pc, predecessors in sorted(find_predecessors(program).items()):
        only_falls_through = pc > 0 and predecessors == [pc - 1]
        if only_falls_through and program.instructions[pc - 1].opcode is not Opcode.BRANCH:
            found[-1] = range(found[-1].start, pc + 1)
        else:
            found.append(range(pc, pc + 1))
    return found


def live_after(program: Program, live: Liveness, pc: int) -> set[Slot]:
    """The slots whose values, just after this instruction, may yet be read."""
    return {slot for successor in successors(program, pc) for slot in live[successor]}


def liveness(program: Program, *, strong: bool = False) -> Liveness:
    """The slots whose values, just before each reachable instruction, may yet be read.

    With `strong`, a read counts only if the reader's own result is live.
    """
    predecessors = find_predecessors(program)
    live: Liveness = defaultdict(set)
    worklist = sorted(predecessors)
    while worklist:
        pc = worklist.pop()
        if pc == ENTRY:
            continue
        written = program.instructions[pc].writes
        live_out = live_after(program, live, pc)
        live_in = live_out - {written}
        result_is_dead = written is not None and written not in live_out
        if not (strong and result_is_dead):
            live_in.update(reads(program, pc))
        if live_in != live[pc]:
            live[pc] = live_in
            worklist += predecessors[pc]
    return live


def reaching_writers(program: Program, predecessors: Predecessors, pc: int, slot: Slot) -> Iterator[int]:
    """The instructions whose result `slot` may hold just before number `pc`, and ENTRY if it may be unwritten."""
    seen = set()
    worklist = list(predecessors[pc])
    while worklist:
        earlier = worklist.pop()
        if earlier in seen:
            continue
        seen.add(earlier)
        if earlier == ENTRY or program.instructions[earlier].writes == slot:
            yield earlier
        else:
            worklist += predecessors[earlier]
