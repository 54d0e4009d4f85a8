"""The decoding loop, as pure functions that any caller can compile.

The cache holds all of a row's tokens but the latest. A step feeds the model that one, and chooses the next. Reading a
prompt therefore needs no logits, and the compiler leaves the model's head out of it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from sneppx_jax._core.modes import in_evaluation_mode
from sneppx_jax._core.numerics import widen
from sneppx_jax.lm.penalties import History, Penalties
from sneppx_jax.lm.protocol import Counts, LanguageModel, Tokens, backend_option, check_logits
from sneppx_jax.lm.sampling import Sampler
from sneppx_kernels.runtime.dispatch import BackendName


class Policy(NamedTuple):
    """How the next token is chosen, and when a row ends."""

    penalties: Penalties
    sampler: Sampler
    stops: Bool[Array, " vocabulary"]
    key: PRNGKeyArray


class State(NamedTuple):
    cache: PyTree
    history: History
    lengths: Int[Array, " batch"]  # The tokens in each row of the history.
    running: Bool[Array, " batch"]
    step: Int[Array, ""]


def prefill(
    model: LanguageModel, tokens: Tokens, cache: PyTree, counts: Counts | None, backend: BackendName | None
) -> PyTree:
    """The cache with these tokens of the prompts added."""
    _, cache = in_evaluation_mode(model).extend(tokens, cache, counts, **backend_option(backend))
    return cache


def start(cache: PyTree, history: History, lengths: Int[Array, " batch"]) -> State:
    """The state before the first new token, given a cache that holds all of each prompt but its last token."""
    return State(cache, history, lengths, running=jnp.ones(len(history), bool), step=jnp.int32(0))


def step(
    model: LanguageModel, state: State, policy: Policy, backend: BackendName | None
) -> tuple[State, Int[Array, " batch"]]:
    """One more token for each row. It is -1 for a row that has stopped, or whose logits hold NaN."""
    rows = jnp.arange(len(state.history))
    latest = state.history[rows, state.lengths - 1][:, None]
    counts = state.running.astype(jnp.int32)
    logits, cache = in_evaluation_mode(model).extend(latest, state.cache, counts, **backend_option(backend))
    check_logits(logits, latest, vocab_size=len(policy.stops))

    scores = policy.penalties(widen(logits[:, 0]), state.history, state.lengths, state.step, policy.stops)
    tokens = policy.sampler(scores, jax.random.fold_in(policy.key, state.step))
    tokens = jnp.where(state.running, tokens, -1)

    running = (tokens >= 0) & ~policy.stops[tokens]
    history = state.history.at[rows, state.lengths].set(tokens)
    return State(cache, history, state.lengths + running, running, state.step + 1), tokens


def decode(
    model: LanguageModel, state: State, policy: Policy, steps: ArrayLike, max_steps: int, backend: BackendName | None
) -> tuple[State, Int[Array, "max_steps batch"]]:
    """Take `steps` steps, which may be traced, or fewer if every row stops. Tokens of the steps not taken are -1."""
    first_step = state.step

    def is_unfinished(carry: tuple[State, Array]) -> Array:
        current, _ = carry
        return (current.step - first_step < steps) & current.running.any()

    def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
        current, chosen = carry
        following, tokens = step(model, current, policy, backend)
        return following, chosen.at[current.step - first_step].set(tokens)

    chosen = jnp.full((max_steps, len(state.history)), -1, jnp.int32)
    return lax.while_loop(is_unfinished, advance, (state, chosen)) if max_steps else (state, chosen)
