"""Control-flow and data-flow analysis, for programs whose branch targets are valid."""

from collections import defaultdict
from collections.abc import Iterable

from sneppx_jax.npe.instruction import Opcode, Slot
from sneppx_jax.npe.program import Program

ENTRY = -1
"""Stands for the writer of whatever a slot holds when a run starts."""


def successors(program: Program, at: int) -> list[int]:
    """The instructions that can follow number `at`. The program's length stands for running off its end."""
    instruction = program.instructions[at]
    if instruction.opcode is Opcode.BRANCH:
        return [at + 1, instruction.imm] if instruction.srcs else [instruction.imm]
    return [] if instruction.opcode is Opcode.HALT else [at + 1]


def reads(program: Program, at: int) -> tuple[Slot, ...]:
    instruction = program.instructions[at]
    return (program.output,) if instruction.opcode is Opcode.HALT else instruction.reads


def predecessors(program: Program) -> dict[int, list[int]]:
    """For each instruction that a run can reach, those that can come just before it.

    Each key but the first comes after one of its predecessors.
    """
    before: dict[int, list[int]] = {0: [ENTRY]}
    pending = [0]
    while pending:
        if (at := pending.pop()) < len(program):
            for following in successors(program, at):
                if following not in before:
                    pending.append(following)
                before.setdefault(following, []).append(at)
    return before


def blocks(program: Program) -> list[range]:
    """The reachable code in order, cut into runs that are entered only at the top and left only at the bottom."""
    runs: list[range] = []
    for at, before in sorted(predecessors(program).items()):
        if runs and before == [at - 1] and program.instructions[at - 1].opcode is not Opcode.BRANCH:
            runs[-1] = range(runs[-1].start, at + 1)
        else:
            runs.append(range(at, at + 1))
    return runs


def live_after(program: Program, live: dict[int, set[Slot]], at: int) -> set[Slot]:
    return set().union(*(live[following] for following in successors(program, at)))


def liveness(program: Program, *, strong: bool = False) -> dict[int, set[Slot]]:
    """The slots whose values, just before each reachable instruction, may yet be read.

    With `strong`, a read counts only if the reader's own result is live.
    """
    before = predecessors(program)
    live: dict[int, set[Slot]] = defaultdict(set)
    pending = sorted(before)
    while pending:
        if (at := pending.pop()) == ENTRY:
            continue
        after, written = live_after(program, live, at), program.instructions[at].writes
        counts = not strong or written is None or written in after
        if (now := after - {written} | set(reads(program, at) if counts else ())) != live[at]:
            live[at] = now
            pending += before[at]
    return live


def writers(program: Program, before: dict[int, list[int]], at: int, slot: Slot) -> Iterable[int]:
    """The instructions whose result `slot` may hold just before number `at`, and ENTRY if it may be unwritten."""
    seen, pending = set(), list(before[at])
    while pending:
        if (earlier := pending.pop()) not in seen:
            seen.add(earlier)
            if earlier == ENTRY or program.instructions[earlier].writes == slot:
                yield earlier
            else:
                pending += before[earlier]
