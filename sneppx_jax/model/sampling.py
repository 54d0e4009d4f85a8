"""Continue prompts, one token at a time, in one compiled loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from sneppx_jax._checks import check_array, check_int, check_range, known
from sneppx_jax._sampling import Sampler, check_top_p
from sneppx_jax._sharding import automatically_sharded
from sneppx_jax._text import harmless
from sneppx_jax.model.sneppx import Sneppx


@automatically_sharded
def generate(
    model: Sneppx,
    prompts: Int[Array, "batch time"],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    key: PRNGKeyArray | None = None,
) -> Int[Array, "batch max_new_tokens"]:
    """The next tokens: the likeliest at temperature 0, or else sampled with `key`. NaN logits give -1.

    Sampling is among the likeliest tokens that make up a share of `top_p`.
    """
    if check_array("prompts", prompts, "batch time", jnp.integer)[1] == 0:
        raise ValueError("prompts must hold at least one token")
    check_int(0, max_new_tokens=max_new_tokens)
    check_range(0, **known(temperature=temperature))
    check_top_p(top_p)
    if key is None and known(temperature=temperature) != {"temperature": 0}:
        raise ValueError("key is required unless temperature is 0")
    model.check_tokens(prompts)
    sampler = Sampler(temperature, top_p=None if top_p == 1 else top_p)
    return _generate(model, prompts, max_new_tokens, sampler, jax.random.key(0) if key is None else key)


@functools.partial(jax.jit, static_argnames="count")
def _generate(model: Sneppx, prompts: Array, count: int, sampler: Sampler, key: Array) -> Array:
    def advance(tokens: Array, state: Any) -> tuple[Array, Any]:
        logits, _, state = model.forward(tokens, state)
        return logits[:, -1], state

    def step(carry: tuple[Array, Any], key: Array) -> tuple[tuple[Array, Any], Array]:
        logits, state = carry
        token = sampler(logits, key)
        return advance(token[:, None], state), token

    batch, time = prompts.shape
    start = advance(prompts, model.init_state(batch, time + count))
    return jax.lax.scan(step, start, jax.random.split(key, count))[1].T


def continue_text(
    model: Sneppx, prompt: str, *, length: int = 400, temperature: float = 0.7, top_p: float = 1.0, seed: int = 0
) -> str:
    """The prompt and `length` more bytes from a model of UTF-8 bytes, safe to print.

    Broken characters, and control characters that a terminal would act on, become U+FFFD.
    """
    if not prompt:
        raise ValueError("prompt must not be empty")
    check_int(0, length=length, seed=seed)
    check_range(0, 2**31, length=length, seed=seed)
    start = prompt.encode("utf-8", "surrogateescape")
    key = jax.random.key(seed)
    tokens = generate(model, jnp.array([list(start)]), length, temperature=temperature, top_p=top_p, key=key)
    return harmless((start + bytes(tokens[0].tolist())).decode("utf-8", "replace"))
