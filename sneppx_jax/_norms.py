"""Norms and moments whose intermediate sums neither overflow nor underflow."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_jax._numerics import abs_squared, in_any_example, straight_through, widen


def scaled_norm(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The L2 norm of all the arrays times a power of two, and that power. The product is always in range.

    The power is 1, and one pass is enough, unless the plain sum of squares is infinite or close to underflow.
    """

    def sum_of_squares(factor: float | Array) -> Array:
        return sum((abs_squared(widen(a) * factor).sum() for a in arrays), jnp.float32(0))

    plain = sum_of_squares(1)
    exponent = jnp.finfo(plain.dtype).maxexp
    up = 2.0 ** (exponent // 2)
    down = 2.0 ** (-exponent * 5 // 8)  # Leaves room for 2 ** 32 of the largest numbers.
    scale = jnp.where(jnp.isinf(plain), down, jnp.where(plain < 1 / up, up, 1)).astype(plain.dtype)
    total = jax.lax.cond(in_any_example(scale != 1), lambda: sum_of_squares(scale), lambda: plain)
    return _root(total), scale


def row_norms(x: Array) -> Array:
    """The L2 norm along the last axis, from each row divided by about its largest magnitude."""
    largest = jnp.abs(jax.lax.stop_gradient(x)).max(-1, keepdims=True, initial=0)
    unit = jnp.clip(largest, 2.0**-100, 2.0**100)  # XLA multiplies by the reciprocal, which must stay in range.
    return unit[..., 0] * _root(((x / unit) ** 2).sum(-1))


def without_overflow(moment: Callable[[Array], Array], a: Array, degree: int) -> Array:
    """`moment(a)`, computed again from a smaller multiple of `a` where it is not finite.

    `moment(c * a)` must equal `c ** degree * moment(a)`.
    """
    a = jnp.asarray(a)
    plain = moment(a)
    if not jnp.issubdtype(a.dtype, jnp.inexact) or jnp.finfo(a.dtype).maxexp < 128:
        return plain  # JAX adds these in float32, which they cannot overflow.
    values, result = jax.lax.stop_gradient((a, plain))
    finite = jnp.isfinite(result)

    def rescaled() -> Array:
        # The barrier keeps XLA from moving the factor out of the sum.
        smaller = jax.lax.optimization_barrier(values * 2.0**-32)
        return jnp.where(finite, result, moment(smaller) * 2.0 ** (32 * degree))

    return straight_through(jax.lax.cond(in_any_example(~finite), rescaled, lambda: result), plain)


def _root(squares: Array) -> Array:
    """The slope of sqrt is infinite at 0; stepping around it keeps derivatives of a norm finite."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
