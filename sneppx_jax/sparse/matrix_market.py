"""Matrix Market files."""

import contextlib
import io
import re
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

from sneppx_jax.sparse.csr import check_claim
from sneppx_jax.sparse.text_file import TextFile

BANNER = re.compile(r"\s*%+matrixmarket", re.IGNORECASE)
INTEGER = r"[+-]?+[0-9]++"
REAL = r"[+-]?+(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:e[+-]?+[0-9]++)?+|nan|inf(?:inity)?+)"
FIELDS = {"pattern": [], "integer": [INTEGER], "unsigned-integer": [INTEGER], "complex": [REAL, REAL]}
PLAIN_FIELDS: dict[str, list[type]] = {"pattern": [], "integer": [int], "real": [float]}


class _Header(NamedTuple):
    text: str  # As many lines as in the file, so that SciPy's line numbers are right, but without the comments.
    end: int
    shape: tuple[int, int]
    entries: int
    layout: str
    field: str
    symmetry: str


def has_banner(file: TextFile) -> bool:
    return bool(BANNER.match(file.data[:4096].decode(file.encoding, "replace")))


def parse(file: TextFile) -> scipy.sparse.coo_array:
    with contextlib.suppress(ValueError):  # The general rules find the same fault, and name its line.
        if (matrix := _parse_plain(file)) is not None:
            return matrix
    return _parse(_normalized(file.text()) + "\n")


def _normalized(text: str) -> str:
    return text.lower().replace("\xa0", " ")


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _header(text: str, size: int) -> _Header:
    if not (head := re.match(r"\s*%+matrixmarket(.*)\n(?:\s*+%.*\n)*+\s*+(.+)\n", text)):
        raise ValueError("it must start with a %%MatrixMarket line and a line of sizes")
    last = _line(text, head.end()) - 1
    header = f"%%MatrixMarket{head[1]}\n" + "%\n" * (last - 2) + f"{head[2]}\n"
    try:
        rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(header.encode()))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"lines 1-{last}: cannot read {head[1].strip()!r}, {head[2]!r}: {error}") from None
    check_claim((rows, columns), size)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"line {last}: a {symmetry} matrix must be square, got shape {(rows, columns)}")
    if symmetry != "general" and layout == "array":
        entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    return _Header(header, head.end(), (rows, columns), entries, layout, field, symmetry)


def _parse_plain(file: TextFile) -> scipy.sparse.coo_array | None:
    """The usual kinds of matrix, if every entry is spelled in the usual way."""
    head = _normalized(file.text(cut := file.head(1)))
    h = _header(head, len(file.data))
    usual = h.layout == "coordinate" and h.field in PLAIN_FIELDS and h.symmetry in ("general", "symmetric")
    found = file.columns(cut, " ", [int, int, *PLAIN_FIELDS[h.field]]) if usual and h.end == len(head) else None
    if found is None or len(found[0]) != h.entries:
        return None
    rows, columns, values = (*found, np.ones(h.entries))[:3] if h.field == "pattern" else found
    rows -= 1
    columns -= 1
    if h.symmetry == "symmetric":
        off = rows != columns
        rows, columns, values = (np.append(x, y[off]) for x, y in ((rows, columns), (columns, rows), (values, values)))
    return scipy.sparse.coo_array((values, (rows, columns)), h.shape)


def _parse(text: str) -> scipy.sparse.coo_array:
    """SciPy reads 1,5 as 1, pads a short symmetric array and allocates what the header claims, so check first."""
    h = _header(text, len(text))
    entry = r"[ \t]++".join([INTEGER] * 2 * (h.layout == "coordinate") + FIELDS.get(h.field, [REAL]))
    if bad := re.compile(rf"\n(?![ \t]*+(?:{entry}[ \t]*+)?+$)(.*)", re.MULTILINE).search(text, h.end - 1):
        kind = f"{h.field} {h.layout}"
        raise ValueError(f"line {_line(text, bad.end())}: {bad[1][:60]!r} is not an entry of a {kind} matrix")
    found = text.count("\n", h.end) - len(re.compile(r"\n[ \t]*+(?=\n)").findall(text, h.end - 1))
    if found != h.entries:
        raise ValueError(f"line {_line(text, h.end) - 1} claims {h.entries} entries, but {found} follow")
    if not h.entries:
        return scipy.sparse.coo_array(h.shape)
    stream = io.BytesIO((h.text + text[h.end :].replace("+", "")).encode())  # SciPy refuses a leading plus.
    return scipy.sparse.coo_array(scipy.io.mmread(stream, spmatrix=False))
