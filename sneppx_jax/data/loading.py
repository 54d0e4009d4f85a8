"""From paths to documents, a data set or a tokenizer."""

from __future__ import annotations

import copy
import datetime
from pathlib import Path

from sneppx_jax._core.checks import check_int
from sneppx_jax._settings.training import DataFormat
from sneppx_jax.data import bpe
from sneppx_jax.data.cache import Cache
from sneppx_jax.data.dataset import Dataset
from sneppx_jax.data.documents import Documents, read_documents
from sneppx_jax.data.reader import Reader
from sneppx_jax.data.sources import Paths, find_files
from sneppx_jax.zoo.tokenizer import Tokenizer

TokenizerChoice = Tokenizer | str | Path | None
"""None or "bytes", "bpe" to learn one from the data, a name on the hub, a folder, or a tokenizer itself."""


def load(
    paths: Paths,
    context: int,
    *,
    tokenizer: TokenizerChoice = None,
    vocab_size: int | None = None,
    chat_template: str | Path | None = None,
    held_out: Paths | None = None,
    segments: bool = True,
    data_format: DataFormat | None = None,
    text_field: str | None = None,
    skip_malformed: bool = False,
    date: datetime.date | None = None,
    order_by_table: bool = False,
    cache: bool = True,
    progress: bool = True,
) -> Dataset:
    """Batches of `context` tokens a row from files, folders and glob patterns, which are tokenised only once.

    Args:
        paths: Files, folders and glob patterns: one, or a sequence.
        context: Tokens in a row.
        tokenizer: None for bytes, "bpe" to learn one from the data, a name on the hub, a folder or a `zoo.Tokenizer`.
        vocab_size: Of the tokenizer that "bpe" learns. By default 2,048.
        chat_template: A Jinja file, or a model whose template takes the place of the tokenizer's.
        held_out: The data to score. By default a tenth of `paths`, up to 256 KiB or 256 conversations.
        segments: False is for a model that takes no `segment_ids`. A text then sees the end of the one before it, and
            each conversation has a row to itself.
        data_format: For every file, in place of what its suffix says.
        text_field: The field of each JSON record that holds its text.
        skip_malformed: Count and report the JSON records that cannot be read, and go on.
        date: For a chat template that writes today's.
        order_by_table: Shuffle texts as `Corpus` does, with a table of all windows, even if there are millions.
        cache: False keeps the tokens in temporary files, and leaves nothing behind.
        progress: Show a bar while tokenising.

    Raises:
        ValueError: The data is unusable. The message names the file, and the line of a record.
    """
    check_int(1, context=context)
    reading = data_format, text_field, skip_malformed
    held_out_files = [] if held_out is None else find_files(held_out)
    reader = Reader(find_files(paths, without=held_out_files), *reading)
    hold_out = held_out is None
    store = Cache(keeps=cache, progress=progress)
    if tokenizer == "bpe":
        tokenizer = bpe.learn(reader, vocab_size or bpe.DEFAULT_VOCAB_SIZE, hold_out, store)
    elif vocab_size is not None:
        raise ValueError('vocab_size applies only to tokenizer="bpe"')
    tokenizer = _chosen(tokenizer, chat_template)

    # The held-out data is the smaller, so its mistakes are found first.
    scored = None if hold_out else read_documents(Reader(held_out_files, *reading), tokenizer, False, date, store)
    documents = read_documents(reader, tokenizer, hold_out, date, store)
    if scored is not None and scored.kind != documents.kind:
        raise ValueError(f"the held-out data holds {scored.kind}, but the data holds {documents.kind}")
    return Dataset(documents, scored, context, segments, order_by_table)


def tokenize(
    paths: Paths,
    tokenizer: TokenizerChoice = None,
    *,
    chat_template: str | Path | None = None,
    data_format: DataFormat | None = None,
    text_field: str | None = None,
    skip_malformed: bool = False,
    progress: bool = True,
) -> Documents:
    """Each text or conversation as tokens, with nothing held out or left out.

    Args:
        paths: Files, folders and glob patterns: one, or a sequence.
        tokenizer: As for `load`.
        chat_template: As for `load`.
        data_format: As for `load`.
        text_field: As for `load`.
        skip_malformed: As for `load`.
        progress: As for `load`.
    """
    reader = Reader(find_files(paths), data_format, text_field, skip_malformed)
    store = Cache(progress=progress)
    if tokenizer == "bpe":
        tokenizer = bpe.learn(reader, bpe.DEFAULT_VOCAB_SIZE, False, store)
    return read_documents(reader, _chosen(tokenizer, chat_template), False, None, store)


def _chosen(tokenizer: TokenizerChoice, chat_template: str | Path | None) -> Tokenizer | None:
    if tokenizer is None or tokenizer == "bytes":
        if chat_template is not None:
            raise ValueError("chat_template needs a tokenizer")
        return None
    if isinstance(tokenizer, str | Path):
        tokenizer = Tokenizer(tokenizer)
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(f"tokenizer must be a zoo.Tokenizer, a name or a folder, got {type(tokenizer).__name__}")
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = _read_template(chat_template)
    return tokenizer


def _read_template(source: str | Path) -> str:
    file = Path(source).expanduser()
    if file.is_file() or file.suffix == ".jinja":
        try:
            return file.read_text("utf-8-sig")
        except UnicodeError:
            raise ValueError(f"the chat template {file} must be UTF-8 text") from None
    template = Tokenizer(source).chat_template
    if template is None:
        raise ValueError(f"{source} has no chat template")
    return template
