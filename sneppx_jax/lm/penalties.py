"""Change the logits by the tokens so far, as Transformers' logits processors of the same names do."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

Logits = Float[Array, "batch vocabulary"]
History = Int[Array, "batch capacity"]
"""Each row's prompt and new tokens, then padding."""


def _occurs(history: History, where: Bool[Array, "batch capacity"], logits: Logits) -> Bool[Array, "batch vocabulary"]:
    """Which tokens stand at the marked places."""
    rows = jnp.arange(len(history))[:, None]
    tokens = jnp.where(where, history, logits.shape[1])
    return jnp.zeros(logits.shape, bool).at[rows, tokens].set(True, mode="drop")


def _follows_same_tokens(history: History, lengths: Array, count: ArrayLike) -> Bool[Array, "batch capacity"]:
    """The places that come after the same `count` tokens as the next token will."""

    def compare(back: Array, same: Array) -> Array:
        recent = jnp.take_along_axis(history, lengths[:, None] - back, axis=1)
        return same & (jnp.roll(history, back, axis=1) == recent)

    places = jnp.arange(history.shape[1])[None]
    count = jnp.minimum(count, history.shape[1])
    return lax.fori_loop(1, count + 1, compare, (places >= count) & (places < lengths[:, None]))


class Penalties(NamedTuple):
    """A penalty set to None is left out of the compiled program."""

    repetition_penalty: ArrayLike | None
    no_repeat_ngram_size: ArrayLike | None
    suppress_tokens: Bool[Array, " vocabulary"] | None
    begin_suppress_tokens: Bool[Array, " vocabulary"] | None
    min_lengths: Int[Array, " batch"] | None  # A shorter row cannot choose a stop token.

    def __call__(
        self,
        logits: Logits,
        history: History,
        lengths: Int[Array, " batch"],
        step: Int[Array, ""],
        stops: Bool[Array, " vocabulary"],
    ) -> Logits:
        if self.repetition_penalty is not None:
            written = jnp.arange(history.shape[1])[None] < lengths[:, None]
            lowered = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
            logits = jnp.where(_occurs(history, written, logits), lowered, logits)
        if self.no_repeat_ngram_size is not None:
            repeats = _follows_same_tokens(history, lengths, self.no_repeat_ngram_size - 1)
            logits = jnp.where(_occurs(history, repeats, logits), -jnp.inf, logits)
        if self.suppress_tokens is not None:
            logits = jnp.where(self.suppress_tokens[None], -jnp.inf, logits)
        if self.begin_suppress_tokens is not None:
            logits = jnp.where(self.begin_suppress_tokens[None] & (step == 0), -jnp.inf, logits)
        if self.min_lengths is not None:
            logits = jnp.where(stops[None] & (lengths < self.min_lengths)[:, None], -jnp.inf, logits)
        return logits
