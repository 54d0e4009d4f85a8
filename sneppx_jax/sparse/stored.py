"""What every kind of sparse matrix is beneath its algebra: a pytree of values and indices, and its conversions."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import DTypeLike

from sneppx_jax import tensor
from sneppx_jax.sparse.assembly import Compressed, Entries, assemble
from sneppx_jax.sparse.structure import check_dense
from sneppx_jax.sparse.values import Values, as_array, at_least_float32, known_to_numpy, to_device
from sneppx_kernels.spmv.layouts import Layout, Strategy

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR

StaticFields = tuple[tuple[str, object], ...]

_IMMUTABLE = "A is immutable; make a new matrix with with_values, or by adding one from diags or CSR.from_coo"
_IN_PLACE_OF = {
    "data": "use A.values",
    "indices": "use A.tocsr().col_indices",
    "indptr": "use A.tocsr().row_ptrs",
    "eliminate_zeros": "use A = A.without_zeros()",
    "nonzero": "use A.without_zeros().entries()",
    "tocoo": "use A.entries()",
    "tocsc": "use A.T.tocsr()",
    "setdiag": _IMMUTABLE,
    "copy": "A is immutable, so it needs no copy",
    "resize": "use A.tocsr().pad(capacity, shape), or a slice",
    **dict.fromkeys(["mv", "in_structure", "out_structure"], "pass A.to_lineax() to Lineax"),
    **dict.fromkeys(["sort_indices", "sum_duplicates"], "every CSR is sorted, and has no duplicates"),
    **dict.fromkeys(
        ["sqrt", "log1p", "expm1", "sin", "tanh", "sign", "real", "imag"], "use A.with_values(f(A.values))"
    ),
}
"""Remedies for the names of SciPy and Lineax that are missing here."""


class Stored(abc.ABC):
    """An immutable pytree. Its arrays are leaves, so new values with the same structure never recompile."""

    _leaves: ClassVar[tuple[str, ...]]
    __array_ufunc__ = None  # NumPy then leaves `x @ A` to `__rmatmul__`.
    ndim = 2
    shape: tuple[int, int]
    nnz: int  # Of a padded matrix, the capacity.
    values: Array
    padded: bool = False
    strategy: Strategy  # What the kernels need to know about the structure.

    def __init_subclass__(cls) -> None:
        def flatten(self: Stored) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], StaticFields]:
            fields = vars(self)
            leaves = [(jax.tree_util.GetAttrKey(name), fields[name]) for name in cls._leaves]
            static = sorted((name, value) for name, value in fields.items() if name not in cls._leaves)
            return leaves, tuple(static)

        def unflatten(static: StaticFields, leaves: Iterable[object]) -> Stored:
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

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError(_IMMUTABLE)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            message = f"a {type(self).__name__} has no attribute {name!r}"
            if not name.startswith("_") and (name in _IN_PLACE_OF or hasattr(scipy.sparse.csr_array, name)):
                message += "; " + _IN_PLACE_OF.get(name, "A.to_scipy() gives SciPy's matrix")
            raise AttributeError(message)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a sparse matrix is not an array; use A.toarray(), or A.to_scipy() for SciPy's functions")

    def __len__(self) -> int:
        raise TypeError("the length of a sparse matrix is ambiguous; use A.shape[0] or A.nnz")

    def __bool__(self) -> bool:
        raise ValueError("the truth of a sparse matrix is ambiguous; use A.count_nonzero()")

    @abc.abstractmethod
    def storage(self) -> tuple[Array, Layout]:
        """The values as they lie in memory, padding included, and their layout."""

    @abc.abstractmethod
    def entries(self) -> Entries:
        """Rows, columns and values, each of length `nnz`. In a padded matrix, the rest have row and column -1."""

    @abc.abstractmethod
    def _coordinates(self) -> tuple[Array, Array]:
        """The row and the column of each of `values`, in their shape. Padding has a negative one."""

    def with_values(self, values: Values) -> Self:
        """The same structure with other values, in the shape and order of `values`.

        Args:
            values: The new values, which may be traced.
        """
        return self._replace(values=self._checked(values))

    def _checked(self, values: Values) -> Array:
        array = as_array(values)
        if array.shape != self._values_shape():
            raise ValueError(f"values must have shape {self._values_shape()}, got {array.shape}")
        return to_device(array, self._coordinates)

    def _values_shape(self) -> tuple[int, ...]:
        return self.values.shape

    def _is_traced(self) -> bool:
        """Whether its values or its structure are."""
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self))

    def _has_known_structure(self) -> bool:
        _, layout = self.storage()
        return not any(isinstance(indices, jax.core.Tracer) for indices in layout)

    def _is_exact(self) -> bool:
        """Whether results get just the entries that they need. If not, their sizes follow from `nnz` alone."""
        return self._has_known_structure() and not self.padded

    def _operand(self) -> Entries:
        """The entries in the form that `assembly` describes."""
        return self._host_entries() if self._is_exact() else self.entries()

    def _host_entries(self) -> Entries:
        """Without padding, and for NumPy unless the values are traced."""
        rows, columns, values = self.entries()
        return Entries(np.asarray(rows), np.asarray(columns), known_to_numpy(values))

    def _compressed(self) -> Compressed:
        return assemble(self._operand(), self.shape)

    @property
    def dtype(self) -> np.dtype:
        values, _ = self.storage()
        return values.dtype

    def astype(self, dtype: DTypeLike) -> Self:
        """The same matrix with values of another type.

        Args:
            dtype: The new type.
        """
        return self.with_values(self.values.astype(tensor.as_dtype(dtype)))

    def todense(self) -> Array:
        """The matrix as a dense JAX array."""
        check_dense(self.shape)
        rows, columns, values = self.entries()
        places = jnp.zeros(self.shape, values.dtype).at[rows, columns]
        return places.set(values, mode="drop", unique_indices=not self.padded, wrap_negative_indices=False)

    def toarray(self) -> np.ndarray:
        """`todense` as a NumPy array."""
        check_dense(self.shape)
        return self.to_scipy().toarray().astype(self.dtype, copy=False)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """SciPy has no 16-bit floats, so they become float32."""
        rows, columns, values = map(np.array, self._host_entries())
        return scipy.sparse.csr_array((at_least_float32(values), (rows, columns)), self.shape)

    def to_bcoo(self) -> "BCOO":
        """The matrix as a `jax.experimental.sparse.BCOO`."""
        from jax.experimental.sparse import BCOO

        rows, columns, values = self.entries()
        indices = jnp.stack([rows, columns], axis=1)
        past_the_end = np.array([self.shape], np.int32)  # It is how JAX marks padding.
        indices = jnp.where(indices < 0, past_the_end, indices)
        return BCOO((jnp.asarray(values), indices), shape=self.shape, unique_indices=True)

    def to_bcsr(self) -> "BCSR":
        """The matrix as a `jax.experimental.sparse.BCSR`."""
        from jax.experimental.sparse import BCSR

        return BCSR.from_bcoo(self.to_bcoo().sort_indices())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, {'capacity' if self.padded else 'nnz'}={self.nnz})"
