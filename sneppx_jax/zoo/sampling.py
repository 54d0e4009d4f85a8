"""Choose the next token from logits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sneppx_jax._numerics import cutoff


def _likeliest(probabilities: Float[Array, "batch vocabulary"], weights: Any, budget: Any) -> Array:
    """Keep the likeliest tokens until their weights reach the budget, and any that tie with the last."""
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)
    return jnp.where(bits >= cutoff(bits, weights, budget), probabilities, 0)


class Sampler(NamedTuple):
    """What is None costs nothing. Without a temperature, the choice is greedy."""

    temperature: Any
    top_k: Any
    top_p: Any

    def __call__(self, logits: Float[Array, "batch vocabulary"], key: PRNGKeyArray) -> Int[Array, " batch"]:
        """A token for each row, or -1 where the logits hold NaN."""
        logits = logits.astype(jnp.float32)
        top = logits.max(-1, keepdims=True)
        ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        if self.temperature is None:
            tokens = jnp.where(logits == top, ids, logits.shape[1]).min(-1)  # XLA's argmax is several times slower.
        else:
            weights = jnp.exp(jnp.where(logits == top, 0, (logits - top) / self.temperature))
            if self.top_k is not None:
                weights = _likeliest(weights, 1, self.top_k)
            if self.top_p is not None:
                weights = _likeliest(weights, weights, self.top_p * weights.sum(-1, keepdims=True))
            tokens = jax.random.categorical(key, jnp.log(weights))
        return jnp.where(jnp.isnan(logits).any(-1), -1, tokens).astype(jnp.int32)
