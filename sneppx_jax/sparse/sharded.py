"""A matrix whose rows lie on several devices. `sx.parallel.shard` makes one."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sneppx_jax._sharding import Place
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SparseMatrix, Transposed, on_host
from sneppx_kernels.runtime.dispatch import BackendName, check_backend
from sneppx_kernels.spmv import rules
from sneppx_kernels.spmv.layouts import Rows


class RowSharded(SparseMatrix):
    """Each device has an equal run of the entries, in the order of CSR, as a block of rows. Vectors are on all.

    A run may begin and end inside a row, so that no hub upsets the balance. `values` is padded with zeros to a
    multiple of the devices. Each block has one more row than any needs, which holds that padding.
    """

    _leaves = ("values", "col_indices", "row_ptrs", "first_rows")
    col_indices: Array  # -1 for padding
    row_ptrs: Array  # Those of each block in turn, counted from its own first entry.
    first_rows: Array  # [devices]
    place: Place

    @classmethod
    def divide(cls, A: SparseMatrix, place: Place) -> Self:
        A = A if isinstance(A, CSR) else _as_csr(A)
        pointers, share = on_host("A.row_ptrs", A.row_ptrs), max(-(-A.nnz // place.devices), 1)
        starts = share * np.arange(place.devices)
        counts = np.clip(A.nnz - starts, 0, share)
        first = np.minimum(np.searchsorted(pointers, starts, "right") - 1, A.shape[0])
        height = max((np.searchsorted(pointers, starts + counts) - first).max(), 0)
        rows = np.minimum(first[:, None] + np.arange(height + 2), A.shape[0])
        blocks = np.clip(pointers[rows] - starts[:, None], 0, counts[:, None])
        blocks[:, -1] = share

        padding = 0, share * place.devices - A.nnz
        leaves = {
            "values": _padded(A.values, padding),
            "col_indices": np.pad(A.col_indices, padding, constant_values=-1),
            "row_ptrs": blocks.astype(np.int32).ravel(),
            "first_rows": first.astype(np.int32),
        }
        kept = {name: getattr(A, name) for name in ("shape", "nnz", "strategy", "gpu_strategy")}
        return cls._of(**place.put(leaves, place.along(0)), **kept, place=place)

    def gathered(self) -> CSR:
        return _as_csr(self)

    def storage(self) -> tuple[Array, Rows]:
        return self.values, Rows(self.row_ptrs, self.col_indices)

    def entries(self) -> tuple[Array, Array, Array]:
        """Whole, on every device."""
        return _entries(self)

    @property
    def T(self) -> SparseMatrix:
        return _Transposed._of(matrix=self, shape=self.shape[::-1], nnz=self.nnz)

    def with_values(self, values: ArrayLike) -> Self:
        """`values` may lack the padding, as those of the whole matrix do."""
        if np.shape(values) == (self.nnz,):
            values = _padded(values, (0, len(self.col_indices) - self.nnz))
        values = self.place.put(self._checked(values), self.place.along(0))
        return super().with_values(jnp.where(self.col_indices >= 0, values, jnp.zeros_like(values)))

    def optimize(self, backend: BackendName | None = None) -> Self:
        """The blocks stay CSR: the other layouts would differ in size from block to block."""
        check_backend(backend)
        if backend == "pallas":
            raise ValueError("backend='pallas' needs dense squares, and a sharded matrix is CSR; pass backend=None")
        return self

    def _product(self, x: Any, transposed: bool, strategy: rules.Strategy, backend: str | None) -> Array:
        return _multiply(self, x, transposed, strategy, backend)


class _Transposed(Transposed):
    def optimize(self, backend: BackendName | None = None) -> SparseMatrix:
        """Another layout would put the whole matrix on one device."""
        return self.matrix.optimize(backend).T


@jax.jit
def _entries(A: RowSharded) -> Any:
    def every(A: RowSharded) -> Any:
        rows, columns = A.storage()[1].coordinates(len(A.row_ptrs) - 1)
        own = rows + A.first_rows, columns, A.values
        return tuple(lax.all_gather(x, A.place.axis, tiled=True, to="invarying")[: A.nnz] for x in own)

    return A.place.run(every, (A,), (A.place.along(0),), jax.P())


def _as_csr(A: SparseMatrix) -> CSR:
    rows, columns, values = jax.device_get(A.entries())
    return CSR.from_coo(rows, columns, values, A.shape)


def _padded(values: Any, padding: tuple[int, int]) -> Any:
    if not padding[1]:
        return values
    return jnp.pad(values, padding) if isinstance(values, jax.core.Tracer) else np.pad(values, padding)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _multiply(A: RowSharded, x: Array, transposed: bool, strategy: rules.Strategy, backend: str | None) -> Array:
    """Each device's product with its block, and one all-reduce. 16-bit results are added in float32."""
    dtype, (rows, columns) = jnp.result_type(A.values, x), A.shape
    summed = jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.inexact) else dtype

    def own_part(A: RowSharded, x: Array) -> Array:
        height, first = len(A.row_ptrs) - 1, A.first_rows[0]
        options: dict[str, Any] = {"shape": (height, columns), "strategy": strategy, "backend": backend}
        x = lax.pcast(x, A.place.axis, to="varying")
        if transposed:
            x = lax.dynamic_slice_in_dim(jnp.pad(x, [(0, height)] + [(0, 0)] * (x.ndim - 1)), first, height)
        y = rules.multiply(*A.storage(), x, transposed=transposed, **options)
        if not transposed:
            whole = jnp.zeros_like(y, shape=(rows + height, *y.shape[1:]))
            y = lax.dynamic_update_slice_in_dim(whole, y[:-1], first, 0)[:rows]
        return lax.psum(y, A.place.axis)

    return A.place.run(own_part, (A, x.astype(summed)), (A.place.along(0), jax.P()), jax.P()).astype(dtype)
