"""Keep a layer's backward pass from starting before its cotangent exists.

Outside a loop, XLA on a CPU runs each operation as soon as its inputs are ready, whatever barriers there are. What
`jax.checkpoint` computes again would then run during the forward pass, and be stored after all. A conditional waits for
all its operands, so the backward pass goes into one. `jax.custom_vjp` could put it there, but has no forward mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree

Result = TypeVar("Result")


def call_in_order(function: Callable[..., Result], *args: PyTree) -> Result:
    """`function(*args)`, whose results must be floats. It may close over traced values."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    results = _call(traced.jaxpr, len(traced.consts), *traced.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(jaxpr: core.Jaxpr, num_consts: int, *values: Array) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, values[:num_consts], *values[num_consts:])


def _of_some(function: Callable[..., Result], values: Sequence[Array], places: Sequence[int]) -> Callable[..., Result]:
    """`function(*values)`, as a function of the values at these places."""

    def partial(*chosen: Array) -> Result:
        changed = dict(zip(places, chosen, strict=True))
        return function(*(changed.get(place, value) for place, value in enumerate(values)))

    return partial


_call = jax.custom_jvp(_evaluate, nondiff_argnums=(0, 1))


@functools.partial(_call.defjvp, symbolic_zeros=True)
def _call_jvp(
    jaxpr: core.Jaxpr, num_consts: int, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    varying = [place for place, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    function = _of_some(functools.partial(_evaluate, jaxpr, num_consts), primals, varying)
    results, derivative = jax.linearize(function, *(primals[place] for place in varying))
    operands = derivative, [tangents[place] for place in varying]  # The derivative is a pytree of its residuals.
    program = jax.make_jaxpr(lambda derivative, changes: derivative(*changes))(*operands)
    return results, _derivative.bind(*jax.tree.leaves(operands), program=program)


def _run(*values: Array, program: core.ClosedJaxpr) -> list[Array]:
    return core.jaxpr_as_fun(program)(*values)


def _jvp(values: Sequence[Array], tangents: Sequence[Array], *, program: core.ClosedJaxpr) -> PyTree:
    return jax.jvp(core.jaxpr_as_fun(program), list(values), [ad.instantiate_zeros(x) for x in tangents])


def _batch(values: Sequence[Array], axes: Sequence[int | None], *, program: core.ClosedJaxpr) -> PyTree:
    results = jax.vmap(core.jaxpr_as_fun(program), tuple(axes))(*values)
    return results, [0] * len(results)


def _transpose(cotangents: Sequence[Array], *values: PyTree, program: core.ClosedJaxpr) -> list[Array | None]:
    linear = [place for place, value in enumerate(values) if ad.is_undefined_primal(value)]
    avals = [values[place].aval for place in linear]
    backward = jax.linear_transpose(_of_some(core.jaxpr_as_fun(program), values, linear), *avals)

    def never_taken(_: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(map(ad.zeros_like_aval, avals))

    always = lax.optimization_barrier(jnp.bool_(True))  # XLA would inline the branch of a known condition.
    gradients = lax.cond(always, backward, never_taken, [ad.instantiate_zeros(x) for x in cotangents])
    by_place = dict(zip(linear, gradients, strict=True))
    return [by_place.get(place) for place in range(len(values))]


_derivative = core.Primitive("ordered_derivative")
"""It runs a `program` that is linear in some operands. Only its transpose differs from the program's own."""

_derivative.multiple_results = True
_derivative.def_impl(_run)
_derivative.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_derivative, mlir.lower_fun(_run))
ad.primitive_jvps[_derivative] = _jvp
ad.primitive_transposes[_derivative] = _transpose
batching.primitive_batchers[_derivative] = _batch
