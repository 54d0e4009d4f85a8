"""Compressed sparse rows, and the conversions into them.

>>> A = CSR.from_coo([0, 0, 0], [1, 0, 1], [1.0, 2.0, 3.0], shape=(1, 2))
>>> print(A.values, A @ jnp.array([10.0, 1.0]))
[2. 4.] [24.]
"""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax import tensor
from sneppx_jax._checks import check_int
from sneppx_jax.sparse.matrix import ALWAYS_ALLOWED, MAX_INDEX, SparseMatrix, at_least_float32, constant, on_host
from sneppx_kernels.spmv.layouts import Rows

Values = ArrayLike | Sequence[complex]
Indices = ArrayLike | Sequence[int]

SIDE_PER_BYTE = 16
"""The most rows or columns for each uncompressed byte of a file, once there are more than `ALWAYS_ALLOWED`."""


class CSR(SparseMatrix):
    """Row i has `values[row_ptrs[i] : row_ptrs[i + 1]]`, in those `col_indices`.

    Every way of making one checks the structure, sorts each row by column and sums duplicates. The structure
    must be known outside `jit`; the values may be traced. They take JAX's dtype, so float64 needs x64 mode.
    """

    _leaves = ("values", "col_indices", "row_ptrs")
    col_indices: Array
    row_ptrs: Array

    def __init__(self, values: Values, col_indices: Indices, row_ptrs: Indices, shape: Sequence[int]) -> None:
        shape = check_shape(shape)
        columns, pointers, lengths = check_structure(col_indices, row_ptrs, shape)

        rising = np.ones(len(columns) + 1, bool)
        np.greater(columns[1:], columns[:-1], out=rising[1:-1])
        rising[pointers] = True
        if not rising.all():
            vars(self).update(vars(self.from_coo(np.arange(shape[0]).repeat(lengths), columns, values, shape)))
            return
        vars(self).update(
            values=_values(values, len(columns)),
            col_indices=constant(columns),
            row_ptrs=constant(pointers),
            shape=shape,
            nnz=len(columns),
            strategy=_strategy(lengths),
            gpu_strategy=gpu_strategy(lengths),
        )

    @classmethod
    def from_coo(cls, rows: Indices, cols: Indices, values: Values, shape: Sequence[int]) -> Self:
        shape = check_shape(shape)
        rows, cols = _indices("rows", rows, shape[0]), _indices("cols", cols, shape[1])
        if len(rows) != len(cols):
            raise ValueError(f"rows and cols must be equally long, got {len(rows)} and {len(cols)}")
        values = _values(values, len(rows))
        traced = isinstance(values, jax.core.Tracer)
        wide = np.ones(len(rows), bool) if traced else at_least_float32(np.asarray(values))
        m = scipy.sparse.csr_array((wide, (rows, cols)), shape)  # A counting sort, which also adds duplicates.
        if traced:
            _, places = np.unique(rows.astype(np.int64) * shape[1] + cols, return_inverse=True)
            return cls(_summed(values, places, m.nnz), m.indices, m.indptr, shape)
        return cls(m.data.astype(values.dtype, copy=False), m.indices, m.indptr, shape)

    @classmethod
    def from_dense(cls, a: ArrayLike) -> Self:
        """The entries of a matrix that are not zero."""
        a = on_host("a", a)
        if a.ndim != 2:
            raise ValueError(f"a must be a matrix, got shape {a.shape}")
        rows, cols = np.nonzero(a)
        return cls.from_coo(rows, cols, a[rows, cols], a.shape)

    @classmethod
    def from_scipy(cls, m: Any) -> Self:
        """From any SciPy sparse matrix or array, which is left as it is."""
        if not scipy.sparse.issparse(m):
            raise TypeError(f"m must be a SciPy sparse matrix, got a {type(m).__name__}")
        check_shape(m.shape)
        if m.format == "csr":
            return cls(m.data, m.indices, m.indptr, m.shape)
        if m.format == "csc":  # SciPy's own conversions trust the indices.
            cols, rows, values = cls(m.data, m.indices, m.indptr, m.shape[::-1]).entries()
            return cls.from_coo(rows, cols, values, m.shape)
        m = m.tocoo()
        return cls.from_coo(m.row, m.col, m.data, m.shape)

    @classmethod
    def from_jax(cls, m: Any) -> Self:
        """From a `jax.experimental.sparse` BCOO or BCSR matrix without batch or dense axes."""
        if (getattr(m, "n_batch", None), getattr(m, "n_dense", None), getattr(m, "ndim", None)) != (0, 0, 2):
            raise TypeError(f"m must be a BCOO or BCSR matrix without batch or dense axes, got {m!r}")
        m = m.to_bcoo() if hasattr(m, "indptr") else m
        indices = on_host("m.indices", m.indices)
        (real,) = np.nonzero((indices < np.array(m.shape)).all(axis=1))  # JAX pads with indices past the end.
        return cls.from_coo(indices[real, 0], indices[real, 1], m.data[real], m.shape)

    def storage(self) -> tuple[Array, Rows]:
        return self.values, Rows(self.row_ptrs, self.col_indices)

    def entries(self) -> tuple[Array, Array, Array]:
        with jax.ensure_compile_time_eval():
            return *self.storage()[1].coordinates(self.shape[0]), self.values


def _strategy(lengths: np.ndarray) -> str:
    entries = lengths.sum()
    if lengths.max(initial=0) > max(entries // 64, 4096):
        return "merge_path"
    return "vector_csr" if entries >= 8 * len(lengths) else "scalar_csr"


def gpu_strategy(lengths: np.ndarray) -> str:
    """A GPU's rows run side by side and wait for the longest, so far less skew calls for the merge path there."""
    mean = lengths.sum() / max(len(lengths), 1)
    if lengths.max(initial=0) > max(4 * mean, 32):
        return "merge_path"
    return "vector_csr" if mean >= 4 else "scalar_csr"


def check_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Refuse a shape that 32-bit indices cannot cover, before anything is allocated for it."""
    if len(shape) != 2:
        raise ValueError(f"shape must be (rows, columns), got {shape}")
    check_int(0, **{"shape[0]": shape[0], "shape[1]": shape[1]})
    if max(shape) > MAX_INDEX:
        raise ValueError(f"shape {tuple(map(int, shape))} is beyond 32-bit indices: the limit is {MAX_INDEX} a side")
    return int(shape[0]), int(shape[1])


def check_claim(shape: tuple[int, ...], size: int) -> None:
    """Refuse a shape whose row pointers or vectors would dwarf a file of `size` bytes."""
    if max(check_shape(shape)) > (limit := max(ALWAYS_ALLOWED, SIDE_PER_BYTE * size)):
        raise ValueError(
            f"the header claims shape {shape}, but the limit for a file of {size} bytes is {limit} a side; "
            "if that is meant, read it with SciPy and use CSR.from_scipy"
        )


def check_structure(col_indices: Indices, row_ptrs: Indices, shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """The two arrays as int32, and each row's length."""
    columns, pointers = _indices("col_indices", col_indices, shape[1]), _indices("row_ptrs", row_ptrs, MAX_INDEX + 1)
    if len(pointers) != shape[0] + 1 or pointers[0] != 0 or pointers[-1] != len(columns):
        raise ValueError(
            f"row_ptrs must have {shape[0] + 1} entries from 0 to {len(columns)}, "
            f"got {len(pointers)}: {np.array2string(pointers, threshold=6)}"
        )
    lengths = np.diff(pointers)
    if lengths.min(initial=0) < 0:
        row = np.argmax(lengths < 0)
        raise ValueError(f"row_ptrs[{row + 1}] is {pointers[row + 1]}, less than the {pointers[row]} before it")
    return columns, pointers, lengths


def _indices(name: str, given: Indices, limit: int) -> np.ndarray:
    x = on_host(name, given)
    if x.ndim != 1 or len(x) > MAX_INDEX:
        raise ValueError(f"{name} must be a vector of at most {MAX_INDEX} entries, got shape {x.shape}")
    if len(x) and x.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got {x.dtype}")
    # Read without a sign, a negative number is larger than any other, so one pass finds both faults.
    if len(x) and int(x.view(x.dtype.str.replace("i", "u")).max()) > min(limit - 1, np.iinfo(x.dtype).max):
        place = np.argmax((x < 0) | (x >= limit))
        raise ValueError(f"{name}[{place}] is {x[place]}, outside [0, {limit})")
    return x.astype(np.int32, copy=False)


def _values(given: Any, count: int) -> Array:
    values = given if isinstance(given, jax.Array) else np.asarray(given)
    if values.shape != (count,):
        raise ValueError(f"values must have shape {(count,)}, one for each index; got {values.shape}")
    if isinstance(values, jax.Array):
        return values
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype:
        return constant(values)
    with jax.ensure_compile_time_eval():  # Narrowing must not overflow.
        return tensor.from_buffer(values, count, dtype)


def _summed(values: Array, places: np.ndarray, count: int) -> Array:
    """Add each value to its place. 16-bit floats are added in float32, and booleans by `or`."""
    wide = at_least_float32(values)
    sums = jnp.zeros(count, wide.dtype).at[places.astype(np.int32)]
    return (sums.max(wide) if values.dtype == bool else sums.add(wide)).astype(values.dtype)
