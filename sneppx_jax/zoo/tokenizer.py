"""A model's tokenizer and chat template, through Transformers' own classes."""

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

if TYPE_CHECKING:
    from transformers import TokenizersBackend

REPLACEMENT = "\ufffd"
"""What bytes that are not a whole character decode to."""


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


def _check_unicode(text: str) -> None:
    if bad := re.search(r"[\ud800-\udfff]", text):  # What Python makes of an argument that is not UTF-8.
        raise ValueError(f"the text is not valid Unicode: it has {bad[0]!r}; pass it as UTF-8")


class Tokenizer:
    """The tokenizer of a model's folder, or of its name on the hub at a `revision`."""

    def __init__(self, name_or_folder: str | Path, *, revision: str | None = None) -> None:
        self._tokenizer = _load(hub.locate(name_or_folder, revision, weights=False))

    @property
    def chat_template(self) -> str | None:
        """The only template, or the default one of several."""
        templates = self._tokenizer.chat_template
        return templates.get("default") if isinstance(templates, dict) else templates

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self._tokenizer.chat_template = template

    @property
    def eos_token_id(self) -> int | None:
        """The id of the end token, which may differ from the config's."""
        return self._tokenizer.eos_token_id

    def encode(self, text: str) -> list[int]:
        """Plain text, after any start token that the model expects."""
        _check_unicode(text)
        return self._tokenizer.encode(text, verbose=False)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """Messages with a "role" and a "content", followed by the start of the assistant's turn.

        `variables`, such as `tools` or `enable_thinking`, go to Transformers' `apply_chat_template`.
        """
        if self.chat_template is None:
            raise ValueError("this model has no chat template; use encode")
        _check_unicode(json.dumps(messages, ensure_ascii=False, default=str))
        variables.setdefault("add_generation_prompt", True)
        try:
            tokens = self._tokenizer.apply_chat_template(
                list(messages), return_dict=False, tokenizer_kwargs={"verbose": False}, **variables
            )
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise ValueError(f"the chat template failed: {hub.first_line(error)}") from error
        if not tokens:
            raise ValueError("the chat template gave no text; mend it, or do without it (--no-chat)")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        ids = [int(token) for token in tokens]
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that the tokens add to those `after` which they come, piece by piece, in whole characters.

        Bytes that never become a character give U+FFFD.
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
