"""One text in memory, with the batches that `load` gives for a file of it."""

from __future__ import annotations

import functools
import hashlib
import lzma
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from sneppx_jax._core.checks import check_int
from sneppx_jax._core.display import brief_repr
from sneppx_jax.data.batch import Batch
from sneppx_jax.data.holding_out import character_start, check_long_enough, held_out_size
from sneppx_jax.data.reader import Reader
from sneppx_jax.data.records import PIECES, Piece
from sneppx_jax.data.rows import ALL
from sneppx_jax.data.windows import Stream, Windows


def read_text(path: Path) -> bytes:
    """A text file's bytes, without a byte-order mark and with "\\n" for every line end.

    Args:
        path: The file.
    """
    return b"".join(bytes(piece.content) for piece in Reader([path], "text") if isinstance(piece, Piece))


def xz_bits_per_byte(text: bytes) -> float:
    return 8 * len(lzma.compress(text, preset=9)) / len(text)


def python_reference() -> bytes:
    """The language reference that ships with Python. Topics overlap, so each paragraph is kept only once."""
    paragraphs = (paragraph.strip("\n") for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(filter(None, dict.fromkeys(paragraphs))).encode()


@brief_repr
@dataclass(frozen=True)
class Corpus:
    """A text to model in windows of `context` tokens. The last tenth of its bytes, up to 256 KiB, is held out.

    Attributes:
        data: The text.
        context: Tokens in a window.
        encode: Gives the token ids of a text. By default each byte is a token.
        start: A token that takes the place of each window's first input, for models that expect one.
    """

    data: bytes
    context: int
    encode: Callable[[str], Sequence[int]] | None = None
    start: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", _as_bytes(self.data))
        check_int(1, context=self.context)
        tokens, boundary = self._tokens
        check_long_enough(len(tokens), boundary, self.context, "tokens" if self.encode else "bytes")

    @functools.cached_property
    def split(self) -> int:
        """Where the held-out bytes start. For a tokenizer, that is between two characters."""
        split = len(self.data) - held_out_size(len(self.data))
        return character_start(self.data, split) if self.encode else split

    @functools.cached_property
    def _tokens(self) -> tuple[np.ndarray, int]:
        """All of them, and how many are for training."""
        if self.encode is None:
            return np.frombuffer(self.data, np.uint8), self.split
        try:
            training_text = self.data[: self.split].decode()
            held_out_text = self.held_out.decode()
        except UnicodeDecodeError:
            raise ValueError("the data must be UTF-8 text for a pretrained model; save it as UTF-8") from None
        training = [np.array(self.encode(piece), np.int32) for piece in PIECES.findall(training_text)]
        held_out = [np.array(self.encode(piece), np.int32) for piece in PIECES.findall(held_out_text)]
        return np.concatenate([np.empty(0, np.int32), *training, *held_out]), sum(map(len, training))

    @property
    def held_out(self) -> bytes:
        return self.data[self.split :]

    @property
    def tokens_per_byte(self) -> float:
        """In the held-out text."""
        tokens, boundary = self._tokens
        return (len(tokens) - boundary) / len(self.held_out)

    def digest(self) -> str:
        """The SHA-256 of the text, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()

    def tokens_digest(self) -> str:
        """It changes with whatever decides the ids, in a tokenizer's files or in its library."""
        tokens, _ = self._tokens
        return hashlib.sha256(tokens.data).hexdigest()

    def xz_bits_per_byte(self) -> float:
        """What `xz -9` needs for the held-out text."""
        return xz_bits_per_byte(self.held_out)

    def training_batch(self, seed: int, step: int, batch_size: int, rows: slice = ALL) -> Batch:
        """Each epoch cuts the training text into windows at a new offset, and visits them in a new order.

        Args:
            seed: Decides the order of the data.
            step: The number of the training step, from 0.
            batch_size: The rows in the whole batch.
            rows: The part of each batch to return, such as one host's.
        """
        _, boundary = self._tokens
        return self._windows(0, boundary).shuffled(seed, step, batch_size, rows)

    def held_out_batches(self, batch_size: int, rows: slice = ALL) -> Iterator[Batch]:
        """Every held-out token once as a target, in batches of one shape.

        Args:
            batch_size: The rows in the whole batch.
            rows: The part of each batch to return, such as one host's.
        """
        tokens, boundary = self._tokens
        return iter(self._windows(boundary, len(tokens)).in_order(batch_size, rows))

    def _windows(self, first: int, stop: int) -> Windows:
        tokens, _ = self._tokens
        return Windows(Stream(tokens, start=self.start), first, stop, self.context, order_by_table=True)


def _as_bytes(data: object) -> bytes:
    """An array of token ids has a buffer too, whose raw bytes are not those ids."""
    if isinstance(data, bytes | bytearray | mmap.mmap):
        return data  # type: ignore[return-value]
    if isinstance(data, np.ndarray | memoryview) and np.asarray(data).dtype == np.uint8 and data.ndim == 1:
        return data.tobytes()
    given = f"an array of {data.dtype} with shape {data.shape}" if isinstance(data, np.ndarray) else type(data).__name__
    raise TypeError(
        f"data must be a text's bytes, got {given}; for other tokens, give the text and a tokenizer's encode"
    )
