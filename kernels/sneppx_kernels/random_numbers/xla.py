"""The definitions. The uniform numbers are JAX's own."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, UInt32

STEP = 2.0**-24
"""Between the uniform numbers in (0, 1] from which the table is made."""


def uniform(key: UInt32[Array, " 2"], *, shape: tuple[int, ...]) -> tuple[Float[Array, "*shape"]]:
    with jax.threefry_partitionable(True):
        return (jax.random.uniform(jax.random.wrap_key_data(key, impl="threefry2x32"), shape, jnp.float32),)


def normal_table(key: UInt32[Array, " 2"], *, shape: tuple[int, int], transposed: bool) -> tuple[Float[Array, "_ _"]]:
    """Hashing a place gives two uniform numbers. The Box-Muller transform makes them the entries of two rows."""
    rows, columns = shape[::-1] if transposed else shape
    pair_count = (rows + 1) // 2
    zeros = jnp.zeros_like(key, shape=(pair_count, columns))
    places = (zeros + lax.broadcasted_iota(jnp.uint32, zeros.shape, axis) for axis in range(2))
    words = threefry2x32_p.bind(zeros + key[0], zeros + key[1], *places)
    first, second = (((word >> 8) + 1).astype(jnp.float32) * STEP for word in words)
    radius = jnp.sqrt(-2 * jnp.log(first))
    angle = 2 * jnp.pi * (second - 0.5)
    pairs = jnp.stack([radius * jnp.cos(angle), radius * jnp.sin(angle)], axis=1)
    table = pairs.reshape(2 * pair_count, columns)[:rows]
    return (table.T if transposed else table,)
