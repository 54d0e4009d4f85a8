"""A product and its gradient in the weights: two bilinear kernels whose derivatives are each other.

`ends[g]` is the row after group `g`'s last. It never falls and never passes the number of rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.interpreters import ad
from jaxtyping import Array, Inexact, Integer

from sneppx_kernels.grouped_matmul import xla
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

_CPU = "sneppx_kernels.grouped_matmul.cpu"


def _define(name: str, xla_product: Callable[..., Any], xla_outer: Callable[..., Any], **options: Any) -> Kernel:
    product = Kernel(
        name,
        ranks=(2, 3, 1),
        results=lambda x, w, ends, transposed: [ShapeDtypeStruct((len(x), w.shape[1 if transposed else 2]), x.dtype)],
        xla=xla_product,
        tuned={"cpu": Implementation(_CPU, "product")},
        **options,
    )
    outer = Kernel(
        f"{name}_outer",
        ranks=(2, 2, 1),
        results=lambda x, y, ends: [ShapeDtypeStruct((len(ends), x.shape[1], y.shape[1]), x.dtype)],
        xla=xla_outer,
        tuned={"cpu": Implementation(_CPU, "outer")},
        **options,
    )

    def transpose_product(cts: Sequence[Array], x: Any, w: Any, ends: Array, *, transposed: bool, **params: Any) -> Any:
        if ad.is_undefined_primal(x):
            return *product(cts[0], w, ends, transposed=not transposed, **params), None, None
        return None, *outer(*((cts[0], x) if transposed else (x, cts[0])), ends, **params), None

    def transpose_outer(cts: Sequence[Array], x: Any, y: Any, ends: Array, **params: Any) -> Any:
        if ad.is_undefined_primal(x):
            return *product(y, cts[0], ends, transposed=True, **params), None, None
        return None, *product(x, cts[0], ends, transposed=False, **params), None

    product.define_transpose(transpose_product)
    outer.define_transpose(transpose_outer)
    for kernel in (product, outer):
        define_product_rule(kernel)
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
