"""Sequences that are being continued: their state on the device, and the compiled calls that update it in place."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from sneppx_jax.lm import decoding, protocol
from sneppx_jax.lm.decoding import Policy, State
from sneppx_jax.lm.protocol import Counts, LanguageModel, Tokens, context_of, max_rewind_of
from sneppx_kernels.runtime.dispatch import BackendName

MIN_CHUNK, MAX_CHUNK, MIN_CAPACITY = 32, 512, 256
"""Chunks of a prompt, and the cache, are padded to powers of two within these limits. Each size compiles once."""

MAX_PADDING = 64
"""A chunk that would need more padding than this is read as smaller ones."""

MAX_STEPS = 32
"""The most in one call. Control then returns to Python, so that Ctrl-C works."""

Ids = Int[np.ndarray, " time"]
Chosen = Int[np.ndarray, "steps batch"]


def padded_size(size: int, smallest: int, largest: int) -> int:
    """The next power of two, within these limits."""
    rounded_up = 1 << (size - 1).bit_length()
    return min(max(smallest, rounded_up), largest)


def _padded(rows: Sequence[Ids], size: int) -> tuple[Tokens, Counts]:
    tokens = np.zeros((len(rows), size), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return tokens, np.array([len(row) for row in rows], np.int32)


def _chunks(first: int, length: int, capacity: int) -> Iterator[slice]:
    """The positions that each call reads of a prompt, from `first` on. The last chunk may end in padding."""
    if first and length - first == 1:  # What a draft model lacks when all its guesses were right.
        yield slice(first, length)
        return
    while first < length:
        size = padded_size(length - first, MIN_CHUNK, MAX_CHUNK)
        if first + size - length > MAX_PADDING:
            size //= 2
        size = min(size, capacity - first)  # A model may write a whole chunk into its cache.
        yield slice(first, first + size)
        first += size


def _common_length(first: Ids, second: Ids) -> int:
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter


@functools.partial(jax.jit, static_argnames=("batch", "capacity", "dtype"))
def _empty_cache(model: LanguageModel, batch: int, capacity: int, dtype: np.dtype | None) -> PyTree:
    """Only a model that is asked for a dtype has to take that argument."""
    options = {} if dtype is None else {"dtype": dtype}
    return model.init_cache(batch, capacity, **options)


@functools.partial(jax.jit, static_argnames="with_log_probs", donate_argnames="cache")
def _start(cache: PyTree, history: Array, lengths: Array, with_log_probs: bool) -> State:
    state = decoding.start(cache, history, lengths)
    return state._replace(log_probs=jnp.zeros(history.shape, jnp.float32)) if with_log_probs else state


@functools.partial(jax.jit, static_argnames=("capacity", "dtype"))
def _grow(model: LanguageModel, state: State, capacity: int, dtype: np.dtype | None) -> State:
    def pad_to(x: Array, shape: tuple[int, ...]) -> Array:
        widths = [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)]
        return x if x.shape == shape else jnp.pad(x, widths)

    batch = len(state.history)
    larger = jax.eval_shape(lambda: _empty_cache(model, batch, capacity, dtype))
    cache = jax.tree.map(lambda x, wanted: pad_to(x, wanted.shape), state.cache, larger)
    history, log_probs = jax.tree.map(lambda x: pad_to(x, (batch, capacity)), (state.history, state.log_probs))
    return state._replace(cache=cache, history=history, log_probs=log_probs)


@functools.partial(jax.jit, static_argnames="backend", donate_argnames="state")
def _prefill(model: LanguageModel, state: State, tokens: Tokens, counts: Counts, backend: BackendName | None) -> State:
    return state._replace(cache=decoding.prefill(model, tokens, state.cache, counts, backend))


@functools.partial(jax.jit, donate_argnames="state")
def _rewind(model: LanguageModel, state: State, counts: Counts) -> State:
    """The history shortens with the cache, so the two still agree if Ctrl-C comes next."""
    return state._replace(cache=protocol.rewind(model, state.cache, counts), lengths=state.lengths - counts)


_decode = jax.jit(decoding.decode, static_argnames=("max_steps", "backend"), donate_argnames="state")
_verify = jax.jit(decoding.verify, static_argnames="backend", donate_argnames="state")


class Sequences:
    """A batch of sequences of one model. Call `read` first."""

    def __init__(self, model: LanguageModel, dtype: np.dtype | None, backend: BackendName | None) -> None:
        self.model = model
        self.dtype = dtype
        self.backend = backend
        self.reused = 0  # The tokens of the latest prompt that were in the cache already.
        self._state: State | None = None
        self._furthest = 0  # The most tokens that the cache has held for a single sequence.

    @property
    def state(self) -> State:
        assert self._state is not None
        return self._state

    def read(self, prompts: Sequence[Ids], new_tokens: int, with_log_probs: bool = False) -> None:
        """Start again from these prompts. A single one reuses what it has in common with the cached tokens."""
        length = max(map(len, prompts))
        rows = [prompt[:-1] for prompt in prompts]  # The first step of decoding reads the last token.
        self.reused = self._rewind_to_start_of(rows[0]) if len(rows) == 1 else 0
        if self.reused:
            self.reserve(length + new_tokens)
            cache = self.state.cache
            capacity = self.state.history.shape[1]
        else:
            self._state = None
            self._furthest = 0
            capacity = self._capacity_for(length + new_tokens)
            cache = _empty_cache(self.model, len(rows), capacity, self.dtype)

        state = _start(cache, *_padded(prompts, capacity), with_log_probs)
        for chunk in _chunks(self.reused, length - 1, capacity):
            tokens, counts = _padded([row[chunk] for row in rows], chunk.stop - chunk.start)
            state = _prefill(self.model, state, tokens, counts, self.backend)
        self._state = state

    def reserve(self, length: int) -> None:
        """Make room for sequences of this length."""
        if length > self.state.history.shape[1]:
            self._state = _grow(self.model, self.state, self._capacity_for(length), self.dtype)

    def decode(self, policy: Policy, steps: int) -> Chosen:
        """The tokens of `steps` more steps. They are -1 once a row has stopped."""
        self._state, chosen = _decode(self.model, self.state, policy, steps, MAX_STEPS, self.backend)
        return np.asarray(chosen)[:steps]

    def verify(self, policy: Policy, guesses: Ids) -> Chosen:
        """The next tokens of a single sequence: the guesses up to the first wrong one, and one token more."""
        self._furthest = max(self._furthest, int(np.asarray(self.state.lengths)[0]) + len(guesses))
        self._state, chosen, steps = _verify(self.model, self.state, policy, guesses, self.backend)
        return np.asarray(chosen)[: int(steps)]

    def skip_steps(self, count: int) -> None:
        """Count this many tokens of the prompt as new ones. The step decides the sampler's random numbers."""
        self._state = self.state._replace(step=self.state.step + count)

    def log_probs(self) -> Float[np.ndarray, "batch capacity"] | None:
        """Each new token's, at its position, if `read` was asked for them."""
        return None if self.state.log_probs is None else np.array(self.state.log_probs)

    def _capacity_for(self, length: int) -> int:
        return padded_size(length, MIN_CAPACITY, context_of(self.model))

    def _cached_tokens(self) -> Ids:
        """Those of a single sequence. A call that was interrupted has used the cache up."""
        state = self._state
        if state is None or len(state.history) != 1 or any(x.is_deleted() for x in jax.tree.leaves(state)):
            return np.zeros(0, np.int32)
        history, lengths, running = jax.device_get((state.history, state.lengths, state.running))
        return history[0, : lengths[0] - running[0]].copy()

    def _rewind_to_start_of(self, tokens: Ids) -> int:
        """Keep the cached tokens with which these begin, if the cache can forget the others. Returns how many."""
        cached = self._cached_tokens()
        common = _common_length(cached, tokens)
        self._furthest = max(self._furthest, len(cached))
        if common == 0 or self._furthest - common > max_rewind_of(self.model):
            return 0
        if common < len(cached):
            self._state = _rewind(self.model, self.state, np.array([len(cached) - common], np.int32))
        return common
