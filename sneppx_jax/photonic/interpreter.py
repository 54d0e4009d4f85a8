"""Evaluate a jaxpr with its chosen products on the chip."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from sneppx_jax._jaxprs import interpret, unchanged
from sneppx_jax.photonic import emulation
from sneppx_jax.photonic.emulation import Chip, straight_through
from sneppx_jax.photonic.products import AS_MATRICES
from sneppx_jax.photonic.survey import Place, bodies


def evaluate(body: Any, place: Place, chip: Chip, *args: Any) -> list[Any]:
    """Run an open or closed jaxpr. Each equation gets noise of its own."""

    def apply(number: int, equation: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
        if not place.offloads(equation):
            return unchanged(equation, *operands)
        rule = _RULES.get(equation.primitive.name, _call)
        return rule(equation, place.inside(equation), chip.fold_in(number), *operands)

    return interpret(getattr(body, "jaxpr", body), getattr(body, "consts", ()), args, apply)


def _product(equation: core.JaxprEqn, _: Place, chip: Chip, lhs: Any, rhs: Any) -> list[Array]:
    dtype = equation.outvars[0].aval.dtype  # type: ignore[attr-defined]

    def multiply(x: Array, w: Array, transposed: bool) -> Array:
        one = functools.partial(emulation.linear, backend=None, transposed=transposed)
        x = x.astype(dtype) if dtype.itemsize > x.dtype.itemsize else x
        if len(x) == 1:
            return one(x[0], w[0], chip)[None]
        return jax.vmap(lambda i, x, w: one(x, w, chip.fold_in(i)))(jnp.arange(len(x)), x, w)

    y = AS_MATRICES[equation.primitive.name](multiply, jnp.asarray(lhs), jnp.asarray(rhs), **equation.params)
    return [y.astype(dtype)]


def _call(equation: core.JaxprEqn, place: Place, chip: Chip, *operands: Any) -> list[Any]:
    (body,) = bodies(equation)
    return evaluate(body, place, chip, *operands)


def _remat(equation: core.JaxprEqn, place: Place, chip: Chip, *operands: Any) -> list[Any]:
    options = {"policy": equation.params["policy"], "prevent_cse": bool(equation.params["prevent_cse"])}
    return jax.checkpoint(functools.partial(_call, equation, place), **options)(chip, *operands)


def _custom_derivative(equation: core.JaxprEqn, place: Place, chip: Chip, *operands: Any) -> list[Any]:
    """The value comes from the chip, and the derivative from the function's own, digital rule."""
    results = _call(equation, place, *lax.stop_gradient((chip, *operands)))
    return straight_through(results, list(unchanged(equation, *operands)))


def _cond(equation: core.JaxprEqn, place: Place, chip: Chip, index: Any, *operands: Any) -> list[Any]:
    branches = [functools.partial(evaluate, body, place, chip) for body in equation.params["branches"]]
    return lax.switch(index, branches, *operands)


def _scan(equation: core.JaxprEqn, place: Place, chip: Chip, *operands: Any) -> list[Any]:
    params = equation.params
    if "ft_in" in params:  # JAX 0.11 and later
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]

    def step(carry: list[Any], item: tuple[Array, Sequence[Any]]) -> tuple[list[Any], list[Any]]:
        results = evaluate(params["jaxpr"], place, chip.fold_in(item[0]), *operands[:fixed], *carry, *item[1])
        return results[:carried], results[carried:]

    items = jnp.arange(params["length"]), operands[fixed + carried :]
    initial = list(operands[fixed : fixed + carried])
    carry, stacked = lax.scan(step, initial, items, reverse=params["reverse"], unroll=params["unroll"])
    return carry + stacked


def _while(equation: core.JaxprEqn, place: Place, chip: Chip, *operands: Any) -> list[Any]:
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(state: tuple[Array, list[Any]]) -> Any:
        return evaluate(params["cond_jaxpr"], place, chip.fold_in(2 * state[0]), *operands[:middle], *state[1])[0]

    def step(state: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        turn, carry = state
        moved = evaluate(params["body_jaxpr"], place, chip.fold_in(2 * turn + 1), *operands[middle:end], *carry)
        if (going := test(state)).ndim:  # Under `vmap`, examples stop one by one.
            moved = [
                jnp.where(jnp.expand_dims(going, range(going.ndim, new.ndim)), new, old)
                for new, old in zip(moved, carry, strict=True)
            ]
        return turn + 1, moved

    return lax.while_loop(lambda state: jnp.any(test(state)), step, (jnp.int32(0), list(operands[end:])))[1]


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(AS_MATRICES, _product),
    "remat2": _remat,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
