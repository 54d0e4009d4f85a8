"""Continue prompts: compiled prefill in chunks, then a compiled loop that decodes into the cache in place."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax._checks import check_int, check_range
from sneppx_jax._sampling import Sampler
from sneppx_jax.zoo.cache import Cache
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.decoder import Decoder, check_token_ids
from sneppx_jax.zoo.generation_config import Settings, end_tokens, resolve
from sneppx_jax.zoo.penalties import History, Penalties
from sneppx_kernels.runtime.dispatch import BackendName

MIN_CHUNK, MAX_CHUNK, MIN_CAPACITY = 32, 512, 256
"""Chunks of a prompt, and the cache, are padded to powers of two within these limits. Each size compiles once."""

RESERVED_TOKENS = 1024
"""The cache starts with room for at most this many new tokens, and doubles when it is full."""

STEPS_A_CALL = 32
"""Control returns to Python this often, so that Ctrl-C works."""


class _State(NamedTuple):
    cache: Cache
    history: History
    hidden: Float[Array, "batch width"]  # The last layer's output for each row's latest token.
    running: Bool[Array, " batch"]
    step: Int[Array, ""]


def _bucket(size: int, smallest: int, largest: int) -> int:
    return min(max(smallest, 1 << (size - 1).bit_length()), largest)


def _padded(rows: Sequence[np.ndarray], size: int) -> np.ndarray:
    return np.stack([np.pad(row, (0, size - len(row))) for row in rows])


@functools.partial(jax.jit, static_argnames="dtype")
def _start(model: Decoder, history: History, dtype: np.dtype | None) -> _State:
    batch, capacity = history.shape
    hidden = jnp.zeros((batch, model.config.hidden_size), model.compute_dtype)
    return _State(model.init_cache(batch, capacity, dtype), history, hidden, jnp.ones(batch, bool), jnp.int32(0))


@functools.partial(jax.jit, static_argnames="capacity")
def _grow(state: _State, capacity: int) -> _State:
    history = jnp.pad(state.history, ((0, 0), (0, capacity - state.cache.capacity)))
    return state._replace(cache=state.cache.grown(capacity), history=history)


@functools.partial(jax.jit, static_argnames="backend", donate_argnames="state")
def _prefill(model: Decoder, state: _State, tokens: Array, counts: Array, backend: BackendName | None) -> _State:
    x, cache = model.cached_hidden(tokens, state.cache, counts, backend)
    last = x[jnp.arange(len(x)), jnp.maximum(counts - 1, 0)]
    return state._replace(cache=cache, hidden=jnp.where(counts[:, None] > 0, last, state.hidden))


@functools.partial(jax.jit, static_argnames="backend", donate_argnames="state")
def _decode(
    model: Decoder,
    state: _State,
    steps: Array,
    penalties: Penalties,
    sampler: Sampler,
    stops: Bool[Array, " vocabulary"],
    key: PRNGKeyArray,
    backend: BackendName | None,
) -> tuple[_State, Int[Array, "steps batch"]]:
    """Up to `steps` more tokens for each row that is running."""

    def step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        (cache, history, hidden, running, number), tokens = carry
        logits = penalties(model.logits(hidden, backend), history, cache.lengths, number, stops)
        token = sampler(logits, jax.random.fold_in(key, number))
        running &= ~stops[token] & (token >= 0)
        history = history.at[jnp.arange(len(token)), cache.lengths].set(token)
        x, cache = model.cached_hidden(token[:, None], cache, running, backend)
        return _State(cache, history, x[:, 0], running, number + 1), tokens.at[number - state.step].set(token)

    def unfinished(carry: tuple[_State, Array]) -> Array:
        return (carry[0].step - state.step < steps) & carry[0].running.any()

    return lax.while_loop(unfinished, step, (state, jnp.zeros((STEPS_A_CALL, len(state.running)), jnp.int32)))


def _token_lists(model: Decoder, name: str, lists: Any) -> list[np.ndarray]:
    rows = [np.asarray(row) for row in lists]
    for row in rows:
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise TypeError(f"{name} must hold lists of token ids, got {row.tolist()!r:.60}")
        check_token_ids(name, row, model.config)
    return [row.astype(np.int32) for row in rows]


def _mask(tokens: Sequence[int], vocab_size: int) -> np.ndarray:
    """Marks the tokens in the vocabulary. A model's files may name others, which it cannot choose anyway."""
    mask = np.zeros(vocab_size, bool)
    mask[[token for token in tokens if token < vocab_size]] = True
    return mask


def _penalties(settings: Settings, config: LLMConfig, rows: list[np.ndarray]) -> Penalties:
    def optional_mask(tokens: Sequence[int]) -> Array | None:
        return jnp.asarray(_mask(tokens, config.vocab_size)) if len(tokens) else None

    def min_length(row: np.ndarray) -> int:
        length = settings.min_length if settings.min_new_tokens is None else len(row) + settings.min_new_tokens
        return min(length, config.context)

    has_minimum = settings.min_length or settings.min_new_tokens
    return Penalties(
        repetition_penalty=None if settings.repetition_penalty == 1 else float(settings.repetition_penalty),
        no_repeat_ngram_size=min(settings.no_repeat_ngram_size, config.context) or None,
        suppress_tokens=optional_mask(settings.suppress_tokens),
        begin_suppress_tokens=optional_mask(settings.begin_suppress_tokens),
        min_lengths=jnp.array([min_length(row) for row in rows], jnp.int32) if has_minimum else None,
    )


def _read_prompts(
    model: Decoder, rows: list[np.ndarray], capacity: int, dtype: np.dtype | None, backend: BackendName | None
) -> _State:
    state = _start(model, _padded(rows, capacity), dtype)
    longest = max(map(len, rows))
    for start in range(0, longest, MAX_CHUNK):
        parts = [row[start : start + MAX_CHUNK] for row in rows]
        counts = np.array([len(part) for part in parts], np.int32)
        state = _prefill(model, state, _padded(parts, _bucket(longest - start, MIN_CHUNK, MAX_CHUNK)), counts, backend)
    return state


def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    stop_tokens: Sequence[int] | None = None,
    key: PRNGKeyArray | None = None,
    generation_config: bool = True,
    cache_dtype: DTypeLike | None = None,
    backend: BackendName | None = None,
    steps_a_call: int = 1,
    **settings: Any,
) -> Iterator[list[int | None]]:
    """Like `generate`, but yields each step's tokens as they come, with None for the rows that have stopped."""
    check_int(0, max_new_tokens=max_new_tokens)
    check_range(1, STEPS_A_CALL + 1, steps_a_call=steps_a_call)
    config = model.config
    rows = _token_lists(model, "prompts", prompts)
    if not all(map(len, rows)):
        raise ValueError("each of the prompts must have at least one token")
    longest = max(map(len, rows), default=0)
    if longest + max_new_tokens > config.context:
        raise ValueError(
            f"a prompt of {longest} tokens and max_new_tokens={max_new_tokens} pass the context of {config.context}"
        )
    if stop_tokens is None:
        stop_tokens = end_tokens(config, model.generation_json)
    else:
        stop_tokens = _token_lists(model, "stop_tokens", [list(stop_tokens)])[0].tolist()
    stops = _mask(stop_tokens, config.vocab_size)
    resolved = resolve(model.generation_json if generation_config else "{}", settings)
    sampler = resolved.sampler(config.vocab_size)
    penalties = _penalties(resolved, config, rows)
    key = jax.random.key(0) if key is None else key
    dtype = None if cache_dtype is None else jnp.dtype(cache_dtype)

    def capacity(new_tokens: int) -> int:
        return _bucket(longest + new_tokens, MIN_CAPACITY, config.context)

    def run() -> Iterator[list[int | None]]:
        state = _read_prompts(model, rows, capacity(min(max_new_tokens, RESERVED_TOKENS)), dtype, backend)
        running = np.ones(len(rows), bool)
        stops_on_device = jnp.asarray(stops)
        for done in range(0, max_new_tokens, steps_a_call):
            steps = min(steps_a_call, max_new_tokens - done)
            if capacity(done + steps) > state.cache.capacity:
                state = _grow(state, capacity(done + steps))
            state, chosen = _decode(model, state, steps, penalties, sampler, stops_on_device, key, backend)
            for tokens in np.asarray(chosen)[:steps]:
                if (tokens[running] < 0).any():
                    raise FloatingPointError("the model's logits are NaN")
                yield [int(token) if alive else None for token, alive in zip(tokens, running, strict=True)]
                running &= ~stops[tokens]
                if not running.any():
                    return

    return run() if rows else iter(())


def generate(
    model: Decoder,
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
            `generation_config=False` leaves out the model's settings. `key` decides the sample, and is
            `jax.random.key(0)` by default. `cache_dtype="int8"` quantises the cache. `backend` forces one.
    """
    options |= {"temperature": temperature, "stop_tokens": stop_tokens, "steps_a_call": STEPS_A_CALL}
    steps = list(stream(model, prompts, max_new_tokens, **options))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]
