"""Matrices and graphs from Matrix Market files, SciPy's .npz and edge lists."""

import gzip
import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from sneppx_jax.sparse import edge_list, matrix_market
from sneppx_jax.sparse.csr import CSR, check_claim
from sneppx_jax.sparse.edge_list import ReadOptions
from sneppx_jax.sparse.text_file import TextFile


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


def _read(path: Path, options: ReadOptions) -> tuple[CSR, np.ndarray | range]:
    name = path.name.lower()
    try:
        if name.endswith(".npz"):
            A = _npz(path)
            return A, range(A.shape[0])
        with (gzip.open if name.endswith(".gz") else open)(path, "rb") as stream:
            file = TextFile(stream.read(), options.encoding)
        if name.endswith((".mtx", ".mtx.gz")) or matrix_market.has_banner(file):
            A = CSR.from_scipy(matrix_market.parse(file))
            return A, range(1, A.shape[0] + 1)
        matrix, ids = edge_list.parse(file, options)
        return CSR.from_scipy(matrix), ids
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path}: {error}; save it as UTF-8, or pass its encoding (--encoding)") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise ValueError(f"{path}: the archive is cut short or damaged: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None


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
        check_claim(matrix.shape, size)
        return CSR.from_scipy(matrix)
    except (KeyError, TypeError, AttributeError, NotImplementedError) as error:
        raise ValueError(f"not a matrix from scipy.sparse.save_npz: {error}") from None
