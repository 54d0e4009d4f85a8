"""Derivatives of kernels that round, whose true derivatives are zero almost everywhere."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad

from sneppx_kernels.runtime.kernel import Kernel


def pass_straight_through(kernel: Kernel, unrounded: Callable[..., Sequence[Array]]) -> None:
    """On every backend, take the derivatives of `unrounded`, a function of one example that also gets `backend`."""
    twin = Kernel(kernel.name, ranks=kernel.ranks, results=kernel.results, xla=unrounded, tuned={})

    def jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

        def function(moved: dict[int, Array]) -> list[Array]:
            return twin.definition(*(moved.get(i, x) for i, x in enumerate(operands)), **params)

        return kernel(*operands, **params), jax.jvp(function, ({i: operands[i] for i in moving},), (moving,))[1]

    ad.primitive_jvps[kernel] = jvp
