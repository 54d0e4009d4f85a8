"""Compile the rewritten program of a call that is made outside `jit`, once for all the calls that compute the same.

The function is traced on every call, so nothing that it reads can go stale.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array
from jax.extend import core

from sneppx_jax.rewrite import fingerprints
from sneppx_jax.rewrite.planning import Speedup
from sneppx_jax.rewrite.programs import Program

Place = tuple[int, int]
"""The numbers of an equation and of one of its operands."""


@dataclass(unsafe_hash=True)
class Compiled:
    """The programs that differ only in their constants and literals.

    A literal is compiled in until it changes, as a step number or a learning rate does. From then on it is an argument.
    """

    key: Hashable
    jaxpr: core.Jaxpr = field(compare=False)
    varying: list[Place] = field(compare=False, default_factory=list)
    function: Callable[..., list[Array]] | None = field(compare=False, default=None)
    replaces_something: bool = field(compare=False, default=False)
    calls: int = field(compare=False, default=0)

    def __call__(self, program: Program) -> list[Array]:
        self.calls += 1
        literals = _literals(program.jaxpr)
        compiled_in = _literals(self.jaxpr)
        changed = [place for place, value in literals.items() if not _is_same(value, compiled_in[place])]
        if self.function is None or not set(changed) <= set(self.varying):
            self.varying = sorted({*self.varying, *changed})
            speedup = Speedup(Program(_with_arguments(self.jaxpr, self.varying), ()))
            self.replaces_something = bool(speedup.replacements)
            self.function = jax.jit(speedup.__call__, donate_argnums=_donated(self.jaxpr))
        return self.function(*program.constants, *(literals[place] for place in self.varying))


def why_not_compiled(program: Program) -> str | None:
    """What a program does that works only outside `jit`, if anything."""
    for equation in program.jaxpr.eqns:
        if equation.primitive.name == "check":
            return "it calls `checkify.check`"
        if equation.primitive.name == "device_put" and any(equation.params["devices"]):
            return "it moves an array with `device_put`"
    arrays = [x for x in program.constants if isinstance(x, Array) and not isinstance(x, jax.core.Tracer)]
    places = {frozenset(x.devices()) for x in arrays if x.committed}
    return "its arrays lie on different devices" if len(places) > 1 else None


def compiled(program: Program) -> Compiled:
    """What runs a program that has no arguments."""
    may_be_differentiated = any(isinstance(x, jax.core.Tracer) for x in program.constants)
    of_params = fingerprints.of_value_and_derivative if may_be_differentiated else fingerprints.of_value
    jaxpr = program.jaxpr
    literal_results = tuple(np.asarray(x.val).tobytes() for x in jaxpr.outvars if isinstance(x, core.Literal))
    key = of_params, fingerprints.fingerprint(jaxpr, of_params, with_literals=False), literal_results
    return _first_equal(Compiled(key, jaxpr))


@functools.lru_cache(64)
def _first_equal(entry: Compiled) -> Compiled:
    """The cache answers with the earlier entry that has the same key, which holds the compiled function."""
    return entry


def _literals(jaxpr: core.Jaxpr) -> dict[Place, Array]:
    return {
        (number, place): atom.val
        for number, equation in enumerate(jaxpr.eqns)
        for place, atom in enumerate(equation.invars)
        if isinstance(atom, core.Literal)
    }


def _is_same(first: Array, second: Array) -> bool:
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()


def _with_arguments(jaxpr: core.Jaxpr, literals: Sequence[Place]) -> core.Jaxpr:
    """The jaxpr with its constants, and then these literals, as arguments."""
    equations = list(jaxpr.eqns)
    arguments = list(jaxpr.constvars)
    for number, place in literals:
        operands = list(equations[number].invars)
        operands[place] = variable = core.Var(operands[place].aval)
        equations[number] = equations[number].replace(invars=operands)
        arguments.append(variable)
    debug_info = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(constvars=[], invars=arguments, eqns=equations, debug_info=debug_info)


def _donated(jaxpr: core.Jaxpr) -> list[int]:
    """The constants whose buffers the program gives up to a jitted function."""
    donated = [
        atom
        for equation in jaxpr.eqns
        if equation.primitive.name == "jit"
        for atom, is_donated in zip(equation.invars, equation.params["donated_invars"], strict=True)
        if is_donated
    ]
    return [place for place, variable in enumerate(jaxpr.constvars) if any(variable is atom for atom in donated)]
