"""The definition: the first key, from `first` on, with the highest `query . key + bias`, or -1. NaN never wins.

With `subtract`, minus the squared distance takes the product's place.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MAX_SCORES = 2**26
"""How many scores exist at once."""


def best(
    queries: Float[Array, "rows dim"],
    keys: Float[Array, "slots dim"],
    bias: Float[Array, " slots"],
    first: Int[Array, " rows"],
    subtract: Int[Array, " 1"],
) -> tuple[Int[Array, " rows"]]:
    def one(row: tuple[Array, Array]) -> Array:
        scores = bias + jax.lax.cond(
            subtract[0] > 0,
            lambda: -((row[0][None] - keys) ** 2).sum(1),
            lambda: jnp.dot(row[0], keys.T, precision="highest"),
        )
        eligible = (jnp.arange(len(keys)) >= row[1]) & (scores > -jnp.inf)
        return jnp.where(eligible.any(), jnp.where(eligible, scores, -jnp.inf).argmax(), -1).astype(jnp.int32)

    if len(queries) * len(keys) <= MAX_SCORES:
        return (jax.vmap(one)((queries, first)),)
    return (jax.lax.map(one, (queries, first), batch_size=max(1, MAX_SCORES // len(keys))),)
