"""Seeded sparse structures of 1 to 30 million entries, with random float32 values."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp


def _finish(m: sp.sparray) -> sp.csr_array:
    m = sp.csr_array(m)
    m.sum_duplicates()
    values = np.random.default_rng(0).uniform(0.5, 1.5, m.nnz).astype(np.float32)
    return sp.csr_array((values, m.indices.astype(np.int32), m.indptr.astype(np.int32)), m.shape)


def _band(n: int, half: int) -> sp.sparray:
    return sp.diags_array([1.0] * (2 * half + 1), offsets=range(-half, half + 1), shape=(n, n), dtype=np.float32)


def _box(n: int, axes: int) -> sp.sparray:
    return functools.reduce(functools.partial(sp.kron, format="csr"), [_band(n, 1)] * axes)


def _star(n: int, axes: int) -> sp.sparray:
    return functools.reduce(functools.partial(sp.kronsum, format="csr"), [_band(n, 1)] * axes)


def _scattered(n: int, rows: np.ndarray, columns: np.ndarray) -> sp.sparray:
    return sp.coo_array((np.ones(len(rows), np.float32), (rows.astype(np.int32), columns.astype(np.int32))), (n, n))


def _uniform(n: int, entries: int, occupied: int | None = None) -> sp.sparray:
    rng = np.random.default_rng(1)
    return _scattered(n, rng.permutation(n)[rng.integers(occupied or n, size=entries)], rng.integers(n, size=entries))


def power_law(n: int, entries: int) -> sp.csr_array:
    """A Chung-Lu graph whose in- and out-degrees follow a power law of exponent 2.5, with shuffled ids."""
    rng = np.random.default_rng(2)
    return _finish(_scattered(n, *(rng.permutation(n)[(n * rng.random(entries) ** 3).astype(int)] for _ in range(2))))


def _local(n: int, per_row: int, reach: int) -> sp.sparray:
    rows = np.arange(n).repeat(per_row)
    return _scattered(n, rows, (rows + np.random.default_rng(3).integers(-reach, reach, len(rows))) % n)


def _giant_row(n: int) -> sp.sparray:
    return _band(n, 0) + _scattered(n, np.full(n, n // 3), np.arange(n))


_STRUCTURES: dict[str, Callable[[], sp.sparray]] = {
    "5-point stencil": lambda: _star(1000, 2),
    "7-point stencil": lambda: _star(160, 3),
    "27-point stencil": lambda: _box(80, 3),
    "band of 65": lambda: _band(150_001, 32),
    "FEM, 3 x 3 blocks": lambda: sp.kron(_box(36, 3), np.ones((3, 3), np.float32)),
    "random within a band": lambda: _local(500_000, 16, 2000),
    "uniform, 10 a row": lambda: _uniform(1_000_000, 10_000_000),
    "uniform, 60 a row": lambda: _uniform(20_000, 1_200_000),
    "power law": lambda: power_law(1_000_000, 10_000_000),
    "one giant row": lambda: _giant_row(2_000_000),
    "mostly empty rows": lambda: _uniform(3_000_000, 2_000_000, occupied=150_000),
}
NAMES = tuple(_STRUCTURES)


def matrix(name: str) -> sp.csr_array:
    return _finish(_STRUCTURES[name]())
