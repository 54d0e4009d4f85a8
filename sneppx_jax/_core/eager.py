"""Make an eager call cost one dispatch, and not one for each check and each operation inside."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
Result = TypeVar("Result")


def one_call(*static: str) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """`jax.jit` with these static arguments. Inside another `jit` it is inlined, and adds no call to the program.

    JAX's own error for an argument that it cannot take names the function, which is often private, and asks for
    `static_argnums`, which our caller cannot give. Ours names the argument.
    """

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        compiled = jax.jit(function, static_argnames=static, inline=True)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            try:
                return compiled(*args, **kwargs)
            except (TypeError, ValueError) as error:
                if str(error).startswith(("Error interpreting argument", "Non-hashable static arguments")):
                    _check_arguments(inspect.signature(function).bind(*args, **kwargs).arguments, static)
                raise

        return call

    return decorate


def _check_arguments(arguments: Mapping[str, object], static: Collection[str]) -> None:
    for name, value in arguments.items():
        if name in static:
            _check_static(name, value)
        else:
            for leaf in jax.tree.leaves(value):
                _check_traceable(name, leaf)


def _check_static(name: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        given = "an array" if hasattr(value, "dtype") else f"a {type(value).__name__}"
        raise TypeError(f"{name} is compiled in, so it must be a constant Python value; got {given}") from None


def _check_traceable(name: str, leaf: object) -> None:
    try:
        jax.typeof(leaf)
    except TypeError:
        given = f"dtype {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"a {type(leaf).__name__}"
        raise TypeError(f"{name} must hold numbers, in JAX or NumPy arrays; got {given}") from None
