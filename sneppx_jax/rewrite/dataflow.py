"""Forward dataflow analysis: follow a fact about each value from a program's constants to its equations."""

import functools
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from jax import Array
from jax.extend import core

from sneppx_jax.rewrite.programs import (
    Atom,
    Path,
    Program,
    bodies,
    is_call,
    split_scan_operands,
    split_while_operands,
)

Fact = TypeVar("Fact")


class Analysis(Protocol[Fact]):
    """The rules that give the fact about each value."""

    def of_literal(self, literal: core.Literal) -> Fact: ...

    def of_constant(self, value: Array) -> Fact: ...

    def of_slices(self, scan: core.JaxprEqn, path: Path, scanned: Fact) -> Fact:
        """The fact about the slices that a scan takes of an array."""

    def of_results(self, equation: core.JaxprEqn, path: Path, operands: Sequence[Fact]) -> Sequence[Fact]:
        """The facts about an equation's results. Those of a call, loop or branch come from its bodies instead."""

    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact about a value that may be either of two. Joining again and again must reach a fixed point."""


def operand_facts(program: Program, analysis: Analysis[Fact], *args: Fact) -> dict[Path, list[Fact]]:
    """The facts about the operands of each equation that can be replaced, by its path."""
    flow = _Flow(analysis)
    flow.through_body(program, (), args)
    return flow.operands


class _Flow(Generic[Fact]):
    """Each method follows facts through a part of the program, and returns those about its results."""

    def __init__(self, analysis: Analysis[Fact]) -> None:
        self.analysis = analysis
        self.operands: dict[Path, list[Fact]] = {}

    def through_body(self, body: Program, prefix: Path, args: Sequence[Fact]) -> list[Fact]:
        jaxpr = body.jaxpr
        facts = dict(zip(jaxpr.constvars, map(self.analysis.of_constant, body.constants), strict=True))
        facts.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Atom) -> Fact:
            return self.analysis.of_literal(atom) if isinstance(atom, core.Literal) else facts[atom]

        for number, equation in enumerate(jaxpr.eqns):
            path = (*prefix, number)
            self.operands[path] = [read(atom) for atom in equation.invars]
            results = self._through_equation(equation, path, self.operands[path])
            facts.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _through_equation(self, equation: core.JaxprEqn, path: Path, operands: list[Fact]) -> Sequence[Fact]:
        name = equation.primitive.name
        if is_call(equation) or name == "shard_map":
            (body,) = bodies(equation)
            return self.through_body(body, (*path, 0), operands)
        if name == "cond":
            _index, *args = operands
            outcomes = [self.through_body(body, (*path, number), args) for number, body in enumerate(bodies(equation))]
            return functools.reduce(self._join_each, outcomes)
        if name == "scan":
            (body,) = bodies(equation)
            constants, initial, scanned = split_scan_operands(equation, operands)
            slices = [self.analysis.of_slices(equation, path, fact) for fact in scanned]
            return self._through_loop(body, (*path, 0), constants, initial, slices)
        if name == "while":
            body, condition = bodies(equation)
            condition_constants, body_constants, initial = split_while_operands(equation, operands)
            carry = self._through_loop(body, (*path, 0), body_constants, initial, [])
            self.through_body(condition, (*path, 1), condition_constants + carry)
            return carry
        return self.analysis.of_results(equation, path, operands)

    def _through_loop(
        self, body: Program, prefix: Path, constants: list[Fact], carry: list[Fact], scanned: list[Fact]
    ) -> list[Fact]:
        """Go through the body until the facts about the carry hold for every iteration."""
        while True:
            results = self.through_body(body, prefix, constants + carry + scanned)
            next_carry = self._join_each(carry, results[: len(carry)])
            if next_carry == carry:
                return carry + results[len(carry) :]
            carry = next_carry

    def _join_each(self, first: list[Fact], second: list[Fact]) -> list[Fact]:
        return [self.analysis.join(one, other) for one, other in zip(first, second, strict=True)]
