"""The algebra of a sparse matrix, with the meanings of `scipy.sparse.csr_array`.

Args:
    other: A scalar, a dense array or a sparse matrix.
    axis: 0 for each column, 1 for each row, or None for the whole matrix.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax._core.checks import check_int32, known
from sneppx_jax._core.numerics import widen
from sneppx_jax.sparse import elementwise, indexing, products, reductions
from sneppx_jax.sparse.assembly import Compressed, Entries, assemble, library_for
from sneppx_jax.sparse.elementwise import Operation
from sneppx_jax.sparse.stored import Stored
from sneppx_jax.sparse.structure import on_host
from sneppx_jax.sparse.values import Values, as_array
from sneppx_kernels.runtime.dispatch import BackendName, check_backend
from sneppx_kernels.spmv import rules
from sneppx_kernels.spmv.layouts import Strategy

if TYPE_CHECKING:
    import lineax

SciPyMatrix: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
Operand: TypeAlias = "SparseMatrix | SciPyMatrix | Values"


class SparseMatrix(Stored):
    """Any kind of sparse matrix. A result with the same entries has the same kind, and any other is a `CSR`."""

    # The subclasses by name. Methods here return some of them, and their modules import this one.
    _kinds: ClassVar[dict[str, Any]] = {}
    __hash__ = object.__hash__

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._kinds.setdefault(cls.__name__, cls)

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, which shares this matrix's arrays."""
        return self._kinds["Transposed"]._of(matrix=self, shape=self.shape[::-1], nnz=self.nnz)

    def transpose(self) -> "SparseMatrix":
        """The same as `A.T`, which shares the arrays of `A`."""
        return self.T

    def tocsr(self) -> "SparseMatrix":
        """The same matrix as a `CSR`, with `values` in that order."""
        return _csr(self._compressed())

    def optimize(self, backend: BackendName | None = None) -> "SparseMatrix":
        """The same matrix, with `values` in the same order, in the fastest layout for `A @ x` on a CPU.

        For `backend="pallas"` the layout is dense squares, and for "triton" it is CSR, even of a transpose.
        It inspects the structure on the host, so call it outside `jit`; the values may be traced.
        """
        check_backend(backend)
        for indices in self.storage()[1]:
            on_host("the matrix's structure", indices)
        return self._kinds["Optimized"]._from_matrix(self, backend)

    def without_zeros(self) -> "SparseMatrix":
        """Without the entries that are 0. Where those cannot be counted, they become padding."""
        rows, columns, values = self._operand()
        rows = library_for(rows, values).where(values == 0, -1, rows)
        return _csr(assemble(Entries(rows, columns, values), self.shape))

    # Products

    @overload
    def __matmul__(self, x: "SparseMatrix") -> "SparseMatrix": ...
    @overload
    def __matmul__(self, x: ArrayLike) -> Array: ...
    def __matmul__(self, x: "SparseMatrix | ArrayLike") -> "SparseMatrix | Array":
        other = as_operand(x) if _is_sparse(x) else x
        if not isinstance(other, SparseMatrix):
            return matmul(self, other)
        return _csr(products.sparse_product(self, other))

    def __rmatmul__(self, x: "SciPyMatrix | ArrayLike") -> "SparseMatrix | Array":
        if _is_sparse(x):
            return as_operand(x) @ self
        return matmul(self.T, jnp.transpose(check_int32("x", x))).T

    dot = __matmul__

    def _product(self, x: ArrayLike, transposed: bool, strategy: Strategy, backend: BackendName | None) -> Array:
        values, layout = self.storage()
        return rules.multiply(
            values, layout, x, shape=self.shape, transposed=transposed, strategy=strategy, backend=backend
        )

    def matvec(self, x: np.ndarray) -> np.ndarray:
        """`A @ x` for SciPy's solvers: from NumPy to NumPy, in float64 if `x` is.

        Args:
            x: A NumPy vector.
        """
        with jax.enable_x64():
            return np.array(matmul(self, x))

    def rmatvec(self, x: np.ndarray) -> np.ndarray:
        """`matvec` of the conjugate transpose.

        Args:
            x: A NumPy vector.
        """
        return self.T.matvec(x.conj()).conj()

    def to_lineax(self, *tags: object) -> "lineax.FunctionLinearOperator":
        """An operator for Lineax's solvers.

        Args:
            *tags: Properties of the matrix, such as `lineax.positive_semidefinite_tag`.
        """
        import lineax

        vector = jax.ShapeDtypeStruct(self.shape[1:], self.dtype)
        return lineax.FunctionLinearOperator(jax.tree_util.Partial(matmul, self), vector, tags, closure_convert=False)

    # Operations that keep the entries of A

    def __neg__(self) -> Self:
        return self.with_values(-self.values)

    def __abs__(self) -> Self:
        return self.with_values(abs(self.values))

    def conj(self) -> Self:
        """The complex conjugate of each entry."""
        return self.with_values(self.values.conj())

    def power(self, exponent: ArrayLike) -> Self:
        """Each entry to this power. As in SciPy, absent entries stay zero.

        Args:
            exponent: A scalar other than 0.
        """
        if known(exponent=exponent).get("exponent") == 0:
            raise NotImplementedError("every element of A ** 0 is 1; use jnp.ones(A.shape)")
        is_entry = jnp.minimum(*self._coordinates()) >= 0
        return self.with_values(jnp.where(is_entry, self.values, jnp.ones_like(self.values)) ** exponent)

    __pow__ = power

    def __truediv__(self, other: Values) -> "SparseMatrix":
        divisor = as_operand(other)
        if isinstance(divisor, SparseMatrix):
            raise TypeError("a quotient of sparse matrices is dense; use A.todense() / B.todense(), or A * B ** -1.0")
        return self._with_dense(operator.truediv, divisor)

    def multiply(self, other: Operand) -> "SparseMatrix":
        """The elementwise product with a scalar, an array or a sparse matrix, broadcast as in SciPy."""
        factor = as_operand(other)
        if isinstance(factor, SparseMatrix):
            return self._times_sparse(factor)
        return self._with_dense(operator.mul, factor)

    __mul__ = __rmul__ = multiply

    def _with_dense(self, operation: Operation, dense: Array) -> "SparseMatrix":
        if dense.ndim == 0:
            return self.with_values(operation(self.values, dense))
        A = self._broadcast_to(elementwise.broadcast_shape(self.shape, dense.shape))
        return A.with_values(operation(A.values, elementwise.dense_factors(dense, *A._coordinates())))

    def _times_sparse(self, other: "SparseMatrix") -> "SparseMatrix":
        shape = elementwise.broadcast_shape(self.shape, other.shape)
        if self.shape == shape != other.shape:  # A single row or column costs little when it is dense.
            return self.multiply(other.todense())
        if other.shape == shape != self.shape:
            return other.multiply(self.todense())
        A = self._broadcast_to(shape)
        B = other._broadcast_to(shape)
        if A._is_exact() and B._is_exact():
            return _csr(elementwise.common_entries(A._compressed(), B._compressed()))
        # The number of common entries cannot be known yet, so the result keeps all those of A.
        return A.with_values(elementwise.sparse_products(Entries(*A._coordinates(), A.values), B.entries()))

    def _broadcast_to(self, shape: tuple[int, int]) -> "SparseMatrix":
        if shape == self.shape:
            return self
        if not self._is_exact():
            raise TypeError(f"a traced, padded or sharded structure cannot grow from {self.shape} to {shape}")
        return _csr(assemble(elementwise.broadcast_entries(self._operand(), self.shape, shape), shape))

    # Operations that give the entries of both

    def __add__(self, other: Operand) -> "SparseMatrix | Array":
        return self._combine(jnp.add, other)

    __radd__ = __add__

    def __sub__(self, other: Operand) -> "SparseMatrix | Array":
        return self._combine(jnp.subtract, other)

    def __rsub__(self, other: Operand) -> "SparseMatrix | Array":
        return (-self)._combine(jnp.add, other)

    def maximum(self, other: Operand) -> "SparseMatrix | Array":
        """The larger of each pair of elements."""
        return self._combine(jnp.maximum, other)

    def minimum(self, other: Operand) -> "SparseMatrix | Array":
        """The smaller of each pair of elements."""
        return self._combine(jnp.minimum, other)

    def __eq__(self, other: object) -> bool:
        if not (_is_sparse(other) or hasattr(other, "shape") or np.isscalar(other)):
            return NotImplemented
        raise TypeError("A == B is True at almost every place; to compare matrices, use (A != B).count_nonzero() == 0")

    def __ne__(self, other: Operand) -> "SparseMatrix | Array":  # type: ignore[override]
        return NotImplemented if other is None else self._compare(jnp.not_equal, other)

    def __lt__(self, other: Operand) -> "SparseMatrix | Array":
        return self._compare(jnp.less, other)

    def __gt__(self, other: Operand) -> "SparseMatrix | Array":
        return self._compare(jnp.greater, other)

    def __le__(self, other: Operand) -> "SparseMatrix | Array":
        return self._compare(jnp.less_equal, other)

    def __ge__(self, other: Operand) -> "SparseMatrix | Array":
        return self._compare(jnp.greater_equal, other)

    def _compare(self, operation: Operation, other: Operand) -> "SparseMatrix | Array":
        result = self._combine(operation, other)
        return result.without_zeros() if isinstance(result, SparseMatrix) else result

    def _combine(self, operation: Operation, given: Operand) -> "SparseMatrix | Array":
        other = as_operand(given)
        if not isinstance(other, SparseMatrix) and other.ndim > 0:
            return operation(*jnp.broadcast_arrays(self.todense(), other))
        if not isinstance(other, SparseMatrix):
            elementwise.check_stays_sparse(operation, other)
            return self.with_values(operation(self.values, other))
        if other.shape != self.shape:
            raise ValueError(f"the matrices must have one shape, got {self.shape} and {other.shape}")
        elementwise.check_stays_sparse(operation, 0)
        if self._is_exact() and other._is_exact():
            return _csr(elementwise.at_all_exact_entries(operation, self._compressed(), other._compressed()))
        return _csr(elementwise.at_all_entries(operation, self._operand(), other._operand(), self.shape))

    # Parts and reductions

    def __getitem__(self, key: indexing.Key) -> "SparseMatrix | Array":
        """A submatrix is sparse. An element, a single row or column, and `A[rows, columns]` of arrays are dense."""
        part = indexing.select(self._compressed(), key)
        return _csr(part) if isinstance(part, Compressed) else part

    def __iter__(self) -> NoReturn:
        raise TypeError("a sparse matrix is not iterable; use A[i] for a row, or A.entries()")

    def diagonal(self, k: int = 0) -> Array:
        """`A[i, i + k]` for every i.

        Args:
            k: The diagonal's distance above the main one.
        """
        return reductions.diagonal(Entries(*self._coordinates(), self.values), self.shape, k)

    def trace(self, offset: int = 0) -> Array:
        """The sum of a diagonal.

        Args:
            offset: The diagonal's distance above the main one.
        """
        return self.diagonal(offset).sum()

    def sum(self, axis: int | None = None) -> Array:
        """The sum of the elements."""
        axis = reductions.check_axis(axis)
        if axis is None:
            return self.values.sum()
        A = self if axis == 1 else self.T
        return matmul(A, jnp.ones(A.shape[1], jax.eval_shape(jnp.sum, self.storage()[0]).dtype))

    def mean(self, axis: int | None = None) -> Array:
        """The mean over all elements, the absent ones too."""
        axis = reductions.check_axis(axis)
        count = self.shape[0] * self.shape[1] if axis is None else self.shape[axis]
        mean = self.with_values(widen(self.values)).sum(axis) / float(count)
        return mean.astype(jnp.result_type(self.dtype, 1.0))

    def max(self, axis: int | None = None) -> Array:
        """The maximum over all elements, the absent ones too."""
        return reductions.extreme("max", self.entries(), self.shape, axis)

    def min(self, axis: int | None = None) -> Array:
        """The minimum over all elements, the absent ones too."""
        return reductions.extreme("min", self.entries(), self.shape, axis)

    def count_nonzero(self, axis: int | None = None) -> Array:
        """The number of elements that are not zero."""
        return self.with_values(self.values != 0).sum(axis)


def _csr(a: Compressed) -> SparseMatrix:
    return SparseMatrix._kinds["CSR"]._from_compressed(a)


def _is_sparse(x: object) -> bool:
    return isinstance(x, SparseMatrix) or scipy.sparse.issparse(x)


def as_operand(x: Operand) -> SparseMatrix | Array:
    """One of our matrices for any sparse one, and else a JAX array."""
    if isinstance(x, SparseMatrix):
        return x
    if scipy.sparse.issparse(x):
        m = scipy.sparse.coo_array(x)
        return SparseMatrix._kinds["CSR"].from_scipy(m.reshape(1, -1) if m.ndim == 1 else m)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(check_int32("other", as_array(x) if isinstance(x, Sequence) else x))


def check_matrix(A: object) -> None:
    if not isinstance(A, SparseMatrix):
        raise TypeError(f"A must be a sparse matrix such as CSR.from_scipy(m), got a {type(A).__name__}")


def matmul(
    A: SparseMatrix, x: ArrayLike, kernel: str | None = None, backend: BackendName | None = None, precise: bool = False
) -> Array:
    """`A @ x` for a dense `x`, with the options that `spmv` describes."""
    shape = getattr(x, "shape", None)
    if shape is None or _is_sparse(x):
        raise TypeError(f"x must be a dense array, got a {type(x).__name__}")
    if len(shape) not in (1, 2) or shape[0] != A.shape[1]:
        raise ValueError(f"x must have shape [{A.shape[1]}] or [{A.shape[1]}, columns], got {shape}")
    transposed = isinstance(A, A._kinds["Transposed"])
    stored = A.T if transposed else A
    strategy = stored.strategy
    if precise and transposed:
        strategy = strategy._replace(long_columns=True)
    elif precise:
        strategy = strategy._replace(cpu="merge_path", gpu="merge_path", long_rows=True)
    if kernel is not None:
        strategy = strategy._replace(cpu=kernel, gpu=kernel)
    return stored._product(check_int32("x", x), transposed, strategy, backend)
