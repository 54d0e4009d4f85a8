"""The sparse product and its gradient in the values: two bilinear kernels whose derivatives are each other."""

import functools
from collections.abc import Sequence
from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad
from jaxtyping import Shaped

from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel, WithAxes
from sneppx_kernels.runtime.operands import Operand, Static
from sneppx_kernels.spmv import xla
from sneppx_kernels.spmv.layouts import Layout, Strategy, check_fit


def _tuned(function: str) -> dict[str, Implementation]:
    return {name: Implementation(f"sneppx_kernels.spmv.{name}", function) for name in ("cpu", "triton", "pallas")}


def _product_shape(
    values: ShapeDtypeStruct,
    x: ShapeDtypeStruct,
    a: Layout,
    *,
    shape: tuple[int, int],
    transposed: bool,
    strategy: Strategy,
) -> list[ShapeDtypeStruct]:
    rows, columns = shape
    return [ShapeDtypeStruct((columns if transposed else rows, x.shape[1]), x.dtype)]


def _sample_shape(
    y: ShapeDtypeStruct, x: ShapeDtypeStruct, a: Layout, *, shape: tuple[int, int]
) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((a.size,), y.dtype)]


@functools.cache
def _product_kernel(layout: type[Layout], xla_only: bool) -> Kernel:
    """`xla_only` stands for `backend="xla"`, under which JAX would differentiate the definition itself.

    That turns its gather into a sum in float32. Without tuned backends the derivatives are these kernels again.
    """
    index_ranks = layout._make(1 for _ in layout._fields)
    product = Kernel(
        "spmv",
        ranks={"values": 1, "x": 2, "a": index_ranks},
        results=_product_shape,
        xla=xla.product,
        xla_for_gpu=xla.product_for_gpu,
        tuned={} if xla_only else _tuned("product"),
    )
    sample = Kernel(
        "spmv_sample",
        ranks={"y": 2, "x": 2, "a": index_ranks},
        results=_sample_shape,
        xla=xla.sample,
        tuned={} if xla_only else _tuned("sample"),
    )

    @product.define_transpose
    def transpose_product(
        cotangents: Sequence[Array],
        values: Operand,
        x: Array,
        a: Layout,
        *,
        transposed: bool,
        strategy: Strategy,
        **params: Static,
    ) -> dict[str, Array]:
        (dy,) = cotangents
        if ad.is_undefined_primal(x):
            return {"x": product(values, dy, a, transposed=not transposed, strategy=strategy, **params)[0]}
        by_row, by_column = (x, dy) if transposed else (dy, x)
        (dvalues,) = sample(by_row, by_column, a, **params)
        return {"values": dvalues.astype(values.aval.dtype)}

    @sample.define_transpose
    def transpose_sample(
        cotangents: Sequence[Array], y: Array, x: Array, a: Layout, **params: Static
    ) -> dict[str, Array]:
        (values,) = cotangents
        if ad.is_undefined_primal(y):
            return {"y": product(values, x, a, transposed=False, strategy=Strategy(), **params)[0]}
        return {"x": product(values, y, a, transposed=True, strategy=Strategy(), **params)[0]}

    def as_columns(values: Array, x: Array, a: Layout, axis: int, **params: Static) -> tuple[Array, int]:
        """The product with one more axis of `x` taken as further columns, and where that axis is in the result."""
        x = jnp.moveaxis(x, axis, -2)
        *outer, count, width = x.shape
        (y,) = product(values, x.reshape(*outer, count * width), a, **params)
        return y.reshape(*y.shape[:-1], count, width), y.ndim - 1

    @product.define_batching
    def widen(axes: dict[str, int], values: Array, x: Array, a: Layout, **params: Static) -> WithAxes | None:
        """One matrix times many vectors is one product with more columns, for each shard of the vectors."""
        if set(axes) != {"x"}:
            return None
        if params["transposed"] and params["strategy"].long_columns:  # Only a vector has a kernel for those.
            return None
        shards = sharding.possible_shards(x, axes["x"])
        if shards == 1:
            y, axis = as_columns(values, x, a, axes["x"], **params)
            return [y], [axis]
        x = jnp.moveaxis(x, axes["x"], 0)
        shared = jax.tree.map(lambda indices: indices[None], a)
        y, axis = as_columns(values[None], x.reshape(shards, -1, *x.shape[1:]), shared, 1, **params)
        y = jnp.moveaxis(y, axis, 1)
        return [y.reshape(len(x), *y.shape[2:])], [0]

    define_product_rule(product, "values", "x")
    define_product_rule(sample, "y", "x")
    return product


for _layout in get_args(Layout):  # The process that tunes finds a kernel by importing this module.
    _product_kernel(_layout, xla_only=False)


@functools.partial(jax.jit, static_argnames=("shape", "transposed", "strategy", "backend"), inline=True)
def multiply(
    values: Array,
    layout: Layout,
    x: Shaped[Array, "inner *width"],
    *,
    shape: tuple[int, int],
    transposed: bool,
    strategy: Strategy,
    backend: str | None,
) -> Shaped[Array, "outer *width"]:
    """`A @ x` or `A.T @ x` in the promoted dtype. 16-bit floats are read as they are and summed in float32."""
    layout = jax.tree.map(jnp.ravel, layout)
    check_fit(values, layout, *shape)
    result = jnp.result_type(values, x)
    summed = jnp.promote_types(result, jnp.float32) if jnp.issubdtype(result, jnp.inexact) else result
    summed = jnp.dtype(jnp.int32) if summed == jnp.bool else summed
    narrow = summed == jnp.float32 and values.dtype in (jnp.bfloat16, jnp.float16)
    layout_type: type = type(layout)
    (y,) = _product_kernel(layout_type, xla_only=backend == "xla")(
        values.ravel() if narrow else values.ravel().astype(summed),
        (x if x.ndim == 2 else x[:, None]).astype(summed),
        layout,
        shape=shape,
        transposed=transposed,
        strategy=strategy,
        backend=None if backend == "xla" else backend,
    )
    return (y if x.ndim == 2 else y[:, 0]).astype(result)
