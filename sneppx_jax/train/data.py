"""Text as tokens: a training part, a held-out part, and batches that depend only on the seed and the step."""

import functools
import hashlib
import lzma
import mmap
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from sneppx_jax._core.checks import check_int
from sneppx_jax.train.losses import Batch

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1 << 18
ALL = slice(None)

_PIECES = re.compile(r"(?s:.{1,262144})[^\n]{0,262144}")
"""A tokenizer needs a hundred times a text's size in memory, so it gets pieces that end with a line."""


def read_text(path: Path) -> bytes:
    """A text file's bytes, without a byte-order mark and with "\\n" for every line end."""
    try:
        data = path.read_text("utf-8-sig", "surrogateescape").encode("utf-8", "surrogateescape")
    except OSError as error:
        raise ValueError(f"cannot read the data file {path}: {error.strerror}") from None
    if not data:
        raise ValueError(f"the data file {path} is empty")
    if b"\0" in data:
        raise ValueError(f"the data file {path} has NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")
    return data


def python_reference() -> bytes:
    """The language reference that ships with Python. Topics overlap, so each paragraph is kept only once."""
    paragraphs = (paragraph.strip("\n") for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(filter(None, dict.fromkeys(paragraphs))).encode()


@dataclass(frozen=True)
class Corpus:
    """A text to model in windows of `context` tokens. The last tenth of its bytes, up to 256 KiB, is held out.

    Attributes:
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
        if boundary <= self.context or boundary == len(tokens):
            needed = max(round(1 / HELD_OUT_SHARE), int((self.context + 1) / (1 - HELD_OUT_SHARE)) + 1)
            unit = "tokens" if self.encode else "bytes"
            raise ValueError(
                f"the data is too short: it has {len(tokens)} {unit}, and context={self.context} needs about {needed}"
            )

    @functools.cached_property
    def split(self) -> int:
        """Where the held-out bytes start. For a tokenizer, that is between two characters."""
        split = len(self.data) - min(int(len(self.data) * HELD_OUT_SHARE), MAX_HELD_OUT)
        while self.encode and 0 < split < len(self.data) and self.data[split] & 0xC0 == 0x80:
            split -= 1
        return split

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
        training = [np.array(self.encode(piece), np.int32) for piece in _PIECES.findall(training_text)]
        held_out = [np.array(self.encode(piece), np.int32) for piece in _PIECES.findall(held_out_text)]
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
        return hashlib.sha256(self.data).hexdigest()

    def tokens_digest(self) -> str:
        """It changes with whatever decides the ids, in a tokenizer's files or in its library."""
        tokens, _ = self._tokens
        return hashlib.sha256(tokens.data).hexdigest()

    def xz_bits_per_byte(self) -> float:
        """What `xz -9` needs for the held-out text."""
        return 8 * len(lzma.compress(self.held_out, preset=9)) / len(self.held_out)

    def training_batch(self, seed: int, step: int, batch_size: int, rows: slice = ALL) -> Batch:
        """Each epoch cuts the training text into windows at a new offset, and visits them in a new order.

        On many hosts, each takes only its own `rows` of the batch.
        """
        _, boundary = self._tokens
        windows = max(1, (boundary - self.context) // self.context)
        slack = boundary - windows * self.context
        starts = []
        for number in range(step * batch_size, (step + 1) * batch_size)[rows]:
            epoch, place = divmod(number, windows)
            starts.append(_window_starts(seed, epoch, windows, self.context, slack)[place])
        return self._batch(np.array(starts), masked=False)

    def held_out_batches(self, batch_size: int, rows: slice = ALL) -> Iterator[Batch]:
        """Every held-out token once as a target, in batches of one shape."""
        tokens, boundary = self._tokens
        for first in range(boundary - 1, len(tokens) - 1, batch_size * self.context):
            yield self._batch(first + self.context * np.arange(batch_size)[rows], masked=True)

    def _batch(self, starts: np.ndarray, masked: bool) -> Batch:
        positions = starts[:, None] + np.arange(self.context + 1)
        tokens = self._tokens[0].take(positions, mode="clip").astype(np.int32)
        if self.start is not None:
            tokens[:, 0] = self.start
        mask = positions[:, 1:] < len(self._tokens[0]) if masked else None
        return Batch(tokens[:, :-1], tokens[:, 1:], mask)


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


@functools.lru_cache(maxsize=64)  # A sweep goes through its seeds in turn.
def _window_starts(seed: int, epoch: int, windows: int, context: int, slack: int) -> np.ndarray:
    # RandomState, unlike Generator, gives the same numbers in every NumPy release.
    random = np.random.RandomState([seed, epoch])
    return random.randint(slack) + context * random.permutation(windows)
