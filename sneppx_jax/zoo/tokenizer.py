"""A model's tokenizer and chat template, through Transformers' own classes.

Args:
    tokens: Token ids.
    messages: The conversation, as dicts with a "role" and a "content".
    variables: For the chat template, such as `tools` or `enable_thinking`.
    tools: The tools that the conversation offers, if any.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sneppx_jax.zoo import families, hub
from sneppx_jax.zoo.families import Json
from sneppx_jax.zoo.formats.config_json import read_json
from sneppx_jax.zoo.formats.gguf import tokenizer as gguf_tokenizer
from sneppx_jax.zoo.formats.gguf.header import is_gguf

if TYPE_CHECKING:
    import tokenizers
    from transformers import TokenizersBackend

REPLACEMENT = "\ufffd"
"""What bytes that are not a whole character decode to."""
STAND_IN = "7319504628013"
"""A message's content that is easy to find in what a template writes, and that no filter of Jinja's changes."""

Span = tuple[int, int]
"""Where a part of a text starts and ends, in characters."""


def _copy_as_utf8(source: Path, target: Path) -> None:
    """Transformers would refuse an editor's byte order mark, or put it into the prompt."""
    target.parent.mkdir(exist_ok=True)
    if source.name == "tokenizer.model":
        shutil.copyfile(source, target)
        return
    try:
        target.write_text(source.read_text("utf-8-sig"), "utf-8")
    except UnicodeError as error:
        raise ValueError(f"{source}: {error}; save it as UTF-8") from None


def _class_name(folder: Path, config: Json, settings: Json) -> str:
    """The class that `AutoTokenizer` picks. Importing that one imports PyTorch, if installed, which takes seconds."""
    model_type = str(config.get("model_type", "llama"))
    if model_type not in families.model_types():
        return "AutoTokenizer"
    family = families.find(model_type)
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if not declared or not family.trusts_declared_tokenizer:
        return family.tokenizer_class
    declared = str(declared).removesuffix("Fast")
    serialized = folder / "tokenizer.json"
    if declared == "LlamaTokenizer" and serialized.exists() and b'"ByteLevel"' in serialized.read_bytes():
        return "TokenizersBackend"  # DeepSeek declares Llama's class for a tokenizer of another kind.
    if declared == "PreTrainedTokenizer" or not declared.endswith("Tokenizer"):
        return "TokenizersBackend"  # It takes tokenizer.json as it is.
    return declared


def _load(folder: Path) -> "TokenizersBackend":
    with hub.quiet("transformers"):  # Without PyTorch, it warns that its models are unavailable.
        import transformers

    files = hub.tokenizer_files(folder)
    if not any(file.name in ("tokenizer.json", *hub.VOCABULARY_FILES) for file in files):
        raise FileNotFoundError(f"{folder} has no tokenizer.json; copy the tokenizer's files into it")
    if Path("tokenizer.model") in files and importlib.util.find_spec("sentencepiece") is None:
        raise ValueError(f"{folder} has a tokenizer.model and no tokenizer.json; pip install sentencepiece to read it")
    config = read_json(folder / "config.json")
    settings = read_json(folder / "tokenizer_config.json")
    kind = getattr(transformers, _class_name(folder, config, settings), transformers.TokenizersBackend)

    # Transformers sees copies of the tokenizer's data alone, and so none of a folder's code.
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
        for file in files:
            _copy_as_utf8(folder / file, copy / file)
        try:
            tokenizer = kind.from_pretrained(copy, trust_remote_code=False)
        except Exception as error:  # The libraries raise nothing narrower.
            raise ValueError(f"the tokenizer in {folder} cannot be read: {hub.first_line(error)}") from error
    return tokenizer


@contextlib.contextmanager
def _as_folder(source: Path) -> Iterator[Path]:
    if not is_gguf(source):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        gguf_tokenizer.write_files(source, Path(folder))
        yield Path(folder)


def _check_unicode(text: str) -> None:
    if bad := re.search(r"[\ud800-\udfff]", text):  # What Python makes of an argument that is not UTF-8.
        raise ValueError(f"the text is not valid Unicode: it has {bad[0]!r}; pass it as UTF-8")


class Tokenizer:
    """A model's tokenizer and chat template.

    Args:
        name_or_folder: The model's folder, its GGUF file or its name on the hub.
        revision: A branch, tag or commit on the hub.
    """

    def __init__(self, name_or_folder: str | Path, *, revision: str | None = None) -> None:
        with _as_folder(hub.locate(name_or_folder, revision, weights=False)) as folder:
            self._tokenizer = _load(folder)
            names = [Path("config.json"), *hub.tokenizer_files(folder)]  # The config decides the class.
            self._files = {name.as_posix(): (folder / name).read_bytes() for name in names if (folder / name).exists()}
        self._templates = self._tokenizer.chat_template

    def __repr__(self) -> str:
        return f"<Tokenizer of {self.vocab_size:,} tokens, with {'a' if self.chat_template else 'no'} chat template>"

    def files(self) -> dict[str, bytes]:
        """What a folder must hold to give this tokenizer again, with the chat template that it has now."""
        if self._templates == self._tokenizer.chat_template:
            return dict(self._files)
        files = {name: content for name, content in self._files.items() if not name.endswith(".jinja")}
        settings = json.loads(files.get("tokenizer_config.json", b"{}"))
        settings.pop("chat_template", None)
        files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
        if self.chat_template is not None:
            files["chat_template.jinja"] = self.chat_template.encode()
        return files

    @functools.cached_property
    def vocab_size(self) -> int:
        """One more than the highest id."""
        return max(self._tokenizer.get_vocab().values()) + 1

    @property
    def chat_template(self) -> str | None:
        """The only template, or the default one of several."""
        return self._templates.get("default") if isinstance(self._templates, dict) else self._templates

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self._templates = template

    @property
    def eos_token_id(self) -> int | None:
        """The id of the end token, which may differ from the config's."""
        return self._tokenizer.eos_token_id

    @functools.cached_property
    def start_token_id(self) -> int | None:
        """The token that `encode` puts before every text, if there is one."""
        marks = self.encode("")
        return marks[0] if marks and self.encode("a")[0] == marks[0] else None

    @functools.cached_property
    def special_tokens(self) -> tuple[str, ...]:
        """Those that `decode` leaves out, the longest first."""
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return tuple(sorted(filter(str.strip, tokens), key=len, reverse=True))

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """It matches any of `special_tokens`."""
        return re.compile("|".join(map(re.escape, self.special_tokens)) or "(?!)")

    def token_text(self, token: int | None) -> str:
        """How a special token is written, or nothing for None.

        Args:
            token: Its id.
        """
        return "" if token is None else self._tokenizer.convert_ids_to_tokens(token)

    def encode(self, text: str) -> list[int]:
        """The ids of a plain text, after any start token that the model expects.

        Args:
            text: The spelling of a special token in it becomes that token.
        """
        _check_unicode(text)
        return self._tokenizer.encode(text, verbose=False)

    def encode_batch(self, texts: list[str], *, offsets: bool = False) -> list["tokenizers.Encoding"]:
        """Many texts on all cores, with no start or end token added.

        Args:
            texts: The texts to encode.
            offsets: Also find where each token lies in its text, which takes longer.
        """
        backend = self._tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        encode = backend.encode_batch if offsets else backend.encode_batch_fast
        return encode(texts, add_special_tokens=False)

    def template_for(self, tools: object = None) -> str | None:
        """Some models have a second chat template, for conversations with tools."""
        if tools is not None and isinstance(self._templates, dict) and "tool_use" in self._templates:
            return self._templates["tool_use"]
        return self.chat_template

    def render_chat(self, messages: list[Json], template: str, variables: Json) -> tuple[str, list[Span]]:
        """The text that `apply_chat_template` would encode, and the template's `{% generation %}` blocks in it.

        Args:
            template: The chat template's Jinja source.
        """
        from transformers.utils.chat_template_utils import render_jinja_template

        has_blocks = re.search(r"\{%-?\s*generation\s*-?%\}", template) is not None
        try:
            (text,), blocks = render_jinja_template(
                [messages],
                chat_template=template,
                return_assistant_tokens_mask=has_blocks,
                **self._tokenizer.special_tokens_map | variables,
            )
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise ValueError(f"the chat template failed: {hub.first_line(error)}") from error
        return text, blocks[0] if has_blocks else []

    def answer_ending(self) -> str:
        """What the chat template writes after an answer, up to the first special token. It may be nothing."""
        if self.chat_template is None:
            return ""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": STAND_IN}]
        try:
            text, _ = self.render_chat(exchange, self.chat_template, {})
        except ValueError:  # It wants other messages than these.
            return ""
        _, _, ending = text.partition(STAND_IN)
        token = self.special_pattern.search(ending)
        return ending[: token.end()] if token else ending.rstrip()

    def end_of_turn_id(self) -> int | None:
        """The special token that ends an answer in the chat template, which may not be the end token."""
        token = self.special_pattern.search(self.answer_ending())
        return self._tokenizer.convert_tokens_to_ids(token[0]) if token else None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The ids of a conversation and the start of an answer, by Transformers' `apply_chat_template`."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template; use encode")
        _check_unicode(json.dumps(messages, ensure_ascii=False, default=str))
        variables.setdefault("add_generation_prompt", True)
        variables.setdefault("chat_template", self.template_for(variables.get("tools")))
        try:
            tokens = self._tokenizer.apply_chat_template(
                list(messages), return_dict=False, tokenizer_kwargs={"verbose": False}, **variables
            )
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise ValueError(f"the chat template failed: {hub.first_line(error)}") from error
        if not tokens:
            raise ValueError("the chat template gave no text; mend it, or do without it (--no-chat)")
        return tokens

    @property
    def response_template(self) -> Json | None:
        """How the model's makers say that its answers are parsed, if they do."""
        return getattr(self._tokenizer, "response_template", None)

    def parse_answer(self, tokens: list[int], prompt: list[int], template: Json, tools: list[Any]) -> Json:
        """The parts of an answer, by Transformers' `parse_response`.

        Args:
            prompt: The ids before the answer.
            template: A response template, which says how the model writes each part.
        """
        return self._tokenizer.parse_response(tokens, template, prefix=prompt, tools=tools)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        ids = [int(token) for token in tokens]
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that the tokens add to those `after` which they come, piece by piece, in whole characters.

        Bytes that never become a character give U+FFFD.

        Args:
            after: The ids that came before, which can decide whether the text starts with a space.
        """
        previous: list[int] = list(after)
        pending: list[int] = []
        piece = ""
        for token in tokens:
            pending.append(token)
            piece = self._added_text(previous, pending)
            if piece and not piece.endswith(REPLACEMENT):
                yield piece
                previous = pending
                pending = []
                piece = ""
        if piece:
            yield piece

    def _added_text(self, previous: list[int], new: list[int]) -> str:
        """A token's text depends on the one before it: a leading space is dropped at the start of a text."""
        before = self.decode(previous)
        whole = self.decode(previous + new)
        # The new bytes may complete a character that the previous tokens began.
        for start in (before, before.rstrip(REPLACEMENT)):
            if whole.startswith(start):
                return whole.removeprefix(start)
        # One bad byte makes a SentencePiece decoder replace the good ones before it too, and those are already out.
        return self.decode(new)
