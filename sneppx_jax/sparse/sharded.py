"""A matrix whose rows lie on several devices. `sx.parallel.shard` makes one."""

import functools
import math
from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sneppx_jax._core.sharding import Place
from sneppx_jax.sparse.assembly import Entries
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SparseMatrix
from sneppx_jax.sparse.structure import on_host
from sneppx_jax.sparse.transposed import Transposed
from sneppx_jax.sparse.values import Values, as_array
from sneppx_kernels.runtime.dispatch import BackendName, check_backend
from sneppx_kernels.spmv import rules
from sneppx_kernels.spmv.layouts import Rows, Strategy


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
        A = A if isinstance(A, CSR) and not A.padded else _exact_csr(A)
        share = max(math.ceil(A.nnz / place.devices), 1)
        first_rows, row_ptrs = _blocks(on_host("A.row_ptrs", A.row_ptrs), share, place.devices)
        leaves = {
            "values": _padded(A.values, share * place.devices),
            "col_indices": _padded(A.col_indices, share * place.devices, padding=-1),
            "row_ptrs": row_ptrs.ravel(),
            "first_rows": first_rows,
        }
        return cls._of(**place.put(leaves, place.along(0)), shape=A.shape, nnz=A.nnz, strategy=A.strategy, place=place)

    def gathered(self) -> CSR:
        return _exact_csr(self)

    def storage(self) -> tuple[Array, Rows]:
        return self.values, Rows(self.row_ptrs, self.col_indices)

    def entries(self) -> Entries:
        """Whole, on every device."""
        rows, columns = self._coordinates()
        return Entries(rows[: self.nnz], columns[: self.nnz], _whole(self.values, self.place)[: self.nnz])

    def _coordinates(self) -> tuple[Array, Array]:
        rows = _row_indices(self.row_ptrs, self.col_indices, self.first_rows, self.place)
        return _whole(rows, self.place), _whole(self.col_indices, self.place)

    def _has_known_structure(self) -> bool:
        """It lies on the devices, where it stays."""
        return False

    @property
    def T(self) -> SparseMatrix:
        return _Transposed._of(matrix=self, shape=self.shape[::-1], nnz=self.nnz)

    def with_values(self, values: Values) -> Self:
        """`values` may lack the padding, as those of the whole matrix do."""
        values = as_array(values)
        if values.shape == (self.nnz,):
            values = _padded(values, len(self.col_indices))
        values = self.place.put(self._checked(values), self.place.along(0))
        return self._replace(values=jnp.where(self.col_indices >= 0, values, jnp.zeros_like(values)))

    def optimize(self, backend: BackendName | None = None) -> Self:
        """The blocks stay CSR: the other layouts would differ in size from block to block."""
        check_backend(backend)
        if backend == "pallas":
            raise ValueError("backend='pallas' needs dense squares, and a sharded matrix is CSR; pass backend=None")
        return self

    def _product(self, x: ArrayLike, transposed: bool, strategy: Strategy, backend: BackendName | None) -> Array:
        return _multiply(self, x, transposed, strategy, backend)


class _Transposed(Transposed):
    def optimize(self, backend: BackendName | None = None) -> SparseMatrix:
        """Another layout would put the whole matrix on one device."""
        return self.matrix.optimize(backend).T


def _blocks(row_ptrs: np.ndarray, share: int, devices: int) -> tuple[np.ndarray, np.ndarray]:
    """For runs of `share` entries: the first row of each, and its own row pointers."""
    rows = len(row_ptrs) - 1
    starts = share * np.arange(devices)
    counts = np.clip(row_ptrs[-1] - starts, 0, share)
    first_rows = np.minimum(np.searchsorted(row_ptrs, starts, "right") - 1, rows)
    end_rows = np.searchsorted(row_ptrs, starts + counts)
    height = max((end_rows - first_rows).max(), 0) + 1  # With the row for the padding.

    block_rows = np.minimum(first_rows[:, None] + np.arange(height + 1), rows)
    block_ptrs = np.clip(row_ptrs[block_rows] - starts[:, None], 0, counts[:, None])
    block_ptrs[:, -1] = share
    return first_rows.astype(np.int32), block_ptrs.astype(np.int32)


@functools.partial(jax.jit, static_argnames="place")
def _row_indices(row_ptrs: Array, col_indices: Array, first_rows: Array, place: Place) -> Array:
    def in_block(row_ptrs: Array, col_indices: Array, first_row: Array) -> Array:
        rows, _ = Rows(row_ptrs, col_indices).coordinates(len(row_ptrs) - 1)
        return first_row + rows

    return place.run(in_block, (row_ptrs, col_indices, first_rows), (place.along(0),) * 3, place.along(0))


@functools.partial(jax.jit, static_argnames="place")
def _whole(x: Array, place: Place) -> Array:
    gather = functools.partial(lax.all_gather, axis_name=place.axis, tiled=True, to="invarying")
    return place.run(gather, (x,), (place.along(0),), jax.P())


def _exact_csr(A: SparseMatrix) -> CSR:
    return CSR.from_coo(*A._host_entries(), A.shape)


def _padded(x: np.ndarray | Array, size: int, padding: int = 0) -> np.ndarray | Array:
    if len(x) == size:
        return x
    if isinstance(x, jax.core.Tracer):
        return jnp.pad(x, (0, size - len(x)), constant_values=padding)
    return np.pad(x, (0, size - len(x)), constant_values=padding)


@functools.partial(jax.jit, static_argnames=("transposed", "strategy", "backend"))
def _multiply(A: RowSharded, x: Array, transposed: bool, strategy: Strategy, backend: BackendName | None) -> Array:
    """Each device's product with its block, and one all-reduce. 16-bit results are added in float32."""
    rows, columns = A.shape
    dtype = jnp.result_type(A.values, x)
    summed = jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.inexact) else dtype

    def on_one_device(block: RowSharded, x: Array) -> Array:
        chex.assert_shape(block.first_rows, (1,))
        first_row = block.first_rows[0]
        height = len(block.row_ptrs) - 1
        product = functools.partial(
            rules.multiply, *block.storage(), shape=(height, columns), strategy=strategy, backend=backend
        )
        x = lax.pcast(x, A.place.axis, to="varying")
        # A block may reach past the last row, so the whole vector gets room for one more block.
        if transposed:
            room = [(0, height)] + [(0, 0)] * (x.ndim - 1)
            y = product(lax.dynamic_slice_in_dim(jnp.pad(x, room), first_row, height), transposed=True)
        else:
            own_rows = product(x, transposed=False)[:-1]
            whole = jnp.zeros_like(own_rows, shape=(rows + height, *x.shape[1:]))
            y = lax.dynamic_update_slice_in_dim(whole, own_rows, first_row, 0)[:rows]
        return lax.psum(y, A.place.axis)

    return A.place.run(on_one_device, (A, x.astype(summed)), (A.place.along(0), jax.P()), jax.P()).astype(dtype)
