"""Text in and out: a model's tokenizer and its chat template."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from sneppx_jax.zoo.decoder import Decoder
from sneppx_jax.zoo.generation import stream
from sneppx_jax.zoo.loading import locate, read_json


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    """Jinja's sandbox, with the settings and helpers that Hugging Face's templates expect."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    return environment


class Tokenizer:
    """The tokenizer of a model's folder or name on the hub."""

    def __init__(self, name_or_folder: str | Path) -> None:
        folder = locate(name_or_folder, weights=False)
        text = (folder / "tokenizer.json").read_text("utf-8-sig")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        named = {name: value for name, value in settings.items() if name.endswith("_token") and value is not None}
        self._special = {name: x["content"] if isinstance(x, dict) else x for name, x in named.items()}
        template, own_file = settings.get("chat_template"), folder / "chat_template.jinja"
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.chat_template: str | None = own_file.read_text("utf-8-sig") if own_file.exists() else template

    def encode(self, text: str) -> list[int]:
        """Plain text, after any start token that the model expects."""
        return self._tokenizer.encode(text).ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Messages with a "role" and a "content", followed by the start of the assistant's turn."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; use encode")
        try:
            template = _environment().from_string(self.chat_template)
            text = template.render(messages=messages, add_generation_prompt=True, **self._special)
        except (jinja2.TemplateError, OverflowError) as error:
            raise ValueError(f"the chat template failed: {error}") from None
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return self._tokenizer.decode(list(tokens))

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that the tokens add to those `after` which they come, piece by piece, in whole characters."""
        decoder = tokenizers.decoders.DecodeStream(list(after), skip_special_tokens=True)
        return filter(None, (decoder.step(self._tokenizer, token) for token in tokens))


def reply(
    model: Decoder, prompt: str, max_new_tokens: int = 400, *, chat: bool = True, **options: Any
) -> Iterator[str]:
    """Stream the answer to a user's message, or with `chat=False` or no chat template, the text's continuation.

    It ends at the context's limit at the latest. `options` are those of `generate`.
    """
    if model.source is None:
        raise ValueError("model has no tokenizer, since it did not come from zoo.load")
    if not prompt:
        raise ValueError("prompt must not be empty")
    tokenizer = Tokenizer(Path(model.source))
    chat = chat and tokenizer.chat_template is not None
    ids = tokenizer.encode_chat([{"role": "user", "content": prompt}]) if chat else tokenizer.encode(prompt)
    steps = stream(model, [ids], min(max_new_tokens, max(1, model.config.context - len(ids))), **options)
    return tokenizer.pieces((token for (token,) in steps if token is not None), ids)
