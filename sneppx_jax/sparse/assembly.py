"""Turn entries in any order into compressed rows.

NumPy indices are a structure that is *exact*: it is worked out on the host, and has no padding. JAX indices may be
traced, so their result has a fixed capacity, and ends in padding, which counts as part of the last row. In both, an
entry whose row or column is negative is left out.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from sneppx_jax.sparse.failures import report_if
from sneppx_jax.sparse.values import sum_duplicates
from sneppx_kernels.spmv import rules
from sneppx_kernels.spmv.edges import rules as edges
from sneppx_kernels.spmv.layouts import Columns, Rows, Strategy

Shape = tuple[int, int]
Vector = np.ndarray | Array


class Entries(NamedTuple):
    rows: Vector
    columns: Vector
    values: Vector

    @property
    def T(self) -> "Entries":
        return Entries(self.columns, self.rows, self.values)


class Compressed(NamedTuple):
    values: Vector
    col_indices: Vector
    row_ptrs: Vector
    shape: Shape

    @property
    def is_exact(self) -> bool:
        return isinstance(self.col_indices, np.ndarray)

    def row_lengths(self) -> Vector:
        """Without the padding."""
        if self.is_exact:
            return np.diff(self.row_ptrs)
        return jnp.diff(jnp.minimum(self.row_ptrs, jnp.sum(self.col_indices >= 0, dtype=jnp.int32)))

    def to_scipy(self, values: np.ndarray) -> scipy.sparse.csr_array:
        """An exact structure with these values."""
        return scipy.sparse.csr_array((values, self.col_indices, self.row_ptrs), self.shape)

    def marked(self, mark: bool | np.integer) -> scipy.sparse.csr_array:
        """With one value in every entry, so that SciPy works out a result's structure."""
        return self.to_scipy(np.full(len(self.col_indices), mark))

    def numbered(self, start: int = 0) -> scipy.sparse.csr_array:
        """With each entry's number as its value, so that a result tells where its values come from."""
        return self.to_scipy(np.arange(start, start + len(self.col_indices), dtype=np.int32))


class Pattern(NamedTuple):
    col_indices: Vector
    row_ptrs: Vector
    slots: Vector  # Where each of the given entries belongs, or past the end if it is left out.


def library_for(*arrays: Vector) -> ModuleType:
    """NumPy if it can take these arrays, since JAX would compile each operation anew for each length."""
    return np if all(isinstance(x, np.ndarray) for x in arrays) else jnp


def concatenate(parts: Sequence[Entries]) -> Entries:
    rows, columns, values = zip(*parts, strict=True)
    dtype = jnp.result_type(*values)
    indices = library_for(*rows, *columns)
    all_values = library_for(*values).concatenate([x.astype(dtype) for x in values])
    return Entries(indices.concatenate(rows), indices.concatenate(columns), all_values)


def assemble(entries: Entries, shape: Shape, capacity: int | None = None) -> Compressed:
    """Sort the entries and add up those at one place. `capacity` concerns traced indices, and defaults to all."""
    rows, columns, values = entries
    is_exact = library_for(rows, columns) is np
    if is_exact and min(rows.min(initial=0), columns.min(initial=0)) < 0:
        kept = np.flatnonzero((rows >= 0) & (columns >= 0))
        rows, columns, values = rows[kept], columns[kept], values[kept]
    if is_exact and not isinstance(values, jax.core.Tracer):
        return Compressed(*sum_duplicates(np.asarray(rows), np.asarray(columns), np.asarray(values), shape), shape)

    col_indices, row_ptrs, slots = locate(rows, columns, shape, capacity)
    if is_exact and len(col_indices) == len(slots):
        return Compressed(values[np.argsort(slots)], col_indices, row_ptrs, shape)
    if is_exact and jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError("traced integers at a repeated place could overflow unseen; convert the values to floats")
    return Compressed(_sums(values, slots, len(col_indices)), col_indices, row_ptrs, shape)


def locate(rows: Vector, columns: Vector, shape: Shape, capacity: int | None = None) -> Pattern:
    """The distinct places among these, in the order of CSR. An exact structure must hold no negative index."""
    capacity = len(rows) if capacity is None else capacity
    if 0 in (*shape, len(rows)):
        return _without_entries(len(rows), shape, capacity if library_for(rows, columns) is jnp else 0)
    if library_for(rows, columns) is jnp:
        return _locate_traced(rows, columns, shape, capacity)
    keys = rows.astype(np.int64) * shape[1] + columns
    order = np.argsort(keys, kind="stable")  # It only merges runs that are sorted already.
    is_first = np.diff(keys[order], prepend=-1) != 0
    slots = np.empty(len(keys), np.int32)
    slots[order] = np.cumsum(is_first) - 1
    firsts = order[is_first]
    row_ptrs = np.append(0, np.bincount(rows[firsts], minlength=shape[0]).cumsum())
    return Pattern(columns[firsts].astype(np.int32), row_ptrs.astype(np.int32), slots)


def _without_entries(count: int, shape: Shape, capacity: int) -> Pattern:
    slots = np.full(count, capacity, np.int32)
    row_ptrs = np.zeros(shape[0] + 1, np.int32)
    if 0 in (*shape, capacity):
        return Pattern(np.zeros(0, np.int32), row_ptrs, slots)
    row_ptrs[-1] = capacity
    return Pattern(jnp.full(capacity, -1, jnp.int32), jnp.asarray(row_ptrs), slots)


@functools.partial(jax.jit, static_argnames=("shape", "capacity"))
def _locate_traced(rows: Array, columns: Array, shape: Shape, capacity: int) -> Pattern:
    """Two transposes are a radix sort: by column, and then by row."""
    count = len(rows)
    rows = rows.astype(int)
    columns = columns.astype(int)
    is_entry = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    rows = jnp.where(is_entry, rows, -1).astype(jnp.int32)
    columns = jnp.where(is_entry, columns, -1).astype(jnp.int32)

    one_row = Rows(jnp.array([0, count], jnp.int32), columns)
    column_starts, _, by_column = edges.transpose(one_row, shape=(1, shape[1]), backend=None)
    transposed = Rows(column_starts, rows[by_column])
    row_starts, columns, by_row = edges.transpose(transposed, shape=shape[::-1], backend=None)

    starts_row = jnp.zeros(count, bool).at[row_starts].set(True, mode="drop")
    is_first = (columns >= 0) & (starts_row | (columns != jnp.roll(columns, 1)))
    places_before = jnp.pad(jnp.cumsum(is_first, dtype=jnp.int32), (1, 0))
    sorted_slots = jnp.where(columns >= 0, places_before[1:] - 1, capacity)
    pattern = Pattern(
        col_indices=jnp.full(capacity, -1, jnp.int32).at[sorted_slots].set(columns, mode="drop"),
        row_ptrs=jnp.minimum(places_before[row_starts], capacity).at[-1].set(capacity),
        slots=jnp.zeros(count, jnp.int32).at[by_column[by_row]].set(sorted_slots),
    )
    if capacity >= count:
        return pattern
    zero = report_if(places_before[-1] > capacity, functools.partial(check_capacity, capacity), places_before[-1])
    return Pattern(*(x + zero for x in pattern))


def check_capacity(capacity: int, count: int | np.ndarray) -> None:
    if count > capacity:
        raise ValueError(f"the matrix has {int(count)} entries, and its capacity is {capacity}; give it a larger one")


@functools.partial(jax.jit, static_argnames="size")
def _sums(values: Array, slots: Array, size: int) -> Array:
    """The values of each slot, added as the columns of a matrix are: accurately, and booleans by `or`."""

    def column_sums(values: Array) -> Array:
        ones = jnp.ones_like(values)
        precise = Strategy(long_columns=True)
        shape = len(values), size
        return rules.multiply(
            values, Columns(slots), ones, shape=shape, transposed=True, strategy=precise, backend=None
        )

    sums = column_sums(values)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return sums
    error = column_sums(values.astype(jnp.float32)) - sums.astype(jnp.float32)
    has_wrapped = (abs(error) > jnp.iinfo(values.dtype).max / 2).any()
    return sums + report_if(has_wrapped, _refuse_overflow).astype(sums.dtype)


def _refuse_overflow() -> None:
    raise ValueError("the integers at one place add up to more than their dtype can hold; convert them to floats")


def transposed(a: Compressed) -> Compressed:
    """`a.T`, by one counting sort."""
    if a.is_exact:
        by_column = a.numbered().tocsc()
        return Compressed(a.values.take(by_column.data), by_column.indices, by_column.indptr, (a.shape[1], a.shape[0]))
    layout = Rows(a.row_ptrs, a.col_indices)
    row_ptrs, col_indices, sources = edges.transpose(layout, shape=a.shape, backend=None)
    values = jnp.asarray(a.values).at[sources].get(unique_indices=True, mode="promise_in_bounds")
    return Compressed(values, col_indices, row_ptrs, (a.shape[1], a.shape[0]))
