"""From the ids in an edge list to the numbers of its nodes."""

import re
import unicodedata
from decimal import Decimal

import numpy as np

INTEGER = re.compile(r"[+-]?[0-9]+")
FLOAT = re.compile(r"[+-]?[0-9]+(\.0|(\.[0-9]+)?[eE]\+[0-9]{2})")
"""An integer as data frames, R and `numpy.savetxt` write it. 3.000 is left out, since it may mean 3000."""


def _integer(spelling: str) -> str | None:
    """Its digits. 7.0 and 7e+00 are 7, while 007 stays as it is."""
    if INTEGER.fullmatch(spelling):
        return spelling
    if FLOAT.fullmatch(spelling) and (value := Decimal(spelling)) == int(value):
        return str(int(value))
    return None


def number(spellings: set[str], as_text: bool) -> tuple[dict[str, int], np.ndarray]:
    """Each spelling's node, and the ids in order. They are integers where that loses nothing."""
    whole = not as_text and all(map(_integer, spellings))
    name_of = {s: (whole and _integer(s)) or unicodedata.normalize("NFC", s) for s in spellings}
    names = sorted(set(name_of.values()))
    ids = np.array(sorted(names, key=int) if whole else names, object)
    places = {name: place for place, name in enumerate(ids)}
    if whole and all(str(int(name)) == name for name in names):
        numbers = list(map(int, ids))
        ids = np.array(numbers, np.int64 if max(map(abs, numbers)) < 2**63 else object)
    return {spelling: places[name] for spelling, name in name_of.items()}, ids


def stray_name(column: list[str]) -> int | None:
    """The row of the first name in a column of mostly integers: likely a missing value, a unit or a total."""
    names = {spelling for spelling in set(column) if _integer(spelling) is None}
    if not 0 < 2 * sum(map(names.__contains__, column)) < len(column):
        return None
    return next(row for row, spelling in enumerate(column) if spelling in names)


def numbered(ids: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `np.unique(ids, return_inverse=True)`, without a sort if the ids lie close together."""
    if ids.min() < 0 or ids.max() > 4 * ids.size:
        return np.unique(ids, return_inverse=True)
    present = np.zeros(ids.max() + 1, bool)
    present[ids] = True
    return np.flatnonzero(present), (present.cumsum(dtype=np.int32) - 1)[ids]
