"""Documents as batches: a part to train on and a part to score.

Args:
    batch_size: The rows in the whole batch.
    rows: The part of each batch to read, such as one host's.
    documents: The tokenised data, from `tokenize`.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sneppx_jax._core.checks import check_int
from sneppx_jax._core.display import brief_repr
from sneppx_jax.data.batch import Batch
from sneppx_jax.data.conversations import ConversationRows
from sneppx_jax.data.corpus import xz_bits_per_byte
from sneppx_jax.data.documents import Documents
from sneppx_jax.data.holding_out import HELD_OUT_SHARE, check_long_enough
from sneppx_jax.data.rows import ALL
from sneppx_jax.data.shuffle import shuffled
from sneppx_jax.data.windows import Windows
from sneppx_jax.zoo.tokenizer import Tokenizer

MAX_HELD_OUT_CONVERSATIONS = 256


@brief_repr
@dataclass(frozen=True)
class Part:
    """Documents in rows of one length, from `batches`.

    Attributes:
        rows: The rows that the documents are cut or packed into.
        too_long: How many conversations were left out because they do not fit a row.
    """

    documents: Documents
    rows: Windows | ConversationRows
    too_long: int = 0

    def in_order(self, batch_size: int, rows: slice = ALL) -> Sequence[Batch]:
        """Every target once, in batches of one shape, each of which is read when it is asked for."""
        return self.rows.in_order(batch_size, rows)

    @functools.cached_property
    def num_targets(self) -> int:
        """In all the batches of `in_order`."""
        if isinstance(self.rows, ConversationRows):
            return self.rows.total("targets")
        if self.documents.kind == "text" and self.documents.end is not None:
            return self.rows.stop - self.rows.first
        return sum(int(batch.mask.sum()) for batch in self.in_order(256) if batch.mask is not None)

    @functools.cached_property
    def num_bytes(self) -> int | None:
        """Of the targets' text, or None for ids without a tokenizer."""
        if isinstance(self.rows, ConversationRows):
            return self.rows.total("bytes")
        return self.documents.bytes_from(self.rows.first)


def batches(documents: Documents, context: int, *, segments: bool = True) -> Part:
    """All of the documents in rows of `context` tokens, with none held out.

    Args:
        context: Tokens in a row.
        segments: As for `load`.
    """
    check_int(1, context=context)
    if documents.kind != "conversations":
        return Part(documents, Windows(documents.stream(segments), 0, documents.num_tokens, context))
    numbers = _fitting(documents, context)
    return Part(documents, ConversationRows(documents, numbers, context, segments), len(documents) - len(numbers))


def _fitting(documents: Documents, context: int) -> np.ndarray:
    """The numbers of the conversations that fit. The others are reported."""
    lengths = documents.input_lengths
    numbers = np.flatnonzero(lengths <= context).astype(np.min_scalar_type(len(lengths)))
    if len(numbers) < len(lengths):
        longest = int(lengths.argmax())
        report = (
            f"{len(lengths) - len(numbers):,} of {len(lengths):,} conversations are too long for context={context}, "
            f"and are left out; the longest, {documents.place(longest)}, needs {lengths[longest]}"
        )
        if len(numbers) == 0:
            raise ValueError(report)
        logging.getLogger(__name__).warning("%s.", report)
    return numbers


class Dataset:
    """Batches to train on and to score, from `load`.

    Args:
        held_out: The documents to score. None takes them from `documents`.
        segments: As for `load`.
        order_by_table: As for `load`.

    Attributes:
        context: Tokens in a row.
        tokenizer: None for bytes, and for ids that came without one.
        kind: "text", "ids" or "conversations".
    """

    def __init__(
        self, documents: Documents, held_out: Documents | None, context: int, segments: bool, order_by_table: bool
    ) -> None:
        self.context = context
        self.tokenizer: Tokenizer | None = documents.tokenizer
        self.kind = documents.kind
        self._documents = [documents] if held_out is None else [documents, held_out]
        if self.kind != "conversations":
            self._training, self._held_out = _divide_stream(documents, held_out, context, segments, order_by_table)
        elif held_out is None:
            self._training, self._held_out = _divide_conversations(documents, context, segments)
        else:
            self._training, self._held_out = (batches(part, context, segments=segments) for part in self._documents)

    def __repr__(self) -> str:
        return f"Dataset({self._training.documents}, {self.num_rows:,} rows of {self.context} tokens in an epoch)"

    def training_batch(self, seed: int, step: int, batch_size: int, rows: slice = ALL) -> Batch:
        """It depends on nothing but the arguments and the data. Each epoch visits the rows in a new order.

        Args:
            seed: Decides the order of the data.
            step: The number of the training step, from 0.
        """
        check_int(0, seed=seed)
        return self._training.rows.shuffled(seed, step, batch_size, rows)

    def held_out_batches(self, batch_size: int, rows: slice = ALL) -> Sequence[Batch]:
        """Every held-out target once, in batches of one shape, each of which is read when it is asked for."""
        return self._held_out.in_order(batch_size, rows)

    @property
    def num_rows(self) -> int:
        """In an epoch, which so takes `num_rows / batch_size` steps."""
        return self._training.rows.num_rows

    @property
    def too_long(self) -> int:
        """How many conversations were left out because they do not fit the context."""
        return self._training.too_long + self._held_out.too_long

    @property
    def highest_id(self) -> int:
        """In any batch."""
        marks = (token for part in self._documents for token in (part.summary.highest_id, part.start))
        return max(token for token in marks if token is not None)

    @property
    def vocab_size(self) -> int:
        """The tokenizer's. Without one, 256 or as many as the ids need."""
        return self.tokenizer.vocab_size if self.tokenizer else max(256, self.highest_id + 1)

    @property
    def stop_token(self) -> int | None:
        """The token that ends an answer, or each of several documents. A lone text has none."""
        documents = self._training.documents
        if self.kind == "conversations" and self.tokenizer:
            end_of_turn = self.tokenizer.end_of_turn_id()
            return self.tokenizer.eos_token_id if end_of_turn is None else end_of_turn
        return documents.end if len(documents) > 1 else None

    @functools.cached_property
    def tokens_per_byte(self) -> float | None:
        """In the held-out text, or None for ids without a tokenizer."""
        return self._held_out.num_targets / self._held_out.num_bytes if self._held_out.num_bytes else None

    def xz_bits_per_byte(self) -> float | None:
        """What `xz -9` needs for the held-out text, if that is the end of the data."""
        text = self._held_out.documents.held_out_text
        return xz_bits_per_byte(text) if text else None

    def digest(self) -> str:
        """Of the records, whatever files they are in and however these are saved."""
        return _joined([part.summary.data_sha256 for part in self._documents])

    def tokens_digest(self) -> str:
        """It changes with whatever decides the ids and the answers, in a tokenizer's files or in its library."""
        return _joined([part.summary.tokens_sha256 for part in self._documents])


def _joined(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _divide_stream(
    documents: Documents, held_out: Documents | None, context: int, segments: bool, order_by_table: bool
) -> tuple[Part, Part]:
    stream = documents.stream(segments)
    total = documents.num_tokens
    split = total if documents.summary.held_out_from is None else documents.summary.held_out_from
    unit = "bytes" if documents.kind == "text" and documents.tokenizer is None else "tokens"
    training = Part(documents, Windows(stream, 0, split, context, order_by_table))
    if held_out is None:
        check_long_enough(total, split, context, unit)
        return training, Part(documents, Windows(stream, split, total, context))
    if total <= context:
        raise ValueError(f"the data is too short: it has {total} {unit}, and context={context} needs {context + 1}")
    return training, batches(held_out, context, segments=segments)


def _divide_conversations(documents: Documents, context: int, segments: bool) -> tuple[Part, Part]:
    """Files are often sorted by topic, so the held-out conversations come from all over, the same for every seed."""
    numbers = _fitting(documents, context)
    if len(numbers) < 2:
        raise ValueError("the data is too short: it needs a conversation to train on, and another to hold out")
    count = min(math.ceil(len(numbers) * HELD_OUT_SHARE), MAX_HELD_OUT_CONVERSATIONS)
    chosen = sorted(shuffled(place, len(numbers), seed=0, epoch=0) for place in range(count))
    training = ConversationRows(documents, np.delete(numbers, chosen), context, segments)
    held_out = ConversationRows(documents, numbers[chosen], context, segments)
    return Part(documents, training, len(documents) - len(numbers)), Part(documents, held_out)
