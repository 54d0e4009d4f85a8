"""The language-model protocol for a model that only maps tokens to logits."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from sneppx_jax._core.checks import check_int
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.traceable import Traceable
from sneppx_jax.lm.protocol import Counts, LanguageModel, Logits, Tokens, checked_counts

LogitsFn = Callable[[PyTree, Tokens], Logits]


class _History(NamedTuple):
    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]


@brief_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Uncached:
    """Its cache is the tokens so far. The model is causal, so the zeros that follow them change nothing."""

    model: Traceable = field(repr=False)
    logits_fn: LogitsFn = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})
    context: int = field(metadata={"static": True})
    source: str | None = field(metadata={"static": True})

    def __call__(self, tokens: Tokens) -> Logits:
        return self.logits_fn(self.model.original(), tokens)

    def init_cache(self, batch: int, capacity: int) -> _History:
        return _History(jnp.zeros((batch, capacity), jnp.int32), jnp.zeros(batch, jnp.int32))

    def extend(self, tokens: Tokens, cache: _History, counts: Counts | None = None) -> tuple[Logits, _History]:
        counts = checked_counts(counts, tokens)
        batch, time = tokens.shape
        rows = jnp.arange(batch)[:, None]
        positions = cache.length[:, None] + jnp.arange(time)[None]
        # Padding is written too, past the row's new length, where later tokens replace it.
        history = cache.tokens.at[rows, positions].set(jnp.asarray(tokens, jnp.int32), mode="drop")
        logits = self(history).at[rows, positions].get(mode="fill", fill_value=jnp.nan)
        return logits, _History(history, cache.length + counts)


def from_logits(
    model: PyTree, logits_fn: LogitsFn = operator.call, *, context: int, source: str | Path | None = None
) -> LanguageModel:
    """Any causal model as a `LanguageModel`, in evaluation mode. It has no KV cache: each new token reads all again.

    Args:
        model: A module, or any pytree of weights.
        logits_fn: `(model, tokens[batch, time]) -> logits[batch, time, vocab_size]`. By default `model(tokens)`.
        context: The most tokens that the model takes.
        source: The folder of its tokenizer. Without one, `sneppx generate` takes its tokens for bytes.
    """
    check_int(1, context=context)
    weights = Traceable.create(model)
    tokens = jax.ShapeDtypeStruct((1, context), jnp.int32)
    logits = jax.eval_shape(lambda weights, tokens: logits_fn(weights.original(), tokens), weights, tokens)
    if getattr(logits, "shape", ())[:-1] != tokens.shape:
        given = jax.tree.map(jnp.shape, logits)
        raise ValueError(f"logits_fn must give [batch, time, vocab_size] for tokens of {tokens.shape}, got {given}")
    return Uncached(weights, logits_fn, logits.shape[-1], context, None if source is None else str(source))
