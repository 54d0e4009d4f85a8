"""A product and its gradient in the weights: two bilinear kernels whose derivatives are each other.

`ends[g]` is the row after group `g`'s last. It never falls and never passes the number of rows.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.interpreters import ad
from jaxtyping import Array, Inexact, Integer

from sneppx_kernels.grouped_matmul import affine, xla, xla_gpu
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import Arrays, define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel, WithTangents
from sneppx_kernels.runtime.operands import Static


def _tuned(function: str, grouped: bool) -> dict[str, Implementation]:
    """An accelerator's dense products are left to XLA."""
    backends = ("cpu", "triton", "ragged") if grouped else ("cpu",)
    folder = "sneppx_kernels.grouped_matmul"
    return {name: Implementation(f"{folder}.{name}", function, default=name == "ragged") for name in backends}


def _like_product(x: ShapeDtypeStruct, w: ShapeDtypeStruct, _: object, *, transposed: bool) -> list[ShapeDtypeStruct]:
    columns = w.shape[1 if transposed else 2]
    return [ShapeDtypeStruct((x.shape[0], columns), x.dtype)]


def _define(
    name: str,
    xla_product: Callable[..., Sequence[Array]],
    xla_outer: Callable[..., Sequence[Array]],
    dense: bool = False,
    prefix: str = "",
) -> Kernel:
    """The backends' functions are "product" and "outer", after the `prefix`."""
    product = Kernel(
        name,
        ranks={"x": 2, "w": 3, "ends": 1},
        results=_like_product,
        xla=xla_product,
        tuned=_tuned(f"{prefix}product", grouped=not dense),
        xla_for_gpu=None if dense else xla_gpu.product,
        xla_if_partitioned=dense,
    )
    outer = Kernel(
        f"{name}_outer",
        ranks={"x": 2, "y": 2, "ends": 1},
        results=lambda x, y, ends: [ShapeDtypeStruct((len(ends), x.shape[1], y.shape[1]), x.dtype)],
        xla=xla_outer,
        tuned=_tuned(f"{prefix}outer", grouped=not dense),
        xla_for_gpu=None if dense else xla_gpu.outer,
        xla_if_partitioned=dense,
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
_dense = _define("linear", xla.dense_product, xla.dense_outer, dense=True)
_normwise = _define("normwise_linear", xla.dense_product, xla.dense_outer, dense=True, prefix="normwise_")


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
    x: Inexact[Array, "*batch inner"],
    w: Inexact[Array, "_ _"],
    bias: Inexact[Array, " columns"] | None = None,
    *,
    transposed: bool = False,
    activation: str | None = None,
    backend: str | None,
) -> Inexact[Array, "*batch columns"]:
    """`activation(x @ w + bias)`, or the same with `w.T`. XLA's own CPU product is slow for the gradient in `w`."""
    if sharding.left_to_xla(backend, x, w):
        return affine.finish(jnp.matmul(x, w.T if transposed else w), bias, activation)
    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if bias is None and activation is None:
        y = _product(matrix, w, transposed=transposed, backend=backend)
    else:
        bias = jnp.zeros(w.shape[0 if transposed else 1], x.dtype) if bias is None else bias
        (y,) = _affine(matrix, w, bias, transposed=transposed, activation=activation, backend=backend)
    return y.reshape(*x.shape[:-1], y.shape[1])


def normwise_product(
    x: Inexact[Array, "rows inner"], w: Inexact[Array, "_ _"], *, transposed: bool, backend: str | None
) -> Inexact[Array, "rows columns"]:
    """Like `linear`, with an error that may be relative to the norms of a row and a column, which is faster on AMD."""
    if sharding.left_to_xla(backend, x, w):
        return linear(x, w, transposed=transposed, backend=backend)
    return _normwise(x, w[None], jnp.full(1, x.shape[0], jnp.int32), transposed=transposed, backend=backend)[0]


def _product(x: Array, w: Array, **params: Static) -> Array:
    """`x @ w` over any batch axes, as one group of all the rows."""
    ends = jnp.full((1,) * (x.ndim - 1), x.shape[-2], jnp.int32)
    return _dense(x, w[..., None, :, :], ends, **params)[0]


def _layer(name: str, definition: Callable[..., Sequence[Array]], results: int) -> Kernel:
    return Kernel(
        name,
        ranks={"x": 2, "w": 2, "bias": 1},
        results=lambda x, w, bias, **_: [ShapeDtypeStruct((x.shape[0], len(bias)), x.dtype)] * results,
        xla=definition,
        tuned={"cpu": Implementation("sneppx_kernels.grouped_matmul.cpu", name)},
        xla_if_partitioned=True,
    )


_affine = _layer("affine", affine.definition, results=1)
_affine_with_slopes = _layer("affine_with_slopes", affine.with_slopes, results=2)


@_affine.define_jvp
def _affine_jvp(arrays: Arrays, tangents: Arrays, *, activation: str | None, **params: Static) -> WithTangents:
    terms = []
    if not isinstance(tangents["x"], ad.Zero):
        terms.append(_product(tangents["x"], arrays["w"], **params))
    if not isinstance(tangents["w"], ad.Zero):
        terms.append(_product(arrays["x"], tangents["w"], **params))
    if not isinstance(tangents["bias"], ad.Zero):
        terms.append(tangents["bias"][..., None, :])
    change = functools.reduce(jnp.add, terms)
    if activation not in (None, "relu", "relu6"):
        y, slopes = _affine_with_slopes.call_by_name(arrays, activation=activation, **params)
        return [y], [slopes * change]
    (y,) = _affine.call_by_name(arrays, activation=activation, **params)
    # A rectifier has the same slope at its result as at its argument.
    _, dy = jax.jvp(affine.ACTIVATIONS[activation], (y,), (jnp.broadcast_to(change, y.shape),))
    return [y], [dy]


@_affine.define_transpose
def _transpose_affine(
    cotangents: Sequence[Array], x: Array, w: Array, bias: Array, *, activation: None, **params: Static
) -> dict[str, Array]:
    (dy,) = cotangents
    if ad.is_undefined_primal(x):
        (dx,) = jax.linear_transpose(lambda x: _product(x, w, **params), x.aval)(dy)
        return {"x": dx, "bias": dy.sum(-2)}
    (dw,) = jax.linear_transpose(lambda w: _product(x, w, **params), w.aval)(dy)
    return {"w": dw, "bias": dy.sum(-2)}
