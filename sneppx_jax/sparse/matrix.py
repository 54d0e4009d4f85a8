"""The interface of a sparse matrix, and the three kinds that its own methods return.

>>> A = CSR.from_coo([0, 0, 0], [1, 0, 1], [1.0, 2.0, 3.0], shape=(1, 2))
>>> print(A.values, A @ jnp.array([10.0, 1.0]), A.multiply(jnp.array([10.0, 1.0])).values)
[2. 4.] [24.] [20.  4.]
"""

import abc
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from sneppx_jax import tensor
from sneppx_jax._core.checks import check_int32
from sneppx_jax.sparse import elementwise, packing
from sneppx_jax.sparse.elementwise import Entries
from sneppx_jax.sparse.structure import (
    MAX_INDEX,
    Indices,
    Structure,
    check_indices,
    check_shape,
    check_structure,
    choose_strategy,
    on_host,
)
from sneppx_jax.sparse.values import Values, as_array, at_least_float32, compress, constant, to_device
from sneppx_kernels.runtime.dispatch import BackendName, check_backend
from sneppx_kernels.spmv import rules
from sneppx_kernels.spmv.layouts import Blocks, Layout, Rows, Strategy

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR

SciPyMatrix: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
StaticFields = tuple[tuple[str, object], ...]


class SparseMatrix(abc.ABC):
    """An immutable pytree. Its arrays are leaves, so new values with the same structure never recompile."""

    _leaves: ClassVar[tuple[str, ...]]
    __array_ufunc__ = None  # NumPy then leaves `x @ A` to `__rmatmul__`.
    ndim = 2
    shape: tuple[int, int]
    nnz: int
    values: Array
    strategy: Strategy  # What the kernels need to know about the structure.

    def __init_subclass__(cls) -> None:
        def flatten(self: SparseMatrix) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], StaticFields]:
            fields = vars(self)
            leaves = [(jax.tree_util.GetAttrKey(name), fields[name]) for name in cls._leaves]
            static = sorted((name, value) for name, value in fields.items() if name not in cls._leaves)
            return leaves, tuple(static)

        def unflatten(static: StaticFields, leaves: Iterable[object]) -> SparseMatrix:
            return cls._of(**dict(static), **dict(zip(cls._leaves, leaves, strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    @classmethod
    def _of(cls, **fields: object) -> Self:
        """An instance with these attributes, unchecked."""
        self = object.__new__(cls)
        vars(self).update(fields)
        return self

    def _replace(self, **fields: object) -> Self:
        return self._of(**vars(self) | fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; with_values makes a new one")

    @abc.abstractmethod
    def storage(self) -> tuple[Array, Layout]:
        """The values as they lie in memory, padding included, and their layout."""

    @abc.abstractmethod
    def entries(self) -> Entries:
        """Rows, columns and values, each of length `nnz`."""

    @abc.abstractmethod
    def _coordinates(self) -> tuple[Array, Array]:
        """The row and the column of each of `values`, in their shape. Padding has a negative one."""

    def with_values(self, values: Values) -> Self:
        """The same structure with other values, in the shape and order of `values`."""
        return self._replace(values=self._checked(values))

    def _checked(self, values: Values) -> Array:
        array = as_array(values)
        if array.shape != self._values_shape():
            raise ValueError(f"values must have shape {self._values_shape()}, got {array.shape}")
        return to_device(array, self._coordinates)

    def _values_shape(self) -> tuple[int, ...]:
        return self.values.shape

    def _has_known_structure(self) -> bool:
        _, layout = self.storage()
        return not any(isinstance(indices, jax.core.Tracer) for indices in layout)

    @property
    def dtype(self) -> np.dtype:
        values, _ = self.storage()
        return values.dtype

    def astype(self, dtype: DTypeLike) -> Self:
        return self.with_values(self.values.astype(tensor.as_dtype(dtype)))

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, which shares this matrix's arrays."""
        return Transposed._of(matrix=self, shape=self.shape[::-1], nnz=self.nnz)

    def __matmul__(self, x: ArrayLike) -> Array:
        return matmul(self, x)

    def __rmatmul__(self, x: ArrayLike) -> Array:
        return matmul(self.T, jnp.transpose(check_int32("x", x))).T

    def _product(self, x: ArrayLike, transposed: bool, strategy: Strategy, backend: BackendName | None) -> Array:
        values, layout = self.storage()
        return rules.multiply(
            values, layout, x, shape=self.shape, transposed=transposed, strategy=strategy, backend=backend
        )

    def multiply(self, other: "SparseMatrix | SciPyMatrix | Values") -> "SparseMatrix":
        """The elementwise product with a scalar, an array or a sparse matrix, broadcast as in SciPy."""
        if scipy.sparse.issparse(other):
            m = scipy.sparse.coo_array(other)
            other = CSR.from_scipy(m.reshape(1, -1) if m.ndim == 1 else m)
        if isinstance(other, SparseMatrix):
            return self._times_sparse(other)
        if isinstance(other, Sequence):
            other = as_array(other)
        dense = jnp.asarray(check_int32("other", other))
        if dense.ndim == 0:
            return self.with_values(self.values * dense)
        A = self._broadcast_to(elementwise.broadcast_shape(self.shape, dense.shape))
        return A.with_values(A.values * elementwise.dense_factors(dense, *A._coordinates()))

    def _times_sparse(self, other: "SparseMatrix") -> "SparseMatrix":
        shape = elementwise.broadcast_shape(self.shape, other.shape)
        if self.shape == shape != other.shape:  # A single row or column costs little when it is dense.
            return self.multiply(other.todense())
        if other.shape == shape != self.shape:
            return other.multiply(self.todense())
        A = self._broadcast_to(shape)
        B = other._broadcast_to(shape)
        if A._has_known_structure() and B._has_known_structure():
            return CSR.from_coo(*elementwise.common_entries(A.entries(), B.entries(), shape), shape)
        # The number of common entries cannot be known yet, so the result keeps all those of A.
        return A.with_values(elementwise.sparse_products(Entries(*A._coordinates(), A.values), B.entries()))

    def _broadcast_to(self, shape: tuple[int, int]) -> "SparseMatrix":
        if shape == self.shape:
            return self
        if not self._has_known_structure():
            raise TypeError(f"a traced or sharded structure cannot grow from {self.shape} to {shape}")
        return CSR.from_coo(*elementwise.broadcast_entries(self.entries(), self.shape, shape), shape)

    def optimize(self, backend: BackendName | None = None) -> "SparseMatrix":
        """The same matrix, with `values` in the same order, in the fastest layout for `A @ x` on a CPU.

        For `backend="pallas"` the layout is dense squares, and for "triton" it is CSR, even of a transpose.
        It inspects the structure on the host, so call it outside `jit`; the values may be traced.
        """
        check_backend(backend)
        for indices in self.storage()[1]:
            on_host("the matrix's structure", indices)
        return Optimized._from_matrix(self, backend)

    def todense(self) -> Array:
        rows, columns, values = self.entries()
        return jnp.zeros(self.shape, values.dtype).at[rows, columns].set(values, unique_indices=True)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """SciPy has no 16-bit floats, so they become float32."""
        rows, columns, values = map(np.array, self.entries())
        return scipy.sparse.csr_array((at_least_float32(values), (rows, columns)), self.shape)

    def to_bcoo(self) -> "BCOO":
        from jax.experimental.sparse import BCOO

        rows, columns, values = self.entries()
        return BCOO((values, jnp.stack([rows, columns], axis=1)), shape=self.shape, unique_indices=True)

    def to_bcsr(self) -> "BCSR":
        from jax.experimental.sparse import BCSR

        return BCSR.from_bcoo(self.to_bcoo().sort_indices())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz})"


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
        structure = check_structure(col_indices, row_ptrs, shape)
        array = _one_for_each_index(values, len(structure.col_indices))
        if not structure.is_canonical():
            array, columns, pointers = compress(structure.row_indices(), structure.col_indices, array, shape)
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
    def from_coo(cls, rows: Indices, cols: Indices, values: Values, shape: Sequence[int]) -> Self:
        """From the row, column and value of each entry, in any order."""
        shape = check_shape(shape)
        rows = check_indices("rows", rows, shape[0])
        cols = check_indices("cols", cols, shape[1])
        if len(rows) != len(cols):
            raise ValueError(f"rows and cols must be equally long, got {len(rows)} and {len(cols)}")
        return cls(*compress(rows, cols, _one_for_each_index(values, len(rows)), shape), shape)

    @classmethod
    def from_dense(cls, a: ArrayLike) -> Self:
        """The entries of a matrix that are not zero."""
        a = on_host("a", a)
        if a.ndim != 2:
            raise ValueError(f"a must be a matrix, got shape {a.shape}")
        rows, cols = np.nonzero(a)
        return cls.from_coo(rows, cols, a[rows, cols], a.shape)

    @classmethod
    def from_scipy(cls, m: SciPyMatrix) -> Self:
        """From any SciPy sparse matrix or array, which is left as it is."""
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
        """From a `jax.experimental.sparse` BCOO or BCSR matrix without batch or dense axes."""
        from jax.experimental.sparse import BCOO, BCSR

        if not isinstance(m, BCOO | BCSR) or m.n_batch or m.n_dense or m.ndim != 2:
            raise TypeError(f"m must be a BCOO or BCSR matrix without batch or dense axes, got {m!r}")
        m = m.to_bcoo() if isinstance(m, BCSR) else m
        indices = on_host("m.indices", m.indices)
        real = np.flatnonzero((indices < np.array(m.shape)).all(axis=1))  # JAX pads with indices past the end.
        return cls.from_coo(indices[real, 0], indices[real, 1], m.data[real], m.shape)

    def storage(self) -> tuple[Array, Rows]:
        return self.values, Rows(self.row_ptrs, self.col_indices)

    def entries(self) -> Entries:
        return Entries(*self._coordinates(), self.values)

    def _coordinates(self) -> tuple[Array, Array]:
        with jax.ensure_compile_time_eval():
            return Rows(self.row_ptrs, self.col_indices).coordinates(self.shape[0])


class Transposed(SparseMatrix):
    """`matrix.T`. Its `values` are those of `matrix`, in the same order."""

    _leaves = ("matrix",)
    matrix: SparseMatrix

    def storage(self) -> tuple[Array, Layout]:
        return self.matrix.storage()

    def entries(self) -> Entries:
        rows, columns, values = self.matrix.entries()
        return Entries(columns, rows, values)

    def _coordinates(self) -> tuple[Array, Array]:
        rows, columns = self.matrix._coordinates()
        return columns, rows

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self.matrix.values

    def _values_shape(self) -> tuple[int, ...]:
        return self.matrix._values_shape()

    def with_values(self, values: Values) -> Self:
        return self._replace(matrix=self.matrix.with_values(values))

    @property
    def T(self) -> SparseMatrix:
        return self.matrix


class Optimized(SparseMatrix):
    """The result of `optimize()`. `values` keeps its order; `packed` holds them once, as the layout wants."""

    _leaves = ("packed", "layout", "slots")
    packed: Array
    layout: Layout
    slots: Array  # In the shape of `values`: where each one lies in `packed`, or past its end for ELL's padding.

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
            nnz=A.nnz,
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

    def optimize(self, backend: BackendName | None = None) -> SparseMatrix:
        wanted = {"pallas": Blocks, "triton": Rows}
        if backend is None or type(self.layout) is wanted.get(backend):
            return self
        return super().optimize(backend)


def check_matrix(A: object) -> None:
    if not isinstance(A, SparseMatrix):
        raise TypeError(f"A must be a sparse matrix such as CSR.from_scipy(m), got a {type(A).__name__}")


def matmul(
    A: SparseMatrix, x: ArrayLike, kernel: str | None = None, backend: BackendName | None = None, precise: bool = False
) -> Array:
    """`A @ x`, with the options that `spmv` describes."""
    shape = getattr(x, "shape", None)
    if shape is None or isinstance(x, SparseMatrix) or scipy.sparse.issparse(x):
        raise TypeError(f"x must be a dense array, got a {type(x).__name__}")
    if len(shape) not in (1, 2) or shape[0] != A.shape[1]:
        raise ValueError(f"x must have shape [{A.shape[1]}] or [{A.shape[1]}, columns], got {shape}")
    transposed = isinstance(A, Transposed)
    stored = A.T if transposed else A
    strategy = stored.strategy
    if precise and transposed:
        strategy = strategy._replace(long_columns=True)
    elif precise:
        strategy = strategy._replace(cpu="merge_path", gpu="merge_path", long_rows=True)
    if kernel is not None:
        strategy = strategy._replace(cpu=kernel, gpu=kernel)
    return stored._product(check_int32("x", x), transposed, strategy, backend)


def _one_for_each_index(values: Values, count: int) -> np.ndarray | Array:
    array = as_array(values)
    if array.shape != (count,):
        raise ValueError(f"values must have shape {(count,)}, one for each index; got {array.shape}")
    return array


def _as_rows(A: SparseMatrix) -> tuple[Structure, np.ndarray | None]:
    """A's structure as CSR, and where each of its entries lies in `A.values`, unless in the same place.

    The structure is checked again because the packers trust it, and a pytree's leaves can be swapped.
    """
    if isinstance(A, CSR):
        return check_structure(A.col_indices, A.row_ptrs, A.shape), None
    shape = A._values_shape()
    with jax.ensure_compile_time_eval():
        numbered = A.with_values(np.arange(math.prod(shape), dtype=np.int32).reshape(shape)).to_scipy()
    return check_structure(numbered.indices, numbered.indptr, A.shape), numbered.data
