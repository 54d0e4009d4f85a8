"""A matrix in the layout that `optimize()` chose for it."""

from __future__ import annotations

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax.sparse import packing
from sneppx_jax.sparse.assembly import Entries
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SparseMatrix
from sneppx_jax.sparse.reductions import diagonal_rows
from sneppx_jax.sparse.structure import MAX_INDEX, Structure, check_structure, choose_strategy
from sneppx_jax.sparse.values import Values
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.spmv.layouts import Blocks, Layout, Rows


class Optimized(SparseMatrix):
    """The result of `optimize()`. `values` keeps its order; `packed` holds them once, as the layout wants."""

    _leaves = ("packed", "layout", "slots")
    packed: Array
    layout: Layout
    slots: Array  # In the shape of `values`: where each one lies in `packed`, or past its end for padding.

    @classmethod
    def _from_matrix(cls, A: SparseMatrix, backend: BackendName | None) -> SparseMatrix:
        structure, sources = _as_rows(A)
        layout, slots = packing.choose_packing(structure, A.shape[1], backend)
        if sources is None and isinstance(layout, Rows):
            return A
        if sources is not None:
            slots_of_values = np.full(A._values_shape(), MAX_INDEX, np.int32)
            slots_of_values.flat[sources] = slots
            slots = slots_of_values
        device_slots = packing.adopt(slots)
        return cls._of(
            packed=packing.pack(A.values, device_slots, layout.size),
            layout=jax.tree.map(packing.adopt, layout),
            slots=device_slots,
            shape=A.shape,
            nnz=len(structure.col_indices),
            strategy=choose_strategy(structure),
        )

    def storage(self) -> tuple[Array, Layout]:
        return self.packed, self.layout

    def entries(self) -> Entries:
        with jax.ensure_compile_time_eval():
            slots = self.slots.ravel()
            if len(slots) > self.nnz:  # Padding sorts to the end.
                slots = jnp.sort(slots)[: self.nnz]
            rows, columns = self.layout.coordinates(self.shape[0])
            return Entries(rows[slots], columns[slots], self.packed[slots])

    def _coordinates(self) -> tuple[Array, Array]:
        with jax.ensure_compile_time_eval():
            rows, columns = self.layout.coordinates(self.shape[0])
            return self._unpacked(rows, padding=-1), self._unpacked(columns, padding=-1)

    def _unpacked(self, packed: Array, padding: int) -> Array:
        return packed.at[self.slots].get(mode="fill", fill_value=padding)

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self._unpacked(self.packed, padding=0)

    def _values_shape(self) -> tuple[int, ...]:
        return self.slots.shape

    def with_values(self, values: Values) -> Self:
        return self._replace(packed=packing.pack(self._checked(values), self.slots, self.layout.size))

    def diagonal(self, k: int = 0) -> Array:
        """Taken as the row sums of `packed` without its other entries, which is far faster than unpacking it."""
        first, length = diagonal_rows(self.shape, k)
        if length == 0:
            return jnp.zeros(0, self.dtype)
        rows, columns = self.layout.coordinates(self.shape[0])
        on_diagonal = jnp.where(columns - rows == k, self.packed, jnp.zeros_like(self.packed))
        sums = self._replace(packed=on_diagonal) @ jnp.ones(self.shape[1], self.dtype)
        return sums[first : first + length]

    def optimize(self, backend: BackendName | None = None) -> SparseMatrix:
        wanted = {"pallas": Blocks, "triton": Rows}
        if backend is None or type(self.layout) is wanted.get(backend):
            return self
        return super().optimize(backend)


def _as_rows(A: SparseMatrix) -> tuple[Structure, np.ndarray | None]:
    """A's structure as CSR, and where each of its entries lies in `A.values`, unless in the same place.

    The structure is checked again because the packers trust it, and a pytree's leaves can be swapped.
    """
    if isinstance(A, CSR) and not A.padded:
        return check_structure(A.col_indices, A.row_ptrs, A.shape), None
    shape = A._values_shape()
    with jax.ensure_compile_time_eval():
        numbered = A.with_values(np.arange(math.prod(shape), dtype=np.int32).reshape(shape)).to_scipy()
    return check_structure(numbered.indices, numbered.indptr, A.shape), numbered.data
