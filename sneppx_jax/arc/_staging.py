"""Compile a loop around a user's function once, however often the function or the arrays it closes over change.

`jax.jit` would key the loop on the function object. It would compile again for each new lambda and, worse, attack
old weights when a name that the function reads has been rebound. So the function is traced on every call, and the
key is what it computes.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import flax.errors
import jax
import numpy as np
from jax import Array
from jax.extend import core

from sneppx_jax.arc._rerouting import evaluate


@dataclass(frozen=True)
class _Program:
    signature: Hashable
    results: Any
    jaxpr: Any = field(compare=False)

    def __call__(self, constants: list[Array], *args: Array) -> Any:
        return jax.tree.unflatten(self.results, evaluate(self.jaxpr, constants, *args))


@contextlib.contextmanager
def refusing_training_mode() -> Iterator[None]:
    """Explain Flax's error for a model that changes when it is called."""
    try:
        yield
    except flax.errors.TraceContextError:
        raise ValueError(
            "the function changes an NNX model, as batch norm and dropout do in training: call model.eval() first"
        ) from None


@refusing_training_mode()
def stage(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`function` on arrays like `args`, as a pytree whose leaves are what it closes over. Do not differentiate it."""
    traced, results = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    program = _Program(_of_jaxpr(traced.jaxpr), jax.tree.structure(results), traced.jaxpr)
    constants = [jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in traced.consts]
    return jax.tree_util.Partial(program, constants)


def _of_jaxpr(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def of_atom(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def of_equation(equation: Any) -> Hashable:
        params = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):  # Their rules are new on every trace.
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = tuple(map(of_atom, [*equation.invars, *equation.outvars]))
        return equation.primitive, atoms, tuple(params), _of_parameter(tuple(params.values()))

    inputs = tuple(map(of_atom, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(of_equation, jaxpr.eqns)), tuple(map(of_atom, jaxpr.outvars))


def _of_parameter(value: Any) -> Hashable:
    """A nested program that holds constants of its own is equal only to itself."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr) and not getattr(value, "consts", None):
        return _of_jaxpr(getattr(value, "jaxpr", value))
    return tuple(map(_of_parameter, value)) if type(value) is tuple else value
