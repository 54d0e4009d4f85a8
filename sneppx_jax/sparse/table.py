"""Split delimited text into columns. What the columns mean is left to `edge_list`."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from sneppx_jax._settings.graph_files import ReadOptions, option

# Both `re` and Polars take these patterns.
INTEGER = r"^[+-]?[0-9]+$"
NUMBER = r"^[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?$"
BLANK = r'^[\s,;"]*$'
MARKED = r"^\s*[#%]"
SPREADSHEET_ERROR = r"^\s*#(N/A|NAME\?|(DIV/0|REF|VALUE|NUM|NULL)!)"
WITH_ATTRIBUTES = r"""^(?P<fields>.*?).(?P<attributes>\{(?:['"].*)?\})\s*$"""
"""A row that ends in a Python dict, as NetworkX writes them."""


class Line(NamedTuple):
    number: int  # From 1.
    text: str


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns that are empty throughout are left out."""

    columns: list[pl.Series]  # Text without quotes and outer white space, or int64 where that prints as the same text.
    lines: Sequence[int]  # The line number of each row.
    delimiter: str
    comments: list[Line]
    attributes: pl.Series | None = None  # The text of the dict that ends each row.
    titles: list[str] | None = None  # If they have been taken off the columns already.

    def row(self, index: int) -> list[str]:
        return [str(column[index]) for column in self.columns]

    def text(self, index: int) -> pl.Series:
        """A column as text."""
        return self.columns[index].cast(pl.String)

    def without_first_row(self) -> Self:
        columns = [column.slice(1) for column in self.columns]
        attributes = None if self.attributes is None else self.attributes.slice(1)
        return dataclasses.replace(self, columns=columns, lines=self.lines[1:], attributes=attributes)


def first_true(condition: pl.Series) -> int | None:
    """The index of the first row that meets a condition."""
    return condition.arg_max() if condition.any() else None


def read_table(data: bytes, options: ReadOptions, are_titles: Callable[[list[str]], bool]) -> Table:
    """The rows of UTF-8 text. They must all have as many fields as the first.

    Args:
        are_titles: Whether the fields of a first row are certainly column titles.
    """
    comments, first, start = _find_first_row(data, options)
    with_attributes = re.match(WITH_ATTRIBUTES, first.text) if first.text.rstrip().endswith("}") else None
    delimiter = options.delimiter or find_delimiter(with_attributes["fields"] if with_attributes else first.text)
    fields = split_unquoted(first.text, delimiter)
    if not with_attributes and '"' not in first.text and all(fields) and are_titles(fields):
        columns = _read_below_titles(data, start, first, delimiter)
        if columns is not None and len(columns) == len(fields) > 1:
            lines = range(first.number + 1, first.number + 1 + len(columns[0]))
            return Table(columns, lines, delimiter, comments, titles=fields)
    columns = None if with_attributes else _read_regular(data, start, first, delimiter)
    if columns is not None:
        table = Table(columns, range(first.number, first.number + len(columns[0])), delimiter, comments)
    else:
        table = _read_line_by_line(data, delimiter, options, has_attributes=bool(with_attributes))
    if len(table.columns) < 2:
        raise _not_two_nodes(first)
    return table


def with_quotes_hidden(text: str) -> str:
    """Each quoted field becomes one letter, so that no delimiter is found inside it."""
    return re.sub(r'"[^"]*"', "x", text)


def find_delimiter(text: str) -> str:
    words = text.split()
    if len(words) > 1 and re.match(NUMBER, words[-1]) and all(re.match(INTEGER, word) for word in words[:2]):
        return " "  # Numbers may mix tabs and spaces, and a comma among them is a decimal mark.
    unquoted = with_quotes_hidden(text.strip())
    return next((mark for mark in "\t;," if mark in unquoted), " ")


def split_unquoted(text: str, delimiter: str) -> list[str]:
    fields = text.split(None if delimiter == " " else delimiter)
    return [field.strip() for field in fields]


def _not_two_nodes(line: Line) -> ValueError:
    return ValueError(
        f"line {line.number}: {line.text[:60]!r} is not two nodes; pass its delimiter (--delimiter), "
        f"or {option('skip_lines', line.number)} if it is a title"
    )


def _find_first_row(data: bytes, options: ReadOptions) -> tuple[list[Line], Line, int]:
    """The comments above the first row, that row, and the byte at which it starts."""
    comments: list[Line] = []
    stream = io.BytesIO(data)
    for number, raw in enumerate(stream, 1):
        line = Line(number, raw.decode().removesuffix("\n"))
        if number <= options.skip_lines or re.match(BLANK, line.text):
            continue
        is_comment = re.match(MARKED, line.text) and not re.match(SPREADSHEET_ERROR, line.text)
        if options.comments is False or not is_comment:
            return comments, line, stream.tell() - len(raw)
        comments.append(line)
    remedy = f"; if ids start with # or %, pass {option('comments', False)}" if comments else ""
    raise ValueError(f"there are no edges{remedy}")


def _read_regular(data: bytes, start: int, first: Line, delimiter: str) -> list[pl.Series] | None:
    """The columns by Polars's CSV reader, or None if the rows hold quotes, comments, padding or gaps."""
    separator = "\t" if delimiter == " " and "\t" in first.text else delimiter
    irregular = set('"#% \t') - {separator}
    if not (separator.isascii() and data.isascii()) or any(data.find(mark.encode(), start) >= 0 for mark in irregular):
        return None
    fields = first.text.split(separator)
    dtypes: list[type[pl.DataType]] = [pl.String] * len(fields)
    frame = None
    if len(fields) > 1 and fields[0].isdecimal() and fields[1].isdecimal():
        # Reading ids as integers takes half as long as converting text.
        frame = read_csv(data, first.number - 1, separator, [pl.Int64, pl.Int64, *dtypes[2:]])
    if frame is None or not _prints_as_read(frame, data, start):
        frame = read_csv(data, first.number - 1, separator, dtypes)
    if frame is None:
        return None
    columns = [column for column in frame if column.null_count() < frame.height]
    return None if not columns or any(column.has_nulls() for column in columns) else columns


def _prints_as_read(frame: pl.DataFrame, data: bytes, start: int) -> bool:
    """Whether no integer was spelled as 007, +7 or -0 are. Each such spelling is longer, so the sizes tell."""
    size = frame.height * frame.width - 1  # The separators, and the line ends between the rows.
    for column in frame:
        if column.dtype == pl.String:
            size += int(column.str.len_bytes().cast(pl.Int64).sum())
        elif column.has_nulls():
            return False
        else:
            size += _printed_size(column.to_numpy())
    return not data[start + size :].strip(b"\n")


def _printed_size(integers: np.ndarray) -> int:
    size = len(integers)
    if integers.min() < 0:
        size += int(np.count_nonzero(integers < 0))
        integers = np.abs(integers)
    for digits in range(1, len(str(integers.max()))):
        size += int(np.count_nonzero(integers >= 10**digits))
    return size


def _read_below_titles(data: bytes, start: int, titles: Line, delimiter: str) -> list[pl.Series] | None:
    """As `_read_regular`, from the next line. Without their titles, the columns of ids can be read as integers."""
    start += len(titles.text.encode()) + 1
    first = Line(titles.number + 1, data[start : data.find(b"\n", start)].decode())
    return _read_regular(data, start, first, delimiter)


def read_csv(data: bytes, skip_lines: int, separator: str, dtypes: Sequence[type[pl.DataType]]) -> pl.DataFrame | None:
    """Rows without quotes, with null for a missing field. None if a row does not fit: Polars would not name it."""
    try:
        return pl.read_csv(
            data.rstrip(b"\n") if data.endswith(b"\n\n") else data,
            skip_lines=skip_lines,
            separator=separator,
            has_header=False,
            quote_char=None,
            schema={str(index): dtype for index, dtype in enumerate(dtypes)},
        )
    except (pl.exceptions.PolarsError, OSError):
        return None


def _read_line_by_line(data: bytes, delimiter: str, options: ReadOptions, has_attributes: bool) -> Table:
    texts = pl.Series([data.decode()]).str.split("\n")[0]
    lines = pl.DataFrame({"text": texts}).with_row_index("number", offset=1).slice(min(options.skip_lines, len(texts)))
    is_comment = lines["text"].str.contains(MARKED) & ~lines["text"].str.contains(SPREADSHEET_ERROR)
    is_comment &= options.comments is not False
    comments = [Line(*row) for row in lines.filter(is_comment).iter_rows()]
    rows = lines.filter(~is_comment & ~lines["text"].str.contains(BLANK))

    attributes = None
    if has_attributes:
        parts = rows["text"].str.extract_groups(WITH_ATTRIBUTES).struct.unnest()
        attributes = parts["attributes"]
        rows = rows.with_columns(text=parts["fields"].fill_null(rows["text"]))

    fields = _split(rows, delimiter)
    width = _common_width(rows, fields, delimiter)
    cells = pl.DataFrame({"fields": fields}).select(
        pl.col("fields").list.get(index).str.strip_chars().alias(str(index)) for index in range(width)
    )
    columns = [column for column in cells if (column != "").any()]
    return Table(columns, rows["number"].to_list(), delimiter, comments, attributes)


def _split(rows: pl.DataFrame, delimiter: str) -> pl.Series:
    """The list of each row's fields."""
    texts = rows["text"]
    if texts.str.contains('"', literal=True).any():
        # No field holds a line feed, and Polars takes one string for each row far faster than a list.
        joined = ["\n".join(_split_quoted(Line(*row), delimiter)) for row in rows.iter_rows()]
        return pl.Series(joined).str.split("\n")
    return texts.str.extract_all(r"\S+") if delimiter == " " else texts.str.split(delimiter)


def _split_quoted(line: Line, delimiter: str) -> list[str]:
    if '"' not in line.text:
        return split_unquoted(line.text, delimiter)
    text = line.text.replace("\t", " ") if delimiter == " " else line.text
    try:
        return next(csv.reader([text.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(f"line {line.number}: cannot follow the quotes in {line.text[:60]!r}: {error}") from None


def _common_width(rows: pl.DataFrame, fields: pl.Series, delimiter: str) -> int:
    widths = fields.list.len()
    first = Line(*rows.row(0))
    if widths[0] < 2:
        raise _not_two_nodes(first)
    if (index := first_true(widths != widths[0])) is not None:
        line = Line(*rows.row(index))
        raise ValueError(
            f"line {line.number}: {line.text[:60]!r} has {widths[index]} fields when split at {delimiter!r}, but line "
            f"{first.number} has {widths[0]}; mend the line, or pass {option('skip_lines', line.number - 1)} if a "
            "title precedes it, or another delimiter (--delimiter)"
        )
    return widths[0]
