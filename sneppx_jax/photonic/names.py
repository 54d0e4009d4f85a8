"""The names of the arrays that a function is given, and what each name says about its array."""

import collections
import contextlib
import enum
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from sneppx_jax._core.trees import dotted, is_instance
from sneppx_jax.rewrite.scopes import module_bases
from sneppx_jax.rewrite.tracing import TracedCall

_FEATURE_NAME = re.compile(r"xs?\d*|inputs?|features|images?|tokens|batch", re.IGNORECASE)
_WEIGHT_NAME = re.compile(r"w[qkvo]?\d*|weights?|kernel|params|batch_stats", re.IGNORECASE)
_MODEL_NAME = re.compile(r"\w*(params|weights|variables)|state|theta", re.IGNORECASE)
"""Of the containers that a function closes over, only those with such names are searched. Others may hold anything."""


class Role(enum.IntEnum):
    """A computed value has the lowest role among its operands."""

    FEATURES = 0
    UNKNOWN = 1
    WEIGHTS = 2
    NEUTRAL = 3  # Positions and masks, which leave the role of other operands as it is.


class Given(NamedTuple):
    """An array among a function's arguments, in its module, or in what it closes over."""

    name: str
    role: Role


def given_arrays(call: TracedCall) -> dict[int, Given]:
    """Each array by its `id`.

    Its name is its path within the model or argument that holds it, so it does not matter how that is passed. The
    holder's own name comes first only where the path says too little: it is empty, a number, or another's too.
    """
    found: dict[int, tuple[str, str, Role]] = {}
    for holder, tree in [*call.arguments.items(), *_held_by("self", call.function, {})]:
        for array, path, role in _arrays(holder, tree):
            # Neither Linen's collection nor the integers within quantised weights are part of a layer's name.
            short_path = path.removeprefix("params.").removesuffix(".value.values")
            found.setdefault(id(array), (holder, short_path, role))

    counts = collections.Counter(path for _, path, _ in found.values())
    given = {}
    for array_id, (holder, path, role) in found.items():
        is_enough = path and not path[0].isdigit() and counts[path] == 1
        given[array_id] = Given(path if is_enough else f"{holder}.{path}".rstrip("."), role)
    return given


def look_up(given: Mapping[int, Given], constant: object) -> Given | None:
    """A program holds a NumPy array as a view of it."""
    return given.get(id(constant)) or given.get(id(getattr(constant, "base", None)))


def _holds_weights(node: object) -> bool:
    return isinstance(node, (*module_bases(), nnx.Variable))


def _held_by(name: str, function: PyTree, seen: dict[int, object]) -> Iterator[tuple[str, PyTree]]:
    """The pytrees that come with a function, each with a name: bound arguments, what it closes over, or itself."""
    if id(function) in seen:
        return
    seen[id(function)] = function  # While it is held, no other object can get its `id`.
    if isinstance(function, functools.partial):
        for number, argument in enumerate(function.args):
            yield from _held_by(f"args{number}", argument, seen)
        yield from function.keywords.items()
    elif hasattr(function, "__wrapped__"):  # As by `jax.vmap` or `equinox.filter_jit`.
        yield from _held_by(name, function.__wrapped__, seen)
    elif hasattr(function, "__self__"):
        yield from _held_by(name, function.__self__, seen)
    elif is_instance(function, "flax.linen", "Module"):
        if function.scope is not None:  # It has been bound to its variables.
            yield name, function.variables
    elif inspect.isfunction(function):
        for variable, value in _closed_over(function).items():
            yield from _held_by(variable, value, seen)
    else:
        yield name, function


def _closed_over(function: Callable[..., object]) -> dict[str, object]:
    """The arrays, models and helper functions that a function names."""
    named = {}
    with contextlib.suppress(ValueError):  # One of its variables has no value yet.
        variables = inspect.getclosurevars(function)
        named = {**variables.globals, **variables.nonlocals}

    def may_be_weights(name: str, value: object) -> bool:
        is_array = isinstance(value, jax.Array | np.ndarray)
        is_model = _holds_weights(value) or is_instance(value, "flax.linen", "Module")
        is_helper = callable(value) and getattr(value, "__module__", None) == function.__module__
        return is_array or is_model or is_helper or bool(_MODEL_NAME.fullmatch(name))

    return {name: value for name, value in named.items() if may_be_weights(name, value)}


def _arrays(holder: str, tree: PyTree) -> Iterator[tuple[object, str, Role]]:
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_holds_weights):
        names = [holder, *dotted(path).split(".")]
        if _holds_weights(node) or any(map(_WEIGHT_NAME.fullmatch, names)):
            role = Role.WEIGHTS
        elif any(map(_FEATURE_NAME.fullmatch, names)):
            role = Role.FEATURES
        else:
            role = Role.UNKNOWN
        for inner_path, leaf in jax.tree.leaves_with_path(node):
            if hasattr(leaf, "shape"):
                yield leaf, dotted(path + inner_path), role
