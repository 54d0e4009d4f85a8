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
from sneppx_jax.zoo.cache import Cache
from sneppx_jax.zoo.decoder import Decoder, check_token_ids
from sneppx_jax.zoo.sampling import Sampler
from sneppx_kernels.runtime.dispatch import BackendName

MIN_CHUNK, MAX_CHUNK, MIN_CAPACITY = 32, 512, 256
"""Chunks of a prompt, and the cache, are padded to powers of two within these limits. Each size compiles once."""

STEPS_A_CALL = 32
"""Control returns to Python this often, so that Ctrl-C works."""


class _State(NamedTuple):
    cache: Cache
    hidden: Float[Array, "batch width"]  # The last layer's output for each row's latest token.
    running: Bool[Array, " batch"]
    step: Int[Array, ""]


def _bucket(size: int, smallest: int, largest: int) -> int:
    return min(max(smallest, 1 << (size - 1).bit_length()), largest)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _start(model: Decoder, batch: int, capacity: int, dtype: Any) -> _State:
    hidden = jnp.zeros((batch, model.config.hidden_size), model.compute_dtype)
    return _State(model.init_cache(batch, capacity, dtype), hidden, jnp.ones(batch, bool), jnp.int32(0))


@functools.partial(jax.jit, static_argnames="backend", donate_argnames="state")
def _prefill(model: Decoder, state: _State, tokens: Array, counts: Array, backend: BackendName | None) -> _State:
    x, cache = model.cached_hidden(tokens, state.cache, counts, backend)
    last = x[jnp.arange(len(x)), jnp.maximum(counts - 1, 0)]
    return state._replace(cache=cache, hidden=jnp.where(counts[:, None] > 0, last, state.hidden))


@functools.partial(jax.jit, static_argnames="backend", donate_argnames="state")
def _decode(
    model: Decoder, state: _State, steps: Array, sampler: Sampler, stops: Array, key: Array, backend: BackendName | None
) -> tuple[_State, Int[Array, "steps batch"]]:
    """Up to `steps` more tokens for each row that is running."""

    def step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        (cache, hidden, running, number), tokens = carry
        token = sampler(model.logits(hidden, backend), jax.random.fold_in(key, number))
        running &= ~stops[token] & (token >= 0)
        x, cache = model.cached_hidden(token[:, None], cache, running, backend)
        return _State(cache, x[:, 0], running, number + 1), tokens.at[number - state.step].set(token)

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


def _sampler(temperature: float, top_k: int | None, top_p: float | None) -> Sampler:
    check_range(0, temperature=temperature)
    if top_k is not None:
        check_int(1, top_k=top_k)
    if top_p is not None and top_p != 1:
        check_range(0, 1, open_low=True, top_p=top_p)
    if temperature == 0:
        return Sampler(None, None, None)
    return Sampler(float(temperature), top_k and min(top_k, 2**30), None if top_p in (None, 1) else top_p)


def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Sequence[int] | None = None,
    key: PRNGKeyArray | None = None,
    cache_dtype: DTypeLike | None = None,
    backend: BackendName | None = None,
    steps_a_call: int = 1,
) -> Iterator[list[int | None]]:
    """Like `generate`, but yields each step's tokens as they come, with None for the rows that have stopped."""
    check_int(0, max_new_tokens=max_new_tokens)
    check_range(1, STEPS_A_CALL + 1, steps_a_call=steps_a_call)
    c, rows, sampler = model.config, _token_lists(model, "prompts", prompts), _sampler(temperature, top_k, top_p)
    stops = np.zeros(c.vocab_size, bool)
    own_stops = [token for token in c.eos_token_id if token < c.vocab_size]
    stops[_token_lists(model, "stop_tokens", [own_stops if stop_tokens is None else list(stop_tokens)])[0]] = True
    if not all(map(len, rows)):
        raise ValueError("each of the prompts must have at least one token")
    longest = max(map(len, rows), default=0)
    if longest + max_new_tokens > c.context:
        raise ValueError(
            f"a prompt of {longest} tokens and max_new_tokens={max_new_tokens} pass the context of {c.context}"
        )
    key, dtype = jax.random.key(0) if key is None else key, None if cache_dtype is None else jnp.dtype(cache_dtype)

    def run() -> Iterator[list[int | None]]:
        state = _start(model, len(rows), _bucket(longest + max_new_tokens, MIN_CAPACITY, c.context), dtype)
        for start in range(0, longest, MAX_CHUNK):
            parts, size = (
                [row[start : start + MAX_CHUNK] for row in rows],
                _bucket(longest - start, MIN_CHUNK, MAX_CHUNK),
            )
            padded = np.stack([np.pad(part, (0, size - len(part))) for part in parts])
            state = _prefill(model, state, padded, np.array([len(part) for part in parts], np.int32), backend)
        running, marks = np.ones(len(rows), bool), jnp.asarray(stops)
        for done in range(0, max_new_tokens, steps_a_call):
            steps = min(steps_a_call, max_new_tokens - done)
            state, chosen = _decode(model, state, steps, sampler, marks, key, backend)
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
    temperature: float = 0.0,
    stop_tokens: Sequence[int] | None = None,
    **options: Any,
) -> list[list[int]]:
    """The new token ids for each prompt, up to and including a stop token. Prompts may differ in length.

    Args:
        temperature: 0 takes the likeliest token.
        stop_tokens: By default the model's own; `()` never stops early.
        **options: `top_k` and then `top_p` narrow the sampling. `key` decides the sample, and is `jax.random.key(0)`
            by default. `cache_dtype="int8"` quantises the cache. `backend` forces one.
    """
    options |= {"temperature": temperature, "stop_tokens": stop_tokens, "steps_a_call": STEPS_A_CALL}
    steps = list(stream(model, prompts, max_new_tokens, **options))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]
