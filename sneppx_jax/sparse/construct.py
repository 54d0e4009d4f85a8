"""Matrices from diagonals and from other matrices, as SciPy's functions of these names make them.

Args:
    blocks: Sparse matrices, ours or SciPy's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sneppx_jax import tensor
from sneppx_jax._core.checks import check_int
from sneppx_jax.sparse.assembly import Entries, Shape, assemble, concatenate, library_for
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SciPyMatrix, SparseMatrix, as_operand
from sneppx_jax.sparse.reductions import diagonal_rows
from sneppx_jax.sparse.structure import check_result, check_shape
from sneppx_jax.sparse.values import Values, as_array, known_to_numpy, to_device

Block = SparseMatrix | SciPyMatrix


def eye(rows: int, columns: int | None = None, *, k: int = 0, dtype: DTypeLike = float) -> CSR:
    """Ones on diagonal `k`, which is above the main one if `k` is positive.

    Args:
        rows: The number of rows.
        columns: The number of columns. By default the matrix is square.
        k: The diagonal.
        dtype: The type of the values.
    """
    shape = check_shape((rows, rows if columns is None else columns))
    return diags([np.ones(1, tensor.as_dtype(dtype))], [min(max(k, -shape[0]), shape[1])], shape)


def diags(diagonals: Values | Sequence[Values], offsets: int | Sequence[int] = 0, shape: Shape | None = None) -> CSR:
    """One diagonal at an offset, or one for each of several. A scalar fills its diagonal.

    Args:
        diagonals: The values of one diagonal, or a sequence of those.
        offsets: Each diagonal's distance above the main one.
        shape: The rows and columns. By default, the square that the first diagonal fits.

    >>> diags([-1.0, 2.0], [-1, 0], shape=(2, 2)).todense().tolist()
    [[2.0, 0.0], [-1.0, 2.0]]
    """
    given = cast(Sequence[Values], [diagonals] if np.ndim(offsets) == 0 else diagonals)
    arrays = [known_to_numpy(as_array(diagonal)) for diagonal in given]
    shifts = np.atleast_1d(offsets).tolist()
    check_int(-(2**31), **{f"offsets[{i}]": offset for i, offset in enumerate(shifts)})
    if not arrays or len(arrays) != len(shifts) or len(set(shifts)) != len(shifts):
        raise ValueError(f"each of the {len(arrays)} diagonals needs an offset of its own, got {offsets}")
    if shape is None and arrays[0].ndim == 0:
        raise ValueError("a scalar does not tell how long its diagonal is; pass shape=")
    shape = check_shape((len(arrays[0]) + abs(shifts[0]),) * 2 if shape is None else shape)
    parts = [_diagonal_entries(array, offset, shape) for array, offset in zip(arrays, shifts, strict=True)]
    return CSR(*assemble(concatenate(parts), shape))


def _diagonal_entries(values: np.ndarray | jax.Array, offset: int, shape: Shape) -> Entries:
    if not -shape[0] <= offset <= shape[1]:
        raise ValueError(f"offset {offset} is outside a matrix of shape {shape}")
    first_row, length = diagonal_rows(shape, offset)
    if values.shape not in ((), (1,), (length,)):
        raise ValueError(f"diagonal {offset} of a matrix of shape {shape} has {length} values, got {values.shape}")
    rows = np.arange(length, dtype=np.int32) + first_row
    values = library_for(values).broadcast_to(values, (length,))
    return Entries(rows, rows + offset, known_to_numpy(to_device(values, lambda: (rows, rows + offset))))


def vstack(blocks: Sequence[Block]) -> CSR:
    """The matrices one below another."""
    return _joined(blocks, axes=(0,))


def hstack(blocks: Sequence[Block]) -> CSR:
    """The matrices side by side."""
    return _joined(blocks, axes=(1,))


def block_diag(blocks: Sequence[Block]) -> CSR:
    """The matrices along the diagonal. Of adjacency matrices, this is the one graph that holds them all."""
    return _joined(blocks, axes=(0, 1))


def _matrices(name: str, blocks: Sequence[Block]) -> list[SparseMatrix]:
    matrices = []
    for i, block in enumerate(blocks):
        matrix = as_operand(block)
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(f"{name}[{i}] must be sparse, got a {type(block).__name__}; use CSR.from_dense")
        matrices.append(matrix)
    if not matrices:
        raise ValueError(f"{name} must hold at least one matrix")
    return matrices


def _joined(blocks: Sequence[Block], axes: tuple[int, ...]) -> CSR:
    """Along these `axes`, each block begins where the last one ended."""
    matrices = _matrices("blocks", blocks)
    shapes = np.array([A.shape for A in matrices])
    steps = shapes * np.isin([0, 1], axes)
    if len(np.unique(shapes - steps, axis=0)) > 1:
        raise ValueError(f"the blocks must agree along axis {1 - axes[0]}, got shapes {[A.shape for A in matrices]}")
    starts = steps.cumsum(axis=0) - steps
    shape = check_shape((starts[-1] + shapes[-1]).tolist())
    parts = []
    for A, (first_row, first_column) in zip(matrices, starts.tolist(), strict=True):
        rows, columns, values = A._operand()
        rows = library_for(rows).where(rows < 0, -1, rows + first_row)
        parts.append(Entries(rows, columns + first_column, values))
    return CSR._from_compressed(assemble(concatenate(parts), shape))


def kron(A: Block, B: Block) -> CSR:
    """The Kronecker product, in which each entry of `A` becomes a multiple of `B`.

    Args:
        A: The matrix that gives the pattern of blocks.
        B: The matrix in each block.
    """
    A, B = _matrices("(A, B)", [A, B])
    shape = check_shape((A.shape[0] * B.shape[0], A.shape[1] * B.shape[1]))
    check_result("kron(A, B)", A.nnz * B.nnz, "its product with X.ravel() is (A @ X @ B.T).ravel()")
    outer = Entries(*(x[:, None] for x in A._operand()))
    inner = Entries(*(x[None] for x in B._operand()))
    is_entry = (outer.rows >= 0) & (inner.rows >= 0)
    rows = library_for(is_entry).where(is_entry, outer.rows * B.shape[0] + inner.rows, -1)
    columns = outer.columns * B.shape[1] + inner.columns
    values = jnp.multiply(outer.values, inner.values)
    return CSR._from_compressed(assemble(Entries(rows.ravel(), columns.ravel(), values.ravel()), shape))


def stack(matrices: Sequence[Block], capacity: int | None = None) -> CSR:
    """A batch for `vmap` or `scan`, in which each array has one more axis.

    Args:
        matrices: Sparse matrices, which are padded to the largest shape among them.
        capacity: The entries that each has room for. By default the largest `nnz`.
    """
    batch = _matrices("matrices", matrices)
    shape = max(A.shape[0] for A in batch), max(A.shape[1] for A in batch)
    capacity = max(1, *(A.nnz for A in batch)) if capacity is None else capacity
    padded = [CSR._from_compressed(A._compressed()).pad(capacity, shape) for A in batch]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded)
