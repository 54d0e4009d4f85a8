"""Small numerical helpers that several modules share."""

from collections.abc import Callable
from typing import Any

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


@jax.custom_jvp
def straight_through(value: Any, surrogate: Any) -> Any:
    """`value`, with the derivatives of `surrogate`."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))


def turn(angles: Array) -> tuple[Array, Array]:
    """Cosines and sines that XLA computes once. It would repeat them for every head, but never repeats a division."""
    one = 1 + 0 * angles
    return jnp.cos(angles) / one, jnp.sin(angles) / one


def rotate(x: Array, by: tuple[Array, Array]) -> Array:
    """Turn channels `i` and `i + dim/2` by the angles with these cosines and sines, in their precision."""
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), by
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def per_column(vector: Array, like: Array) -> Array:
    """`vector` with the rank of `like`, along its last axis."""
    return jnp.expand_dims(vector, range(like.ndim - 1))


def by_rows(function: Callable[[Array], Any], x: Array) -> Any:
    """`function(x)`, for one that treats each row alike, without any leading axes of size 1.

    With such an axis, JAX 0.10 takes 5 to 30 times as long on a CPU for sums of products, as in a norm.
    """
    if x.ndim <= 2 or len(x) != 1:
        return function(x)
    return jax.tree.map(lambda y: y[None], by_rows(function, x.reshape(x.shape[1:])))


def cutoff(bits: Array, weights: ArrayLike, budget: ArrayLike) -> Array:
    """For each row of non-negative integers, the largest value at and above which the weights reach the budget.

    It is found bit by bit, which is far faster than sorting. Floats without a sign are ordered as their bits are.
    """
    width = 8 * bits.dtype.itemsize - 1

    def refine(i: Array, threshold: Array) -> Array:
        trial = threshold | bits.dtype.type(1 << (width - 1)) >> jnp.asarray(i, bits.dtype)
        return jnp.where(jnp.where(bits >= trial, weights, 0).sum(-1, keepdims=True) >= budget, trial, threshold)

    return jax.lax.fori_loop(0, width, refine, jnp.zeros_like(bits[..., :1]))


def subkey(key: Array | None, number: int) -> Array | None:
    """An independent key for each `number`. Without a key there is no randomness, and so no subkey."""
    return None if key is None else jax.random.fold_in(key, number)


@jax.custom_batching.custom_vmap
def in_any_example(flag: Array) -> Array:
    """One answer for a whole `vmap`, so that a `lax.cond` on it still skips work."""
    return jnp.any(flag)


in_any_example.def_vmap(lambda size, batched, flag: (in_any_example(jnp.any(flag)), False))
