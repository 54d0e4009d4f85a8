"""Derivatives of kernels that round, whose true derivatives are zero almost everywhere."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.interpreters import ad
from jaxtyping import PyTree

from sneppx_kernels.runtime.kernel import Absent, Kernel, WithTangents
from sneppx_kernels.runtime.operands import Static


@jax.custom_jvp
def straight_through(value: PyTree[Array], surrogate: PyTree[Array]) -> PyTree[Array]:
    """`value`, with the derivatives of `surrogate`."""
    return value


@straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[PyTree[Array], PyTree[Array]], tangents: tuple[PyTree[Array], PyTree[Array]]
) -> tuple[PyTree[Array], PyTree[Array]]:
    _, surrogate_tangent = tangents
    return straight_through(*primals), surrogate_tangent


def pass_straight_through(kernel: Kernel, unrounded: Callable[..., Sequence[Array]]) -> None:
    """On every backend, take the derivatives of `unrounded`, a function of one example that also gets `backend`."""
    twin = Kernel(kernel.name, ranks=kernel.signature.ranks, results=kernel.results, xla=unrounded, tuned={})

    def jvp(
        values: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, absent: Absent, **params: Static
    ) -> WithTangents:
        results = kernel.call_by_name(kernel.signature.name(values, absent), **params)
        _, result_tangents = twin.definition_jvp(values, tangents, absent=absent, **params)
        return results, result_tangents

    ad.primitive_jvps[kernel] = jvp
