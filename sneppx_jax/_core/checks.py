"""Argument checks shared by the public functions and configs. Each error names its argument."""

from typing import Any, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax._core.value_checks import check_choice, check_int, check_range, check_share  # noqa: F401

State = TypeVar("State")
Ids = TypeVar("Ids")


class _Shaped(Protocol):
    """An array, or whatever describes one, such as a value of a graph."""

    shape: tuple[int, ...]
    dtype: np.dtype


def known(**values: Any) -> dict[str, Any]:
    """The scalar arguments that are not traced, as Python numbers. Only their values can be checked."""
    concrete = {}
    for name, value in values.items():
        if getattr(value, "ndim", 0) != 0:
            raise ValueError(f"{name} must be a scalar, got shape {value.shape}; sweep it with jax.vmap")
        if not isinstance(value, jax.core.Tracer):
            concrete[name] = value.item() if hasattr(value, "item") else value
    return concrete


def check_kind(name: str, x: object, kind: type) -> None:
    """Require an array whose dtype is of this kind, such as `jnp.floating`."""
    if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, kind):
        return
    given = f"dtype {x.dtype}" if hasattr(x, "dtype") else f"a {type(x).__name__}"
    plain_words = {"inexact": "floating or complex", "number": "numeric"}
    wanted = plain_words.get(kind.__name__, kind.__name__)
    raise TypeError(f"{name} must be an array of {wanted} dtype, got {given}")


def check_array(name: str, x: object, axes: str, kind: type = jnp.floating, **sizes: int) -> tuple[int, ...]:
    """Require an array with these named axes, some of known sizes, and this kind of dtype. Returns its shape.

    A first axis called `*batch` stands for any number of them.
    """
    check_kind(name, x, kind)
    shape = cast(_Shaped, x).shape
    names = axes.split()
    if axes.startswith("*batch"):
        trailing = names[1:]
        names = ["batch"] * (len(shape) - len(trailing)) + trailing
    has_rank = len(shape) == len(names)
    if not has_rank or any(axis in sizes and sizes[axis] != size for axis, size in zip(names, shape, strict=True)):
        wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in names)
        raise ValueError(f"{name} must have shape [{wanted}], got {shape}")
    return shape


def check_shape(name: str, x: ArrayLike, shape: tuple[int, ...], like: str) -> None:
    """Require exactly this shape. `like` says where it comes from."""
    if jnp.shape(x) != shape:
        raise ValueError(f"{name} must have shape {shape}, like {like}; got {jnp.shape(x)}")


def check_broadcast(name: str, x: ArrayLike, shape: tuple[int, ...], kind: type) -> Array:
    """Require an array that broadcasts to `shape`. Returns it with leading axes of size 1 up to that rank."""
    check_kind(name, x, kind)
    given = cast(_Shaped, x).shape
    new_axes = len(shape) - len(given)
    if new_axes < 0 or any(size not in (1, wanted) for size, wanted in zip(given, shape[new_axes:], strict=True)):
        raise ValueError(f"{name} must broadcast to {shape}, got shape {given}")
    return jnp.expand_dims(x, range(new_axes))


def check_int32(name: str, x: Ids) -> Ids:
    """Refuse NumPy integers that JAX would silently wrap to 32 bits."""
    for ids in jax.tree.leaves(x):
        if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":  # Signed or unsigned integers.
            narrow = jax.dtypes.canonicalize_dtype(ids.dtype)
            wrapped = ids != ids.astype(narrow)
            if wrapped.any():
                raise ValueError(f"{name} has {ids[wrapped][0]}, which {narrow} cannot hold")
    return x


def check_same_dtype(**arrays: Array) -> None:
    """Require every array to have the first one's dtype."""
    first_name, first = next(iter(arrays.items()))
    for name, x in arrays.items():
        if x.dtype != first.dtype:
            raise TypeError(f"{name} must have the dtype of {first_name}, {first.dtype}; got {x.dtype}")


def check_state(state: State | None, initial: State) -> State:
    """Require a state with the structure and shapes of the `initial` one, which None stands for."""
    if state is None:
        return initial
    given = jax.tree.map(jnp.shape, state)
    wanted = jax.tree.map(jnp.shape, initial)
    if given != wanted:
        raise ValueError(f"state must come from this model and batch size, with shapes {wanted}; got {given}")
    return state
