"""The steps of a graph network. `A[i, j]` is an edge along which node i hears from node j.

No step holds a number for each edge and feature, and neither do its derivatives.

>>> A = CSR.from_coo([0, 0], [0, 1], [1.0, 1.0], shape=(2, 2))
>>> X = jnp.array([[2.0], [4.0]])
>>> aggregate(softmax(sddmm(A, 0 * X, X)), X).tolist()
[[3.0], [0.0]]
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Literal, get_args, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from sneppx_jax._core.checks import check_array, check_choice
from sneppx_jax.sparse.assembly import Compressed
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.matrix import SparseMatrix, check_matrix, matmul
from sneppx_kernels.runtime.dispatch import BackendName, check_backend
from sneppx_kernels.scatter.rows import take_rows
from sneppx_kernels.spmv.edges import rules as edges
from sneppx_kernels.spmv.layouts import Rows, check_fit

Reduction = Literal["sum", "mean", "max", "min"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MultiHead:
    """A value for each head at each entry of `matrix`, whose own values are not used.

    Attributes:
        matrix: The structure.
        values: A row for each entry, in the order of CSR, and a column for each head.
    """

    matrix: CSR
    values: Float[Array, "nnz heads"]

    def with_values(self, values: Float[Array, "nnz heads"]) -> "MultiHead":
        """The same structure with other values.

        Args:
            values: A row for each entry, in the order of CSR, and a column for each head.
        """
        check_array("values", values, "nnz heads", nnz=self.matrix.nnz)
        return MultiHead(self.matrix, values)

    def head(self, index: int) -> CSR:
        """One head, as a matrix.

        Args:
            index: The head's number, from 0.
        """
        return self.matrix.with_values(self.values[:, index])


def sddmm(
    A: SparseMatrix, U: Array, V: Array, *, op: Literal["dot", "add"] = "dot", backend: BackendName | None = None
) -> CSR | MultiHead:
    """A score for each entry (i, j) of `A`, from `U[i]` and `V[j]`. The values of `A` are not used.

    For "dot" it is their dot product, so the result is `U @ V.T` at the entries. `U` and `V` are `[nodes, dim]`, or
    `[nodes, heads, dim]` for a `MultiHead`. For "add" it is their sum, as in a GAT, and they have no axis `dim`.

    Args:
        A: The graph.
        U: The features of the nodes that receive, one for each row.
        V: Those of the nodes that send, one for each column.
        op: "dot" or "add".
    """
    check_matrix(A)
    check_choice(("dot", "add"), op=op)
    check_backend(backend)
    has_heads = jnp.ndim(U) > (2 if op == "dot" else 1)
    axes = " heads" * has_heads + " dim" * (op == "dot")
    _, *sizes = check_array("U", U, "rows" + axes, rows=A.shape[0])
    as_in_u = dict(zip(axes.split(), sizes, strict=True))
    check_array("V", V, "columns" + axes, jnp.floating, columns=A.shape[1], **as_in_u)
    matrix = _as_csr(A)
    if has_heads:
        return MultiHead(matrix, _scores(matrix, U, V, op, backend))
    return matrix._replace(values=_scores(matrix, U[:, None], V[:, None], op, backend)[:, 0])


@overload
def softmax(A: SparseMatrix, *, backend: BackendName | None = None) -> CSR: ...
@overload
def softmax(A: MultiHead, *, backend: BackendName | None = None) -> MultiHead: ...
def softmax(A: SparseMatrix | MultiHead, *, backend: BackendName | None = None) -> CSR | MultiHead:
    """The softmax over the entries of each row, for each head. Absent entries take no part.

    A value of minus infinity masks its entry, and a row that holds nothing else gets zeros.

    Args:
        A: A score for each edge.
    """
    check_backend(backend)
    scores = _with_heads(A)
    weights = _softmax(scores, backend)
    if isinstance(A, MultiHead):
        return MultiHead(A.matrix, weights)
    return scores.matrix._replace(values=weights[:, 0])


def aggregate(
    A: SparseMatrix | MultiHead, X: Array, reduction: Reduction = "sum", *, backend: BackendName | None = None
) -> Array:
    """For each row i, the sum, mean, maximum or minimum of `A[i, j] * X[j]` over its entries. An empty row gives 0.

    `X` is `[columns, ...]`, or `[columns, heads, dim]` for a `MultiHead`. The mean divides by the number of entries.
    Among equal extremes, the one in the first column gets the gradient.

    Args:
        A: The graph, with the edges' weights.
        X: The nodes' features.
        reduction: "sum", "mean", "max" or "min".
    """
    check_choice(get_args(Reduction), reduction=reduction)
    check_backend(backend)
    if isinstance(A, MultiHead):
        weights = _with_heads(A)
        check_array("X", X, "columns heads dim", columns=A.matrix.shape[1], heads=A.values.shape[1])
        return _aggregate_heads(weights, X, reduction, backend)
    check_matrix(A)
    if jnp.shape(X)[:1] != A.shape[1:] or not jnp.issubdtype(X.dtype, jnp.floating):
        raise ValueError(f"X must be floats of shape [{A.shape[1]}, ...], got {X.dtype} {X.shape}")
    features = X.reshape(len(X), math.prod(X.shape[1:]))
    if reduction in ("max", "min"):
        result = _aggregate_heads(_with_heads(A), features[:, None], reduction, backend)
    else:
        result = _aggregate_by_product(A, features, reduction, backend)
    return result.reshape(A.shape[0], *X.shape[1:])


def _as_csr(A: SparseMatrix) -> CSR:
    return A if isinstance(A, CSR) else CSR._from_compressed(A._compressed())


def _with_heads(A: SparseMatrix | MultiHead) -> MultiHead:
    if not isinstance(A, MultiHead):
        check_matrix(A)
        if jnp.issubdtype(A.dtype, jnp.complexfloating):
            raise TypeError(f"A must have real values, got {A.dtype}")
        matrix = _as_csr(A)
        return MultiHead(matrix, matrix.values[:, None])
    if not isinstance(A.matrix, CSR):
        raise TypeError(f"a MultiHead's matrix must be a CSR, got a {type(A.matrix).__name__}; use tocsr()")
    check_array("values", A.values, "nnz heads", nnz=A.matrix.nnz)
    return A


def _layout(A: CSR) -> Rows:
    values, layout = A.storage()
    check_fit(values, layout, *A.shape)
    return layout


def _row_lengths(A: CSR) -> Array:
    return jnp.asarray(Compressed(A.values, A.col_indices, A.row_ptrs, A.shape).row_lengths())


def _dtypes(*arrays: Array) -> tuple[DTypeLike, DTypeLike]:
    """That of the result, and the one of at least 32 bits in which it is computed."""
    result = jnp.result_type(*arrays, 1.0)
    return result, jnp.promote_types(result, jnp.float32)


@functools.partial(jax.jit, static_argnames=("op", "backend"))
def _scores(A: CSR, U: Array, V: Array, op: str, backend: BackendName | None) -> Array:
    result, wide = _dtypes(U, V)
    if op == "add":  # u + v is the dot product of (u, 1) and (1, v).
        U = jnp.stack([U, jnp.ones_like(U)], axis=-1)
        V = jnp.stack([jnp.ones_like(V), V], axis=-1)
    if 0 in (A.nnz, U.size, V.size):
        return jnp.zeros((A.nnz, U.shape[1]), result)
    operands = U.astype(wide), V.astype(wide), _layout(A)
    (scores,) = edges.sample(*operands, shape=A.shape, strategy=A.strategy, backend=backend)
    return scores.astype(result)


@functools.partial(jax.jit, static_argnames="backend")
def _softmax(A: MultiHead, backend: BackendName | None) -> Array:
    result, wide = _dtypes(A.values)
    if A.values.size == 0:
        return A.values.astype(result)
    (weights,) = edges.softmax(A.values.astype(wide), _layout(A.matrix), shape=A.matrix.shape, backend=backend)
    return weights.astype(result)


@functools.partial(jax.jit, static_argnames=("reduction", "backend"))
def _aggregate_by_product(A: SparseMatrix, X: Array, reduction: str, backend: BackendName | None) -> Array:
    if reduction == "sum":
        return matmul(A, X, backend=backend)
    result, wide = _dtypes(A.values, X)
    if isinstance(A, CSR):
        counts = _row_lengths(A)
    else:
        counts = matmul(A.with_values(jnp.ones_like(A.values, wide)), jnp.ones(A.shape[1], wide), backend=backend)
    sums = matmul(A, X.astype(wide), backend=backend)
    return (sums / jnp.maximum(counts, 1)[:, None]).astype(result)


@functools.partial(jax.jit, static_argnames=("reduction", "backend"))
def _aggregate_heads(A: MultiHead, X: Array, reduction: str, backend: BackendName | None) -> Array:
    matrix = A.matrix
    result, wide = _dtypes(A.values, X)
    if 0 in (matrix.nnz, X.size):
        return jnp.zeros((matrix.shape[0], *X.shape[1:]), result)
    values = A.values.astype(wide)
    X = X.astype(wide)
    if reduction in ("max", "min"):
        return _extremes(matrix, values, X, 1 if reduction == "max" else -1, backend).astype(result)
    operands = values, X, _layout(matrix)
    (sums,) = edges.product(*operands, shape=matrix.shape, transposed=False, strategy=matrix.strategy, backend=backend)
    if reduction == "mean":
        sums /= jnp.maximum(_row_lengths(matrix), 1)[:, None, None]
    return sums.astype(result)


def _extremes(A: CSR, values: Array, X: Array, sign: int, backend: BackendName | None) -> Array:
    """A kernel finds the winning entries. Only their terms are computed again, and so differentiated."""
    operands = lax.stop_gradient((sign * values, X))
    (places,) = edges.argmax(*operands, _layout(A), shape=A.shape, backend=backend)
    winners = A.row_ptrs[:-1, None, None] + places
    columns = A.col_indices.at[winners].get(mode="clip")

    def take(table: Array, ids: Array) -> Array:
        return take_rows(table[:, None], ids)[..., 0]

    each_head = functools.partial(jax.vmap, in_axes=1, out_axes=1)
    weights = each_head(take)(values, winners)
    features = each_head(each_head(take))(X, columns)
    has_entries = _row_lengths(A)[:, None, None] > 0
    return jnp.where(has_entries, weights, 0) * jnp.where(has_entries, features, 0)
