"""Take rows of a table, and add rows into one: two linear kernels whose transposes are each other.

JAX's own gather has a gradient that a GPU adds up in no fixed order, so a resumed run would drift from an unbroken one.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, Inexact, Integer, Shaped

from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_product_rule
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.operands import Operand, Static
from sneppx_kernels.scatter.fixed_point import fixed_point_sums


def _gather(table: Array, ids: Array, fill: int | None = 0) -> tuple[Array]:
    return (table.at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False),)


def _scatter(rows: Array, ids: Array, *, size: int) -> tuple[Array]:
    zeros = jnp.zeros_like(rows, shape=(size, rows.shape[1]))
    return (zeros.at[ids].add(rows, mode="drop", wrap_negative_indices=False),)


def _scatter_in_fixed_point(rows: Array, ids: Array, *, size: int) -> tuple[Array]:
    ids = ids.astype(int)
    targets = jnp.where((ids >= 0) & (ids < size), ids, size)
    return (fixed_point_sums(rows, targets.astype(jnp.int32), size),)


_take = Kernel(
    "take_rows",
    ranks={"table": 2, "ids": 1},
    results=lambda table, ids: [ShapeDtypeStruct((ids.shape[0], table.shape[1]), table.dtype)],
    xla=_gather,
    tuned={},
)
_sum = Kernel(
    "sum_rows",
    ranks={"rows": 2, "ids": 1},
    results=lambda rows, ids, size: [ShapeDtypeStruct((size, rows.shape[1]), rows.dtype)],
    xla=_scatter,
    xla_for_gpu=_scatter_in_fixed_point,
    tuned={},
)
define_product_rule(_take, "table")
define_product_rule(_sum, "rows")


@_take.define_transpose
def _transpose_take(cotangents: Sequence[Array], table: Operand, ids: Array, **params: Static) -> dict[str, Array]:
    return {"table": _sum(cotangents[0], ids, size=table.aval.shape[-2], **params)[0]}


@_sum.define_transpose
def _transpose_sum(
    cotangents: Sequence[Array], rows: Operand, ids: Array, *, size: int, **params: Static
) -> dict[str, Array]:
    return {"rows": _take(cotangents[0], ids, **params)[0]}


def sum_rows(rows: Inexact[Array, "rows width"], ids: Integer[Array, " rows"], size: int) -> Array:
    """Row i of the result is the sum of the rows whose id is i. Other ids are dropped."""
    return _sum(rows, ids, size=size, backend=None)[0]


@jax.custom_jvp
def take_rows(table: Shaped[Array, "rows width"], ids: Integer[Array, " *batch"]) -> Shaped[Array, "*batch width"]:
    """`table[ids]`. An id outside the table gives a row of NaN."""
    return _gather(jnp.asarray(table), ids, fill=None)[0]


@take_rows.defjvp
def _take_rows_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    table, ids = primals
    table_tangent, _ = tangents
    rows = take_rows(table, ids)
    if sharding.left_to_xla(None, table, ids):  # A kernel would gather explicitly sharded operands on every device.
        return rows, _gather(table_tangent, ids)[0]
    (rows_tangent,) = _take(table_tangent, jnp.ravel(ids), backend=None)
    return rows, rows_tangent.reshape(rows.shape)
