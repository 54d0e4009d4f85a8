"""Turn records into tokens and write them, a few megabytes at a time."""

import datetime
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np

from sneppx_jax.data.answers import Transcriber, Transcript
from sneppx_jax.data.groups import Item, in_groups
from sneppx_jax.data.holding_out import mark_tail
from sneppx_jax.data.reader import Reader
from sneppx_jax.data.records import Conversation, Piece
from sneppx_jax.data.store import NOTE, Summary, Writer
from sneppx_jax.zoo.tokenizer import Tokenizer

END_BYTE = 0
"""It follows each of several texts of bytes. No text file may hold it."""

_GROUP_SIZE = 1 << 21
_SIZE_OF_A_RECORD = 256
"""What a group counts for each record beside its text, since very short ones take memory too."""


def end_token(tokenizer: Tokenizer | None, summary: Summary) -> int | None:
    if tokenizer is None:
        return END_BYTE if summary.kind == "text" else None
    return tokenizer.start_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def write_tokens(
    folder: Path, reader: Reader, tokenizer: Tokenizer | None, hold_out: bool, date: datetime.date
) -> None:
    """With `hold_out`, the end of texts or ids is marked. Conversations are chosen later, among those that fit."""
    records = iter(reader)
    first = next(records)
    records = itertools.chain([first], records)
    vocab_size = tokenizer.vocab_size if tokenizer else (256 if first.kind == "text" else 2**31)
    summary = Summary(first.kind, np.min_scalar_type(vocab_size - 1).str)

    with Writer(folder, summary, is_tokenised=tokenizer is not None and first.kind != "ids") as writer:
        if first.kind == "conversations":
            if tokenizer is None:
                raise ValueError(f"{first.place}: conversations need a tokenizer with a chat template, such as bpe")
            _write_conversations(writer, cast(Iterator[Conversation], records), tokenizer, date, reader)
        else:
            pieces = cast(Iterator[Piece], records)
            pieces = mark_tail(pieces, whole_characters=tokenizer is not None) if hold_out else pieces
            if first.kind == "text":
                _write_texts(writer, pieces, tokenizer)
            else:
                _write_ids(writer, pieces, end_token(tokenizer, summary), vocab_size)
        if writer.num_tokens == 0:
            raise ValueError(reader.first_skipped or f"{first.place}: the tokenizer gives no tokens for the data")
        summary.skipped = reader.skipped
        summary.first_skipped = reader.first_skipped
        writer.finish()


def _groups(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    return in_groups(items, lambda item: size(item) + _SIZE_OF_A_RECORD, _GROUP_SIZE)


def _with_tokens(pieces: Iterable[Piece], tokenizer: Tokenizer | None) -> Iterator[tuple[Piece, np.ndarray]]:
    if tokenizer is None:
        yield from ((piece, np.frombuffer(piece.content, np.uint8)) for piece in pieces)
        return
    for group in _groups(pieces, lambda piece: len(piece.content)):
        texts = [piece.text() for piece in group]
        tokens = [np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch(texts)]
        yield from zip(group, tokens, strict=True)


def _write_texts(writer: Writer, pieces: Iterable[Piece], tokenizer: Tokenizer | None) -> None:
    """A lone text gets no end token, which would be seen only once."""
    summary = writer.summary
    end = end_token(tokenizer, summary)
    ending = np.array([] if end is None else [end], summary.dtype)
    for piece, tokens in _with_tokens(pieces, tokenizer):
        if not piece.continues:
            if writer.num_documents:
                writer.add_tokens(ending)
                writer.data_digest.update(bytes([END_BYTE]))
            writer.start_documents()
        if piece.held_out:
            _mark_held_out(writer)
            writer.append("held_out", piece.content)
        writer.add_tokens(tokens)
        writer.data_digest.update(bytes(piece.content))
        summary.num_bytes += len(piece.content)
    if writer.num_documents > 1:
        writer.add_tokens(ending)


def _mark_held_out(writer: Writer) -> None:
    if writer.summary.held_out_from is None:
        writer.summary.held_out_from = writer.num_tokens


def _write_ids(writer: Writer, pieces: Iterable[Piece], end: int | None, vocab_size: int) -> None:
    """They stay as they are. A document also starts after each end token."""
    has_ended = False
    for piece in pieces:
        ids = np.asarray(piece.content)
        for extreme in int(ids.min()), int(ids.max()):
            if not 0 <= extreme < vocab_size:
                raise ValueError(f"{piece.place} has the token id {extreme}, outside the vocabulary [0, {vocab_size})")
        if not piece.continues:
            writer.data_digest.update(b"\xff" * 4)  # No id has these bytes.
        if has_ended or not piece.continues:
            writer.start_documents()
        if end is not None:
            writer.start_documents(np.flatnonzero(ids[:-1] == end) + 1)
            has_ended = ids[-1] == end
        if piece.held_out:
            _mark_held_out(writer)
        writer.add_tokens(ids)
        writer.data_digest.update(ids.astype("<i4").data)


def _write_conversations(
    writer: Writer, conversations: Iterable[Conversation], tokenizer: Tokenizer, date: datetime.date, reader: Reader
) -> None:
    file_numbers = {file: number for number, file in enumerate(reader.files)}
    transcripts = _with_transcripts(conversations, Transcriber(tokenizer, date), reader)
    for group in _groups(transcripts, lambda pair: len(pair[1].text)):
        encodings = tokenizer.encode_batch([transcript.text for _, transcript in group], offsets=True)
        for (conversation, transcript), encoding in zip(group, encodings, strict=True):
            is_answer = _in_answers(transcript, encoding.offsets)
            targets = np.flatnonzero(is_answer[1:])  # Nothing comes before the first token to predict it from.
            if targets.size == 0:
                reader.reject(conversation.place, ValueError("the record has no answer that follows a prompt"))
                continue
            answers = "".join(transcript.text[start:end] for start, end in transcript.answers)
            num_bytes = len(tokenizer.special_pattern.sub("", answers).encode())
            file, line = conversation.place

            writer.start_documents()
            writer.add_tokens(np.array(encoding.ids, np.int32), is_answer)
            writer.append("notes", np.array((targets[-1] + 1, targets.size, num_bytes, file_numbers[file], line), NOTE))
            content = conversation.messages, conversation.answers, conversation.variables
            writer.data_digest.update(json.dumps(content).encode())
            writer.summary.num_bytes += num_bytes


def _with_transcripts(
    conversations: Iterable[Conversation], transcribe: Transcriber, reader: Reader
) -> Iterator[tuple[Conversation, Transcript]]:
    for conversation in conversations:
        try:
            yield conversation, transcribe(conversation)
        except ValueError as error:
            reader.reject(conversation.place, error)


def _in_answers(transcript: Transcript, offsets: list[tuple[int, int]]) -> np.ndarray:
    """For each token, whether it overlaps an answer."""
    starts, ends = np.array(offsets, np.int32).reshape(-1, 2).T
    return np.any([(ends > start) & (starts < end) for start, end in transcript.answers], axis=0)
