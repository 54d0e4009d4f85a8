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
    def best_for_row(row: tuple[Array, Array]) -> Array:
        query, first_slot = row
        scores = bias + jax.lax.cond(
            subtract[0] > 0,
            lambda: -((query[None] - keys) ** 2).sum(1),
            lambda: jnp.dot(query, keys.T, precision="highest"),
        )
        eligible = (jnp.arange(len(keys)) >= first_slot) & (scores > -jnp.inf)
        return jnp.where(eligible.any(), jnp.where(eligible, scores, -jnp.inf).argmax(), -1).astype(jnp.int32)

    if len(queries) * len(keys) <= MAX_SCORES:
        return (jax.vmap(best_for_row)((queries, first)),)
    return (jax.lax.map(best_for_row, (queries, first), batch_size=max(1, MAX_SCORES // len(keys))),)
