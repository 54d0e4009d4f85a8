"""Matrices and graphs from Matrix Market files, SciPy's .npz and edge lists."""

from __future__ import annotations

import math
import os
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sneppx_jax._settings.graph_files import ReadOptions
from sneppx_jax.sparse import symmetry
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.structure import check_claim
from sneppx_jax.sparse.text_file import read_text


class _Contents(NamedTuple):
    matrix: CSR
    ids: np.ndarray | range


def read(path: str | os.PathLike[str], **options: Any) -> CSR:
    """The matrix in a Matrix Market file, a SciPy .npz or an edge list.

    Args:
        path: The file. Text may be compressed with gzip, bz2 or xz.
        **options: The fields of `ReadOptions`, such as `delimiter`, `header` and `weighted`.
    """
    return _read(Path(path), ReadOptions(**options)).matrix


def read_graph(path: str | os.PathLike[str], directed: bool | None = None, **options: Any) -> tuple[CSR, np.ndarray]:
    """As `read`, with the file's own ids: `A[i, j]` is the weight of the edge from `ids[i]` to `ids[j]`.

    Matrix Market counts from 1 and .npz from 0. An edge list's ids are sorted, as numbers if all are integers.
    Edges lead both ways where the file declares them undirected, unless `directed` says otherwise.

    Args:
        path: The file. Text may be compressed with gzip, bz2 or xz.
        directed: False makes every edge lead both ways. By default the file decides, and else edges are directed.
        **options: The fields of `ReadOptions`, such as `delimiter`, `header` and `weighted`.
    """
    A, ids = _read(Path(path), ReadOptions(directed=directed, **options))
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"{path}: a graph's matrix must be square, got shape {A.shape}")
    return A, np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids


def _read(path: Path, options: ReadOptions) -> _Contents:
    try:
        return _read_npz(path, options) if path.suffix.lower() == ".npz" else _read_text(path, options)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_text(path: Path, options: ReadOptions) -> _Contents:
    from sneppx_jax.sparse import edge_list, matrix_market  # They import Polars, which nothing else needs.

    data = read_text(path, options.encoding)
    if re.search(r"\.mtx(\.(gz|bz2|xz))?$", path.name.lower()) or matrix_market.has_banner(data):
        m = matrix_market.parse(data)
        m = symmetry.undirected(m) if options.directed is False else m
        return _Contents(CSR.from_scipy(m), range(1, m.shape[0] + 1))
    m, ids = edge_list.parse(data, options)
    return _Contents(CSR.from_scipy(m), ids)


def _read_npz(path: Path, options: ReadOptions) -> _Contents:
    try:
        size = _checked_npz_size(path)
        m = scipy.sparse.load_npz(path)  # It never unpickles.
        check_claim(m.shape, size)
        A = CSR.from_scipy(m)
    except (EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"the archive is cut short or damaged: {error}") from None
    except (KeyError, TypeError, AttributeError, NotImplementedError) as error:
        raise ValueError(f"not a matrix from scipy.sparse.save_npz: {error}") from None
    if options.directed is False:
        A = CSR.from_scipy(symmetry.undirected(A.to_scipy().tocoo()))
    return _Contents(A, range(A.shape[0]))


def _checked_npz_size(path: Path) -> int:
    """The uncompressed bytes. NumPy would allocate whatever an array's header claims, so each is checked."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"{member.filename} claims shape {shape}, more than its {member.file_size} bytes hold")
        return sum(member.file_size for member in archive.infolist())
