"""Choose the next token from logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sneppx_jax._core.numerics import cutoff


def _keep_top(probabilities: Float[Array, "batch vocabulary"], weights: ArrayLike, budget: ArrayLike) -> Array:
    """Keep the likeliest tokens until their weights reach the budget, and any that tie with the last."""
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)
    return jnp.where(bits >= cutoff(bits, weights, budget), probabilities, 0)


class Sampler(NamedTuple):
    """Without a temperature, the choice is greedy. A filter set to None is left out of the compiled program."""

    temperature: ArrayLike | None = None
    top_k: ArrayLike | None = None
    top_p: ArrayLike | None = None
    min_p: ArrayLike | None = None

    def __call__(self, logits: Float[Array, "batch vocabulary"], key: PRNGKeyArray) -> Int[Array, " batch"]:
        """A token for each row, or -1 where the logits hold NaN."""
        logits = logits.astype(jnp.float32)
        top = logits.max(-1, keepdims=True)
        ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        # The first of the likeliest tokens. XLA's argmax is several times slower.
        tokens = jnp.where(logits == top, ids, logits.shape[1]).min(-1)
        if self.temperature is not None:
            temperature = jnp.asarray(self.temperature, jnp.float32)
            weights = jnp.exp(jnp.where(logits == top, 0, (logits - top) / temperature))
            samples = jax.random.categorical(key, jnp.log(self._filter(weights)))
            tokens = jnp.where(temperature == 0, tokens, samples)
        return jnp.where(jnp.isnan(logits).any(-1), -1, tokens).astype(jnp.int32)

    def _filter(self, weights: Float[Array, "batch vocabulary"]) -> Float[Array, "batch vocabulary"]:
        """The likeliest token has a weight of 1."""
        if self.top_k is not None:
            weights = _keep_top(weights, 1, self.top_k)
        if self.top_p is not None:
            weights = _keep_top(weights, weights, self.top_p * weights.sum(-1, keepdims=True))
        if self.min_p is not None:
            weights = jnp.where(weights >= self.min_p, weights, 0)
        return weights
