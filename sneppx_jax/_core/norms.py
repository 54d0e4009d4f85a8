"""Norms and moments whose intermediate sums neither overflow nor underflow."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sneppx_jax._core.numerics import abs_squared, in_any_example, widen
from sneppx_kernels.runtime.rounding import straight_through


def scaled_norm(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The L2 norm of all the arrays times a power of two, and that power. The product is always in range.

    The power is 1, and one pass is enough, unless the plain sum of squares is infinite or close to underflow.
    """

    def sum_of_squares(factor: float | Array) -> Array:
        sums = [abs_squared(widen(a) * factor).sum() for a in arrays]
        return sum(sums, jnp.float32(0))

    plain = sum_of_squares(1)
    max_exponent = jnp.finfo(plain.dtype).maxexp
    up = 2.0 ** (max_exponent // 2)
    down = 2.0 ** (-max_exponent * 5 // 8)  # Leaves room for 2 ** 32 of the largest numbers.
    near_underflow = plain < 1 / up
    scale = jnp.where(jnp.isinf(plain), down, jnp.where(near_underflow, up, 1)).astype(plain.dtype)
    needs_scaling = in_any_example(scale != 1)
    total = jax.lax.cond(needs_scaling, lambda: sum_of_squares(scale), lambda: plain)
    return _root(total), scale


def row_norms(x: Array) -> Array:
    """The L2 norm along the last axis, from each row divided by about its largest magnitude."""
    largest = jnp.abs(jax.lax.stop_gradient(x)).max(-1, keepdims=True, initial=0)
    unit = jnp.clip(largest, 2.0**-100, 2.0**100)  # XLA multiplies by the reciprocal, which must stay in range.
    squares = (x / unit) ** 2
    return unit[..., 0] * _root(squares.sum(-1))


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

    repaired = jax.lax.cond(in_any_example(~finite), rescaled, lambda: result)
    return straight_through(repaired, plain)


def _root(squares: Array) -> Array:
    """The square root, with a derivative of 0 at 0, where that of `jnp.sqrt` is infinite."""
    is_zero = squares == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares)))
