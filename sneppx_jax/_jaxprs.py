"""Run a traced program with some of its equations replaced."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core


def interpret(
    jaxpr: Any, constants: Sequence[Any], args: Sequence[Any], apply: Callable[..., Sequence[Any]]
) -> list[Any]:
    """`jax.core.eval_jaxpr`, where `apply(number, equation, *operands)` gives each equation's results."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *args), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for number, equation in enumerate(jaxpr.eqns):
        with equation.ctx.manager:
            values.update(zip(equation.outvars, apply(number, equation, *read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def unchanged(equation: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
