"""Text in and out: a model's tokenizer and its chat template."""

import datetime
import json
import re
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


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path}: {error}; save it as UTF-8") from None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as `eos_token`. A flag such as `add_bos_token` is none."""
    tokens: dict[str, Any] = {}
    for name, value in settings.items():
        if name.endswith("_token") and not isinstance(value, bool | None):
            tokens[name] = value.get("content") if isinstance(value, dict) else value
            if not isinstance(tokens[name], str):
                raise ValueError(f"the tokenizer's {name} must be text, or an object with a content; got {value!r}")
    return tokens


def _template(setting: Any) -> str | None:
    """The only template, or the default one of several."""
    if isinstance(setting, list) and all(isinstance(entry, dict) for entry in setting):
        setting = next((entry.get("template", entry) for entry in setting if entry.get("name") == "default"), None)
    if not isinstance(setting, str | None):
        raise ValueError(f"the tokenizer's chat_template must be text, or a list of named ones; got {setting!r:.60}")
    return setting


class Tokenizer:
    """The tokenizer of a model's folder or name on the hub."""

    def __init__(self, name_or_folder: str | Path) -> None:
        folder = locate(name_or_folder, weights=False)
        text = _read_text(folder / "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._special, own_file = _special_tokens(settings), folder / "chat_template.jinja"
        self.chat_template = _read_text(own_file) if own_file.exists() else _template(settings.get("chat_template"))

    def encode(self, text: str) -> list[int]:
        """Plain text, after any start token that the model expects."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Messages with a "role" and a "content", followed by the start of the assistant's turn."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; use encode")
        try:
            template = _environment().from_string(self.chat_template)
            text = template.render(messages=messages, add_generation_prompt=True, **self._special)
        except (jinja2.TemplateError, ArithmeticError, TypeError) as error:
            raise ValueError(f"the chat template failed: {error}") from None
        if not text:
            raise ValueError("the chat template gave no text; mend it, or do without it (--no-chat)")
        return self._encode(text, add_special_tokens=False)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if bad := re.search(r"[\ud800-\udfff]", text):  # What Python makes of an argument that is not UTF-8.
            raise ValueError(f"the text is not valid Unicode: it has {bad[0]!r}; pass it as UTF-8")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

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
