r"""Edge lists as people publish them. What the rules cannot settle is an error that names the option that does.

>>> matrix, ids = parse(TextFile(b"# votes\nfrom,to,weight\n70,9,2.5\n", "ascii"), ReadOptions())
>>> ids.tolist(), matrix.toarray().tolist()
([9, 70], [[0.0, 0.0], [2.5, 0.0]])
"""

import csv
import dataclasses
import math
import re
import sys
from collections.abc import Sequence
from typing import Literal

import numpy as np
import scipy.sparse

from sneppx_jax._checks import check_choice, check_int
from sneppx_jax.sparse import node_ids
from sneppx_jax.sparse.node_ids import INTEGER
from sneppx_jax.sparse.text_file import TextFile

# Column titles, in lower case and with nothing but their letters and digits.
SOURCE = re.compile(r"(source|src|from|start|origin)(node)?(id)?|(node|id|vertex)1")
TARGET = re.compile(r"(target|dst|dest|destination|to|end)(node)?(id)?|(node|id|vertex)2")
WEIGHT = re.compile(r"(edge)?weights?|value|count|w")

COMMENT = re.compile(r"\s*(%|#(?!N/A|NAME\?|(DIV/0|REF|VALUE|NUM|NULL)!))")  # But not a spreadsheet's error.
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
EARLIEST_TIMESTAMP = 10**8  # 1973 in Unix seconds.
HEAD = 8  # Rows.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a file. All but `encoding` concern edge lists alone."""

    header: bool | None = None
    """Whether the first row holds column titles. None decides where that is clear."""
    weighted: bool | None = None
    """True takes the column titled as a weight, or else the third; False gives every edge weight 1."""
    names: bool = False
    """Take all ids as text. Otherwise a name in a column of mostly integers is an error."""
    delimiter: str | None = None
    """The character between fields; a space stands for any white space. None goes by the first row."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of the weights."""
    skip_lines: int = 0
    """Lines to pass over at the top, such as a title."""
    encoding: str = "utf-8-sig"
    """The text's encoding. The default is UTF-8, with or without a byte-order mark."""

    def __post_init__(self) -> None:
        check_choice((None, True, False), header=self.header, weighted=self.weighted)
        check_choice((True, False), names=self.names)
        check_choice((".", ","), decimal=self.decimal)
        check_int(0, skip_lines=self.skip_lines)
        if not isinstance(self.encoding, str):
            raise TypeError(f"encoding must be the name of one, such as 'latin-1'; got {self.encoding!r}")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character, got {self.delimiter!r}")


def option(name: str, value: object) -> str:
    """An option as both Python and the command line spell it."""
    return f"{name}={value!r} (--{name.replace('_', '-')} {value})"


def parse(file: TextFile, options: ReadOptions) -> tuple[scipy.sparse.coo_array, np.ndarray]:
    """The matrix with each edge's weight at [source, target], and the id of each node."""
    return _parse_mostly_plain(file, options) or _parse(file.text(), options)[:2]


def _parse_mostly_plain(file: TextFile, options: ReadOptions) -> tuple[scipy.sparse.coo_array, np.ndarray] | None:
    """The file's head settles what the columns mean. If the rest is plain, it needs no rules."""
    cut = file.head(HEAD, options.skip_lines)
    try:
        head, ids, (delimiter, width, places) = _parse(file.text(cut), options)
    except ValueError:
        return None
    if ids.dtype != np.int64 or options.decimal != "." or not places:
        return None
    kinds: list[type] = [int if place in places[:2] else float for place in range(width)]
    if (rest := file.columns(cut, delimiter, kinds)) is None:
        return None
    weights = rest[places[2]] if len(places) > 2 else np.ones(len(rest[0]))
    ends = [part for side, place in zip(head.coords, places, strict=False) for part in (ids[side], rest[place])]
    ids, nodes = node_ids.numbered(np.concatenate(ends))
    entries = np.concatenate([head.data, weights]), tuple(nodes.reshape(2, -1))
    return scipy.sparse.coo_array(entries, shape=(len(ids), len(ids))), ids


def _parse(text: str, options: ReadOptions) -> tuple[scipy.sparse.coo_array, np.ndarray, tuple[str, int, list[int]]]:
    """Also the delimiter, the fields in a row and, if no later row can change them, the places of ends and weight."""
    lines, columns, delimiter, width = _table(text, options)
    titles = None
    if _has_header(lines[0], columns, options.header):
        if not columns[0][0] and len(columns) > 2:  # A data frame's row numbers.
            del columns[0]
        titles, lines = [column.pop(0) for column in columns], lines[1:]
    if not lines:
        raise ValueError("there is a header but no edges")

    source, target = _endpoints(titles or []) or (0, 1)
    for end in source, target:
        if "" in columns[end]:
            raise ValueError(f"line {lines[columns[end].index('')]}: field {end + 1} should be a node, but is empty")
    others = [place for place in range(len(columns)) if place not in (source, target)]
    weight = _weight_column(lines[0], columns, others, titles, options.weighted)
    weights = np.ones(len(lines)) if weight is None else _weights(lines, columns[weight], options.decimal)

    index, ids = node_ids.number({*columns[source], *columns[target]}, options.names)
    for end in (source, target) if ids.dtype == object and not options.names else ():
        if (row := node_ids.stray_name(columns[end])) is not None:
            raise ValueError(
                f"line {lines[row]}: the id {columns[end][row][:60]!r} is not an integer, as most in its column are; "
                f"mend it, or pass {option('names', True)}"
            )
    ends = tuple(np.fromiter(map(index.__getitem__, columns[end]), np.int32) for end in (source, target))
    places = [source, target] if weight is None else [source, target, weight]
    settled = len(columns) == width and (len(places) == width or options.weighted is False)
    matrix = scipy.sparse.coo_array((weights, ends), shape=(len(ids), len(ids)))
    return matrix, ids, (delimiter, width, places if settled else [])


def _table(text: str, options: ReadOptions) -> tuple[list[int], list[list[str]], str, int]:
    """The line number of each row, the columns that are not empty throughout, the delimiter and a row's fields."""
    lines: list[int] = []
    cells: list[str] = []
    delimiter, width = options.delimiter, 0
    for number, line in enumerate(text.split("\n")[options.skip_lines :], options.skip_lines + 1):
        if not line.strip().strip(' \t,;"') or COMMENT.match(line):
            continue
        delimiter = delimiter or _delimiter(line)
        fields = _split(number, line, delimiter)
        width = width or len(fields)
        if width < 2:
            raise ValueError(
                f"line {number}: {line[:60]!r} is not two nodes; pass its delimiter (--delimiter), "
                f"or {option('skip_lines', number)} if it is a title"
            )
        if len(fields) != width:
            raise ValueError(
                f"line {number}: {line[:60]!r} has {len(fields)} fields when split at {delimiter!r}, but line "
                f"{lines[0]} has {width}; mend the line, or pass {option('skip_lines', number - 1)} if a title "
                "precedes it, or another delimiter (--delimiter)"
            )
        lines.append(number)
        cells += map(sys.intern, map(str.strip, fields))
    if not lines:
        raise ValueError("there are no edges")
    columns = [column for place in range(width) if any(column := cells[place::width])]
    if len(columns) < 2:
        raise ValueError(f"line {lines[0]}: {cells[0][:60]!r} is not two nodes, and the other columns are empty")
    return lines, columns, delimiter or " ", width


def _delimiter(line: str) -> str:
    words = line.split()
    if len(words) > 1 and NUMBER.fullmatch(words[-1]) and all(map(INTEGER.fullmatch, words[:2])):
        return " "  # Numbers may mix tabs and spaces, and a comma among them is a decimal mark.
    unquoted = re.sub(r'"[^"]*"', "x", line.strip())
    return next((mark for mark in "\t;," if mark in unquoted), " ")


def _split(number: int, line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    line = line.replace("\t", " ") if delimiter == " " else line
    try:
        return next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(f"line {number}: cannot follow the quotes in {line[:60]!r}: {error}") from None


def _titled(pattern: re.Pattern[str], titles: Sequence[str]) -> list[int]:
    return [place for place, title in enumerate(titles) if pattern.fullmatch(re.sub(r"[\W_]", "", title.lower()))]


def _endpoints(titles: Sequence[str]) -> tuple[int, int] | None:
    sources, targets = _titled(SOURCE, titles), _titled(TARGET, titles)
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def _has_header(line: int, columns: list[list[str]], header: bool | None) -> bool:
    if header is not None:
        return header
    first = [column[0] for column in columns]
    if _endpoints(first):
        return True
    if any(map(NUMBER.fullmatch, first)):
        return False
    if not first[1]:
        raise ValueError(f"line {line}: {first} is not an edge; if it is a title, pass {option('skip_lines', line)}")
    later = {*columns[0][1:], *columns[1][1:]}
    if not later or later.intersection(first[:2]):
        return False
    if all(map(INTEGER.fullmatch, later)) or _titled(WEIGHT, first[2:]):
        return True
    raise ValueError(
        f"line {line}: {first} could be column titles or an edge; "
        f"pass {option('header', True)} or {option('header', False)}"
    )


def _weight_column(
    line: int, columns: list[list[str]], others: list[int], titles: list[str] | None, weighted: bool | None
) -> int | None:
    """Which of the `others`, the columns that are not nodes, holds the weights."""
    if weighted and not others:
        raise ValueError(f"line {line}: there is no column of weights; leave out {option('weighted', True)}")
    if weighted is False or not others:
        return None
    if len(titled := [place for place in _titled(WEIGHT, titles or []) if place in others]) == 1:
        return titled[0]
    if titles and not weighted and not any(NUMBER.fullmatch(cell) for place in others for cell in columns[place]):
        return None  # Labels and remarks.
    cells = columns[others[0]]
    timestamps = all(INTEGER.fullmatch(cell) and int(cell) >= EARLIEST_TIMESTAMP for cell in cells)
    if weighted or (titles is None and len(others) == 1 and not timestamps):
        return others[0]
    title = f", titled {titles[others[0]]!r}," if titles else ""
    raise ValueError(
        f"line {line}: {cells[0]!r} in column {others[0] + 1} of {len(columns)}{title} may or may not be a weight; "
        f"pass {option('weighted', True)} or {option('weighted', False)}"
    )


def _weights(lines: list[int], cells: list[str], decimal: str) -> np.ndarray:
    other_mark = "," if decimal == "." else "."

    def weight(line: int, cell: str) -> float:
        numeric = NUMBER.fullmatch(cell)
        if numeric and other_mark not in cell and math.isfinite(value := float(cell.replace(",", "."))):
            return value
        remedy = option("decimal", other_mark) if numeric and other_mark in cell else option("weighted", False)
        fault = "a finite number without thousands marks" if re.search(r"\d\D\d{3}", cell) else "a finite number"
        raise ValueError(f"line {line}: the weight {cell!r} is not {fault}; mend it, or pass {remedy}")

    return np.fromiter(map(weight, lines, cells), np.float64)
