"""Small numerical helpers that several modules share."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def widen(a: ArrayLike) -> Array:
    """`a` in float32, unless it is already that precise or complex."""
    a = a if isinstance(a, Array) else jnp.asarray(a)
    return a if jnp.issubdtype(a.dtype, jnp.inexact) and a.dtype.itemsize >= 4 else a.astype(jnp.float32)


def abs_squared(a: Array) -> Array:
    return (a * a.conj()).real


def rotate(x: Array, turn: tuple[Array, Array]) -> Array:
    """Turn channels `i` and `i + dim/2` by the angles with these cosines and sines, in their precision."""
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), turn
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def subkey(key: Array | None, number: int) -> Array | None:
    """An independent key for each `number`. Without a key there is no randomness, and so no subkey."""
    return None if key is None else jax.random.fold_in(key, number)
