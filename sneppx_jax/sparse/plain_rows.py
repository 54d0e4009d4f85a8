"""Rows of nothing but plain numbers, which NumPy reads far faster than the rules for any other row."""

import io
import re
import warnings

import numpy as np


def columns(text: str, delimiter: str, kinds: list[type]) -> list[np.ndarray] | None:
    """The columns as these types, or None unless every field is unsigned and spelled in the usual way."""
    gaps, data = " \t" if delimiter == " " else delimiter, f"\n{text}".encode()
    marks = ".eE+-" * (float in kinds)
    if gaps not in " \t,;" or data.translate(None, f"0123456789\n{gaps}{marks}".encode()) or not text.strip():
        return None
    starts = data.translate(bytes.maketrans(gaps.encode(), b"\n" * len(gaps)))
    if re.search(rb"\n0[0-9]", starts) or b"\n+" in starts or b"\n-" in starts:
        return None
    row = np.dtype([(f"field{place}", np.float64 if kind is float else np.int64) for place, kind in enumerate(kinds)])
    try:
        with warnings.catch_warnings(action="error"):  # Older NumPy only warns of a fraction in an integer.
            table = np.loadtxt(io.BytesIO(data), row, delimiter=None if delimiter == " " else delimiter, ndmin=1)
    except (ValueError, DeprecationWarning):
        return None
    found = [table[name] for name in row.names or ()]
    return found if all(np.isfinite(column).all() for column in found) else None


def numbered(ids: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `np.unique(ids, return_inverse=True)`, without a sort if the ids lie close together."""
    if ids.min() < 0 or ids.max() > 4 * ids.size:
        return np.unique(ids, return_inverse=True)
    present = np.zeros(ids.max() + 1, bool)
    present[ids] = True
    return np.flatnonzero(present), (present.cumsum(dtype=np.int32) - 1)[ids]
