"""The transpose of a matrix, which shares its arrays."""

from __future__ import annotations

from typing import Self

from jax import Array

from sneppx_jax.sparse import assembly
from sneppx_jax.sparse.assembly import Compressed, Entries
from sneppx_jax.sparse.matrix import SparseMatrix
from sneppx_jax.sparse.values import Values
from sneppx_kernels.spmv.layouts import Layout


class Transposed(SparseMatrix):
    """`matrix.T`. Its `values` are those of `matrix`, in the same order."""

    _leaves = ("matrix",)
    matrix: SparseMatrix

    def storage(self) -> tuple[Array, Layout]:
        return self.matrix.storage()

    def entries(self) -> Entries:
        return self.matrix.entries().T

    def _host_entries(self) -> Entries:
        return self.matrix._host_entries().T

    def _compressed(self) -> Compressed:
        if self.nnz == 0:
            return super()._compressed()
        return assembly.transposed(self.matrix._compressed())

    def _coordinates(self) -> tuple[Array, Array]:
        rows, columns = self.matrix._coordinates()
        return columns, rows

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self.matrix.values

    @property
    def padded(self) -> bool:  # type: ignore[override]
        return self.matrix.padded

    def _has_known_structure(self) -> bool:
        return self.matrix._has_known_structure()

    def _values_shape(self) -> tuple[int, ...]:
        return self.matrix._values_shape()

    def with_values(self, values: Values) -> Self:
        return self._replace(matrix=self.matrix.with_values(values))

    @property
    def T(self) -> SparseMatrix:
        return self.matrix
