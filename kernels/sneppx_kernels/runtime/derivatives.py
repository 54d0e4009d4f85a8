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


def define_derivatives(
    forward: Kernel,
    *,
    differentiable: Sequence[str],
    result_ranks: Mapping[str, int],
    optional_outputs: Mapping[str, int] | None = None,
    on_demand: Mapping[str, str] | None = None,
    backward_lowering: Callable[..., Sequence[Array]] | None = None,
) -> None:
    """Differentiate the first result of `forward` in those of the `differentiable` arrays that are present.

    The other results in `result_ranks` are statistics for the derivatives' own use. Beside its forward function, each
    tuned backend's module has two more. Their XLA definitions, and through those all higher derivatives, come from the
    forward definition.

    `tangent(*operands, *results, *tangents)` gets a tangent for each operand that is or holds a differentiable array.
    `backward(*operands, *results, cotangent)` returns the gradients in that same form.

    Args:
        optional_outputs: The names and ranks of differentiable results that follow the statistics in some calls.
            `tangent` returns their tangents too, and `backward` gets their cotangents last, or None.
        on_demand: Arrays whose gradient is costly, each with the name of a boolean parameter. It is set in all three
            calls if the array has a tangent. If not, its tangent and its gradient are None.
        backward_lowering: A faster `backward` in plain JAX, for `Kernel.define_xla_lowering`.
    """
    signature = forward.signature
    output, *_ = result_ranks
    flags = on_demand or {}
    varying = {name.partition(".")[0] for name in differentiable}
    known_ranks = {**signature.ranks, **result_ranks}
    output_ranks = {output: result_ranks[output], **(optional_outputs or {})}
    tangent_ranks = {f"d{name}": rank for name, rank in signature.ranks.items() if name in varying}
    cotangent_ranks = {f"d{name}": rank for name, rank in output_ranks.items()}
    tangent_signature = Signature(known_ranks | tangent_ranks)
    backward_signature = Signature(known_ranks | cotangent_ranks)

    def by_name(of_kernel: Signature, operands: Sequence[Operand]) -> Arrays:
        return of_kernel.flatten(dict(zip(of_kernel.ranks, operands, strict=True)))

    def variables(arrays: Arrays, params: Mapping[str, Static]) -> list[str]:
        """The names of the arrays that a call is differentiated in, in the signature's order."""
        present = [name for name in signature.array_ranks if name in differentiable and name in arrays]
        return [name for name in present if name not in flags or params[flags[name]]]

    def outputs(results: Sequence[Operand]) -> list[Operand]:
        """The results without the statistics."""
        return [results[0], *results[len(result_ranks) :]]

    def output_function(arrays: Arrays, params: Mapping[str, Static]) -> Callable[..., list[Array]]:
        """The definition's outputs, as a function of the variables alone."""

        def function(*values: Array) -> list[Array]:
            changed = dict(zip(variables(arrays, params), values, strict=True))
            return outputs(forward.xla(*signature.nest(arrays | changed), **params))

        return function

    def xla_tangent(*operands: Operand, **params: Static) -> list[Array]:
        arrays = by_name(tangent_signature, operands)
        primals = [arrays[name] for name in variables(arrays, params)]
        tangents = [arrays[f"d{name}"] for name in variables(arrays, params)]
        _, output_tangents = jax.jvp(output_function(arrays, params), primals, tangents)
        return output_tangents

    def xla_backward(*operands: Operand, **params: Static) -> Sequence[Array]:
        arrays = by_name(backward_signature, operands)
        primals = [arrays[name] for name in variables(arrays, params)]
        _, pullback = jax.vjp(output_function(arrays, params), *primals)
        return pullback([arrays[name] for name in cotangent_ranks if name in arrays])

    def like_outputs(*operands: Operand, **params: Static) -> list[ShapeDtypeStruct]:
        return outputs(forward.results(*operands[: len(signature.ranks)], **params))

    def like_variables(*operands: Operand, **params: Static) -> list[ShapeDtypeStruct]:
        arrays = by_name(backward_signature, operands)
        return [arrays[name] for name in variables(arrays, params)]

    tangent = Kernel(
        f"{forward.name}_tangent",
        ranks=tangent_signature.ranks,
        results=like_outputs,
        xla=xla_tangent,
        tuned={name: _tangent_of(backend) for name, backend in forward.tuned.items()},
        xla_if_partitioned=forward.xla_if_partitioned,
        derivative_of=forward,
    )
    backward = Kernel(
        f"{forward.name}_backward",
        ranks=backward_signature.ranks,
        results=like_variables,
        xla=xla_backward,
        tuned={name: dataclasses.replace(backend, function="backward") for name, backend in forward.tuned.items()},
        xla_if_partitioned=forward.xla_if_partitioned,
        derivative_of=forward,
    )

    def jvp(arrays: Arrays, tangents: Arrays, **params: Static) -> WithTangents:
        for name, flag in flags.items():
            params[flag] = name in arrays and not isinstance(tangents[name], ad.Zero)
        results = forward.call_by_name(arrays, **params)
        named_results = dict(zip(result_ranks, results, strict=False))
        named_tangents = {f"d{name}": ad.instantiate_zeros(tangents[name]) for name in variables(arrays, params)}
        first_tangent, *optional_tangents = tangent.call_by_name(arrays | named_results | named_tangents, **params)
        statistics_tangents = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1 : len(result_ranks)]]
        return results, [first_tangent, *statistics_tangents, *optional_tangents]

    def transpose_tangent(cotangents: Sequence[Array], *operands: Operand, **params: Static) -> Arrays:
        arrays = by_name(tangent_signature, operands)
        named_cotangents = dict(zip(cotangent_ranks, cotangents, strict=False))
        gradients = backward.call_by_name(arrays | named_cotangents, **params)
        return {f"d{name}": gradient for name, gradient in zip(variables(arrays, params), gradients, strict=True)}

    def transpose_backward(cotangents: Sequence[Array], *operands: Operand, **params: Static) -> Arrays:
        arrays = by_name(backward_signature, operands)
        names = variables(arrays, params)
        tangents = {f"d{name}": cotangent for name, cotangent in zip(names, cotangents, strict=True)}
        return dict(zip(cotangent_ranks, tangent.call_by_name(arrays | tangents, **params), strict=False))

    forward.define_jvp(jvp)
    tangent.define_transpose(transpose_tangent)
    backward.define_transpose(transpose_backward)
    if backward_lowering is not None:
        backward.define_xla_lowering(backward_lowering)


def _tangent_of(backend: Implementation) -> Implementation:
    return dataclasses.replace(backend, function="tangent" if backend.has_tangent else "")
