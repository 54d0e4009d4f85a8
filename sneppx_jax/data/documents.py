"""Data files as tokens on the disk."""

from __future__ import annotations

import datetime
import functools
import hashlib
import importlib.metadata
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sneppx_jax.data import answers, encoding, store
from sneppx_jax.data.cache import Cache
from sneppx_jax.data.mapped import MappedArray
from sneppx_jax.data.reader import Reader
from sneppx_jax.data.records import Place
from sneppx_jax.data.windows import Stream
from sneppx_jax.zoo.tokenizer import Tokenizer

_BLOCK = 1 << 16


class Document(NamedTuple):
    """One text, row of ids or conversation."""

    tokens: np.ndarray
    mask: np.ndarray | None  # For a conversation, True for the tokens of its answers.


class Documents:
    """A memory-mapped sequence of `Document`s, from `tokenize`.

    Args:
        folder: Where the tokens are stored.
        files: The files that they came from.
        tokenizer: The one that made them. None for bytes, and for ids that came without one.

    Attributes:
        kind: "text", "ids" or "conversations".
        start: The token that the model expects before a text. It is not stored.
        end: The token that is stored after each text, if there are several.
    """

    def __init__(self, folder: Path, files: list[Path], tokenizer: Tokenizer | None) -> None:
        self.summary = store.check_whole(folder)
        self.tokenizer = tokenizer
        self.kind = self.summary.kind
        self.start = tokenizer.start_token_id if tokenizer and self.kind == "text" else None
        self.end = encoding.end_token(tokenizer, self.summary)
        self.held_out_text = (folder / "held_out").read_bytes() if "held_out" in self.summary.sizes else None
        self._files = files
        self._tokens = MappedArray(folder / "tokens", self.summary.dtype)
        self._starts = MappedArray(folder / "starts", "<i8")
        if self.kind == "conversations":
            self._answers = MappedArray(folder / "answers", bool)
            self._notes = MappedArray(folder / "notes", store.NOTE)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Document:
        number = range(len(self))[number]
        start, stop, *_ = *self._starts[number : number + 2], self.num_tokens
        mask = self._answers[start:stop] if self.kind == "conversations" else None
        return Document(self._tokens[start:stop].astype(np.int32), mask)

    def __repr__(self) -> str:
        return f"Documents({len(self):,} of kind {self.kind!r}, {self.num_tokens:,} tokens)"

    @property
    def num_tokens(self) -> int:
        """In all documents."""
        return len(self._tokens)

    @property
    def num_bytes(self) -> int | None:
        """Of the texts or of the answers. Ids are decoded for it, so without a tokenizer it is None."""
        return self.bytes_from(0)

    def bytes_from(self, first: int) -> int | None:
        """The bytes of text from a token to the end, for bits per byte.

        Args:
            first: 0, or the place of the first held-out token.
        """
        if self.kind != "ids":
            return len(self.held_out_text or b"") if first else self.summary.num_bytes
        if self.tokenizer is None:
            return None
        blocks = (self._tokens[start : start + _BLOCK].tolist() for start in range(first, self.num_tokens, _BLOCK))
        return sum(len(self.tokenizer.decode(block).encode()) for block in blocks)

    def stream(self, segments: bool) -> Stream:
        """All tokens, end to end.

        Args:
            segments: Keep the places where documents start.
        """
        return Stream(self._tokens, self._starts if segments and len(self) > 1 else None, self.start, self.end)

    def column(self, name: str) -> np.ndarray:
        """A field of every conversation's `store.NOTE`.

        Args:
            name: The field.
        """
        blocks = (self._notes[first : first + _BLOCK] for first in range(0, len(self), _BLOCK))
        return np.concatenate([block[name].copy() for block in blocks])

    @functools.cached_property
    def input_lengths(self) -> np.ndarray:
        """The context that each conversation needs. What follows its last answer needs none."""
        return self.column("inputs")

    def place(self, number: int) -> Place:
        """A conversation's file and line.

        Args:
            number: The conversation's index.
        """
        (note,) = self._notes[number : number + 1]
        return Place(self._files[note["file"]], int(note["line"]))


def read_documents(
    reader: Reader, tokenizer: Tokenizer | None, hold_out: bool, date: datetime.date | None, cache: Cache
) -> Documents:
    """From the cache, or by way of it."""
    day = date or datetime.date.today()
    documents = cache.get(
        reader,
        settings=(hold_out, tokenizer and _identity(tokenizer, day)),
        write=lambda folder: encoding.write_tokens(folder, reader, tokenizer, hold_out, day),
        read=lambda folder: Documents(folder, reader.files, tokenizer),
        title="Tokenising",
    )
    if skipped := documents.summary.skipped:
        first = documents.summary.first_skipped
        logging.getLogger(__name__).warning("Malformed records left out: %s. The first is %s.", f"{skipped:,}", first)
    return documents


def _identity(tokenizer: Tokenizer, day: datetime.date) -> object:
    """All that decides its ids."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(tokenizer.files().items())}
    versions = [importlib.metadata.version(library) for library in ("tokenizers", "transformers")]
    return digests, versions, day if answers.writes_date(tokenizer) else None
