"""Small numerical helpers that several modules share."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Tree = TypeVar("Tree")


def widen(a: ArrayLike) -> Array:
    """`a` in float32, unless it is already that precise or complex."""
    if not isinstance(a, Array):
        a = jnp.asarray(a)
    if jnp.issubdtype(a.dtype, jnp.inexact) and a.dtype.itemsize >= 4:
        return a
    return a.astype(jnp.float32)


def abs_squared(a: Array) -> Array:
    return (a * a.conj()).real


def cos_and_sin(angles: Array) -> tuple[Array, Array]:
    """The cosines and sines of rotary angles, in a form that XLA computes only once.

    XLA would fuse `cos` and `sin` into their readers, and so repeat them for every head. It never repeats a division.
    """
    one = 1 + 0 * angles  # XLA would remove a division by a literal 1.
    return jnp.cos(angles) / one, jnp.sin(angles) / one


def per_column(vector: Array, like: Array) -> Array:
    """`vector` with the rank of `like`, along its last axis."""
    return jnp.expand_dims(vector, range(like.ndim - 1))


def by_rows(function: Callable[[Array], Tree], x: Array) -> Tree:
    """`function(x)` for a function that treats each row alike, computed without the leading axes of size 1.

    With such an axis, JAX 0.10 takes 5 to 30 times as long on a CPU for sums of products, as in a norm.
    """
    if x.ndim <= 2 or x.shape[0] != 1:
        return function(x)
    results = by_rows(function, x.reshape(x.shape[1:]))
    return jax.tree.map(lambda result: result[None], results)


def cutoff(bits: Array, weights: ArrayLike, budget: ArrayLike) -> Array:
    """For each row of non-negative integers, the largest value at and above which the weights reach the budget.

    It is found bit by bit, which is far faster than sorting. Floats without a sign are ordered as their bits are.
    """
    num_bits = 8 * bits.dtype.itemsize - 1  # Without the sign.
    highest_bit = bits.dtype.type(1 << (num_bits - 1))

    def try_bit(i: Array, threshold: Array) -> Array:
        trial = threshold | (highest_bit >> jnp.asarray(i, bits.dtype))
        weight_above = jnp.where(bits >= trial, weights, 0).sum(-1, keepdims=True)
        return jnp.where(weight_above >= budget, trial, threshold)

    return jax.lax.fori_loop(0, num_bits, try_bit, jnp.zeros_like(bits[..., :1]))


def subkey(key: Array | None, number: int | Array) -> Array | None:
    """An independent key for each `number`. Without a key there is no randomness, and so no subkey."""
    return None if key is None else jax.random.fold_in(key, number)


@jax.custom_batching.custom_vmap
def in_any_example(flag: Array) -> Array:
    """Whether `flag` is set anywhere, in any example of a `vmap`.

    A `lax.cond` on a batched flag runs both branches. This answer is not batched, so a `cond` on it skips work.
    """
    return jnp.any(flag)


@in_any_example.def_vmap
def _in_any_example_vmap(axis_size: int, in_batched: list[bool], flag: Array) -> tuple[Array, bool]:
    out_batched = False
    return in_any_example(jnp.any(flag)), out_batched
