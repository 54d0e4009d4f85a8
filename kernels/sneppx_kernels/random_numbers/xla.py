"""The definition is JAX's own."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32


def uniform(key: UInt32[Array, " 2"], *, shape: tuple[int, ...]) -> tuple[Float[Array, "*shape"]]:
    with jax.threefry_partitionable(True):
        return (jax.random.uniform(jax.random.wrap_key_data(key, impl="threefry2x32"), shape, jnp.float32),)
