"""Build a function with a custom derivative again, with its body and its rules both rewritten.

The rules are the function's own, so a derivative that differs from that of the body stays as it is.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend import core
from jaxtyping import PyTree

from sneppx_jax.rewrite.programs import run_unchanged

Body = Callable[..., list[Array]]


class Rewrite(Protocol):
    def __call__(self, function: Callable[[], PyTree], linear_only: bool) -> PyTree:
        """`function()`, rewritten. With `linear_only`, what is linear in a value can still be transposed."""


def rebuild(equation: core.JaxprEqn, body: Body, rewrite: Rewrite, operands: Sequence[Array]) -> list[Array]:
    build = _with_jvp if equation.primitive.name == "custom_jvp_call" else _with_vjp
    return build(equation, body, rewrite)(*operands)


def varying(equation: core.JaxprEqn, operands: Sequence[Array], places: Sequence[int]) -> Body:
    """The equation's results, as a function of the operands in these places."""

    def function(*values: Array) -> list[Array]:
        varied = dict(zip(places, values, strict=True))
        return run_unchanged(equation, [varied.get(place, x) for place, x in enumerate(operands)])

    return function


def _with_jvp(equation: core.JaxprEqn, body: Body, rewrite: Rewrite) -> Body:
    def rule(operands: Sequence[Array], tangents: Sequence[Array | SymbolicZero]) -> PyTree:
        places = [place for place, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
        function = varying(equation, operands, places)
        varied = [operands[place] for place in places]
        nonzero = [tangents[place] for place in places]
        return rewrite(lambda: jax.jvp(function, varied, nonzero), linear_only=True)

    function = jax.custom_jvp(lambda *operands: body(*operands))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(equation: core.JaxprEqn, body: Body, rewrite: Rewrite) -> Body:
    def forward(*primals: CustomVJPPrimal) -> tuple[list[Array], PyTree]:
        operands = [x.value for x in primals]
        varied = {place: x.value for place, x in enumerate(primals) if x.perturbed}

        def function(varied: dict[int, Array]) -> list[Array]:
            return varying(equation, operands, list(varied))(*varied.values())

        return rewrite(lambda: jax.vjp(function, varied), linear_only=False)

    def backward(pullback: Callable[..., PyTree], cotangents: Sequence[Array | SymbolicZero]) -> PyTree:
        dense = [_instantiated(x) for x in cotangents]
        (gradients,) = rewrite(lambda: pullback(dense), linear_only=True)
        return tuple(gradients.get(place) for place in range(len(equation.invars)))

    function = jax.custom_vjp(lambda *operands: body(*operands))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _instantiated(cotangent: Array | SymbolicZero) -> Array:
    return jax.interpreters.ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
