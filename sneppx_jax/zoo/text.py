"""From a user's text to a model's answer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sneppx_jax.zoo import generation_config
from sneppx_jax.zoo.decoder import Decoder
from sneppx_jax.zoo.generation import stream
from sneppx_jax.zoo.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 400


def reply(
    model: Decoder, prompt: str, max_new_tokens: int | None = None, *, chat: bool = True, **options: Any
) -> Iterator[str]:
    """Stream the answer to a user's message, or with `chat=False` or no chat template, the text's continuation.

    It ends at the model's or the tokenizer's end token, at the context's limit, or after `max_new_tokens`, which is by
    default the model's own limit or else 400. `options` are those of `generate`.
    """
    if model.source is None:
        raise ValueError("model has no tokenizer, since it did not come from zoo.load")
    if not prompt:
        raise ValueError("prompt must not be empty")
    tokenizer = Tokenizer(Path(model.source))
    if chat and tokenizer.chat_template is not None:
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
    else:
        ids = tokenizer.encode(prompt)

    if options.get("stop_tokens") is None:
        ends = [*generation_config.end_tokens(model.config, model.generation_json), tokenizer.eos_token_id]
        options["stop_tokens"] = [token for token in ends if token is not None and token < model.config.vocab_size]
    if max_new_tokens is None and options.get("generation_config", True):
        max_new_tokens = generation_config.max_new_tokens(model.generation_json, len(ids))
    if max_new_tokens is None:
        max_new_tokens = DEFAULT_NEW_TOKENS
    room = max(1, model.config.context - len(ids))

    steps = stream(model, [ids], min(max_new_tokens, room), **options)
    return tokenizer.pieces((token for (token,) in steps if token is not None), ids)
