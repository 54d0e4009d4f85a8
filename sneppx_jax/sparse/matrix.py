"""What every sparse matrix can do, in terms of its stored values and their layout."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax import tensor
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.spmv import rules
from sneppx_kernels.spmv.layouts import Layout

MAX_INDEX = 2**31 - 64
"""The most rows, columns or stored values: indices are 32-bit, with room for a vector's lanes."""
ALWAYS_ALLOWED = 1 << 24
"""Up to this many rows or stored values, no matrix is refused for being out of proportion to its entries."""


class SparseMatrix(abc.ABC):
    """An immutable pytree. Its arrays are leaves, so new values with the same structure never recompile."""

    _leaves: ClassVar[tuple[str, ...]]
    __array_ufunc__ = None  # NumPy then leaves `x @ A` to `__rmatmul__`.
    ndim = 2
    shape: tuple[int, int]
    nnz: int
    strategy: str | None = None  # The kernel that `A @ x` takes on a CPU.
    gpu_strategy: str | None = None

    def __init_subclass__(cls) -> None:
        def flatten(self: SparseMatrix) -> Any:
            leaves = [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in cls._leaves]
            return leaves, tuple(sorted(item for item in vars(self).items() if item[0] not in cls._leaves))

        def unflatten(static: Any, leaves: Any) -> SparseMatrix:
            return cls._of(**dict(static), **dict(zip(cls._leaves, leaves, strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    @classmethod
    def _of(cls, **fields: Any) -> Self:
        """An instance with these attributes, unchecked."""
        self = object.__new__(cls)
        vars(self).update(fields)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; with_values makes a new one")

    @abc.abstractmethod
    def storage(self) -> tuple[Array, Layout]:
        """The values as they lie in memory, padding included, and their layout."""

    @abc.abstractmethod
    def entries(self) -> tuple[Array, Array, Array]:
        """Rows, columns and values, each of length `nnz`."""

    values: Array

    def with_values(self, values: ArrayLike) -> Self:
        """The same structure with other values, in the shape and order of `values`."""
        return self._of(**vars(self) | {"values": self._checked(values)})

    def _checked(self, values: Any) -> Array:
        values = jnp.asarray(values)
        if values.shape != (wanted := values_shape(self)):
            raise ValueError(f"values must have shape {wanted}, got {values.shape}")
        return values

    @property
    def dtype(self) -> np.dtype:
        return self.storage()[0].dtype

    def astype(self, dtype: Any) -> Self:
        return self.with_values(self.values.astype(tensor.as_dtype(dtype)))

    @property
    def T(self) -> "SparseMatrix":
        """The transpose, which shares this matrix's arrays."""
        return Transposed._of(matrix=self, shape=self.shape[::-1], nnz=self.nnz)

    def multiply(
        self, x: ArrayLike, *, transposed: bool = False, strategy: str | None = None, backend: BackendName | None = None
    ) -> Array:
        """`A @ x`, or `A.T @ x`. Users call `@` or `spmv`."""
        shape, inner = getattr(x, "shape", None), self.shape[not transposed]
        if shape is None or isinstance(x, SparseMatrix) or scipy.sparse.issparse(x):
            raise TypeError(f"x must be a dense array, got a {type(x).__name__}")
        if len(shape) not in (1, 2) or shape[0] != inner:
            raise ValueError(f"x must have shape [{inner}] or [{inner}, columns], got {shape}")
        chosen = rules.Strategy(strategy or self.strategy, strategy or self.gpu_strategy)
        return self._product(x, transposed, chosen, backend)

    def _product(self, x: Any, transposed: bool, strategy: rules.Strategy, backend: str | None) -> Array:
        values, layout = self.storage()
        return rules.multiply(
            values, layout, x, shape=self.shape, transposed=transposed, strategy=strategy, backend=backend
        )

    def __matmul__(self, x: ArrayLike) -> Array:
        return self.multiply(x)

    def __rmatmul__(self, x: ArrayLike) -> Array:
        return self.multiply(jnp.transpose(x), transposed=True).T

    def optimize(self, backend: BackendName | None = None) -> "SparseMatrix":
        """The same matrix, with `values` in the same order, in the fastest layout for `A @ x` on a CPU.

        For `backend="pallas"` the layout is dense squares, and for "triton" it is CSR, even of a transpose.
        It inspects the structure on the host, so call it outside `jit`; the values may be traced.
        """
        from sneppx_jax.sparse.optimized import optimize

        return optimize(self, backend)

    def todense(self) -> Array:
        rows, columns, values = self.entries()
        return jnp.zeros(self.shape, values.dtype).at[rows, columns].set(values, unique_indices=True)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """SciPy has no 16-bit floats, so they become float32."""
        rows, columns, values = map(np.array, self.entries())
        return scipy.sparse.csr_array((at_least_float32(values), (rows, columns)), self.shape)

    def to_bcoo(self) -> Any:
        from jax.experimental.sparse import BCOO

        rows, columns, values = self.entries()
        return BCOO((values, jnp.stack([rows, columns], axis=1)), shape=self.shape, unique_indices=True)

    def to_bcsr(self) -> Any:
        from jax.experimental.sparse import BCSR

        return BCSR.from_bcoo(self.to_bcoo().sort_indices())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, nnz={self.nnz})"


class Transposed(SparseMatrix):
    """`matrix.T`. Its `values` are those of `matrix`, in the same order."""

    _leaves = ("matrix",)
    matrix: SparseMatrix

    def storage(self) -> tuple[Array, Layout]:
        return self.matrix.storage()

    def entries(self) -> tuple[Array, Array, Array]:
        rows, columns, values = self.matrix.entries()
        return columns, rows, values

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self.matrix.values

    def with_values(self, values: ArrayLike) -> Self:
        return self._of(**vars(self) | {"matrix": self.matrix.with_values(values)})

    @property
    def T(self) -> SparseMatrix:
        return self.matrix

    def multiply(self, x: ArrayLike, *, transposed: bool = False, **options: Any) -> Array:
        return self.matrix.multiply(x, transposed=not transposed, **options)


def check_matrix(A: object) -> None:
    if not isinstance(A, SparseMatrix):
        raise TypeError(f"A must be a sparse matrix such as CSR.from_scipy(m), got a {type(A).__name__}")


def at_least_float32(values: Any) -> Any:
    """Narrower floats as float32, and every other dtype as it is."""
    narrow = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4
    return values.astype(np.float32) if narrow else values


def values_shape(A: SparseMatrix) -> tuple[int, ...]:
    """The shape of `A.values`, without gathering them from an optimised layout."""
    return jax.eval_shape(lambda a: a.values, A).shape


def on_host(name: str, x: Any) -> np.ndarray:
    """An array that decides a structure, and so must be known now."""
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but a structure must be built outside jit; with_values works inside it")
    return np.asarray(x)


def constant(x: np.ndarray) -> Array:
    """A copy on the device that stays known even when it is made under `jit`."""
    with jax.ensure_compile_time_eval():
        return jnp.array(x)  # Even with `may_alias=False`, `device_put` shares an aligned array.
