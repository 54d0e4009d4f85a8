"""First derivatives of kernels, as calls of kernels."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel


def define_product_rule(kernel: Kernel) -> None:
    """Differentiate a kernel with one result that is linear in each of its first two operands."""

    def jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        (x, y, *rest), (dx, dy, *_) = operands, tangents
        pairs = [pair for pair in ((dx, y), (x, dy)) if not any(isinstance(factor, ad.Zero) for factor in pair)]
        terms = [kernel(*pair, *rest, **params)[0] for pair in pairs]
        return kernel(*operands, **params), [functools.reduce(operator.add, terms)]

    kernel.define_jvp(jvp)


def define_derivatives(forward: Kernel, *, variables: int, result_ranks: Sequence[int]) -> None:
    """Differentiate the first result of `forward` in its first `variables` operands.

    Further results are statistics for the derivatives' own use. Beside its forward function, each tuned
    backend's module has `tangent(*operands, *results, *operand_tangents)` and
    `backward(*operands, *results, cotangent)`. Their XLA definitions, and through those all higher
    derivatives, come from the forward definition.
    """
    count = len(forward.ranks)
    known = count + len(result_ranks)

    def tuned(function: str) -> Mapping[str, Implementation]:
        return {
            name: dataclasses.replace(
                backend, function=function if backend.has_tangent or function != "tangent" else ""
            )
            for name, backend in forward.tuned.items()
        }

    def restricted(operands: Sequence[Array], params: Mapping[str, Any]) -> Any:
        return lambda *moving: forward.xla(*moving, *operands[variables:count], **params)[0]

    def xla_tangent(*operands: Array, **params: Any) -> Sequence[Array]:
        return jax.jvp(restricted(operands, params), operands[:variables], operands[known:])[1:]

    def xla_backward(*operands: Array, **params: Any) -> Sequence[Array]:
        return jax.vjp(restricted(operands, params), *operands[:variables])[1](operands[known])

    def like_result(*operands: ShapeDtypeStruct, **_: Any) -> Sequence[ShapeDtypeStruct]:
        return operands[count : count + 1]

    def like_variables(*operands: ShapeDtypeStruct, **_: Any) -> Sequence[ShapeDtypeStruct]:
        return operands[:variables]

    tangent = Kernel(
        f"{forward.name}_tangent",
        ranks=(*forward.ranks, *result_ranks, *forward.ranks[:variables]),
        results=like_result,
        xla=xla_tangent,
        tuned=tuned("tangent"),
        xla_if_partitioned=forward.xla_if_partitioned,
    )
    backward = Kernel(
        f"{forward.name}_backward",
        ranks=(*forward.ranks, *result_ranks, result_ranks[0]),
        results=like_variables,
        xla=xla_backward,
        tuned=tuned("backward"),
        xla_if_partitioned=forward.xla_if_partitioned,
    )

    def jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        results = forward(*operands, **params)
        moved = tangent(*operands, *results, *map(ad.instantiate_zeros, tangents[:variables]), **params)
        return results, [*moved, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])]

    def transposed_by(other: Kernel) -> Any:
        return lambda cotangents, *operands, **params: (
            [None] * known + list(other(*operands[:known], *cotangents, **params))
        )

    forward.define_jvp(jvp)
    tangent.define_transpose(transposed_by(backward))
    backward.define_transpose(transposed_by(tangent))
