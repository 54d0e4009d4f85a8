"""A product and its gradient in the weights: two bilinear kernels whose derivatives are each other.

`ends[g]` is the row after group `g`'s last. It never falls and never passes the number of rows.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.interpreters import ad
from jaxtyping import Array, Inexact, Integer

from sneppx_kernels.grouped_matmul import xla
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.operands import Static

_CPU = "sneppx_kernels.grouped_matmul.cpu"


def _define(
    name: str,
    xla_product: Callable[..., Sequence[Array]],
    xla_outer: Callable[..., Sequence[Array]],
    xla_if_partitioned: bool = False,
) -> Kernel:
    product = Kernel(
        name,
        ranks={"x": 2, "w": 3, "ends": 1},
        results=lambda x, w, ends, transposed: [ShapeDtypeStruct((len(x), w.shape[1 if transposed else 2]), x.dtype)],
        xla=xla_product,
        tuned={"cpu": Implementation(_CPU, "product")},
        xla_if_partitioned=xla_if_partitioned,
    )
    outer = Kernel(
        f"{name}_outer",
        ranks={"x": 2, "y": 2, "ends": 1},
        results=lambda x, y, ends: [ShapeDtypeStruct((len(ends), x.shape[1], y.shape[1]), x.dtype)],
        xla=xla_outer,
        tuned={"cpu": Implementation(_CPU, "outer")},
        xla_if_partitioned=xla_if_partitioned,
    )

    @product.define_transpose
    def transpose_product(
        cotangents: Sequence[Array], x: Array, w: Array, ends: Array, *, transposed: bool, **params: Static
    ) -> dict[str, Array]:
        (dy,) = cotangents
        if ad.is_undefined_primal(x):
            return {"x": product(dy, w, ends, transposed=not transposed, **params)[0]}
        if transposed:
            return {"w": outer(dy, x, ends, **params)[0]}
        return {"w": outer(x, dy, ends, **params)[0]}

    @outer.define_transpose
    def transpose_outer(
        cotangents: Sequence[Array], x: Array, y: Array, ends: Array, **params: Static
    ) -> dict[str, Array]:
        (dw,) = cotangents
        if ad.is_undefined_primal(x):
            return {"x": product(y, dw, ends, transposed=True, **params)[0]}
        return {"y": product(x, dw, ends, transposed=False, **params)[0]}

    define_product_rule(product, "x", "w")
    define_product_rule(outer, "x", "y")
    return product


grouped = _define("grouped_matmul", xla.product, xla.outer)
_dense = _define("linear", xla.dense_product, xla.dense_outer, xla_if_partitioned=True)


def grouped_matmul(
    x: Inexact[Array, "rows inner"],
    w: Inexact[Array, "groups inner columns"],
    group_sizes: Integer[Array, " groups"],
    *,
    backend: str | None,
) -> Inexact[Array, "rows columns"]:
    """Negative sizes count as 0, and groups stop at the last row."""
    return grouped(x, w, group_ends(group_sizes, len(x)), transposed=False, backend=backend)[0]


def group_ends(group_sizes: Integer[Array, " groups"], rows: int) -> Integer[Array, " groups"]:
    sizes = jnp.clip(group_sizes, 0, min(rows, jnp.iinfo(group_sizes.dtype).max)).astype(jnp.int32)
    if rows * len(sizes) < 2**31:
        return jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), rows)
    return lax.associative_scan(lambda left, right: left + jnp.minimum(right, rows - left), sizes)


def linear(
    x: Inexact[Array, "*batch inner"], w: Inexact[Array, "_ _"], *, transposed: bool = False, backend: str | None
) -> Inexact[Array, "*batch columns"]:
    """`x @ w`, or `x @ w.T`, as one group of all the rows. XLA's own CPU product is slow for the gradient in `w`."""
    if sharding.left_to_xla(backend, x, w):
        return jnp.matmul(x, w.T if transposed else w)
    rows = math.prod(x.shape[:-1])
    ends = jnp.full(1, rows, jnp.int32)
    (y,) = _dense(x.reshape(rows, x.shape[-1]), w[None], ends, transposed=transposed, backend=backend)
    return y.reshape(*x.shape[:-1], y.shape[1])
