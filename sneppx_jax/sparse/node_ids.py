"""From the ids in an edge list to the numbers of its nodes."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import polars as pl

from sneppx_jax._settings.graph_files import option
from sneppx_jax.sparse.table import INTEGER, first_true

FLOAT = r"^[+-]?[0-9]+(\.0|(\.[0-9]+)?[eE]\+[0-9]{2})$"
"""An integer as data frames, R and `numpy.savetxt` write it. 3.000 is left out, since it may mean 3000."""
SPREADSHEET_ROUNDED = r"^[0-9]([.,][0-9]{1,5})?E\+(1[1-9]|[2-9][0-9])$"
"""Spreadsheets save a number of 12 digits or more with only its first six."""
EXACT_IN_FLOAT64 = 2**53
ATTRIBUTES = r"(^|\s)\{(\}|')"


class Nodes(NamedTuple):
    ids: np.ndarray  # Sorted. They are integers where that loses nothing.
    numbers: list[np.ndarray]  # For each column, the index in `ids` of each of its cells.


def number_nodes(columns: Sequence[pl.Series], lines: Sequence[int], as_text: bool) -> Nodes:
    """Number the ids that occur in any of these columns."""
    if not as_text and (integers := _plain_integers(columns)) is not None:
        return _number_integers(integers)
    columns = [column.cast(pl.String) for column in columns]
    for column in columns:
        _check_ids(column, lines, as_text)
    spellings = pl.concat(columns).unique().to_list()
    ids, numbers = _number_spellings(spellings, as_text)
    return Nodes(
        ids, [column.replace_strict(spellings, numbers, return_dtype=pl.Int32).to_numpy() for column in columns]
    )


def number_two_sides(sources: pl.Series, targets: pl.Series, lines: Sequence[int], as_text: bool) -> Nodes:
    """Number the nodes of a bipartite graph, where source 1 and target 1 become "left:1" and "right:1"."""
    left = number_nodes([sources], lines, as_text)
    right = number_nodes([targets], lines, as_text)
    ids = [f"left:{node}" for node in left.ids] + [f"right:{node}" for node in right.ids]
    return Nodes(np.array(ids, object), [left.numbers[0], len(left.ids) + right.numbers[0]])


def _plain_integers(columns: Sequence[pl.Series]) -> list[np.ndarray] | None:
    """The columns as int64, unless a cell is not an integer as Python would print it."""
    arrays = []
    for column in columns:
        numbers = column.cast(pl.Int64, strict=False)
        if numbers.has_nulls():
            return None
        if column.dtype == pl.String:
            starts_with_zero_or_sign = column < "1"
            reprinted = numbers.filter(starts_with_zero_or_sign).cast(pl.String)
            if not reprinted.equals(column.filter(starts_with_zero_or_sign)):
                return None
        arrays.append(numbers.to_numpy())
    return arrays


def _number_integers(columns: list[np.ndarray]) -> Nodes:
    lowest = min(column.min() for column in columns)
    highest = max(column.max() for column in columns)
    if lowest < 0 or highest > 8 * len(columns[0]):
        ids, numbers = np.unique(np.concatenate(columns), return_inverse=True)
        return Nodes(ids, np.split(numbers, len(columns)))
    # Ids that lie close together fit a lookup table, which is far faster than sorting.
    present = np.zeros(highest + 1, bool)
    for column in columns:
        present[column] = True
    number_of = present.cumsum(dtype=np.int32) - 1
    return Nodes(np.flatnonzero(present), [number_of.take(column) for column in columns])


def _check_ids(column: pl.Series, lines: Sequence[int], as_text: bool) -> None:
    def refuse(condition: pl.Series, fault: str) -> None:
        if (row := first_true(condition)) is not None:
            raise ValueError(
                f"line {lines[row]}: the id {column[row][:60]!r} {fault}; mend it, or pass {option('names', True)}"
            )

    if as_text:
        return
    is_float = column.str.contains(FLOAT)
    values = column.cast(pl.Float64, strict=False)
    was_rounded = column.str.contains(SPREADSHEET_ROUNDED) | (is_float & (values.abs() >= EXACT_IN_FLOAT64))
    refuse(was_rounded, "has been rounded, which merges nodes")
    refuse(column.str.contains(ATTRIBUTES), "looks like the attributes in an adjacency list, not an edge list")
    # A few names among integers are likely missing values, units or totals.
    is_name = ~(column.str.contains(INTEGER) | (is_float & (values == values.floor())))
    if 2 * is_name.sum() < len(column):
        refuse(is_name, "is not an integer, as most in its column are")


def _digits(spelling: str) -> str | None:
    """Those of an integer. 7.0 and 7e+00 are 7, while 007 stays as it is."""
    if re.match(INTEGER, spelling):
        return spelling
    if re.match(FLOAT, spelling) and (value := Decimal(spelling)) == int(value):
        return str(int(value))
    return None


def _number_spellings(spellings: list[str], as_text: bool) -> tuple[np.ndarray, list[int]]:
    """The sorted ids, and the index among them of each spelling."""
    all_integers = not as_text and all(map(_digits, spellings))
    if all_integers:
        names = [str(_digits(spelling)) for spelling in spellings]
        ids = sorted(set(names), key=lambda name: (int(name), name))
    else:
        names = [unicodedata.normalize("NFC", spelling) for spelling in spellings]
        ids = sorted(set(names))
    number_of = {name: number for number, name in enumerate(ids)}
    numbers = [number_of[name] for name in names]

    if all_integers and all(str(int(name)) == name for name in ids):
        integers = [int(name) for name in ids]
        fits_int64 = max(map(abs, integers)) < 2**63
        return np.array(integers, np.int64 if fits_int64 else object), numbers
    return np.array(ids, object), numbers
