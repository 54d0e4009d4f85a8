"""Matrix Market files. SciPy reads them, once they have been checked for what it would misread.

That check and SciPy's reading take three times as long as Polars's CSV reader, so the usual files go to Polars.
"""

import io
import re
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy.io
import scipy.sparse

from sneppx_jax.sparse import symmetry
from sneppx_jax.sparse.structure import check_claim
from sneppx_jax.sparse.table import read_csv

BANNER = re.compile(rb"\s*%+\s*matrixmarket", re.IGNORECASE)
HEADER = re.compile(BANNER.pattern + rb"(?P<kind>.*)\n(?P<comment>\s*+%.*\n)*+\s*+(?P<sizes>.*)\n?", re.IGNORECASE)
COMMENTED_SIZES = re.compile(rb"\s*%+\s*(?P<sizes>\d+\s+\d+\s+(?P<entries>\d+))\s*")
NO_BREAK_SPACE = "\xa0".encode()

INTEGER = r"[+-]?[0-9]+"
REAL = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:nan|inf|infinity))"
VALUE_PATTERNS = {"pattern": [], "integer": [INTEGER], "unsigned-integer": [INTEGER], "complex": [REAL, REAL]}
REGULAR_FIELDS: dict[str, list[type[pl.DataType]]] = {"pattern": [], "integer": [pl.Int64], "real": [pl.Float64]}


class Header(NamedTuple):
    lines: int  # The banner, the comments and the sizes.
    end: int  # The byte at which the entries start.
    sizes: str
    shape: tuple[int, int]
    entries: int  # Lines that must follow.
    layout: str
    field: str
    symmetry: str


def has_banner(data: bytes) -> bool:
    return bool(BANNER.match(data))


def parse(data: bytes) -> scipy.sparse.coo_array:
    if not data.isascii():
        data = data.replace(NO_BREAK_SPACE, b" ")
    header = _read_header(data)
    matrix = _read_regular(data, header)
    if matrix is None:
        matrix = _read_with_scipy(data, header)
    if header.layout == "array" or header.symmetry == "general":
        return matrix
    return _with_other_triangle(matrix, header.symmetry)


def _read_header(data: bytes) -> Header:
    found = HEADER.match(data)
    if found is None:
        raise ValueError("it must start with a %%MatrixMarket line and a line of sizes")
    kind = found["kind"].decode().strip().lower()
    sizes = found["sizes"].decode()
    end = found.end()
    # Network Repository publishes files with the sizes in the last comment. The count of entries gives them away.
    commented = COMMENTED_SIZES.fullmatch(found["comment"] or b"")
    if commented and int(commented["entries"]) == _count_rows(data, found.end("comment")):
        sizes = commented["sizes"].decode()
        end = found.end("comment")
    lines = data.count(b"\n", 0, end - 1) + 1

    try:
        rows, columns, entries, *words = scipy.io.mminfo(io.BytesIO(f"%%MatrixMarket {kind}\n{sizes}\n".encode()))
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"lines 1-{lines}: cannot read {kind[:60]!r}, {sizes[:60]!r}: {error} The first line after the comments "
            "must count the rows, the columns and, for coordinates, the entries"
        ) from None
    header = Header(lines, end, sizes, (rows, columns), entries, *words)
    check_claim(header.shape, len(data))
    if header.symmetry != "general" and rows != columns:
        raise ValueError(f"line {lines}: a {header.symmetry} matrix must be square, got shape {header.shape}")
    if header.symmetry != "general" and header.layout == "array":
        below_diagonal = rows * (rows - 1) // 2
        diagonal = 0 if header.symmetry == "skew-symmetric" else rows
        return header._replace(entries=below_diagonal + diagonal)
    return header


def _read_regular(data: bytes, header: Header) -> scipy.sparse.coo_array | None:
    """Faultless coordinates with one space between fields, or None. Polars checks their spelling as it reads them."""
    if header.layout != "coordinate" or header.field not in REGULAR_FIELDS or header.entries == 0:
        return None
    frame = read_csv(data, header.lines, " ", [pl.Int32, pl.Int32, *REGULAR_FIELDS[header.field]])
    if frame is None or frame.height != header.entries or any(column.has_nulls() for column in frame):
        return None
    rows, columns, *values = (column.to_numpy() for column in frame)
    if min(rows.min(), columns.min()) < 1 or rows.max() > header.shape[0] or columns.max() > header.shape[1]:
        return None
    weights = values[0] if values else np.ones(header.entries)
    return scipy.sparse.coo_array((weights, (rows - 1, columns - 1)), header.shape)


def _read_with_scipy(data: bytes, header: Header) -> scipy.sparse.coo_array:
    text = _for_scipy(data, header)
    _check_spelling(text, header)
    # SciPy pads a short symmetric array, and allocates whatever a header claims. Other wrong counts it notices.
    if header.layout == "array" or not 0 < header.entries < len(data):
        _check_count(data, header)
    if header.entries == 0:
        return scipy.sparse.coo_array(header.shape)
    stream = io.BytesIO(text.replace(b"+", b"") if b"+" in text else text)  # SciPy refuses a leading plus.
    try:
        return scipy.sparse.coo_array(scipy.io.mmread(stream, spmatrix=False))
    except ValueError:
        _check_count(data, header)
        raise


def _for_scipy(data: bytes, header: Header) -> bytes:
    """The file with a tidy header of as many lines, so that SciPy's line numbers are right."""
    declared = header.symmetry if header.layout == "array" else "general"  # See `_with_other_triangle`.
    banner = f"%%MatrixMarket matrix {header.layout} {header.field} {declared}\n"
    head = banner + "%\n" * (header.lines - 2) + header.sizes + "\n"
    return b"".join([head.encode(), memoryview(data)[header.end :], b"\n"])


def _check_spelling(text: bytes, header: Header) -> None:
    """SciPy stops at the first character that fits no number, so it would read 1,5 as 1 and 1.5D+02 as 1.5."""
    indices = [INTEGER, INTEGER] if header.layout == "coordinate" else []
    entry = r"[ \t]+".join(indices + VALUE_PATTERNS.get(header.field, [REAL]))
    line = rf"[ \t]*(?:{entry}[ \t]*)?"
    whole = pl.Series([text]).cast(pl.String)  # Polars matches several times as fast as `re`.
    if whole.str.contains(rf"\A(?:%.*\n)+[^%\n]*\n(?:{line}\n)*\z").item():
        return
    entries = whole.str.split("\n")[0].slice(header.lines)
    index = (~entries.str.contains(f"^{line}$")).arg_true()[0]
    raise ValueError(
        f"line {header.lines + index + 1}: {entries[index][:60]!r} is not an entry of a {header.field} "
        f"{header.layout} matrix; mend it, or the first line"
    )


def _count_rows(data: bytes, start: int) -> int:
    return sum(1 for line in io.BytesIO(data[start:]) if not line.isspace())


def _check_count(data: bytes, header: Header) -> None:
    if (found := _count_rows(data, header.end)) != header.entries:
        raise ValueError(f"line {header.lines} claims {header.entries} entries, but {found} follow") from None


def _with_other_triangle(m: scipy.sparse.coo_array, kind: str) -> scipy.sparse.coo_array:
    """SciPy would mirror every entry, which doubles the values of a file that lists both triangles."""
    if symmetry.has_both_triangles(m):
        listed = scipy.sparse.csr_array((np.ones(m.nnz, bool), (m.row, m.col)), m.shape)
        twice = scipy.sparse.tril(listed.multiply(listed.T), -1)
        if twice.nnz:
            row, column = twice.row[0] + 1, twice.col[0] + 1
            raise ValueError(
                f"a {kind} matrix lists one triangle, but this has both ({row}, {column}) and ({column}, {row}); "
                f"if it lists every entry, change {kind!r} to 'general' in its first line"
            )
    if kind == "skew-symmetric":
        return symmetry.mirrored(m, -m.data)
    return symmetry.mirrored(m, m.data.conj() if kind == "hermitian" else m.data)
