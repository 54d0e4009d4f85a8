"""First derivatives of kernels, as calls of kernels."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel, WithTangents
from sneppx_kernels.runtime.operands import Operand, Signature, Static

Arrays = dict[str, Operand]
"""Arrays by their names in a kernel's signature."""


def define_product_rule(kernel: Kernel, *factors: str) -> None:
    """Differentiate a kernel with one result that is linear in each of these operands."""

    def jvp(arrays: Arrays, tangents: Arrays, **params: Static) -> WithTangents:
        terms: list[Array] = []
        for name in factors:
            if not isinstance(tangents[name], ad.Zero):
                terms += kernel.call_by_name(arrays | {name: tangents[name]}, **params)
        return kernel.call_by_name(arrays, **params), [functools.reduce(operator.add, terms)]

    kernel.define_jvp(jvp)


def define_derivatives(forward: Kernel, *, differentiable: Sequence[str], result_ranks: Mapping[str, int]) -> None:
    """Differentiate the first result of `forward` in those of the `differentiable` arrays that are present.

    Further results are statistics for the derivatives' own use. Beside its forward function, each tuned
    backend's module has two more. Their XLA definitions, and through those all higher derivatives, come from the
    forward definition.

    `tangent(*operands, *results, *tangents)` gets a tangent for each operand that is or holds a differentiable array.
    `backward(*operands, *results, cotangent)` returns the gradients in that same form.
    """
    signature = forward.signature
    output, *_ = result_ranks
    varying = {name.partition(".")[0] for name in differentiable}
    known_ranks = {**signature.ranks, **result_ranks}
    tangent_ranks = {f"d{name}": rank for name, rank in signature.ranks.items() if name in varying}
    tangent_signature = Signature(known_ranks | tangent_ranks)
    backward_signature = Signature(known_ranks | {f"d{output}": result_ranks[output]})

    def by_name(of_kernel: Signature, operands: Sequence[Operand]) -> Arrays:
        return of_kernel.flatten(dict(zip(of_kernel.ranks, operands, strict=True)))

    def variables(arrays: Arrays) -> list[str]:
        """The names of the differentiable arrays that are present, in the signature's order."""
        return [name for name in signature.array_ranks if name in differentiable and name in arrays]

    def output_function(arrays: Arrays, params: Mapping[str, Static]) -> Callable[..., Array]:
        """The definition's first result, as a function of the variables alone."""

        def function(*values: Array) -> Array:
            changed = dict(zip(variables(arrays), values, strict=True))
            return forward.xla(*signature.nest(arrays | changed), **params)[0]

        return function

    def xla_tangent(*operands: Operand, **params: Static) -> list[Array]:
        arrays = by_name(tangent_signature, operands)
        primals = [arrays[name] for name in variables(arrays)]
        tangents = [arrays[f"d{name}"] for name in variables(arrays)]
        _, output_tangent = jax.jvp(output_function(arrays, params), primals, tangents)
        return [output_tangent]

    def xla_backward(*operands: Operand, **params: Static) -> Sequence[Array]:
        arrays = by_name(backward_signature, operands)
        primals = [arrays[name] for name in variables(arrays)]
        _, pullback = jax.vjp(output_function(arrays, params), *primals)
        return pullback(arrays[f"d{output}"])

    def like_output(*operands: Operand, **_: Static) -> list[ShapeDtypeStruct]:
        return [by_name(tangent_signature, operands)[output]]

    def like_variables(*operands: Operand, **_: Static) -> list[ShapeDtypeStruct]:
        arrays = by_name(backward_signature, operands)
        return [arrays[name] for name in variables(arrays)]

    tangent = Kernel(
        f"{forward.name}_tangent",
        ranks=tangent_signature.ranks,
        results=like_output,
        xla=xla_tangent,
        tuned={name: _tangent_of(backend) for name, backend in forward.tuned.items()},
        xla_if_partitioned=forward.xla_if_partitioned,
    )
    backward = Kernel(
        f"{forward.name}_backward",
        ranks=backward_signature.ranks,
        results=like_variables,
        xla=xla_backward,
        tuned={name: dataclasses.replace(backend, function="backward") for name, backend in forward.tuned.items()},
        xla_if_partitioned=forward.xla_if_partitioned,
    )

    def jvp(arrays: Arrays, tangents: Arrays, **params: Static) -> WithTangents:
        results = forward.call_by_name(arrays, **params)
        named_results = dict(zip(result_ranks, results, strict=True))
        named_tangents = {f"d{name}": ad.instantiate_zeros(tangents[name]) for name in variables(arrays)}
        (output_tangent,) = tangent.call_by_name(arrays | named_results | named_tangents, **params)
        statistics_tangents = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:]]
        return results, [output_tangent, *statistics_tangents]

    def transpose_tangent(cotangents: Sequence[Array], *operands: Operand, **params: Static) -> Arrays:
        arrays = by_name(tangent_signature, operands)
        gradients = backward.call_by_name(arrays | {f"d{output}": cotangents[0]}, **params)
        return {f"d{name}": gradient for name, gradient in zip(variables(arrays), gradients, strict=True)}

    def transpose_backward(cotangents: Sequence[Array], *operands: Operand, **params: Static) -> Arrays:
        arrays = by_name(backward_signature, operands)
        tangents = {f"d{name}": cotangent for name, cotangent in zip(variables(arrays), cotangents, strict=True)}
        (output_tangent,) = tangent.call_by_name(arrays | tangents, **params)
        return {f"d{output}": output_tangent}

    forward.define_jvp(jvp)
    tangent.define_transpose(transpose_tangent)
    backward.define_transpose(transpose_backward)


def _tangent_of(backend: Implementation) -> Implementation:
    return dataclasses.replace(backend, function="tangent" if backend.has_tangent else "")
