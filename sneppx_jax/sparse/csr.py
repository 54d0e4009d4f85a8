"""Compressed sparse rows, with a structure that is known, or one that is traced and padded to a capacity.

>>> A = CSR.from_coo([0, 0, 0], [1, 0, 1], [1.0, 2.0, 3.0], shape=(1, 2))
>>> print(A.values, A @ jnp.array([10.0, 1.0]), A.multiply(jnp.array([10.0, 1.0])).values)
[2. 4.] [24.] [20.  4.]
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax._core.checks import check_array, check_int, check_range
from sneppx_jax.sparse.assembly import Compressed, Entries, assemble, check_capacity, library_for
from sneppx_jax.sparse.failures import report_if
from sneppx_jax.sparse.matrix import SciPyMatrix, SparseMatrix
from sneppx_jax.sparse.structure import (
    MAX_INDEX,
    Indices,
    check_indices,
    check_shape,
    check_structure,
    choose_strategy,
    on_host,
    row_of_each_entry,
    strategy_for_any,
)
from sneppx_jax.sparse.values import Values, as_array, constant, known_to_numpy, to_device
from sneppx_kernels.spmv.layouts import Rows

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR


class CSR(SparseMatrix):
    """Row i has `values[row_ptrs[i] : row_ptrs[i + 1]]`, in those `col_indices`.

    Every way of making one checks the structure, sorts each row by column and sums duplicates. The values may be
    traced, and in `from_coo` so may the indices. Values take JAX's dtype, so float64 needs x64 mode.

    If it is `padded`, its last row ends in padding, with column -1 and value 0.

    Args:
        values: The entries, row after row.
        col_indices: The column of each.
        row_ptrs: Where each row starts, and then the number of entries.
        shape: The numbers of rows and columns.
    """

    _leaves = ("values", "col_indices", "row_ptrs")
    col_indices: Array
    row_ptrs: Array

    def __init__(self, values: Values, col_indices: Indices, row_ptrs: Indices, shape: Sequence[int]) -> None:
        shape = check_shape(shape)
        structure = check_structure(col_indices, row_ptrs, shape)
        array = _one_for_each_index(values, len(structure.col_indices))
        if not structure.is_canonical():
            entries = Entries(structure.row_indices(), structure.col_indices, array)
            array, columns, pointers, _ = assemble(entries, shape)
            structure = check_structure(columns, pointers, shape)
        vars(self).update(
            values=to_device(array, lambda: (structure.row_indices(), structure.col_indices)),
            col_indices=constant(structure.col_indices),
            row_ptrs=constant(structure.row_ptrs),
            shape=shape,
            nnz=len(structure.col_indices),
            strategy=choose_strategy(structure),
        )

    @classmethod
    def _from_compressed(cls, a: Compressed) -> Self:
        return cls(*a) if a.is_exact else cls._padded(a)

    @classmethod
    def _padded(cls, a: Compressed) -> Self:
        capacity = len(a.col_indices)
        values, columns, pointers = (x if isinstance(x, Array) else constant(x) for x in a[:3])
        strategy = strategy_for_any(a.shape, capacity)
        return cls._of(
            values=values,
            col_indices=columns,
            row_ptrs=pointers,
            shape=a.shape,
            nnz=capacity,
            strategy=strategy,
            padded=True,
        )

    @classmethod
    def from_coo(
        cls, rows: Indices, cols: Indices, values: Values, shape: Sequence[int], *, capacity: int | None = None
    ) -> Self:
        """From the row, column and value of each entry, in any order.

        With traced indices or a `capacity` the matrix is padded, by default to `len(rows)`. An index of -1 then marks
        an entry that is left out. Any other index outside the shape raises an error, or if it is traced, is left out
        with a warning. More distinct entries than `capacity` raise an error, under `jit` when the program runs.

        Args:
            rows: The row of each entry.
            cols: Its column.
            values: Its value. Repeated entries add up.
            shape: The numbers of rows and columns.
            capacity: The entries to leave room for.
        """
        shape = check_shape(shape)
        i = _checked_coordinates("rows", rows, shape[0], may_be_padded=capacity is not None)
        j = _checked_coordinates("cols", cols, shape[1], may_be_padded=capacity is not None)
        if len(i) != len(j):
            raise ValueError(f"rows and cols must be equally long, got {len(i)} and {len(j)}")
        if capacity is not None:
            _check_capacity_range(capacity)
        array = _one_for_each_index(values, len(i))
        if library_for(i, j) is jnp:
            i, j = _warn_if_outside(i, j, shape)
            entries = Entries(i, j, to_device(array, lambda: (i, j)))
            return cls._from_compressed(assemble(entries, shape, capacity))
        A = cls(*assemble(Entries(i, j, array), shape))
        return A if capacity is None else A.pad(capacity)

    @classmethod
    def from_dense(cls, a: ArrayLike) -> Self:
        """The entries of a matrix that are not zero.

        Args:
            a: A dense matrix, which is not traced.
        """
        a = on_host("a", a)
        if a.ndim != 2:
            raise ValueError(f"a must be a matrix, got shape {a.shape}")
        rows, cols = np.nonzero(a)
        return cls.from_coo(rows, cols, a[rows, cols], a.shape)

    @classmethod
    def from_scipy(cls, m: SciPyMatrix) -> Self:
        """From any SciPy sparse matrix or array, which is left as it is.

        Args:
            m: The matrix to convert.
        """
        if not scipy.sparse.issparse(m):
            raise TypeError(f"m must be a SciPy sparse matrix, got a {type(m).__name__}")
        rows, columns = check_shape(m.shape)
        if m.format == "csr":
            return cls(m.data, m.indices, m.indptr, m.shape)
        if m.format == "csc":  # SciPy's own conversions trust the indices.
            transpose = check_structure(m.indices, m.indptr, (columns, rows))
            return cls.from_coo(transpose.col_indices, transpose.row_indices(), m.data, m.shape)
        m = m.tocoo()
        return cls.from_coo(m.row, m.col, m.data, m.shape)

    @classmethod
    def from_jax(cls, m: "BCOO | BCSR") -> Self:
        """From a `jax.experimental.sparse` BCOO or BCSR matrix without batch or dense axes.

        Args:
            m: The matrix to convert.
        """
        from jax.experimental.sparse import BCOO, BCSR

        if not isinstance(m, BCOO | BCSR) or m.n_batch or m.n_dense or m.ndim != 2:
            raise TypeError(f"m must be a BCOO or BCSR matrix without batch or dense axes, got {m!r}")
        m = m.to_bcoo() if isinstance(m, BCSR) else m
        ends = np.array([m.shape])  # JAX pads with indices past the end.
        if isinstance(m.indices, jax.core.Tracer):
            rows, cols = jnp.where(m.indices < ends, m.indices.astype(int), -1).T
            return cls.from_coo(rows, cols, m.data, m.shape)
        indices = np.asarray(m.indices)
        real = np.flatnonzero((indices < ends).all(axis=1))
        return cls.from_coo(indices[real, 0], indices[real, 1], m.data[real], m.shape)

    def pad(self, capacity: int, shape: Sequence[int] | None = None) -> Self:
        """The same entries with room for `capacity`, in a `shape` that may have more rows and columns.

        All matrices of one capacity, shape and dtype share a compiled program, and can be stacked.

        Args:
            capacity: The entries to leave room for.
            shape: The new shape. By default the present one.
        """
        _check_capacity_range(capacity)
        shape = self.shape if shape is None else check_shape(shape)
        if shape[0] < self.shape[0] or shape[1] < self.shape[1] or 0 in shape:
            raise ValueError(f"shape must be at least {self.shape}, and not empty; got {shape}")
        if not self._has_known_structure():
            return self._from_compressed(assemble(self.entries(), shape, capacity))
        values, columns, pointers, _ = self._without_padding()
        check_capacity(capacity, len(columns))
        room = (0, capacity - len(columns))
        values = library_for(values).pad(values, room)
        pointers = np.pad(pointers, (0, shape[0] - self.shape[0]), mode="edge")
        pointers[-1] = capacity
        return self._padded(Compressed(values, np.pad(columns, room, constant_values=-1), pointers, shape))

    def with_values(self, values: Values) -> Self:
        values = self._checked(values)
        if self.padded:
            values = jnp.where(self.col_indices >= 0, values, jnp.zeros_like(values))
        return self._replace(values=values)

    def tocsr(self) -> Self:
        return self

    def storage(self) -> tuple[Array, Rows]:
        if np.ndim(self.row_ptrs) > 1:
            raise TypeError(f"this is a stack of {len(self.row_ptrs)} matrices; use it through jax.vmap or lax.scan")
        return self.values, Rows(self.row_ptrs, self.col_indices)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype  # A stack has one too, although `storage` refuses it.

    def entries(self) -> Entries:
        return Entries(*self._coordinates(), self.values)

    def _coordinates(self) -> tuple[Array, Array]:
        _, layout = self.storage()
        with jax.ensure_compile_time_eval():
            rows, columns = layout.coordinates(self.shape[0])
            return (jnp.where(columns < 0, -1, rows) if self.padded else rows), columns

    def _host_entries(self) -> Entries:
        values, columns, pointers, _ = self._without_padding()
        return Entries(row_of_each_entry(np.diff(pointers)), columns, values)

    def _compressed(self) -> Compressed:
        if self._is_exact():
            return self._without_padding()
        return Compressed(self.values, self.col_indices, self.row_ptrs, self.shape)

    def _without_padding(self) -> Compressed:
        columns = on_host("the matrix's structure", self.col_indices)
        pointers = on_host("the matrix's structure", self.row_ptrs)
        values = known_to_numpy(self.values)
        if not self.padded:
            return Compressed(values, columns, pointers, self.shape)
        count = int(np.count_nonzero(columns >= 0))
        return Compressed(values[:count], columns[:count], np.minimum(pointers, count), self.shape)


def _check_capacity_range(capacity: int) -> None:
    check_int(1, capacity=capacity)
    check_range(1, MAX_INDEX + 1, capacity=capacity)


def _checked_coordinates(name: str, given: Indices, limit: int, may_be_padded: bool) -> np.ndarray | Array:
    x = known_to_numpy(as_array(given))
    if isinstance(x, jax.core.Tracer):
        check_array(name, x, "entries", jnp.integer)
        return x
    if may_be_padded and x.dtype.kind == "i":
        check_indices(name, np.where(x == -1, 0, x), limit)
        return x.astype(np.int32)
    return check_indices(name, x, limit)


@functools.partial(jax.jit, static_argnames="shape")
def _warn_if_outside(rows: Array, cols: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
    """The same indices. Using them keeps the check in the program."""

    def warn(row: np.ndarray, col: np.ndarray) -> None:
        message = f"from_coo left out entries outside the shape {shape}, such as ({row}, {col}); mark padding with -1"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    if len(rows) == 0:
        return rows, cols
    rows = rows.astype(int)
    cols = cols.astype(int)
    is_padding = (rows == -1) | (cols == -1)
    is_outside = ~is_padding & ((rows < 0) | (rows >= shape[0]) | (cols < 0) | (cols >= shape[1]))
    zero = report_if(is_outside.any(), warn, rows[is_outside.argmax()], cols[is_outside.argmax()])
    return rows + zero, cols


def _one_for_each_index(values: Values, count: int) -> np.ndarray | Array:
    array = as_array(values)
    if array.shape != (count,):
        raise ValueError(f"values must have shape {(count,)}, one for each index; got {array.shape}")
    return array
