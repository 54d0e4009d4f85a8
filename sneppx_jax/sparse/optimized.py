"""Choose the fastest layout for a structure, once, and move the values into it."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax.sparse.csr import CSR, check_structure
from sneppx_jax.sparse.matrix import MAX_INDEX, SparseMatrix, constant, on_host
from sneppx_kernels.spmv.layouts import SLICE, Layout, Rows

MIN_FILL = 0.4
"""The share of their lanes that diagonals must fill. Below it they take more memory traffic than indices do."""

GIANT_ROW = 1 << 15
"""Tiles add a row's entries one after another, so rows longer than this are better left to the merge path."""


class Optimized(SparseMatrix):
    """The result of `optimize()`. `values` keeps its order; `packed` holds them once, as the layout wants."""

    _leaves = ("packed", "layout", "slots")
    packed: Array
    layout: Layout
    slots: Array  # In the shape of `values`: where each one lies in `packed`, or past its end for ELL's padding.

    def storage(self) -> tuple[Array, Layout]:
        return self.packed, self.layout

    def entries(self) -> tuple[Array, Array, Array]:
        with jax.ensure_compile_time_eval():
            slots = self.slots.ravel()
            slots = slots if len(slots) == self.nnz else jnp.sort(slots)[: self.nnz]
            rows, columns = self.layout.coordinates(self.shape[0])
            return rows[slots], columns[slots], self.packed[slots]

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self.packed.at[self.slots].get(mode="fill", fill_value=0)

    def with_values(self, values: ArrayLike) -> Self:
        return self._of(**vars(self) | {"packed": _pack(self._checked(values), self.slots, self.layout.size)})

    def optimize(self) -> Self:
        return self


@functools.partial(jax.jit, static_argnums=2)
def _pack(values: Array, slots: Array, size: int) -> Array:
    return jnp.zeros(size, values.dtype).at[slots].set(values, mode="drop")


def optimize(A: SparseMatrix) -> SparseMatrix:
    pointers, columns, sources = _by_rows(A)
    layout, slots = _choose(pointers, columns, A.shape[1])
    if sources is None and isinstance(layout, Rows):
        return A
    if sources is not None:
        by_entry, slots = slots, np.full(A.values.shape, MAX_INDEX, np.int32)
        slots.flat[sources] = by_entry
    layout, places = jax.tree.map(constant, (layout, slots))
    return Optimized._of(
        packed=_pack(A.values, places, layout.size), layout=layout, slots=places, shape=A.shape, nnz=A.nnz
    )


def _by_rows(A: SparseMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """A checked CSR structure, and where each of its entries lies in `A.values`, unless in the same place."""
    for leaf in jax.tree.leaves(A.storage()[1]):
        on_host("the matrix's structure", leaf)
    if isinstance(A, CSR):
        pointers, columns, sources = np.asarray(A.row_ptrs), np.asarray(A.col_indices), None
    else:
        with jax.ensure_compile_time_eval():
            shape = jax.eval_shape(lambda a: a.values, A).shape
            numbered = A.with_values(np.arange(np.prod(shape), dtype=np.int32).reshape(shape)).to_scipy()
        pointers, columns, sources = numbered.indptr.astype(np.int32), numbered.indices.astype(np.int32), numbered.data
    check_structure(columns, pointers, A.shape)  # The packers trust it, and leaves can be swapped.
    return pointers, columns, sources


def _choose(pointers: np.ndarray, columns: np.ndarray, width: int) -> tuple[Layout, np.ndarray]:
    from sneppx_kernels.spmv import packing  # It imports Numba.

    def diagonals(every: int) -> int | None:
        count, entries = packing.count_diagonals(pointers, columns, width, every)
        return count if MIN_FILL * SLICE * count <= entries and SLICE * count <= MAX_INDEX else None

    # The packers keep a word for each column, which a very wide matrix cannot afford.
    if len(columns) and width <= 16 * (len(columns) + len(pointers)):
        if diagonals(every=61) is not None and (count := diagonals(every=1)):
            return packing.pack_diagonals(pointers, columns, width, count)
        lengths = np.diff(pointers)
        if lengths[lengths > GIANT_ROW].sum() < 0.15 * len(columns):
            return packing.pack_tiles(pointers, columns, width)
    return Rows(pointers, columns), np.arange(len(columns), dtype=np.int32)
