"""Derivatives of kernels that round, whose true derivatives are zero almost everywhere."""

from collections.abc import Callable, Sequence

from jax import Array
from jax.interpreters import ad

from sneppx_kernels.runtime.kernel import Absent, Kernel, WithTangents
from sneppx_kernels.runtime.operands import Static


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
