"""A user's own language model: plain Flax, with a cache of its own kind and nothing from this library."""

import jax.numpy as jnp
from flax import nnx


class RunningMean(nnx.Module):
    """Predicts from the latest token and the mean of all so far. Its cache is their sum and their number."""

    vocab_size = 128

    def __init__(self, rngs):
        self.embed = nnx.Embed(self.vocab_size, 16, rngs=rngs)
        self.head = nnx.Linear(16, self.vocab_size, rngs=rngs)

    def __call__(self, tokens):
        return self.extend(tokens, self.init_cache(*tokens.shape))[0]

    def init_cache(self, batch, capacity):
        return {"total": jnp.zeros((batch, 1, 16)), "length": jnp.zeros((batch, 1, 1))}

    def extend(self, tokens, cache, counts=None):
        x = self.embed(tokens)
        steps = jnp.arange(1, tokens.shape[1] + 1)[None, :, None]
        means = (cache["total"] + x.cumsum(1)) / (cache["length"] + steps)
        counts = tokens.shape[1] if counts is None else counts[:, None, None]
        total = cache["total"] + jnp.where(steps <= counts, x, 0).sum(1, keepdims=True)
        return self.head(jnp.sin(x + 9 * means)), {"total": total, "length": cache["length"] + counts}


def make():
    return RunningMean(nnx.Rngs(0))
