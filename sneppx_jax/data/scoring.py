"""A model's score for each token of some documents."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sneppx_jax._core.traceable import traceable
from sneppx_jax.data.documents import Document, Documents
from sneppx_jax.data.groups import in_groups
from sneppx_jax.lm.protocol import LanguageModel, check_model, check_token_ids, context_of
from sneppx_jax.lm.scoring import Window, context_and_stride, target_log_probs, windows
from sneppx_jax.lm.sequences import padded_size
from sneppx_kernels.runtime.dispatch import BackendName

DEFAULT_CONTEXT = 2048

_SHORTEST_ROW = 32
_BATCH_TOKENS = 512
_GROUP_TOKENS = 1 << 15
"""Documents with about so many tokens are scored together, so that those of like length can share a batch."""


class Scored(NamedTuple):
    """The tokens of one document that count: all of a text, or the answers of a conversation."""

    tokens: np.ndarray
    log_probs: np.ndarray  # Natural logarithms.


class _Text(NamedTuple):
    """A document as the model reads it. `counts` and `log_probs` are for the tokens after the first."""

    tokens: np.ndarray
    counts: np.ndarray
    log_probs: np.ndarray


def score(
    model: LanguageModel,
    documents: Documents,
    *,
    context: int | None = None,
    stride: int | None = None,
    backend: BackendName | None = None,
) -> Iterator[Scored]:
    """Each document's scores, in order. No document sees another, and a long one is read in windows.

    A text's first token is predicted from the tokenizer's start token or, if it has none, its end token. Ids are read
    as they are, so their first has no score.

    Args:
        model: Any language model.
        documents: From `tokenize`, with the model's tokenizer.
        context: The most tokens that the model reads at once. By default 2,048, or the model's limit if that is less.
        stride: The tokens from one window to the next. By default half the context.
    """
    check_model(model)
    model = traceable(model)
    context = min(context_of(model), DEFAULT_CONTEXT) if context is None else context
    context, stride = context_and_stride(model, context, stride)
    check_token_ids("the tokenised data", np.array([documents.summary.highest_id]), model.vocab_size)

    def scored() -> Iterator[Scored]:
        texts = (_as_text(documents[number], documents) for number in range(len(documents)))
        for group in in_groups(texts, lambda text: len(text.tokens), _GROUP_TOKENS):
            for length, rows in _rows_by_length(group, context, stride).items():
                _fill_scores(model, rows, length, documents.start, backend)
            yield from (Scored(text.tokens[1:][text.counts], text.log_probs[text.counts]) for text in group)

    return scored()


def _as_text(document: Document, documents: Documents) -> _Text:
    tokens, mask = document
    opening = documents.end if documents.start is None else documents.start
    if documents.kind == "text" and opening is not None:
        tokens = np.insert(tokens, 0, opening)
    counts = np.ones_like(tokens, bool) if mask is None else np.asarray(mask)
    return _Text(tokens, counts[1:], np.zeros_like(tokens[1:], np.float32))


def _rows_by_length(group: list[_Text], context: int, stride: int) -> dict[int, list[tuple[_Text, Window]]]:
    """Rows are padded to powers of two, since each length compiles a program."""
    rows = collections.defaultdict(list)
    for text in group:
        for window in windows(len(text.counts), context, stride):
            if text.counts[window.first_scored : window.stop].any():
                length = padded_size(window.stop - window.start, _SHORTEST_ROW, context)
                rows[length].append((text, window))
    return rows


def _fill_scores(
    model: LanguageModel,
    rows: list[tuple[_Text, Window]],
    length: int,
    start_token: int | None,
    backend: BackendName | None,
) -> None:
    """As in training, a model that expects a start token gets it as each window's first input."""
    batch_size = max(_BATCH_TOKENS // length, 1)
    for first in range(0, len(rows), batch_size):
        batch = rows[first : first + batch_size]
        tokens = np.zeros((batch_size, length + 1), np.int32)
        for row, (text, (start, _, stop)) in zip(tokens, batch, strict=False):
            row[: stop + 1 - start] = text.tokens[start : stop + 1]
        if start_token is not None:
            tokens[:, 0] = start_token
        scores = np.asarray(target_log_probs(model, tokens[:, :-1], tokens[:, 1:], backend))
        for row, (text, (start, first_scored, stop)) in zip(scores, batch, strict=False):
            text.log_probs[first_scored:stop] = row[first_scored - start : stop - start]
