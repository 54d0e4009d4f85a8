"""How likely a model finds a text."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from sneppx_jax._core.checks import check_array, check_int
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.modes import in_evaluation_mode
from sneppx_jax._core.numerics import widen
from sneppx_jax._core.traceable import traceable
from sneppx_jax.lm.protocol import (
    LanguageModel,
    Tokens,
    backend_option,
    check_logits,
    check_model,
    check_token_ids,
    context_of,
    token_array,
)
from sneppx_kernels.rows.rules import row_losses
from sneppx_kernels.runtime.dispatch import BackendName

Scores = Float[Array, "batch time"]

HEAD_TOKENS = 256
"""About so many tokens get their logits at a time, where a model's head can run apart."""


class Window(NamedTuple):
    """A model reads the inputs from `start` to `stop`, and those from `first_scored` on predict a token that counts."""

    start: int
    first_scored: int
    stop: int


def windows(inputs: int, context: int, stride: int) -> list[Window]:
    """They score each input once. The last ends with the text, so all have one length."""
    if inputs == 0:
        return []
    stops = [*range(context, inputs, stride), inputs]
    starts = [max(stop - context, 0) for stop in stops]
    return list(map(Window, starts, [0, *stops], stops))


def context_and_stride(model: LanguageModel, context: int | None, stride: int | None) -> tuple[int, int]:
    """With the defaults filled in."""
    context = context_of(model) if context is None else context
    check_int(1, context=context)
    if context > context_of(model):
        raise ValueError(f"context must be at most the model's {context_of(model)}, got {context}")
    stride = max(context // 2, 1) if stride is None else stride
    check_int(1, stride=stride)
    if stride > context:
        raise ValueError(f"stride must be at most the context of {context}, or tokens would be skipped; got {stride}")
    return context, stride


def log_probs(
    model: LanguageModel,
    tokens: Tokens,
    *,
    context: int | None = None,
    stride: int | None = None,
    backend: BackendName | None = None,
) -> Float[Array, "batch time-1"]:
    """The natural logarithm of the probability of each token after the first, given those before it.

    Args:
        model: Any language model.
        tokens: Ids, as `[batch, time]`. The result is `[batch, time - 1]`.
        context: The most tokens that the model reads at once, by default its limit. Longer rows are read in windows.
        stride: The tokens from one window to the next, by default half the context. Past the first window, a token
            is then predicted from more than `context - stride` others.
    """
    check_model(model)
    tokens = token_array(tokens)
    batch, time = check_array("tokens", tokens, "batch time", jnp.integer)
    if time == 0:
        raise ValueError("tokens must have rows of at least one token")
    context, stride = context_and_stride(model, context, stride)
    check_token_ids("tokens", tokens, model.vocab_size)
    if batch == 0 or time == 1:
        return jnp.zeros((batch, time - 1), jnp.float32)
    return _in_windows(traceable(model), tokens, context, stride, backend)


@one_call("context", "stride", "backend")
def _in_windows(model: LanguageModel, tokens: Tokens, context: int, stride: int, backend: BackendName | None) -> Array:
    inputs = tokens.shape[1] - 1
    if inputs <= context:
        return target_log_probs(model, tokens[:, :-1], tokens[:, 1:], backend)

    @jax.checkpoint
    def score(start: Array) -> Scores:
        window = lax.dynamic_slice_in_dim(tokens, start, context + 1, axis=1)
        return target_log_probs(model, window[:, :-1], window[:, 1:], backend)

    starts, first_scored, stops = np.array(windows(inputs, context, stride), np.int32).T
    by_window = lax.map(score, starts).swapaxes(0, 1)
    window_of_input = np.repeat(np.arange(len(starts)), stops - first_scored)
    return by_window[:, window_of_input, np.arange(inputs) - starts[window_of_input]]


@one_call("backend")
def target_log_probs(model: LanguageModel, inputs: Tokens, targets: Tokens, backend: BackendName | None) -> Scores:
    """Of the target after each input. A model with a method of this name spares storing all the logits."""
    model = in_evaluation_mode(model)
    if hasattr(model, "target_log_probs"):
        return model.target_log_probs(inputs, targets, backend=backend)
    logits = model(inputs, **backend_option(backend))
    check_logits(logits, inputs, model.vocab_size)
    return _from_logits(logits, targets, backend)


def through_head(
    head: Callable[[Array], Array], x: Float[Array, "batch time width"], targets: Tokens, backend: BackendName | None
) -> Scores:
    """The targets' scores under `head(x)`, whose logits exist for a few positions at a time."""
    batch, time = targets.shape

    @jax.checkpoint
    def score(chunk: tuple[Array, Array]) -> Scores:
        hidden, own_targets = chunk
        return _from_logits(head(hidden), own_targets, backend)

    positions = min(max(HEAD_TOKENS // batch, 1), time)
    chunks = -(-time // positions)

    def in_chunks(array: Array) -> Array:
        widths = [(0, 0), (0, chunks * positions - time)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, widths).reshape(batch, chunks, positions, *array.shape[2:]).swapaxes(0, 1)

    scores = lax.map(score, (in_chunks(x), in_chunks(jnp.asarray(targets))))
    return scores.swapaxes(0, 1).reshape(batch, -1)[:, :time]


def _from_logits(
    logits: Float[Array, "batch time vocabulary"],
    targets: Int[Array | np.ndarray, "batch time"],
    backend: BackendName | None,
) -> Scores:
    """An id outside the vocabulary gives NaN."""
    ids = jnp.asarray(targets, jnp.int32)
    is_known = (ids >= 0) & (ids < logits.shape[-1])
    return jnp.where(is_known, -row_losses(widen(logits), ids, backend=backend), jnp.nan)
