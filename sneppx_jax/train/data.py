"""Text as bytes: a training part, a held-out part, and batches that depend only on the seed and the step."""

import functools
import hashlib
import lzma
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from sneppx_jax._checks import check_int
from sneppx_jax.train.step import Batch

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1 << 18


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
    """Bytes to model in windows of `context`. The last tenth, up to 256 KiB, is held out."""

    data: bytes
    context: int

    def __post_init__(self) -> None:
        check_int(1, context=self.context)
        needed = max(round(1 / HELD_OUT_SHARE), int((self.context + 1) / (1 - HELD_OUT_SHARE)) + 1)
        if len(self.data) < needed:
            raise ValueError(
                f"the data is too short: it has {len(self.data)} bytes, and context={self.context} needs {needed}"
            )

    @property
    def split(self) -> int:
        return len(self.data) - min(int(len(self.data) * HELD_OUT_SHARE), MAX_HELD_OUT)

    @property
    def held_out(self) -> bytes:
        return self.data[self.split :]

    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def xz_bits_per_byte(self) -> float:
        """What `xz -9` needs for the held-out text."""
        return 8 * len(lzma.compress(self.held_out, preset=9)) / len(self.held_out)

    def training_batch(self, seed: int, step: int, batch_size: int) -> Batch:
        """Each epoch cuts the training text into windows at a new offset, and visits them in a new order."""
        windows = max(1, (self.split - self.context) // self.context)
        slack = self.split - windows * self.context
        places = (divmod(number, windows) for number in range(step * batch_size, (step + 1) * batch_size))
        starts = np.array([_epoch(seed, epoch, windows, self.context, slack)[place] for epoch, place in places])
        return self._batch(starts, masked=False)

    def held_out_batches(self, batch_size: int) -> Iterator[Batch]:
        """Every held-out byte once as a target, in batches of one shape."""
        for first in range(self.split - 1, len(self.data) - 1, batch_size * self.context):
            yield self._batch(first + self.context * np.arange(batch_size), masked=True)

    def _batch(self, starts: np.ndarray, masked: bool) -> Batch:
        positions = starts[:, None] + np.arange(self.context + 1)
        tokens = np.frombuffer(self.data, np.uint8).take(positions, mode="clip").astype(np.int32)
        mask = positions[:, 1:] < len(self.data) if masked else None
        return Batch(tokens[:, :-1], tokens[:, 1:], mask)


@functools.lru_cache(maxsize=2)
def _epoch(seed: int, epoch: int, windows: int, context: int, slack: int) -> np.ndarray:
    # RandomState, unlike Generator, gives the same numbers in every NumPy release.
    random = np.random.RandomState([seed, epoch])
    return random.randint(slack) + context * random.permutation(windows)
