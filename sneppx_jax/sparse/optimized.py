"""Choose the fastest layout for a structure, once, and move the values into it."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax.sparse.csr import CSR, check_structure, gpu_strategy
from sneppx_jax.sparse.matrix import ALWAYS_ALLOWED, MAX_INDEX, SparseMatrix, on_host, values_shape
from sneppx_kernels.runtime.dispatch import BackendName, check_backend
from sneppx_kernels.runtime.host import aligned_zeros
from sneppx_kernels.spmv.blocking import pack_blocks
from sneppx_kernels.spmv.layouts import BLOCK, SLICE, Blocks, Layout, Rows

DIAGONAL_FILL, SLICE_FILL = 0.4, 0.85
"""The share of its lanes that a layout must fill. Below it, padding costs more than the layout saves."""

CACHED_COLUMNS = 1 << 17
"""Up to this many columns, `x` stays in the L2 cache in whatever order it is read."""

GIANT_ROW = 1 << 15
"""Tiles add a row's entries one after another, so rows longer than this are better left to the merge path."""

_LAYOUTS: dict[str, type] = {"pallas": Blocks, "triton": Rows}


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

    def optimize(self, backend: BackendName | None = None) -> SparseMatrix:
        done = backend is None or isinstance(self.layout, _LAYOUTS.get(backend, ()))
        return self if done else optimize(self, backend)


def _pack(values: Array, slots: Array, size: int) -> Array:
    if isinstance(values, jax.core.Tracer) or isinstance(slots, jax.core.Tracer):
        return jnp.zeros(size, values.dtype).at[slots].set(values, mode="drop")
    packed = aligned_zeros(size + 1, values.dtype)  # NumPy scatters several times faster than XLA does.
    packed.put(np.asarray(slots), np.asarray(values), mode="clip")
    return _adopted(packed[:size])


def _adopted(x: np.ndarray) -> Array:
    """An array that nothing else will change, on the device, and known even when it is made under `jit`."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(x, may_alias=True)


def optimize(A: SparseMatrix, backend: BackendName | None) -> SparseMatrix:
    check_backend(backend)
    pointers, columns, sources = _by_rows(A)
    layout: Layout
    if backend == "pallas":
        layout, slots = pack_blocks(pointers, columns, min(MAX_INDEX, max(ALWAYS_ALLOWED, BLOCK * len(columns))))
    elif backend == "triton":
        layout, slots = Rows(pointers, columns), np.arange(len(columns), dtype=np.int32)
    else:
        layout, slots = _choose(pointers, columns, A.shape[1])
    if sources is None and isinstance(layout, Rows):
        return A
    strategy = gpu_strategy(np.diff(pointers)) if backend == "triton" else None
    if sources is not None:
        by_entry, slots = slots, np.full(A.values.shape, MAX_INDEX, np.int32)
        slots.flat[sources] = by_entry
    layout, places = jax.tree.map(_adopted, (layout, slots))
    return Optimized._of(
        packed=_pack(A.values, places, layout.size),
        layout=layout,
        slots=places,
        shape=A.shape,
        nnz=A.nnz,
        gpu_strategy=strategy,
    )


def _by_rows(A: SparseMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """A checked CSR structure, and where each of its entries lies in `A.values`, unless in the same place."""
    for leaf in jax.tree.leaves(A.storage()[1]):
        on_host("the matrix's structure", leaf)
    if isinstance(A, CSR):
        pointers, columns, sources = np.asarray(A.row_ptrs), np.asarray(A.col_indices), None
    else:
        with jax.ensure_compile_time_eval():
            shape = values_shape(A)
            numbered = A.with_values(np.arange(np.prod(shape), dtype=np.int32).reshape(shape)).to_scipy()
        pointers, columns, sources = numbered.indptr.astype(np.int32), numbered.indices.astype(np.int32), numbered.data
    check_structure(columns, pointers, A.shape)  # The packers trust it, and leaves can be swapped.
    return pointers, columns, sources


def _choose(pointers: np.ndarray, columns: np.ndarray, width: int) -> tuple[Layout, np.ndarray]:
    """The first layout that suits the structure, and each entry's place in it."""
    from sneppx_kernels.spmv import packing  # It imports Numba.

    def steps(fill: float) -> int:
        return min(int(len(columns) / fill), MAX_INDEX) // SLICE

    # The packers keep a word for each column, which a very wide matrix cannot afford.
    if len(columns) and width <= 16 * (len(columns) + len(pointers)):
        packed = packing.pack_diagonals(pointers, columns, width, steps(DIAGONAL_FILL))
        if packed := packed or packing.pack_slices(pointers, columns, steps(SLICE_FILL)):
            return packed
        lengths = np.diff(pointers)
        slow_as_rows = width > CACHED_COLUMNS or len(columns) < 8 * len(lengths)
        if slow_as_rows and lengths[lengths > GIANT_ROW].sum() < 0.15 * len(columns):
            return packing.pack_tiles(pointers, columns, width)
    return Rows(pointers, columns), np.arange(len(columns), dtype=np.int32)
