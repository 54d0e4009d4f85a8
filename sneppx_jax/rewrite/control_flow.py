"""Build a call, loop, branch or `shard_map` again, around bodies that have been rewritten."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Format, Layout
from jax.extend import core

from sneppx_jax._core.numerics import subkey
from sneppx_jax._core.trees import differentiable
from sneppx_jax.rewrite.programs import (
    CUSTOM_DERIVATIVES,
    Program,
    array_type,
    is_call,
    is_plain_call,
    run_unchanged,
    split_scan_operands,
    split_while_operands,
)
from sneppx_kernels.runtime.rounding import straight_through

T = TypeVar("T")

Key = Array | None

Body = Callable[..., list[Array]]
"""`body(key, *args)` runs a rewritten body. The bodies of an equation come in the order of `programs.bodies`."""

Rule = Callable[[core.JaxprEqn, Sequence[Body], Key, Sequence[Array]], list[Array]]


def can_rebuild(equation: core.JaxprEqn) -> bool:
    """Whether the equations inside this one can be replaced."""
    if equation.params.get("branches_platforms"):  # A branch for another platform may not compile for this one.
        return False
    return equation.primitive.name in _RULES or is_call(equation)


def invariant_operands(equation: core.JaxprEqn, operands: Sequence[T]) -> list[list[T | None]]:
    """For each body, the operand that each of its arguments always equals, or None where there is none."""
    match equation.primitive.name:
        case "cond":
            return [list(operands[1:])] * len(equation.params["branches"])
        case "scan":
            constants, _, _ = split_scan_operands(equation, operands)
            return [[*constants, *[None] * (len(operands) - len(constants))]]
        case "while":
            condition_constants, body_constants, initial = split_while_operands(equation, operands)
            return [[*constants, *[None] * len(initial)] for constants in (body_constants, condition_constants)]
        case "shard_map":
            return [[None] * len(operands)]
    return [list(operands)]


def rebuild(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    """The equation's results, with these bodies for its own. Each iteration of a loop gets a key of its own.

    A scan may be given more operands than its equation has. It scans over those too.
    """
    if not can_rebuild(equation):
        raise ValueError(f"the equations inside {equation.primitive.name} cannot be replaced")
    rule = _RULES.get(equation.primitive.name, _inline)
    return rule(equation, bodies, key, operands)


def _inline(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    (body,) = bodies
    return body(key, *operands)


def _jit(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    """A jitted function keeps the shardings and layouts of its arguments and results."""
    if is_plain_call(equation):
        return _inline(equation, bodies, key, operands)
    (body,) = bodies
    params = equation.params
    arguments = tuple(map(_placement, params["in_shardings"], params["in_layouts"]))
    results = list(map(_placement, params["out_shardings"], params["out_layouts"]))
    return jax.jit(functools.partial(body, key), in_shardings=arguments, out_shardings=results)(*operands)


def _placement(sharding: object, layout: Layout | None) -> jax.sharding.Sharding | Format | None:
    if not isinstance(sharding, jax.sharding.Sharding):
        return None
    return sharding if layout is None else Format(layout, sharding)


def _remat(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    (body,) = bodies
    prevent_cse = bool(equation.params["prevent_cse"])
    if prevent_cse and equation.params["differentiated"]:
        # This is the recomputation in a backward pass. Without a barrier, XLA would merge it with the forward pass.
        operands = lax.optimization_barrier(list(operands))
    return jax.checkpoint(body, policy=equation.params["policy"], prevent_cse=prevent_cse)(key, *operands)


def _custom_derivative(
    equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]
) -> list[Array]:
    """The value comes from the rewritten body, and the derivative by the operands from the function's own rule.

    What the replacements close over, such as the ranges of a chip, gets its derivative through the rewritten body.
    """
    (body,) = bodies
    rewritten = body(key, *lax.stop_gradient(list(operands)))
    original = run_unchanged(equation, operands)
    both = [x + y if differentiable(x) else x for x, y in zip(original, rewritten, strict=True)]
    return straight_through(rewritten, both)


def _cond(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    index, *args = operands
    branches = [functools.partial(body, key) for body in bodies]
    return lax.switch(index, branches, *args)


def _scan(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    (body,) = bodies
    params = equation.params
    constants, initial, scanned = split_scan_operands(equation, operands)

    def step(carry: list[Array], item: tuple[Array, list[Array]]) -> tuple[list[Array], list[Array]]:
        iteration, slices = item
        results = body(subkey(key, iteration), *constants, *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    iterations = jnp.arange(params["length"])
    items = iterations, scanned
    final, stacked = lax.scan(step, initial, items, reverse=params["reverse"], unroll=params["unroll"])
    return final + stacked


def _while(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    body, condition = bodies
    condition_constants, body_constants, initial = split_while_operands(equation, operands)
    (flag,) = Program.of(equation.params["cond_jaxpr"]).jaxpr.outvars
    is_batched = array_type(flag).ndim > 0

    def is_running(iteration: Array, carry: list[Array]) -> Array:
        """One flag, or under `vmap` one for each example."""
        (running,) = condition(subkey(key, 2 * iteration), *condition_constants, *carry)
        return running

    def any_is_running(state: tuple[Array, list[Array]]) -> Array:
        return jnp.any(is_running(*state))

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        iteration, carry = state
        advanced = body(subkey(key, 2 * iteration + 1), *body_constants, *carry)
        if is_batched:
            running = is_running(iteration, carry)
            advanced = [_where_running(running, new, old) for new, old in zip(advanced, carry, strict=True)]
        return iteration + 1, advanced

    _, final = lax.while_loop(any_is_running, step, (jnp.int32(0), initial))
    return final


def _where_running(running: Array, new: Array, old: Array) -> Array:
    """An example that has left the loop keeps its carry."""
    trailing_axes = range(running.ndim, new.ndim)
    return jnp.where(jnp.expand_dims(running, trailing_axes), new, old)


def _shard_map(equation: core.JaxprEqn, bodies: Sequence[Body], key: Key, operands: Sequence[Array]) -> list[Array]:
    """Every device gets the same key."""
    (body,) = bodies
    params = equation.params
    on_shards = jax.shard_map(
        functools.partial(body, key),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return on_shards(*operands)


_RULES: dict[str, Rule] = {
    "jit": _jit,
    "remat2": _remat,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "shard_map": _shard_map,
    **dict.fromkeys(CUSTOM_DERIVATIVES, _custom_derivative),
}
