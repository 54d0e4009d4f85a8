"""The ELL format: every row padded to the length of the longest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sneppx_jax.sparse.assembly import Entries
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SciPyMatrix, SparseMatrix
from sneppx_jax.sparse.structure import ALWAYS_ALLOWED, MAX_INDEX, Indices, on_host
from sneppx_jax.sparse.values import Values, constant
from sneppx_kernels.spmv.layouts import Columns

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR

MAX_PADDING = 32
"""The most stored values for each entry and row, once there are more than `ALWAYS_ALLOWED`."""


class ELL(SparseMatrix):
    """`values[j, i]` and `col_indices[j, i]` are entry j of row i. Padding has column -1 and is never used."""

    _leaves = ("values", "col_indices")
    col_indices: Array

    def __init__(self, *_: object) -> None:
        raise TypeError("make an ELL with from_csr, from_dense, from_coo, from_scipy or from_jax")

    @classmethod
    def from_csr(cls, A: CSR) -> Self:
        """The same matrix, with every row padded to the length of the longest.

        Args:
            A: The matrix to convert.
        """
        if not isinstance(A, CSR):
            raise TypeError(f"A must be a CSR, got a {type(A).__name__}")
        if A.padded:
            A = CSR(*A._without_padding())
        rows = A.shape[0]
        pointers = on_host("A.row_ptrs", A.row_ptrs)
        lengths = np.diff(pointers)
        width = int(lengths.max(initial=0))
        limit = min(MAX_INDEX, max(ALWAYS_ALLOWED, MAX_PADDING * (A.nnz + rows)))
        if width * rows > limit:
            raise ValueError(
                f"row {lengths.argmax()} has {width} entries, so ELL would store {width * rows} values "
                f"for {A.nnz}; keep the CSR, or call optimize()"
            )
        # Padding is taken from one more entry, which is appended to those of A.
        place_in_row = np.arange(width, dtype=np.int32)[:, None]
        sources = np.where(place_in_row < lengths, pointers[:-1] + place_in_row, A.nnz)
        columns = np.append(on_host("A.col_indices", A.col_indices), np.int32(-1))[sources]
        values = jnp.append(A.values, jnp.zeros(1, A.dtype))[sources]
        strategy = A.strategy._replace(cpu=None, gpu=None)
        return cls._of(values=values, col_indices=constant(columns), shape=A.shape, nnz=A.nnz, strategy=strategy)

    @classmethod
    def from_dense(cls, a: ArrayLike) -> Self:
        """As `CSR.from_dense`.

        Args:
            a: A dense matrix, which is not traced.
        """
        return cls.from_csr(CSR.from_dense(a))

    @classmethod
    def from_coo(cls, rows: Indices, cols: Indices, values: Values, shape: Sequence[int]) -> Self:
        """As `CSR.from_coo`.

        Args:
            rows: The row of each entry.
            cols: Its column.
            values: Its value. Repeated entries add up.
            shape: The numbers of rows and columns.
        """
        return cls.from_csr(CSR.from_coo(rows, cols, values, shape))

    @classmethod
    def from_scipy(cls, m: SciPyMatrix) -> Self:
        """As `CSR.from_scipy`.

        Args:
            m: The matrix to convert.
        """
        return cls.from_csr(CSR.from_scipy(m))

    @classmethod
    def from_jax(cls, m: "BCOO | BCSR") -> Self:
        """As `CSR.from_jax`.

        Args:
            m: The matrix to convert.
        """
        return cls.from_csr(CSR.from_jax(m))

    @property
    def max_nnz_per_row(self) -> int:
        return len(self.col_indices)

    def with_values(self, values: Values) -> Self:
        values = self._checked(values)
        return self._replace(values=jnp.where(self.col_indices >= 0, values, jnp.zeros_like(values)))

    def storage(self) -> tuple[Array, Columns]:
        return self.values, Columns(self.col_indices)

    def entries(self) -> Entries:
        with jax.ensure_compile_time_eval():
            rows, places = jnp.nonzero(self.col_indices.T >= 0, size=self.nnz)
            return Entries(rows.astype(jnp.int32), self.col_indices[places, rows], self.values[places, rows])

    def _coordinates(self) -> tuple[Array, Array]:
        with jax.ensure_compile_time_eval():
            return lax.broadcasted_iota(jnp.int32, self.col_indices.shape, 1), self.col_indices
