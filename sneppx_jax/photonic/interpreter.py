"""Evaluate a jaxpr with its chosen products on the chip."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from sneppx_jax._jaxprs import interpret, unchanged
from sneppx_jax._numerics import straight_through
from sneppx_jax.photonic import emulation, origins, products
from sneppx_jax.photonic.emulation import Chip
from sneppx_jax.photonic.origins import LEFT, Origin, Role
from sneppx_jax.photonic.survey import Place, bodies


class Site(NamedTuple):
    """Where a jaxpr or an equation lies, and where its operands come from."""

    place: Place
    operands: Sequence[Origin]
    roles: Mapping[int, Role]  # Of the arrays that a jaxpr may hold as constants.

    def given(self, *operands: Origin) -> "Site":
        return self._replace(operands=operands)

    def in_loop(self, carry: slice) -> "Site":
        """What a loop carries may come from any of its operands."""
        operands = list(self.operands)
        operands[carry] = [Origin(origins.common_role(operands))] * len(operands[carry])
        return self.given(*operands)


def evaluate(body: Any, site: Site, chip: Chip, *args: Any) -> list[Any]:
    """Run an open or closed jaxpr. Each equation gets noise of its own."""
    sources, _ = origins.follow(body, site.operands, site.roles)

    def apply(number: int, equation: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
        if not site.place.offloads(equation):
            return unchanged(equation, *operands)
        rule = _RULES.get(equation.primitive.name, _call)
        inner = Site(site.place.inside(equation), sources[number], site.roles)
        return rule(equation, inner, chip.fold_in(number), *operands)

    return interpret(getattr(body, "jaxpr", body), getattr(body, "consts", ()), args, apply)


def _on_chip(equation: core.JaxprEqn, chip: Chip, mixing: bool = False) -> products.Multiply:
    """Multiplies batches of matrices, each pair with noise of its own."""
    dtype = _dtype(equation)

    def multiply(x: Array, w: Array, transposed: bool) -> Array:
        one = emulation.mix if mixing else functools.partial(emulation.linear, backend=None, transposed=transposed)
        x = x.astype(dtype) if dtype.itemsize > x.dtype.itemsize else x
        if len(x) == 1:
            return one(x[0], w[0], chip)[None]
        return jax.vmap(lambda i, x, w: one(x, w, chip.fold_in(i)))(jnp.arange(len(x)), x, w)

    return multiply


def _dtype(equation: core.JaxprEqn) -> jnp.dtype:
    return equation.outvars[0].aval.dtype  # type: ignore[attr-defined]


def _convolution(equation: core.JaxprEqn, _: Site, chip: Chip, lhs: Any, rhs: Any) -> list[Array]:
    y = products.conv_general_dilated(_on_chip(equation, chip), jnp.asarray(lhs), jnp.asarray(rhs), **equation.params)
    return [y.astype(_dtype(equation))]


def _dot(equation: core.JaxprEqn, site: Site, chip: Chip, lhs: Any, rhs: Any) -> list[Array]:
    operands = jnp.asarray(lhs), jnp.asarray(rhs)
    shares = origins.shares_side(equation, site.operands)
    first = LEFT if shares is None else shares
    if origins.features_side(equation, site.operands) != first:
        chip = chip.with_ranges_swapped()
    depends_on_ranges = any(effect is not None for effect in (chip.dac_bits, chip.adc_bits, chip.key))
    if shares is not None and depends_on_ranges and chip.weight_range is None:
        width = _last_free_size(equation, 1 - shares)  # Any other free axis may count examples.
        multiply = products.in_column_groups(_on_chip(equation, chip, mixing=True), width)
    else:
        multiply = _on_chip(equation, chip)
    dot_general = products.dot_general if first == LEFT else products.swapped_dot_general
    return [dot_general(multiply, *operands, **equation.params).astype(_dtype(equation))]


def _last_free_size(equation: core.JaxprEqn, side: int) -> int:
    inner, batch = (axes[side] for axes in equation.params["dimension_numbers"])
    shape = equation.invars[side].aval.shape  # type: ignore[attr-defined]
    free = [size for axis, size in enumerate(shape) if axis not in (*inner, *batch)]
    return free[-1] if free else 1


def _call(equation: core.JaxprEqn, site: Site, chip: Chip, *operands: Any) -> list[Any]:
    (body,) = bodies(equation)
    return evaluate(body, site, chip, *operands)


def _remat(equation: core.JaxprEqn, site: Site, chip: Chip, *operands: Any) -> list[Any]:
    options = {"policy": equation.params["policy"], "prevent_cse": bool(equation.params["prevent_cse"])}
    return jax.checkpoint(functools.partial(_call, equation, site), **options)(chip, *operands)


def _custom_derivative(equation: core.JaxprEqn, site: Site, chip: Chip, *operands: Any) -> list[Any]:
    """The value comes from the chip, and the derivative from the function's own, digital rule."""
    results = _call(equation, site, *lax.stop_gradient((chip, *operands)))
    return straight_through(results, list(unchanged(equation, *operands)))


def _cond(equation: core.JaxprEqn, site: Site, chip: Chip, index: Any, *operands: Any) -> list[Any]:
    site = site.given(*site.operands[1:])
    branches = [functools.partial(evaluate, body, site, chip) for body in equation.params["branches"]]
    return lax.switch(index, branches, *operands)


def _scan(equation: core.JaxprEqn, site: Site, chip: Chip, *operands: Any) -> list[Any]:
    params = equation.params
    if "ft_in" in params:  # JAX 0.11 and later
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    site = site.in_loop(slice(fixed, fixed + carried))

    def step(carry: list[Any], item: tuple[Array, Sequence[Any]]) -> tuple[list[Any], list[Any]]:
        results = evaluate(params["jaxpr"], site, chip.fold_in(item[0]), *operands[:fixed], *carry, *item[1])
        return results[:carried], results[carried:]

    items = jnp.arange(params["length"]), operands[fixed + carried :]
    initial = list(operands[fixed : fixed + carried])
    carry, stacked = lax.scan(step, initial, items, reverse=params["reverse"], unroll=params["unroll"])
    return carry + stacked


def _while(equation: core.JaxprEqn, site: Site, chip: Chip, *operands: Any) -> list[Any]:
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    sources = site.in_loop(slice(end, None)).operands
    test_site = site.given(*sources[:middle], *sources[end:])
    step_site = site.given(*sources[middle:])

    def test(state: tuple[Array, list[Any]]) -> Any:
        return evaluate(params["cond_jaxpr"], test_site, chip.fold_in(2 * state[0]), *operands[:middle], *state[1])[0]

    def step(state: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        turn, carry = state
        moved = evaluate(params["body_jaxpr"], step_site, chip.fold_in(2 * turn + 1), *operands[middle:end], *carry)
        if (going := test(state)).ndim:  # Under `vmap`, examples stop one by one.
            moved = [
                jnp.where(jnp.expand_dims(going, range(going.ndim, new.ndim)), new, old)
                for new, old in zip(moved, carry, strict=True)
            ]
        return turn + 1, moved

    return lax.while_loop(lambda state: jnp.any(test(state)), step, (jnp.int32(0), list(operands[end:])))[1]


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "remat2": _remat,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
