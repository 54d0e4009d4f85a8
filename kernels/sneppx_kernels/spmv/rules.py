"""The sparse product and its gradient in the values: two bilinear kernels whose derivatives are each other."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad
from jaxtyping import Shaped

from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.spmv import xla
from sneppx_kernels.spmv.layouts import Layout, Strategy, check_fit


def _tuned(function: str) -> dict[str, Implementation]:
    return {name: Implementation(f"sneppx_kernels.spmv.{name}", function) for name in ("cpu", "triton", "pallas")}


def _product_shape(_: Any, x: Any, *__: Any, shape: tuple[int, int], transposed: bool, **___: Any) -> list[Any]:
    return [ShapeDtypeStruct((shape[transposed], x.shape[1]), x.dtype)]


def _sample_shape(y: Any, _: Any, *structure: Any, layout: Any, shape: tuple[int, int]) -> list[Any]:
    return [ShapeDtypeStruct((layout(*structure).size,), y.dtype)]


@functools.cache
def _product_kernel(index_arrays: int, xla_only: bool) -> Kernel:
    """`xla_only` stands for `backend="xla"`, under which JAX would differentiate the definition itself.

    That turns its gather into a sum in float32. Without tuned backends the derivatives are these kernels again.
    """
    structure = (1,) * index_arrays
    product = Kernel(
        "spmv",
        ranks=(1, 2, *structure),
        results=_product_shape,
        xla=xla.product,
        tuned={} if xla_only else _tuned("product"),
    )
    sample = Kernel(
        "spmv_sample",
        ranks=(2, 2, *structure),
        results=_sample_shape,
        xla=xla.sample,
        tuned={} if xla_only else _tuned("sample"),
    )

    def transpose_product(
        cts: Sequence[Array], values: Any, x: Any, *rest: Array, transposed: bool, strategy: Strategy, **params: Any
    ) -> Any:
        nothing = [None] * index_arrays
        if ad.is_undefined_primal(x):
            return (
                None,
                *product(values, cts[0], *rest, transposed=not transposed, strategy=strategy, **params),
                *nothing,
            )
        (gradient,) = sample(*((x, cts[0]) if transposed else (cts[0], x)), *rest, **params)
        return gradient.astype(values.aval.dtype), None, *nothing

    def transpose_sample(cts: Sequence[Array], y: Any, x: Any, *rest: Array, **params: Any) -> Any:
        nothing = [None] * index_arrays
        if ad.is_undefined_primal(y):
            return *product(cts[0], x, *rest, transposed=False, strategy=Strategy(), **params), None, *nothing
        return None, *product(cts[0], y, *rest, transposed=True, strategy=Strategy(), **params), *nothing

    def widen(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        """One matrix times many vectors is one product with more columns, for each shard of the vectors."""
        values, x, *rest = operands
        if axes[1] is None or sum(axis is not None for axis in axes) > 1:
            return None
        if params["transposed"] and params["strategy"].long_columns:  # Only a vector has a kernel for those.
            return None
        if (parts := sharding.possible_shards(x, axes[1])) == 1:
            return as_columns(values, x, axes[1], *rest, **params)
        x, shared = jnp.moveaxis(x, axes[1], 0), (array[None] for array in rest)
        (y,), (axis,) = as_columns(values[None], x.reshape(parts, -1, *x.shape[1:]), 1, *shared, **params)
        y = jnp.moveaxis(y, axis, 1)
        return [y.reshape(len(x), *y.shape[2:])], [0]

    def as_columns(values: Array, x: Array, axis: int, *rest: Array, **params: Any) -> Any:
        x = jnp.moveaxis(x, axis, -2)
        (y,) = product(values, x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]), *rest, **params)
        return [y.reshape(*y.shape[:-1], *x.shape[-2:])], [y.ndim - 1]

    product.define_transpose(transpose_product)
    product.define_batching(widen)
    sample.define_transpose(transpose_sample)
    define_product_rule(product)
    define_product_rule(sample)
    return product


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
    (y,) = _product_kernel(len(layout), xla_only=backend == "xla")(
        values.ravel() if narrow else values.ravel().astype(summed),
        (x if x.ndim == 2 else x[:, None]).astype(summed),
        *layout,
        layout=type(layout),
        shape=shape,
        transposed=transposed,
        strategy=strategy,
        backend=None if backend == "xla" else backend,
    )
    return (y if x.ndim == 2 else y[:, 0]).astype(result)
