"""The definition of the rounded products."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def nearest_bfloat16(x: Array) -> Float[Array, "..."]:
    """Round float32 values, ties to even. XLA may drop a cast to bfloat16 and back, but never this."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _product(x: Array, y: Array, integer: bool) -> Array:
    product = x.astype(jnp.float32) * y.astype(jnp.float32)
    return jnp.rint(product) if integer else nearest_bfloat16(product)


def multiply(x: Float[Array, " length"], y: Float[Array, " length"], *, integer: bool) -> tuple[Array]:
    return (_product(x, y, integer).astype(x.dtype),)


def linear(x: Float[Array, "rows inner"], w: Float[Array, "_ _"], *, integer: bool, transposed: bool) -> tuple[Array]:
    """`x @ w`, or `x @ w.T`. It is a loop, because a reduction may add in any order."""
    w = w.T if transposed else w

    def add(total: Array, factors: tuple[Array, Array]) -> tuple[Array, None]:
        column, row = factors
        return total + _product(column[:, None], row[None], integer), None

    # Without the barrier, XLA would simplify 0 + -0 to -0.
    zeros = lax.optimization_barrier(jnp.zeros_like(x, jnp.float32, (x.shape[0], w.shape[1])))
    total, _ = lax.scan(add, zeros, (x.T, w), unroll=16)
    return (total.astype(x.dtype),)
