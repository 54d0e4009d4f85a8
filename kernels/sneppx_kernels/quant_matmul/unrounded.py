"""The product with stored weights for activations that are not rounded, which is what derivatives pass through.

It is linear in `x`, and its transpose is the backward pass `dy @ w`. On a CPU that reads the weights where they lie.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.grouped_matmul import rules as floats
from sneppx_kernels.quant_matmul import xla
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.runtime.derivatives import Arrays
from sneppx_kernels.runtime.dispatch import Implementation, is_on_cpu
from sneppx_kernels.runtime.kernel import Kernel, WithTangents
from sneppx_kernels.runtime.operands import Operand, Static


def through_floats(
    x: Array,
    values: Array,
    scales: Array | None,
    ends: Array,
    first: Array,
    *,
    format: WeightFormat | None,
    features: tuple[int, int],
    transposed: bool,
    backend: str | None = None,
) -> Sequence[Array]:
    """`x @ w.T` if `transposed`, and else `x @ w`, by way of a float copy of the matrices that the call uses."""
    columns, inner = features
    w = xla.matrices(ShapeDtypeStruct((x.shape[0], inner), x.dtype), values, scales, ends, first, format, columns)
    if len(ends) == 1:
        dense_backend = None if backend == "triton" else backend  # A GPU's dense products are left to XLA.
        return [floats.normwise_product(x, w[0], transposed=transposed, backend=dense_backend)]
    return floats.grouped(x, w, ends, transposed=transposed, backend=backend)


def _result(
    x: ShapeDtypeStruct, *_: object, features: tuple[int, int], transposed: bool, **__: object
) -> list[ShapeDtypeStruct]:
    columns, inner = features
    return [ShapeDtypeStruct((x.shape[0], columns if transposed else inner), x.dtype)]


def _define(name: str, rank: int) -> Kernel:
    kernel = Kernel(
        name,
        ranks={"x": 2, "values": rank, "scales": rank, "ends": 1, "first": 0},
        results=_result,
        xla=through_floats,
        tuned={"cpu": Implementation("sneppx_kernels.quant_matmul.cpu_backward", "product")},
        xla_if_partitioned=True,
    )

    @kernel.define_jvp
    def jvp(arrays: Arrays, tangents: Arrays, *, backend: str | None, **params: Static) -> WithTangents:
        dx = tangents["x"]
        of_weights = tangents | {"x": ad.Zero(jax.typeof(arrays["x"]).to_tangent_aval())}
        terms: list[Array] = []
        if not isinstance(dx, ad.Zero):
            terms += kernel.call_by_name(arrays | {"x": dx}, backend=backend, **params)
        if not all(isinstance(tangent, ad.Zero) for tangent in of_weights.values()):
            absent = kernel.signature.absent(arrays)
            _, (term,) = kernel.definition_jvp([*arrays.values()], [*of_weights.values()], absent=absent, **params)
            terms.append(ad.instantiate_zeros(term))
        return kernel.call_by_name(arrays, backend=backend, **params), [functools.reduce(jnp.add, terms)]

    @kernel.define_transpose
    def transpose(
        cotangents: Sequence[Array], x: Array, *others: Operand, transposed: bool, **params: Static
    ) -> dict[str, Array]:
        (dy,) = cotangents
        return {"x": kernel(dy, *others, transposed=not transposed, **params)[0]}

    return kernel


_integer = _define("unrounded_quant_matmul", 4)
_float = _define("unrounded_stacked_matmul", 3)


def product(
    x: Array,
    values: Array,
    scales: Array | None,
    ends: Array,
    first: Array,
    *,
    format: WeightFormat | None,
    columns: int,
    backend: str | None,
) -> Sequence[Array]:
    """`x @ w.T`, for the operands that `rules` describes."""
    run: Callable[..., Sequence[Array]] = through_floats
    if backend in (None, "cpu") and is_on_cpu():
        run = _float if format is None else _integer
    features = columns, x.shape[1]
    return run(x, values, scales, ends, first, format=format, features=features, transposed=True, backend=backend)
