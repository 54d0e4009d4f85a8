"""The rounded products, with derivatives that pass straight through the rounding.

Each float32 product is rounded to bfloat16 or, with `integer`, to a whole number. Both operands have one dtype,
bfloat16 or float32, which the result shares.
"""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import rules as dense
from sneppx_kernels.photonic import xla
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.rounding import pass_straight_through

_CPU = "sneppx_kernels.photonic.cpu"

multiply = Kernel(
    "photonic_multiply",
    ranks={"x": 1, "y": 1},
    results=lambda x, y, integer: [x],
    xla=xla.multiply,
    tuned={"cpu": Implementation(_CPU, "multiply")},
)


def _linear_results(x: ShapeDtypeStruct, w: ShapeDtypeStruct, *, transposed: bool, **_: bool) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((x.shape[0], w.shape[0 if transposed else 1]), x.dtype)]


linear = Kernel(
    "photonic_linear",
    ranks={"x": 2, "w": 2},
    results=_linear_results,
    xla=xla.linear,
    tuned={"cpu": Implementation(_CPU, "linear")},
)


def _unrounded_linear(x: Array, w: Array, *, transposed: bool, backend: str | None, **_: object) -> list[Array]:
    y = dense.linear(x.astype(jnp.float32), w.astype(jnp.float32), transposed=transposed, backend=backend)
    return [y.astype(x.dtype)]


pass_straight_through(multiply, lambda x, y, **_: [x * y])
pass_straight_through(linear, _unrounded_linear)
