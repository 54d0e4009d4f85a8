"""The rounded products, with derivatives that pass straight through the rounding.

Each float32 product is rounded to bfloat16 or, with `integer`, to a whole number. Both operands have one dtype,
bfloat16 or float32, which the result shares.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.grouped_matmul import rules as dense
from sneppx_kernels.photonic import xla
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

_CPU = "sneppx_kernels.photonic.cpu"

multiply = Kernel(
    "photonic_multiply",
    ranks=(1, 1),
    results=lambda x, y, integer: [x],
    xla=xla.multiply,
    tuned={"cpu": Implementation(_CPU, "multiply")},
)
linear = Kernel(
    "photonic_linear",
    ranks=(2, 2),
    results=lambda x, w, integer, transposed: [ShapeDtypeStruct((len(x), w.shape[0 if transposed else 1]), x.dtype)],
    xla=xla.linear,
    tuned={"cpu": Implementation(_CPU, "linear")},
)


def _pass_straight_through(kernel: Kernel, unrounded: Callable[..., Array]) -> None:
    def jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        (x, y), (dx, dy) = operands, tangents
        pairs = [pair for pair in ((dx, y), (x, dy)) if not any(isinstance(factor, ad.Zero) for factor in pair)]
        first, *rest = (unrounded(*(a.astype(jnp.float32) for a in pair), **params) for pair in pairs)
        return kernel(*operands, **params), [sum(rest, first).astype(x.dtype)]

    # Not `define_jvp`: the XLA backend needs this rule too, as its definition has no useful derivative.
    ad.primitive_jvps[kernel] = jvp


def _unrounded_linear(x: Array, w: Array, *, transposed: bool, backend: str | None, **_: Any) -> Array:
    if x.ndim == 2:
        return dense.linear(x, w, transposed=transposed, backend=backend)
    return x @ (w.mT if transposed else w)


_pass_straight_through(multiply, lambda x, y, **_: x * y)
_pass_straight_through(linear, _unrounded_linear)
