"""Sparse times vector beside cuSPARSE, through PyTorch and through JAX, and beside JAX's BCSR."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import torch
from jax.experimental import sparse

import sneppx_jax as sx
from experiments.benchmarks.matrices import power_law
from experiments.gpu.timing import OURS, Contender, Race, Target, has_torch, jitted, normal, to_torch
from sneppx_kernels.runtime import dispatch

TARGET = Target("1.2x cuSPARSE, aiming at 2x on the power law", ("PyTorch, cuSPARSE", "JAX, cuSPARSE"))


def _from_columns(columns: np.ndarray) -> sp.csr_array:
    """A square matrix with these columns in each row."""
    rows, length = columns.shape
    values = np.random.default_rng(0).random(columns.size, np.float32)
    pointers = np.arange(rows + 1, dtype=np.int32) * length
    m = sp.csr_array((values, np.sort(columns).ravel(), pointers), (rows, rows))
    m.sum_duplicates()
    return m


def _stencil(entries: int) -> sp.csr_array:
    side = round((entries / 27) ** (1 / 3))
    offsets = np.array([np.polyval(step, side) for step in itertools.product((-1, 0, 1), repeat=3)], np.int32)
    return _from_columns((np.arange(side**3, dtype=np.int32)[:, None] + offsets) % side**3)


def _uniform(entries: int) -> sp.csr_array:
    rows = entries // 16
    return _from_columns(np.random.default_rng(1).integers(rows, size=(rows, 16), dtype=np.int32))


STRUCTURES: dict[str, Callable[[int], sp.csr_array]] = {
    "27-point stencil": _stencil,
    "power law": lambda entries: power_law(entries // 16, entries),
    "uniform, 16 a row": _uniform,
}


def product(structure: str, entries: int) -> Race:
    m = STRUCTURES[structure](entries)
    A, x = sx.sparse.CSR.from_scipy(m), normal(m.shape[1])
    arrays = tuple(map(jnp.asarray, (m.data, m.indices, m.indptr)))

    def triton(matrix: Any, kernel: Any) -> Contender:
        return jitted(functools.partial(sx.sparse.spmv, kernel=kernel, backend="triton"), matrix, x)

    contenders = {
        "JAX, BCSR": jitted(operator.matmul, sparse.BCSR(arrays, shape=m.shape, indices_sorted=True), x),  # type: ignore[arg-type]
        OURS: jitted(operator.matmul, A, x),
    }
    if has_torch():
        values, columns, pointers, vector = map(to_torch, (*arrays, x))
        tensor = torch.sparse_csr_tensor(pointers, columns, values, m.shape, check_invariants=False)
        contenders["PyTorch, cuSPARSE"] = functools.partial(torch.mv, tensor, vector)
    if dispatch.default_platform() != "tpu":
        contenders["JAX, cuSPARSE"] = jitted(sparse.csr_matvec, sparse.CSR(arrays, shape=m.shape), x)
        contenders["ours, triton"] = triton(A, None)
        contenders |= {f"ours, triton {name}": triton(A, name) for name in ("scalar_csr", "vector_csr", "merge_path")}
        with contextlib.suppress(ValueError):  # ELL refuses a skewed matrix.
            contenders["ours, triton ell"] = triton(sx.sparse.ELL.from_csr(A), "ell")
    traffic = sum(array.nbytes for array in arrays) + 2 * x.nbytes
    return Race(f"SpMV, {structure}, {m.nnz:,} entries", traffic, "GB/s", 1e-3, contenders)


def races(small: bool) -> list[Callable[[], Race]]:
    return [functools.partial(product, structure, 250 if small else 55_000_000) for structure in STRUCTURES]
