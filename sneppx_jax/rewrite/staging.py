"""Compile a loop around a user's function once, however often the function or the arrays it closes over change.

`jax.jit` would key the loop on the function object. It would compile again for each new lambda and, worse, use old
weights when a name that the function reads has been rebound. So the function is traced on every call, and the key is
a fingerprint of what it computes.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import flax.errors
import jax
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from sneppx_jax.rewrite.evaluation import evaluate
from sneppx_jax.rewrite.programs import CUSTOM_DERIVATIVES, Atom, Program
from sneppx_jax.rewrite.tuned import plan_tuned_kernels


@dataclass(frozen=True)
class _StagedFunction:
    """A traced function without its constants. Two that compute the same are equal."""

    fingerprint: Hashable
    result_structure: jax.tree_util.PyTreeDef
    jaxpr: core.Jaxpr = field(compare=False)

    def __call__(self, constants: list[Array], *args: Array) -> PyTree:
        program = Program(self.jaxpr, constants)
        results = evaluate(program, plan_tuned_kernels(program), None, *args)
        return jax.tree.unflatten(self.result_structure, results)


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
def stage(function: Callable[..., PyTree], *args: Array | jax.ShapeDtypeStruct) -> Callable[..., PyTree]:
    """`function` for arrays like `args`, on our tuned kernels, as a pytree that can be passed to a jitted function.

    Its leaves are the arrays that `function` closes over. No gradient reaches them.
    """
    # JAX caches traces by the function object, so it gets a new one.
    traced, result_shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    staged = _StagedFunction(_fingerprint(traced.jaxpr), jax.tree.structure(result_shapes), traced.jaxpr)
    constants = [jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in traced.consts]
    return jax.tree_util.Partial(staged, constants)


def _fingerprint(jaxpr: core.Jaxpr) -> Hashable:
    """A value that is equal for jaxprs which differ only in the identity of their variables."""
    variable_numbers: dict[core.Var, int] = {}

    def of_atom(atom: Atom) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, variable_numbers.setdefault(atom, len(variable_numbers))

    def of_atoms(atoms: Sequence[Atom]) -> Hashable:
        return tuple(map(of_atom, atoms))

    def of_equation(equation: core.JaxprEqn) -> Hashable:
        params = equation.params
        if equation.primitive.name in CUSTOM_DERIVATIVES:  # Their rules are new objects on every trace.
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = of_atoms([*equation.invars, *equation.outvars])
        param_names = tuple(params)
        param_values = _parameter_fingerprint(tuple(params.values()))
        return equation.primitive, atoms, param_names, param_values

    inputs = of_atoms([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(map(of_equation, jaxpr.eqns))
    outputs = of_atoms(jaxpr.outvars)
    return inputs, equations, outputs


def _parameter_fingerprint(value: Hashable) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        program = Program.of(value)
        # A nested program that holds constants of its own is equal only to itself.
        return value if program.constants else _fingerprint(program.jaxpr)
    if type(value) is tuple:
        return tuple(map(_parameter_fingerprint, value))
    return value
