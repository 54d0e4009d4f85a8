"""Products of `jax.experimental.sparse` matrices, BCSR or BCOO, with dense vectors and matrices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from sneppx_jax._core.numerics import in_any_example
from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.matching import TOO_SMALL, Match, require, require_floats
from sneppx_jax.rewrite.views import Values
from sneppx_kernels.spmv import rules
from sneppx_kernels.spmv.layouts import Rows, Strategy

FEWEST_PRODUCTS = 2**10


def match(node: Node) -> Match:
    data, indices, *_, dense = node.operands
    require_floats(node, data, dense)
    shape = tuple(node.params["lhs_spinfo"].shape)
    (sparse_inner, dense_inner), (batch_axes, _) = node.params["dimension_numbers"]
    is_matrix = len(shape) == 2 and data.type.ndim == 1 and not batch_axes and len(sparse_inner) == 1
    require(is_matrix, "the sparse array has batch or dense axes, or is not a matrix")
    require(max(*shape, data.type.size) < 2**31 and indices.type.dtype.kind == "i", "its indices are not 32-bit")
    width = dense.type.size // dense.type.shape[dense_inner[0]]
    require(data.type.size * width >= FEWEST_PRODUCTS, TOO_SMALL)
    rows, columns = shape

    def multiply(data: Array, row_starts: Array, column_indices: Array, dense: Array) -> Array:
        column_indices = jnp.where(column_indices < 0, column_indices.astype(int) + columns, column_indices)
        # The kernel takes padding as entries of the last row that lie in no column.
        column_indices = jnp.where(jnp.arange(len(data)) < row_starts[-1], column_indices.astype(jnp.int32), -1)
        layout = Rows(row_starts.astype(jnp.int32).at[-1].set(len(data)), column_indices)
        x = jnp.moveaxis(dense, dense_inner[0], 0).reshape(-1, width).astype(jnp.float32)
        transposed = sparse_inner[0] == 0
        y = rules.multiply(data, layout, x, shape=shape, transposed=transposed, strategy=Strategy(), backend=None)
        return y.reshape(node.type.shape).astype(node.type.dtype)

    def from_sorted_coordinates(data: Array, coordinates: Array, dense: Array) -> Array:
        row_indices, column_indices = coordinates.T
        return multiply(data, jnp.searchsorted(row_indices, jnp.arange(rows + 1)), column_indices, dense)

    def compute(values: Values) -> list[Array]:
        operands = [values[x] for x in node.operands]
        if node.op == "bcsr_dot_general":
            entries, column_indices, row_starts, x = operands
            return [multiply(entries, row_starts, column_indices, x)]
        # A BCOO matrix is often in order without saying so. Sorting one that is not would cost more than it saves.
        row_indices = values[indices][:, 0]
        is_unsorted = (row_indices[0] < 0) | (row_indices[1:] < row_indices[:-1]).any()
        unchanged = jax.checkpoint(node.compute)
        return [lax.cond(in_any_example(is_unsorted), unchanged, from_sorted_coordinates, *operands)]

    detail = "if its rows are in order" if node.op == "bcoo_dot_general" else ""
    return Match(node.operands, compute, detail=detail)
