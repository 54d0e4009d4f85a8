"""`A[key]`: elements by a binary search in their rows, and submatrices."""

import functools
from types import EllipsisType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sneppx_jax.sparse.assembly import Compressed, Entries, Shape, Vector, assemble, check_capacity, library_for
from sneppx_jax.sparse.failures import report_if
from sneppx_jax.sparse.structure import Indices, check_dense, check_result
from sneppx_jax.sparse.values import as_array, known_to_numpy
from sneppx_kernels.spmv.layouts import Rows

Index = Indices | slice | EllipsisType
Key = Index | tuple[Index, Index]


def select(a: Compressed, key: Key) -> Compressed | Array:
    pair = key if isinstance(key, tuple) else (key,)
    if len(pair) not in (1, 2) or any(index is None for index in pair):
        raise IndexError(f"a sparse matrix takes one or two indices, and no new axis; got {key!r}")
    row_index, column_index = pair if len(pair) == 2 else (pair[0], slice(None))
    rows = _positions("row", row_index, a.shape[0])
    columns = _positions("column", column_index, a.shape[1])

    if any(isinstance(index, slice | EllipsisType) for index in (row_index, column_index)):
        if max(rows.ndim, columns.ndim) > 1:
            raise IndexError(
                f"beside a slice, an index must be a number or a vector; got {rows.shape}, {columns.shape}"
            )
        is_submatrix = rows.ndim == columns.ndim == 1
    else:  # A column of rows and a row of columns, as `np.ix_` gives them.
        is_submatrix = rows.shape[1:] == (1,) and columns.ndim > 0 and columns.shape[:-1] in ((), (1,))
    if is_submatrix:
        return _submatrix(a, rows.ravel(), columns.ravel())
    try:
        shape = np.broadcast_shapes(rows.shape, columns.shape)
    except ValueError:
        raise IndexError(
            f"A[rows, columns] pairs the indices, but they have shapes {rows.shape} and {columns.shape}; "
            "for a submatrix, use A[rows][:, columns]"
        ) from None
    check_dense(shape)
    if len(a.values) == 0:
        return jnp.zeros(shape, a.values.dtype)
    return _elements(a.values, Rows(a.row_ptrs, a.col_indices), rows, columns)


def _positions(name: str, index: Index, size: int) -> Vector:
    """The positions that an index stands for, counted from 0. A traced one outside the axis becomes -1."""
    if isinstance(index, slice | EllipsisType):
        return np.arange(*(index if isinstance(index, slice) else slice(None)).indices(size), dtype=np.int32)
    x = known_to_numpy(as_array(index))
    if isinstance(x, np.ndarray) and x.dtype == bool:
        if x.shape != (size,):
            raise IndexError(f"a {name} mask must have shape {(size,)}, got {x.shape}")
        return np.flatnonzero(x).astype(np.int32)
    if x.size and not jnp.issubdtype(x.dtype, jnp.integer):
        raise IndexError(f"a {name} index must be integers, or a mask that is not traced; got {x.dtype}")
    if isinstance(x, np.ndarray) and (outside := (x < -size) | (x >= size)).any():
        raise IndexError(f"{name} {x[outside][0]} is outside a matrix of {size} {name}s")
    where = library_for(x).where
    x = x.astype(int)
    x = where(x < 0, x + size, x)
    return where((x >= 0) & (x < size), x, -1).astype(np.int32)


@jax.jit
def _elements(values: Array, a: Rows, rows: Array, columns: Array) -> Array:
    rows, columns = jnp.broadcast_arrays(rows, columns)
    keys = a.col_indices.astype(jnp.uint32)  # Padding then comes after every column.
    wanted = columns.astype(jnp.uint32)
    row_ends = a.row_ptrs[rows + 1]

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_later = (low < high) & (keys[middle] < wanted)
        return jnp.where(is_later, middle + 1, low), jnp.where(is_later, high, middle)

    places, _ = lax.fori_loop(0, len(keys).bit_length(), halve, (a.row_ptrs[rows], row_ends))
    is_found = (rows >= 0) & (columns >= 0) & (places < row_ends) & (keys[places] == wanted)
    return jnp.where(is_found, values[places], jnp.zeros((), values.dtype))


def _submatrix(a: Compressed, rows: Vector, columns: Vector) -> Compressed:
    shape = len(rows), len(columns)
    if 0 in (*shape, len(a.values)):
        return Compressed(a.values[:0], np.zeros(0, np.int32), np.zeros(shape[0] + 1, np.int32), shape)
    if library_for(a.col_indices, rows, columns) is jnp:
        padded = _padded_submatrix(a.values, Rows(a.row_ptrs, a.col_indices), rows, columns, a.shape)
        return padded._replace(shape=shape)  # `jit` turned it into arrays.
    remedy = "select fewer repeats of long rows and columns"
    check_result("this index", int(a.row_lengths()[rows].sum(dtype=np.int64)), remedy)
    part = a.numbered()[rows]
    if not np.array_equal(columns, np.arange(a.shape[1], dtype=np.int32)):
        repeats = np.bincount(columns, minlength=a.shape[1])
        check_result("this index", int(repeats[part.indices].sum()), remedy)
        part = part[:, columns]
        part.sort_indices()
    return Compressed(a.values.take(part.data), part.indices, part.indptr, shape)


@functools.partial(jax.jit, static_argnames="shape")
def _padded_submatrix(values: Array, a: Rows, rows: Array, columns: Array, shape: Shape) -> Compressed:
    """The result has the capacity of `a`. Columns are taken as rows of the transpose."""
    chosen_rows = _take_rows(Compressed(values, a.col_indices, a.row_ptrs, shape), rows)
    by_column = assemble(chosen_rows.T, (shape[1], len(rows)))
    return assemble(_take_rows(by_column, columns).T, (len(rows), len(columns)))


def _take_rows(a: Compressed, rows: Array) -> Entries:
    capacity = len(a.values)
    lengths = jnp.where(rows >= 0, a.row_lengths()[rows], 0)
    row_ptrs = jnp.pad(lengths.cumsum(dtype=jnp.int32), (1, 0))
    overflows = ((row_ptrs > capacity) | (row_ptrs < 0)).any()
    zero = report_if(overflows, lambda lengths: check_capacity(capacity, lengths.sum(dtype=np.int64)), lengths)
    owners, _ = Rows(row_ptrs, a.col_indices).coordinates(len(rows))
    sources = a.row_ptrs[rows[owners]] + jnp.arange(capacity, dtype=jnp.int32) - row_ptrs[owners]
    owners = jnp.where(owners < len(rows), owners, -1)
    return Entries(owners + zero, a.col_indices[sources], a.values[sources])
