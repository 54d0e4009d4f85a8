"""Continue prompts of any lengths: check the arguments, read the prompts, and decode.

Args:
    model: A zoo model, a SNEPPX model or any other `LanguageModel`.
    prompts: A list of token ids for each prompt.
    max_new_tokens: The most tokens to add to each.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax._core.traceable import traceable
from sneppx_jax.lm.decoding import Policy
from sneppx_jax.lm.guessing import GUESSES, PAYING_GUESSES, DraftModel, Guesser, PromptLookup
from sneppx_jax.lm.prompt_cache import PromptCache
from sneppx_jax.lm.protocol import (
    LanguageModel,
    check_fits_context,
    check_model,
    check_token_ids,
    context_of,
    max_rewind_of,
)
from sneppx_jax.lm.sequences import MAX_STEPS, Chosen, Ids, Sequences
from sneppx_jax.lm.settings import Setting, resolve, stated_settings, token_mask
from sneppx_kernels.runtime.dispatch import BackendName

RESERVED_TOKENS = 1024
"""The cache starts with room for at most this many new tokens, and doubles when it is full."""

MAX_STEPS_BETWEEN_GUESSES = 8
"""Each return to Python costs about a twentieth of a small model's step."""


class _Token(NamedTuple):
    id: int
    log_prob: float  # NaN unless it was asked for.


_Steps = Generator[list[_Token | None], None, None]
"""Each step's tokens, with None for the rows that have stopped."""


def _token_ids(name: str, tokens: Sequence[int], vocab_size: int) -> np.ndarray:
    ids = np.asarray(list(tokens) if isinstance(tokens, Iterable) else tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must hold lists of token ids, got {ids.tolist()!r:.60}")
    check_token_ids(name, ids, vocab_size)
    return ids.astype(np.int32)


def _cache_dtype(model: LanguageModel, chosen: DTypeLike | None) -> np.dtype | None:
    if chosen is None:
        chosen = getattr(model, "cache_dtype", None)
    return None if chosen is None else jnp.dtype(chosen)


def _check_draft(draft_model: LanguageModel, model: LanguageModel, prompts: int, speculate: bool) -> None:
    check_model(draft_model)
    if not speculate:
        raise ValueError("a draft_model has no use with speculate=False; leave one of them out")
    if prompts > 1:
        raise ValueError(f"a draft_model serves one prompt at a time, got {prompts}")
    if draft_model.vocab_size != model.vocab_size:
        sizes = f"{draft_model.vocab_size} tokens and the model {model.vocab_size}"
        raise ValueError(f"the draft model must share the model's tokenizer, but it has {sizes}")
    for name, checked in (("model", model), ("draft model", draft_model)):
        if max_rewind_of(checked) < GUESSES:
            raise ValueError(f"the {name}'s cache cannot forget wrong guesses, as one with recurrent layers cannot")


def _plain_steps(sequences: Sequences, policy: Policy, length: int, steps: int, at_once: int) -> Iterator[Chosen]:
    """`length` is that of the longest prompt."""
    for done in range(0, steps, at_once):
        count = min(at_once, steps - done)
        sequences.reserve(length + done + count)
        yield sequences.decode(policy, count)


def _speculative_steps(
    sequences: Sequences, policy: Policy, prompt: Ids, steps: int, at_once: int, guesser: Guesser
) -> Iterator[Chosen]:
    """Without a guess it takes plain steps. After good guesses they are few at a time, since a copy soon goes on."""
    text = prompt
    steps_unguessed = 3 * MAX_STEPS_BETWEEN_GUESSES  # No guess has paid yet, so the first stride is 4.
    while (done := len(text) - len(prompt)) < steps:
        guesses = guesser.guess(text, done) if steps - done > GUESSES else None
        if guesses is None:
            stride = min(1 + steps_unguessed // MAX_STEPS_BETWEEN_GUESSES, MAX_STEPS_BETWEEN_GUESSES)
            count = min(stride, at_once, steps - done)
            sequences.reserve(len(text) + count)
            chosen = sequences.decode(policy, count)
            steps_unguessed += count
        else:
            sequences.reserve(len(text) + GUESSES + 1)
            chosen = sequences.verify(policy, guesses)
            right_guesses = len(chosen) - 1
            paid = right_guesses >= PAYING_GUESSES
            guesser.record(paid)
            if paid:
                steps_unguessed = 0
        yield chosen
        text = np.append(text, chosen)


def _until_stopped(calls: Iterator[Chosen], sequences: Sequences, prompts: list[Ids], stops: np.ndarray) -> _Steps:
    positions = np.array([len(prompt) for prompt in prompts])
    running = np.ones(len(prompts), bool)
    for chosen in calls:
        log_probs = sequences.log_probs()
        for tokens in chosen:
            if (tokens[running] < 0).any():
                raise FloatingPointError("the model's logits are NaN")
            step: list[_Token | None] = [None] * len(prompts)
            for row in np.flatnonzero(running):
                log_prob = np.nan if log_probs is None else float(log_probs[row, positions[row]])
                step[row] = _Token(int(tokens[row]), log_prob)
            yield step
            positions += 1
            running &= ~stops[tokens]
            if not running.any():
                return


def _steps(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    with_log_probs: bool,
    /,
    *,
    stop_tokens: Sequence[int] | None = None,
    key: PRNGKeyArray | None = None,
    generation_config: bool | Mapping[str, object] = True,
    cache_dtype: DTypeLike | None = None,
    backend: BackendName | None = None,
    steps_a_call: int = 1,
    speculate: bool = True,
    draft_model: LanguageModel | None = None,
    prompt_cache: PromptCache | None = None,
    **settings: Setting,
) -> Iterator[list[_Token | None]]:
    """The arguments are checked at once, and the model runs when the first step is asked for."""
    check_model(model)
    model = traceable(model)
    check_int(0, max_new_tokens=max_new_tokens)
    check_range(1, MAX_STEPS + 1, steps_a_call=steps_a_call)
    vocab_size = model.vocab_size

    rows = [_token_ids("prompts", prompt, vocab_size) for prompt in prompts]
    lengths = [len(row) for row in rows]
    if 0 in lengths:
        raise ValueError("each of the prompts must have at least one token")
    longest = max(lengths, default=0)
    check_fits_context(model, longest, max_new_tokens)
    if draft_model is not None:
        _check_draft(draft_model, model, len(rows), speculate)
    if prompt_cache is not None and len(rows) > 1:
        raise ValueError(f"a prompt_cache serves one prompt at a time, got {len(rows)}")

    if stop_tokens is None:
        stops = token_mask(getattr(model, "stop_tokens", ()), vocab_size)
    else:
        stops = token_mask(_token_ids("stop_tokens", stop_tokens, vocab_size).tolist(), vocab_size)
    resolved = resolve(stated_settings(model, generation_config), settings)
    policy = Policy(
        penalties=resolved.penalties(vocab_size, context_of(model), lengths),
        sampler=resolved.sampler(vocab_size),
        stops=jnp.asarray(stops),
        key=jax.random.key(0) if key is None else key,
    )
    dtype = _cache_dtype(model, cache_dtype)
    kept = PromptCache() if prompt_cache is None else prompt_cache

    def run() -> _Steps:
        with contextlib.ExitStack() as borrowed:
            sequences = borrowed.enter_context(kept.lend("model", model, dtype, backend))
            sequences.read(rows, min(max_new_tokens, RESERVED_TOKENS), with_log_probs)
            kept.reused = sequences.reused

            guesser: Guesser = PromptLookup()
            if draft_model is not None:
                lent = kept.lend("draft", traceable(draft_model), _cache_dtype(draft_model, None), backend)
                guesser = DraftModel(borrowed.enter_context(lent), policy)
            if speculate and len(rows) == 1 and max_rewind_of(model) >= GUESSES:
                calls = _speculative_steps(sequences, policy, rows[0], max_new_tokens, steps_a_call, guesser)
            else:
                calls = _plain_steps(sequences, policy, longest, max_new_tokens, steps_a_call)
            yield from _until_stopped(calls, sequences, rows, stops)

    return run() if rows else iter(())


def _rows(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    with_log_probs: bool,
    options: Mapping[str, Any],
) -> list[list[_Token]]:
    prompts = list(prompts)  # They are read twice.
    rows: list[list[_Token]] = [[] for _ in prompts]
    for step in _steps(model, prompts, max_new_tokens, with_log_probs, **{**options, "steps_a_call": MAX_STEPS}):
        for row, token in zip(rows, step, strict=True):
            if token is not None:
                row.append(token)
    return rows


def generate(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float | None = None,
    stop_tokens: Sequence[int] | None = None,
    **options: Any,
) -> list[list[int]]:
    """The new token ids for each prompt, up to and including a stop token. Prompts may differ in length.

    A setting that is not given comes from the model's `generation_config.json`. Without any, decoding is greedy.

    Args:
        temperature: 0 takes the likeliest token.
        stop_tokens: By default the model's own; `()` never stops early.
        **options: Transformers' `top_k`, `top_p` and `min_p`, each of which asks for sampling, `repetition_penalty`,
            `no_repeat_ngram_size`, `min_length`, `min_new_tokens`, `suppress_tokens` and `begin_suppress_tokens`.
            `generation_config=False` leaves out the model's settings, and a dict replaces them. `key` decides the
            sample, and is `jax.random.key(0)` by default. `cache_dtype="int8"` quantises a zoo model's cache.
            `backend` forces one. For a single prompt, several tokens at a time are guessed from the text so far, or
            by a `draft_model`, and checked in one pass; `speculate=False` turns that off. A `prompt_cache` keeps the
            KV cache for the next call.
    """
    options |= {"temperature": temperature, "stop_tokens": stop_tokens}
    return [[token.id for token in row] for row in _rows(model, prompts, max_new_tokens, False, options)]


def generate_with_log_probs(
    model: LanguageModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, **options: Any
) -> tuple[list[list[int]], list[list[float]]]:
    """What `generate` gives, and each token's log-probability under the model, before any temperature or penalty.

    Args:
        **options: Those of `generate`, with `temperature` and `stop_tokens`.
    """
    rows = _rows(model, prompts, max_new_tokens, True, options)
    return [[token.id for token in row] for row in rows], [[token.log_prob for token in row] for row in rows]


def stream(
    model: LanguageModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, **options: Any
) -> Iterator[list[int | None]]:
    """Like `generate`, but yields each step's tokens as they come, with None for the rows that have stopped.

    Args:
        **options: Those of `generate`, with `temperature` and `stop_tokens`.
    """
    steps = _steps(model, prompts, max_new_tokens, False, **options)
    return ([None if token is None else token.id for token in step] for step in steps)
