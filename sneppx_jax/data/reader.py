"""Go through data files record by record."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, get_args

from sneppx_jax._core.checks import check_choice
from sneppx_jax._settings.training import DataFormat
from sneppx_jax.data import arrays, json_files, shapes
from sneppx_jax.data.records import PIECE_CHARACTERS, Piece, Place, Record
from sneppx_jax.data.sources import status_of

_DECOMPRESSORS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FORMATS = dict.fromkeys((".json", ".jsonl", ".jsonlines", ".ndjson"), "json") | {".npy": "npy", ".bin": "bare"}
_OTHER_FORMATS = {
    **dict.fromkeys((".parquet", ".arrow"), "write it as JSON Lines, as Polars's write_ndjson does"),
    **dict.fromkeys((".zst", ".zip", ".tar", ".tgz", ".7z"), "unpack it, or compress it with gzip"),
    **dict.fromkeys((".npz", ".pt"), "save the token ids with numpy.save"),
    **dict.fromkeys((".csv", ".tsv"), "write its rows as JSON Lines, or give data_format as text to learn it as it is"),
}


class Reader:
    """Iterating gives the files' records, which are all of one kind.

    Attributes:
        skipped: How many malformed records were left out, with `skip_malformed`.
        first_skipped: What was wrong with the first of them.
    """

    def __init__(
        self,
        files: list[Path],
        data_format: DataFormat | None = None,
        text_field: str | None = None,
        skip_malformed: bool = False,
    ) -> None:
        check_choice((None, *get_args(DataFormat)), data_format=data_format)
        self.files = files
        self.data_format = data_format
        self.text_field = text_field
        self.skip_malformed = skip_malformed
        self.total_bytes = sum(status_of(file).st_size for file in files)
        self.skipped = 0
        self.first_skipped = ""
        self._finished_bytes = 0
        self._open_file: BinaryIO | None = None

    @property
    def settings(self) -> tuple[object, ...]:
        """All that decides the records, beside the files."""
        return self.data_format, self.text_field, self.skip_malformed

    @property
    def bytes_read(self) -> int:
        """Of `total_bytes`, which is the size on the disk."""
        with contextlib.suppress(ValueError):  # The progress bar asks from its own thread, even between two files.
            return self._finished_bytes + (self._open_file.tell() if self._open_file else 0)
        return self._finished_bytes

    def reject(self, place: Place, error: ValueError) -> None:
        """Raise for a malformed record, or with `skip_malformed` count it."""
        if not self.skip_malformed:
            raise ValueError(f"{place}: {error}") from None
        self.skipped += 1
        self.first_skipped = self.first_skipped or f"{place}: {error}"

    def __iter__(self) -> Iterator[Record]:
        self._finished_bytes = self.skipped = 0
        self.first_skipped = ""
        first = None
        for file in self.files:
            for record in self._read(file):
                first = first or record
                if record.kind != first.kind:
                    raise ValueError(
                        f"{record.place} holds {record.kind}, but {first.place} holds {first.kind}; "
                        "give data of one kind"
                    )
                yield record
            self._finished_bytes += status_of(file).st_size
        if first is None:
            others = f", like the {len(self.files) - 1} others" if len(self.files) > 1 else ""
            raise ValueError(self.first_skipped or f"the data file {self.files[0]} is empty{others}")

    def _read(self, path: Path) -> Iterator[Record]:
        decompress = _DECOMPRESSORS.get(path.suffix.lower())
        suffix = (path.with_suffix("") if decompress else path).suffix.lower()
        if self.data_format is None and suffix in _OTHER_FORMATS:
            raise ValueError(f"the data file {path} has a format that cannot be read; {_OTHER_FORMATS[suffix]}")
        try:
            with path.open("rb") as self._open_file, (decompress or contextlib.nullcontext)(self._open_file) as file:
                yield from self._records(file, path, self.data_format or _FORMATS.get(suffix, "text"))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"cannot read the data file {path}: {getattr(error, 'strerror', 0) or error}") from None

    def _records(self, file: BinaryIO, path: Path, data_format: str) -> Iterator[Record]:
        if data_format == "npy":
            yield from arrays.read_npy(file, Place(path))
        elif data_format in ("bare", "uint16", "uint32"):
            yield from arrays.read_bare(file, Place(path), self.data_format)
        else:
            _check_is_text(file.peek(1), path)  # type: ignore[attr-defined]
            with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
                yield from self._json_records(text, path) if data_format == "json" else self._plain_text(text, path)

    def _plain_text(self, file: TextIO, path: Path) -> Iterator[Piece]:
        for piece in _text_pieces(file, path):
            if self.data_format is None and not piece.continues and _starts_with_record(piece, self.text_field):
                raise ValueError(
                    f"the data file {path} looks like JSON Lines, but is not named so; "
                    "give data_format as json, or as text to learn it as it is"
                )
            yield piece

    def _json_records(self, file: TextIO, path: Path) -> Iterator[Record]:
        try:
            for line, value in json_files.values(file):
                yield from self._parsed(value, Place(path, line))
        except json_files.BrokenJsonError as error:
            raise ValueError(f"{Place(path, error.line)}: {error}") from None

    def _parsed(self, value: object, place: Place) -> list[Record]:
        try:
            if isinstance(value, ValueError):
                raise value
            return [record for record in shapes.parse(value, place, self.text_field) if not _is_empty(record)]
        except ValueError as error:
            self.reject(place, error)
            return []


def _is_empty(record: Record) -> bool:
    return isinstance(record, Piece) and len(record.content) == 0


def _starts_with_record(piece: Piece, text_field: str | None) -> bool:
    first_line, _, _ = bytes(piece.content).lstrip().partition(b"\n")
    try:
        shapes.parse(json.loads(first_line), piece.place, text_field)
    except (ValueError, RecursionError):
        return False
    return True


def _check_is_text(content: bytes, path: Path) -> None:
    if b"\0" in content:
        raise ValueError(f"the data file {path} has NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")


def _text_pieces(file: TextIO, path: Path) -> Iterator[Piece]:
    """What `PIECES` would find in the whole text. A line's end starts the next piece."""
    line = 1
    line_end = ""
    continues = False
    while start := line_end + file.read(PIECE_CHARACTERS - len(line_end)):
        rest = file.readline(PIECE_CHARACTERS)
        line_end = "\n" if rest.endswith("\n") else ""
        content = (start + rest.removesuffix("\n")).encode("utf-8", "surrogateescape")
        _check_is_text(content, path)
        yield Piece(content, Place(path, line), continues)
        line += content.count(b"\n")
        continues = True
