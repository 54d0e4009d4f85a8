"""Choose the fastest layout for a structure, and move values into it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax.sparse.structure import ALWAYS_ALLOWED, MAX_INDEX, Structure
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.runtime.host import aligned_zeros
from sneppx_kernels.spmv.blocking import pack_blocks
from sneppx_kernels.spmv.layouts import BLOCK, SLICE, Layout, Rows

DIAGONAL_FILL, SLICE_FILL = 0.4, 0.78
"""The share of its lanes that a layout must fill. Below it, padding costs more than the layout saves."""

CACHED_COLUMNS = 1 << 17
"""Up to this many columns, `x` stays in the L2 cache in whatever order it is read."""

GIANT_ROW = 1 << 15
"""Tiles add a row's entries one after another, so rows longer than this are better left to the merge path."""


class Packing(NamedTuple):
    layout: Layout
    slots: np.ndarray  # Where the layout keeps each entry of the CSR structure.


def choose_packing(structure: Structure, width: int, backend: BackendName | None) -> Packing:
    """The first layout that suits the backend and the structure, which has `width` columns."""
    entries = len(structure.col_indices)
    if backend == "pallas":
        limit = min(MAX_INDEX, max(ALWAYS_ALLOWED, BLOCK * entries))
        return Packing(*pack_blocks(structure.row_ptrs, structure.col_indices, limit))
    # The CPU's packers keep a word for each column, which a very wide matrix cannot afford.
    affordable = width <= 16 * (entries + len(structure.row_ptrs))
    if backend != "triton" and entries and affordable and (packed := _pack_for_cpu(structure, width)):
        return Packing(*packed)
    return Packing(Rows(structure.row_ptrs, structure.col_indices), np.arange(entries, dtype=np.int32))


def _pack_for_cpu(structure: Structure, width: int) -> tuple[Layout, np.ndarray] | None:
    from sneppx_kernels.spmv import packing  # It imports Numba.

    columns, pointers, lengths = structure

    def most_steps(fill: float) -> int:
        return min(int(len(columns) / fill), MAX_INDEX) // SLICE

    if diagonals := packing.pack_diagonals(pointers, columns, width, most_steps(DIAGONAL_FILL)):
        return diagonals
    if slices := packing.pack_slices(pointers, columns, most_steps(SLICE_FILL)):
        return slices
    slow_as_rows = width > CACHED_COLUMNS or len(columns) < 8 * len(lengths)
    in_giant_rows = lengths[lengths > GIANT_ROW].sum()
    if slow_as_rows and in_giant_rows < 0.15 * len(columns):
        return packing.pack_tiles(pointers, columns, width)
    return None


def pack(values: Array, slots: Array, size: int) -> Array:
    """An array of `size` with each value in its slot. A value whose slot lies past the end is dropped."""
    if isinstance(values, jax.core.Tracer) or isinstance(slots, jax.core.Tracer):
        return jnp.zeros(size, values.dtype).at[slots].set(values, mode="drop")
    packed = aligned_zeros(size + 1, values.dtype)  # NumPy scatters several times faster than XLA does.
    packed.put(np.asarray(slots), np.asarray(values), mode="clip")
    return adopt(packed[:size])


def adopt(x: np.ndarray) -> Array:
    """Hand an array that nothing else will change to the device, without a copy. It stays known under `jit`."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(x, may_alias=True)
