"""A key that is equal for two traces of a function just when they compute the same, so that one compilation serves."""

from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from sneppx_jax.rewrite.custom_rules import varying
from sneppx_jax.rewrite.programs import CUSTOM_DERIVATIVES, Atom, Program, operand_types

OfParams = Callable[[core.JaxprEqn], Hashable]


def of_structure(equation: core.JaxprEqn, of_params: OfParams | None = None) -> Hashable:
    """An equation's parameters, without the rules of a custom derivative, which are new objects on every trace."""
    params = equation.params
    if equation.primitive.name in CUSTOM_DERIVATIVES:
        params = {"call_jaxpr": params["call_jaxpr"]}
    return tuple(params), _of_parameter(tuple(params.values()), of_params or of_structure)


def of_value(equation: core.JaxprEqn) -> Hashable:
    """Likewise, but without looking into a jitted function, whose trace JAX keeps."""
    return tuple(equation.params.items()) if equation.primitive.name == "jit" else of_structure(equation, of_value)


def of_value_and_derivative(equation: core.JaxprEqn) -> Hashable:
    """Likewise, with what the rule of a custom derivative computes."""
    if equation.primitive.name in CUSTOM_DERIVATIVES:
        return of_value(equation), _of_rule(equation)
    return of_value(equation) if equation.primitive.name == "jit" else of_structure(equation, of_value_and_derivative)


def fingerprint(jaxpr: core.Jaxpr, of_params: OfParams = of_structure, with_literals: bool = True) -> Hashable:
    """A value that is equal for jaxprs which differ only in the identity of their variables."""
    variable_numbers: dict[core.Var, int] = {}

    def of_atom(atom: Atom) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes() if with_literals else None
        return atom.aval, variable_numbers.setdefault(atom, len(variable_numbers))

    def of_atoms(atoms: Sequence[Atom]) -> Hashable:
        return tuple(map(of_atom, atoms))

    def of_equation(equation: core.JaxprEqn) -> Hashable:
        atoms = of_atoms([*equation.invars, *equation.outvars])
        return equation.primitive, equation.ctx, atoms, of_params(equation)

    inputs = of_atoms([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(map(of_equation, jaxpr.eqns))
    outputs = of_atoms(jaxpr.outvars)
    return inputs, equations, outputs


def _of_parameter(value: Hashable, of_params: OfParams) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        program = Program.of(value)
        # A nested program that holds constants of its own is equal only to itself.
        return value if program.constants else fingerprint(program.jaxpr, of_params)
    if type(value) is tuple:
        return tuple(_of_parameter(item, of_params) for item in value)
    return value


def _of_rule(equation: core.JaxprEqn) -> Hashable:
    types = operand_types(equation)
    first = equation.params["num_consts"]
    places = [place for place in range(first, len(types)) if jnp.issubdtype(types[place].dtype, jnp.inexact)]

    def pulled_back(*operands: Array) -> Sequence[Array]:
        def floats(*varied: Array) -> list[Array]:
            results = varying(equation, operands, places)(*varied)
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        results, pullback = jax.vjp(floats, *(operands[place] for place in places))
        return pullback(results)

    try:
        rule = jax.make_jaxpr(pulled_back)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types))
        constants = tuple(np.asarray(x).tobytes() for x in rule.consts)
    except Exception:  # The rule is the user's code. One that cannot be read is equal to no other.
        return object()
    return fingerprint(rule.jaxpr, of_value), constants
