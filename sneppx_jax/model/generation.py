"""Generation as one array, which can be traced, and as text for a model of bytes."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from sneppx_jax import lm
from sneppx_jax._core.checks import check_array, check_int, check_range, known
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax._core.text import harmless
from sneppx_jax._core.traceable import traceable
from sneppx_jax.lm import decoding
from sneppx_jax.lm.protocol import LanguageModel, check_fits_context, check_model, check_token_ids, context_of
from sneppx_jax.lm.settings import Setting, asks_to_sample, resolve


@automatically_sharded
def generate(
    model: LanguageModel,
    prompts: Int[Array, "batch time"],
    max_new_tokens: int,
    *,
    temperature: float | None = None,
    key: PRNGKeyArray | None = None,
    **settings: Setting,
) -> Int[Array, "batch max_new_tokens"]:
    """The next tokens: the likeliest at temperature 0, or else sampled with `key`. NaN logits give -1.

    Unlike `sx.lm.generate`, this function works under `jit` and never stops early.

    Args:
        model: Any language model.
        prompts: Token ids, in rows of one length.
        max_new_tokens: How many tokens to add to each row.
        temperature: By default 0, or 1 beside a filter such as `top_p`.
        key: The random key for sampling.
        **settings: The filters and penalties of `sx.lm.generate`.
    """
    check_model(model)
    batch, time = check_array("prompts", prompts, "batch time", jnp.integer)
    if time == 0:
        raise ValueError("prompts must hold at least one token")
    check_token_ids("prompts", prompts, model.vocab_size)
    check_int(0, max_new_tokens=max_new_tokens)
    check_fits_context(model, time, max_new_tokens)
    if temperature is None:
        temperature = 1.0 if asks_to_sample(settings) else 0.0
    check_range(0, **known(temperature=temperature))
    is_greedy = known(temperature=temperature) == {"temperature": 0}
    if key is None and not is_greedy:
        raise ValueError("key is required unless temperature is 0")

    # The temperature may be traced, so it goes to the sampler directly.
    resolved = resolve("{}", {"temperature": 0 if is_greedy else 1, **settings})
    sampler = resolved.sampler(model.vocab_size)
    policy = decoding.Policy(
        penalties=resolved.penalties(model.vocab_size, context_of(model), [time] * batch),
        sampler=sampler if is_greedy else sampler._replace(temperature=temperature),
        stops=jnp.zeros(model.vocab_size, bool),
        key=jax.random.key(0) if key is None else key,
    )
    return _generate(traceable(model), prompts, policy, max_new_tokens)


@functools.partial(jax.jit, static_argnames="count")
def _generate(model: LanguageModel, prompts: Array, policy: decoding.Policy, count: int) -> Array:
    batch, time = prompts.shape
    cache = model.init_cache(batch, time + count)
    if time > 1:
        cache = decoding.prefill(model, prompts[:, :-1], cache, None, None)
    history = jnp.pad(prompts.astype(jnp.int32), ((0, 0), (0, count)))
    state = decoding.start(cache, history, jnp.full(batch, time, jnp.int32))
    _, tokens = decoding.decode(model, state, policy, count, count, None)
    return tokens.T


def continue_text(
    model: LanguageModel,
    prompt: str,
    *,
    length: int = 400,
    temperature: float | None = 0.7,
    seed: int = 0,
    **settings: Any,
) -> str:
    """The prompt and `length` more bytes from a model of UTF-8 bytes, safe to print.

    Broken characters, and control characters that a terminal would act on, become U+FFFD.

    Args:
        model: A language model whose tokens are bytes.
        prompt: The text to continue.
        length: How many bytes to add.
        temperature: None leaves it to the model's own settings.
        seed: The seed for sampling.
        **settings: The filters and penalties of `sx.lm.generate`.
    """
    check_model(model)
    if model.vocab_size > 256:
        raise ValueError(f"model must predict bytes, but it has {model.vocab_size} tokens; use its tokenizer")
    if not prompt:
        raise ValueError("prompt must not be empty")
    check_int(0, length=length, seed=seed)
    check_range(0, 2**31, length=length, seed=seed)
    start = prompt.encode("utf-8", "surrogateescape")
    length = min(length, max(1, context_of(model) - len(start)))
    key = jax.random.key(seed)
    (new,) = lm.generate(model, [list(start)], length, temperature=temperature, key=key, **settings)
    return harmless((start + bytes(new)).decode("utf-8", "replace"))
