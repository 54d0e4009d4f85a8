"""Argument checks shared by the public functions and configs. Each error names its argument."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

State = TypeVar("State")
Ids = TypeVar("Ids")


def known(**values: Any) -> dict[str, Any]:
    """The scalar arguments whose values can be checked now, as Python numbers: all but the traced ones."""
    for name, value in values.items():
        if getattr(value, "ndim", 0) != 0:
            raise ValueError(f"{name} must be a scalar, got shape {value.shape}; sweep it with jax.vmap")
    return {
        name: value.item() if hasattr(value, "item") else value
        for name, value in values.items()
        if not isinstance(value, jax.core.Tracer)
    }


def check_int(minimum: int, **values: object) -> None:
    """Require each value to be an integer of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if int(value) < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_range(low: float, high: float = math.inf, *, open_low: bool = False, **values: object) -> None:
    """Require each value to be a number in [low, high), or in (low, high) with `open_low`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not low <= float(value) < high or (open_low and value == low):
            raise ValueError(f"{name} must be in {'(' if open_low else '['}{low}, {high}), got {value}")


def check_choice(choices: Collection[object], **values: object) -> None:
    """Require each value to be one of `choices`."""
    for name, value in values.items():
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_kind(name: str, x: Any, kind: Any) -> None:
    if not hasattr(x, "dtype") or not jnp.issubdtype(x.dtype, kind):
        given = f"dtype {x.dtype}" if hasattr(x, "dtype") else f"a {type(x).__name__}"
        wanted = {"inexact": "floating or complex", "number": "numeric"}.get(kind.__name__, kind.__name__)
        raise TypeError(f"{name} must be an array of {wanted} dtype, got {given}")


def check_array(name: str, x: Any, axes: str, kind: Any = jnp.floating, **sizes: int) -> tuple[int, ...]:
    """Require an array with these named axes, some of known sizes, and this kind of dtype. Returns its shape.

    A first axis called `*batch` stands for any number of them.
    """
    check_kind(name, x, kind)
    names = axes.replace("*batch", "batch " * (x.ndim - axes.count(" "))).split()
    if x.ndim != len(names) or any(sizes.get(axis, n) != n for axis, n in zip(names, x.shape, strict=True)):
        wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in names)
        raise ValueError(f"{name} must have shape [{wanted}], got {x.shape}")
    return x.shape


def check_broadcast(name: str, x: Any, shape: tuple[int, ...], kind: Any) -> Array:
    """Require an array that broadcasts to `shape`. Returns it with leading axes of size 1 up to that rank."""
    check_kind(name, x, kind)
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to {shape}, got shape {x.shape}")
    return jnp.expand_dims(x, range(len(shape) - x.ndim))


def check_int32(name: str, x: Ids) -> Ids:
    """Refuse NumPy integers that JAX would silently wrap to 32 bits."""
    for ids in jax.tree.leaves(x):
        if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
            narrow = jax.dtypes.canonicalize_dtype(ids.dtype)
            if (wrapped := ids != ids.astype(narrow)).any():
                raise ValueError(f"{name} has {ids[wrapped][0]}, which {narrow} cannot hold")
    return x


def check_same_dtype(**arrays: Array) -> None:
    """Require every array to have the first one's dtype."""
    (first, reference), *others = arrays.items()
    for name, x in others:
        if x.dtype != reference.dtype:
            raise TypeError(f"{name} must have the dtype of {first}, {reference.dtype}; got {x.dtype}")


def check_state(state: State | None, initial: State) -> State:
    """Require a state with the structure and shapes of the `initial` one, which None stands for."""
    if state is None:
        return initial
    given, wanted = (jax.tree.map(jnp.shape, tree) for tree in (state, initial))
    if given != wanted:
        raise ValueError(f"state must come from this model and batch size, with shapes {wanted}; got {given}")
    return state
