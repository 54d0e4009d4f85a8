"""Run a program with some of its equations replaced.

>>> import jax, jax.numpy as jnp
>>> from sneppx_jax.rewrite.sites import walk
>>> program = Program.of(jax.make_jaxpr(jax.jit(jnp.sin))(0.0))
>>> def cosine(key, x):
...     return [jnp.cos(x)]
>>> plan = {site.path: Replacement(cosine, site.equation.invars) for site in walk(program) if site.name == "sin"}
>>> evaluate(program, plan, None, 0.0)[0].item()
1.0
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from sneppx_jax._core.numerics import subkey
from sneppx_jax.rewrite.control_flow import Key, rebuild
from sneppx_jax.rewrite.programs import Atom, Path, Program, bodies, run_unchanged


class Iteration(NamedTuple):
    """The index of the slices that an enclosing scan is working on."""

    path: Path


class Operand(NamedTuple):
    """An operand of an earlier equation, which may lie in another jaxpr if `Site.reaches` says so."""

    path: Path
    number: int


Input = Atom | Iteration | Operand


class Replacement(NamedTuple):
    """What computes an equation's results in its place.

    Attributes:
        compute: Called as `compute(key, *values)`. The key is new for each replacement and each loop iteration.
        inputs: What it gets the values of. Any atoms that come earlier in the same jaxpr will do, so a group of
            equations is replaced by replacing the last of them.
    """

    compute: Callable[..., Sequence[Array]]
    inputs: Sequence[Input]


Plan = Mapping[Path, Replacement]


def evaluate(program: Program, plan: Plan, key: Key, *args: Array) -> list[Array]:
    """The program's results. `key` is for replacements that draw random numbers, and may be None."""
    return _Evaluation(plan).run(program, (), key, *args)


class _Evaluation:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.watched = {x.path for replacement in plan.values() for x in replacement.inputs if isinstance(x, Operand)}
        # The equations that have to be built again. A path alternates between equations and their bodies.
        self.entered = {path[:length] for path in (*plan, *self.watched) for length in range(1, len(path), 2)}
        self.iterations: dict[Path, Array] = {}
        self.operands: dict[Path, list[Array]] = {}

    def run(self, program: Program, prefix: Path, key: Key, *args: Array) -> list[Array]:
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.constvars, program.constants, strict=True))
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(inputs: Sequence[Input]) -> list[Array]:
            return [self._value(x, values) for x in inputs]

        for number, equation in enumerate(jaxpr.eqns):
            path = (*prefix, number)
            operands = read(equation.invars)
            if path in self.watched:
                self.operands[path] = operands
            with equation.ctx.manager:
                if path in self.plan:
                    compute, inputs = self.plan[path]
                    results = compute(subkey(key, number), *read(inputs))
                elif path in self.entered:
                    results = self._rebuild(equation, path, subkey(key, number), operands)
                else:
                    results = run_unchanged(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _value(self, x: Input, values: Mapping[core.Var, Array]) -> Array:
        if isinstance(x, Iteration):
            return self.iterations[x.path]
        if isinstance(x, Operand):
            return self.operands[x.path][x.number]
        return x.val if isinstance(x, core.Literal) else values[x]

    def _rebuild(self, equation: core.JaxprEqn, path: Path, key: Key, operands: list[Array]) -> list[Array]:
        runs = [functools.partial(self.run, body, (*path, number)) for number, body in enumerate(bodies(equation))]
        if equation.primitive.name != "scan":
            return rebuild(equation, runs, key, operands)

        def run_iteration(key: Key, *args: Array) -> list[Array]:
            self.iterations[path] = args[-1]
            return runs[0](key, *args[:-1])

        return rebuild(equation, [run_iteration], key, [*operands, jnp.arange(equation.params["length"])])
