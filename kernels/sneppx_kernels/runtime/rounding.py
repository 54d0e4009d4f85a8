"""Derivatives of kernels that round, whose true derivatives are zero almost everywhere."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.interpreters import ad

from sneppx_kernels.runtime.kernel import Kernel


def pass_straight_through(kernel: Kernel, unrounded: Callable[..., Sequence[Array]]) -> None:
    """On every backend, take the derivatives of `unrounded`, a function of one example that also gets `backend`."""
    twin = Kernel(kernel.name, ranks=kernel.ranks, results=kernel.results, xla=unrounded, tuned={})

    def jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        return kernel(*operands, **params), twin.definition_jvp(operands, tangents, **params)[1]

    ad.primitive_jvps[kernel] = jvp
