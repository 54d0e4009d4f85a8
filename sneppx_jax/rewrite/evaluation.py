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
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax import Array
from jax.extend import core

from sneppx_jax._core.numerics import subkey
from sneppx_jax.rewrite.control_flow import Key, rebuild
from sneppx_jax.rewrite.programs import Atom, Path, Program, bodies, run_unchanged


class Replacement(NamedTuple):
    """What computes an equation's results in its place.

    Attributes:
        compute: Called as `compute(key, *values)`. The key is new for each replacement and each loop iteration.
        inputs: The atoms whose values it gets. Any that come earlier in the same jaxpr will do, so a group of
            equations is replaced by replacing the last of them.
    """

    compute: Callable[..., Sequence[Array]]
    inputs: Sequence[Atom]


Plan = Mapping[Path, Replacement]


def evaluate(program: Program, plan: Plan, key: Key, *args: Array) -> list[Array]:
    """The program's results. `key` is for replacements that draw random numbers, and may be None."""
    jaxpr = program.jaxpr
    values = dict(zip(jaxpr.constvars, program.constants, strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))
    inner_plans = _inner_plans(plan)

    def read(atoms: Sequence[Atom]) -> list[Array]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    def run(number: int, equation: core.JaxprEqn) -> Sequence[Array]:
        if (number,) in plan:
            replacement = plan[(number,)]
            return replacement.compute(subkey(key, number), *read(replacement.inputs))
        operands = read(equation.invars)
        if number not in inner_plans:
            return run_unchanged(equation, operands)
        rewritten_bodies = [
            functools.partial(evaluate, body, inner_plans[number][body_number])
            for body_number, body in enumerate(bodies(equation))
        ]
        return rebuild(equation, rewritten_bodies, subkey(key, number), operands)

    for number, equation in enumerate(jaxpr.eqns):
        with equation.ctx.manager:
            results = run(number, equation)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _inner_plans(plan: Plan) -> Mapping[int, Mapping[int, Plan]]:
    """The plans for nested programs, by the number of the equation and then by that of its body."""
    plans: dict[int, dict[int, dict[Path, Replacement]]] = defaultdict(lambda: defaultdict(dict))
    for path, replacement in plan.items():
        if len(path) > 1:
            equation_number, body_number = path[:2]
            plans[equation_number][body_number][path[2:]] = replacement
    return plans
