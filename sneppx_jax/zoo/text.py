"""From a user's text to a model's answer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sneppx_jax.lm import LanguageModel, stream
from sneppx_jax.lm.protocol import context_of
from sneppx_jax.lm.settings import stated_settings
from sneppx_jax.zoo.formats import generation_json
from sneppx_jax.zoo.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 400


def tokenizer_of(model: LanguageModel) -> Tokenizer:
    source = getattr(model, "source", None)
    if source is None:
        raise ValueError("model has no tokenizer, since it came neither from zoo.load nor from a run that has one")
    return Tokenizer(Path(source))


def can_chat(model: LanguageModel, tokenizer: Tokenizer) -> bool:
    return tokenizer.chat_template is not None and getattr(model, "knows_chat", True)


def _checked_strings(stop_strings: str | Sequence[str]) -> list[str]:
    strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop_strings must be texts that are not empty, got {stop_strings!r:.60}")
    return list(strings)


def _before_stop(pieces: Iterable[str], stop_strings: Sequence[str]) -> Iterator[str]:
    """The text up to the first stop string. An ending that may turn out to be the start of one is held back."""
    beginnings = {string[:end] for string in stop_strings for end in range(1, len(string))}
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(string) for string in stop_strings if string in held]:
            held = held[: min(found)]
            break
        safe = next((start for start in range(len(held)) if held[start:] in beginnings), len(held))
        if safe:
            yield held[:safe]
        held = held[safe:]
    if held:
        yield held


class Continuation:
    """What a model writes after some tokens. The options are checked at once, and the model runs as `pieces` is read.

    Attributes:
        pieces: The text.
        tokens: The ids so far.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_new_tokens: int | None = None,
        *,
        is_chat: bool,
        stop_strings: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        stated = json.loads(stated_settings(model, options.get("generation_config", True)))
        stated_strings = stated.pop("stop_strings", None) or []
        strings = _checked_strings(stated_strings if stop_strings is None else stop_strings)
        options["generation_config"] = stated

        if options.get("stop_tokens") is None:
            ends = [*getattr(model, "stop_tokens", ()), tokenizer.eos_token_id]
            if is_chat:
                ends.append(tokenizer.end_of_turn_id())
            options["stop_tokens"] = [token for token in ends if token is not None and token < model.vocab_size]
        if max_new_tokens is None:
            max_new_tokens = generation_json.max_new_tokens(json.dumps(stated), len(prompt))
        if max_new_tokens is None:
            max_new_tokens = DEFAULT_NEW_TOKENS
        room = max(1, context_of(model) - len(prompt))

        steps = stream(model, [prompt], min(max_new_tokens, room), **options)
        self.tokens: list[int] = []
        self.pieces = _before_stop(tokenizer.pieces(_recorded(steps, self.tokens), prompt), strings)


def _recorded(steps: Iterator[list[int | None]], record: list[int]) -> Iterator[int]:
    for (token,) in steps:
        assert token is not None
        record.append(token)
        yield token


def reply(
    model: LanguageModel, prompt: str, max_new_tokens: int | None = None, *, chat: bool = True, **options: Any
) -> Iterator[str]:
    """Stream the answer to a user's message, in pieces of text.

    It ends at the model's, the tokenizer's or the template's end token, or at the context's limit.

    Args:
        model: Any language model whose `source` is a folder with a tokenizer.
        prompt: The message.
        max_new_tokens: The most tokens in the answer. By default the limit in `generation_config.json`, or else 400.
        chat: False continues the prompt as plain text, as a model without a chat template always does.
        **options: Those of `generate`, and `stop_strings`: the answer ends before the first of these texts.
    """
    tokenizer = tokenizer_of(model)
    if not prompt:
        raise ValueError("prompt must not be empty")
    is_chat = chat and can_chat(model, tokenizer)
    ids = tokenizer.encode_chat([{"role": "user", "content": prompt}]) if is_chat else tokenizer.encode(prompt)
    return Continuation(model, tokenizer, ids, max_new_tokens, is_chat=is_chat, **options).pieces
