"""Matrices and graphs from Matrix Market files, SciPy's .npz and edge lists, and their nodes under the file's ids."""

import gzip
import io
import math
import os
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.io
import scipy.sparse

from sneppx_jax._checks import check_int
from sneppx_jax.sparse import edge_list
from sneppx_jax.sparse.csr import CSR, check_shape
from sneppx_jax.sparse.edge_list import ReadOptions
from sneppx_jax.sparse.ranking import ConvergenceWarning, pagerank

ALWAYS_ALLOWED = 1 << 24
SIDE_PER_BYTE = 16
"""The most rows or columns for each uncompressed byte of a file, once there are more than `ALWAYS_ALLOWED`."""

BANNER = re.compile(r"\s*%+matrixmarket", re.IGNORECASE)
INTEGER = r"[+-]?+[0-9]++"
REAL = r"[+-]?+(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:e[+-]?+[0-9]++)?+|nan|inf(?:inity)?+)"
FIELDS = {"pattern": [], "integer": [INTEGER], "unsigned-integer": [INTEGER], "complex": [REAL, REAL]}


def read(path: str | os.PathLike[str], **options: Any) -> CSR:
    """The matrix in a Matrix Market file, a SciPy .npz or an edge list. `options` are those of `ReadOptions`."""
    return _read(Path(path), ReadOptions(**options))[0]


def read_graph(path: str | os.PathLike[str], **options: Any) -> tuple[CSR, np.ndarray]:
    """As `read`, with the file's own ids: `A[i, j]` is the weight of the edge from `ids[i]` to `ids[j]`.

    Matrix Market counts from 1 and .npz from 0. An edge list's ids are sorted, as numbers if all are integers.
    """
    A, ids = _read(Path(path), ReadOptions(**options))
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"{path}: a graph's matrix must be square, got shape {A.shape}")
    return A, np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids


def top_nodes(A: CSR, ids: np.ndarray, top: int = 10, **options: Any) -> list[tuple[int | str, float]]:
    """The ids and ranks of the `top` nodes by `pagerank(A, **options)`. It raises if that does not converge."""
    check_int(1, top=top)
    if np.shape(ids) != A.shape[:1]:
        raise ValueError(f"ids must have shape {A.shape[:1]}, one for each node; got {np.shape(ids)}")
    if A.dtype.kind == "c":
        raise ValueError(f"PageRank's weights must be real, got {A.dtype}")
    weights = np.asarray(A.values)
    if (bad := (weights < 0) | ~np.isfinite(weights)).any():
        source, target = ids[[np.asarray(ends)[bad][0] for ends in A.entries()[:2]]].tolist()
        raise ValueError(
            f"the edge from {source!r} to {target!r} has weight {weights[bad][0]:g}; "
            "PageRank's weights must be finite and not negative"
        )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = pagerank(A, **options)
        jax.effects_barrier()
    if not result.converged:
        raise ValueError(
            f"PageRank did not converge: after {result.iterations} iterations the change is {result.residual:.3g}; "
            "raise max_iterations (--max-iterations) or tolerance (--tolerance)"
        )
    ranks = np.asarray(result.ranks)
    order = np.argsort(-ranks, kind="stable")[:top]
    return list(zip(ids[order].tolist(), ranks[order].tolist(), strict=True))


def _read(path: Path, options: ReadOptions) -> tuple[CSR, np.ndarray | range]:
    name = path.name.lower()
    try:
        if name.endswith(".npz"):
            A = _npz(path)
            return A, range(A.shape[0])
        with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding=options.encoding) as file:
            text = file.read()
        if name.endswith((".mtx", ".mtx.gz")) or BANNER.match(text):
            A = _matrix_market(text)
            return A, range(1, A.shape[0] + 1)
        matrix, ids = edge_list.parse(text, options)
        return CSR.from_scipy(matrix), ids
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path}: {error}; save it as UTF-8, or pass its encoding (--encoding)") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise ValueError(f"{path}: the archive is cut short or damaged: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None


def _check_claim(shape: tuple[int, ...], size: int) -> None:
    """Refuse a shape whose row pointers or vectors would dwarf a file of `size` bytes."""
    if max(check_shape(shape)) > (limit := max(ALWAYS_ALLOWED, SIDE_PER_BYTE * size)):
        raise ValueError(
            f"the header claims shape {shape}, but the limit for a file of {size} bytes is {limit} a side; "
            "if that is meant, read it with SciPy and use CSR.from_scipy"
        )


def _npz(path: Path) -> CSR:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                old = np.lib.format.read_magic(file) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                shape, _, dtype = header(file)
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"{member.filename} claims shape {shape}, more than its {member.file_size} bytes hold")
        size = sum(member.file_size for member in archive.infolist())
    try:
        matrix = scipy.sparse.load_npz(path)  # It never unpickles.
        _check_claim(matrix.shape, size)
        return CSR.from_scipy(matrix)
    except (KeyError, TypeError, AttributeError, NotImplementedError) as error:
        raise ValueError(f"not a matrix from scipy.sparse.save_npz: {error}") from None


def _matrix_market(text: str) -> CSR:
    """SciPy reads 1,5 as 1, pads a short symmetric array and allocates what the header claims, so check first."""
    text = text.lower().replace("\xa0", " ") + "\n"
    if not (head := re.match(r"\s*%+matrixmarket(.*)\n(?:\s*+%.*\n)*+\s*+(.+)\n", text)):
        raise ValueError("it must start with a %%MatrixMarket line and a line of sizes")
    start = head.end()

    def line(position: int) -> int:
        return text.count("\n", 0, position) + 1

    # The same lines without the comments, so that SciPy's line numbers are the file's.
    header = f"%%MatrixMarket{head[1]}\n" + "%\n" * (line(start) - 3) + f"{head[2]}\n"
    try:
        rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(header.encode()))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"lines 1-{line(start) - 1}: cannot read {head[1].strip()!r}, {head[2]!r}: {error}") from None
    _check_claim((rows, columns), len(text))
    if symmetry != "general" and rows != columns:
        raise ValueError(f"line {line(start) - 1}: a {symmetry} matrix must be square, got shape {(rows, columns)}")
    if symmetry != "general" and layout == "array":
        entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2

    entry = r"[ \t]++".join([INTEGER] * 2 * (layout == "coordinate") + FIELDS.get(field, [REAL]))
    if bad := re.compile(rf"\n(?![ \t]*+(?:{entry}[ \t]*+)?+$)(.*)", re.MULTILINE).search(text, start - 1):
        raise ValueError(f"line {line(bad.end())}: {bad[1][:60]!r} is not an entry of a {field} {layout} matrix")
    found = text.count("\n", start) - len(re.compile(r"\n[ \t]*+(?=\n)").findall(text, start - 1))
    if found != entries:
        raise ValueError(f"line {line(start) - 1} claims {entries} entries, but {found} follow")
    if not entries:
        return CSR.from_scipy(scipy.sparse.coo_array((rows, columns)))
    stream = io.BytesIO((header + text[start:].replace("+", "")).encode())  # SciPy refuses a leading plus.
    return CSR.from_scipy(scipy.sparse.coo_array(scipy.io.mmread(stream, spmatrix=False)))
