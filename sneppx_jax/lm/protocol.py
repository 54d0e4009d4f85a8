"""What generation and scoring ask of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from sneppx_jax._core.checks import check_array, check_range
from sneppx_kernels.runtime.dispatch import BackendName

Tokens = Int[Array | np.ndarray, "batch time"]
Counts = Int[Array | np.ndarray, " batch"]
Logits = Float[Array, "batch time vocabulary"]


@runtime_checkable
class LanguageModel(Protocol):
    """A causal language model. Any pytree with these members is one; it need not inherit from this class.

    It may also have `context`, the most tokens in a sequence; `stop_tokens`, the ids that end a text;
    `generation_json`, the text of a `generation_config.json`; and `cache_dtype`, which generation passes to
    `init_cache` as `dtype`. Speculative decoding needs `rewind(cache, counts)`, the cache without the last `counts`
    tokens of each row. If it can forget only so many, `max_rewind` says how many.
    """

    @property
    def vocab_size(self) -> int:
        """The number of different tokens."""

    def __call__(self, tokens: Tokens) -> Logits:
        """The logits after each token.

        Args:
            tokens: Ids, as `[batch, time]`.
        """

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        """An empty cache for `capacity` tokens. Padded with zeros to the shapes of a larger one, it must still work.

        Args:
            batch: The number of sequences.
            capacity: The most tokens in each.
        """

    def extend(self, tokens: Tokens, cache: PyTree, counts: Counts | None = None) -> tuple[Logits, PyTree]:
        """The logits of more tokens, and the cache with the first `counts` of each row added, by default all.

        Args:
            tokens: Ids, as `[batch, time]`.
            cache: From `init_cache` or an earlier call.
            counts: How many of each row's tokens are not padding. A count may be 0.
        """


def check_model(model: object) -> None:
    members = ("vocab_size", "__call__", "init_cache", "extend")
    if missing := [name for name in members if not hasattr(model, name)]:
        raise TypeError(
            f"model must be an sx.lm.LanguageModel, but {type(model).__name__} lacks {', '.join(missing)}; "
            "sx.lm.from_logits makes one of any model that gives logits"
        )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(f"model must be a pytree, such as a Flax NNX module, but {type(model).__name__} is not one")


def context_of(model: LanguageModel) -> int:
    """The most tokens in a sequence. A model that states no limit is limited by int32 positions."""
    return getattr(model, "context", None) or np.iinfo(np.int32).max


def max_rewind_of(model: LanguageModel) -> int:
    """The most tokens that the model's cache can forget, counted back from the furthest that it has held."""
    if not hasattr(model, "rewind"):
        return 0
    limit = getattr(model, "max_rewind", None)
    return context_of(model) if limit is None else limit


def rewind(model: LanguageModel, cache: PyTree, counts: Counts) -> PyTree:
    """For counts within `max_rewind_of(model)`."""
    return model.rewind(cache, counts)  # type: ignore[attr-defined]


def check_fits_context(model: LanguageModel, prompt_length: int, max_new_tokens: int) -> None:
    context = context_of(model)
    if prompt_length + max_new_tokens > context:
        raise ValueError(
            f"a prompt of {prompt_length} tokens and max_new_tokens={max_new_tokens} pass the context of {context}"
        )


def backend_option(backend: BackendName | None) -> dict[str, BackendName]:
    """Only a model that is asked for a backend has to take that argument."""
    return {} if backend is None else {"backend": backend}


def check_logits(logits: Logits, tokens: Tokens, vocab_size: int) -> None:
    wanted = *tokens.shape, vocab_size
    if logits.shape != wanted:
        raise ValueError(f"the model's logits must have shape [batch, time, vocab_size], {wanted}; got {logits.shape}")


def token_array(tokens: Tokens | Sequence[Sequence[int]]) -> Tokens:
    """Rows of ids may be given as lists."""
    if not isinstance(tokens, Sequence):
        return tokens
    shapes = {np.shape(row) for row in tokens}
    if len(shapes) > 1:
        raise ValueError("tokens must have rows of one length; pad the shorter ones on the right")
    return np.asarray(tokens)


def check_token_ids(name: str, tokens: Array | np.ndarray, vocab_size: int) -> None:
    """Traced ids cannot be checked; one that is out of range gives NaN."""
    if isinstance(tokens, jax.core.Tracer):
        return
    ids = np.asarray(tokens)
    outside = (ids < 0) | (ids >= vocab_size)
    if outside.any():
        raise ValueError(f"{name} has the token id {ids[outside][0]}, outside the vocabulary [0, {vocab_size})")


def checked_counts(counts: Counts | None, tokens: Tokens) -> Counts:
    """The `counts` argument of `extend`, with its default filled in."""
    batch, time = tokens.shape
    if counts is None:
        return np.full(batch, time, np.int32)
    check_array("counts", counts, "batch", np.integer, batch=batch)
    if batch and not isinstance(counts, jax.core.Tracer):
        check_range(0, time + 1, counts=int(np.asarray(counts).min()))
        check_range(0, time + 1, counts=int(np.asarray(counts).max()))
    return counts
