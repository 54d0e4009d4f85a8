"""The ELL format: every row padded to the length of the longest."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import ALWAYS_ALLOWED, MAX_INDEX, SparseMatrix, constant, on_host
from sneppx_kernels.spmv.layouts import Columns

MAX_PADDING = 32
"""The most stored values for each entry and row, once there are more than `ALWAYS_ALLOWED`."""


class ELL(SparseMatrix):
    """`values[j, i]` and `col_indices[j, i]` are entry j of row i. Padding has column -1 and is never used."""

    _leaves = ("values", "col_indices")
    col_indices: Array

    def __init__(self, *_: Any) -> None:
        raise TypeError("make an ELL with from_csr, from_dense, from_coo, from_scipy or from_jax")

    @classmethod
    def from_csr(cls, A: CSR) -> Self:
        if not isinstance(A, CSR):
            raise TypeError(f"A must be a CSR, got a {type(A).__name__}")
        pointers, rows = on_host("A.row_ptrs", A.row_ptrs), A.shape[0]
        lengths = np.diff(pointers)
        width = int(lengths.max(initial=0))
        if width * rows > min(MAX_INDEX, max(ALWAYS_ALLOWED, MAX_PADDING * (A.nnz + rows))):
            raise ValueError(
                f"row {lengths.argmax()} has {width} entries, so ELL would store {width * rows} values "
                f"for {A.nnz}; keep the CSR, or call optimize()"
            )
        places = np.arange(width, dtype=np.int32)[:, None]
        present = places < lengths
        sources = np.where(present, pointers[:-1] + places, A.nnz)
        columns = np.append(on_host("A.col_indices", A.col_indices), np.int32(-1))[sources]
        values = jnp.append(A.values, jnp.zeros(1, A.dtype))[sources]
        return cls._of(values=values, col_indices=constant(columns), shape=A.shape, nnz=A.nnz)

    @classmethod
    def from_dense(cls, a: Any) -> Self:
        return cls.from_csr(CSR.from_dense(a))

    @classmethod
    def from_coo(cls, rows: Any, cols: Any, values: Any, shape: Any) -> Self:
        return cls.from_csr(CSR.from_coo(rows, cols, values, shape))

    @classmethod
    def from_scipy(cls, m: Any) -> Self:
        return cls.from_csr(CSR.from_scipy(m))

    @classmethod
    def from_jax(cls, m: Any) -> Self:
        return cls.from_csr(CSR.from_jax(m))

    @property
    def max_nnz_per_row(self) -> int:
        return len(self.col_indices)

    def with_values(self, values: Any) -> Self:
        values = self._checked(values)
        return super().with_values(jnp.where(self.col_indices >= 0, values, jnp.zeros_like(values)))

    def storage(self) -> tuple[Array, Columns]:
        return self.values, Columns(self.col_indices)

    def entries(self) -> tuple[Array, Array, Array]:
        with jax.ensure_compile_time_eval():
            rows, places = jnp.nonzero(self.col_indices.T >= 0, size=self.nnz)
            return rows.astype(jnp.int32), self.col_indices[places, rows], self.values[places, rows]
