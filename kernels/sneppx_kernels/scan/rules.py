from jax import ShapeDtypeStruct
from jaxtyping import Array, Inexact

from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.scan import xla


def _results(a: ShapeDtypeStruct, b: ShapeDtypeStruct, h0: ShapeDtypeStruct) -> list[ShapeDtypeStruct]:
    return [b]


_forward = Kernel(
    "linear_scan",
    ranks={"a": 2, "b": 2, "h0": 1},
    results=_results,
    xla=xla.forward,
    tuned={name: Implementation(f"sneppx_kernels.scan.{name}", "forward") for name in ("cpu", "triton")},
)
define_derivatives(_forward, differentiable=["a", "b", "h0"], result_ranks={"h": 2})


def linear_scan(
    a: Inexact[Array, "#batch time width"],
    b: Inexact[Array, "batch time width"],
    h0: Inexact[Array, "batch width"],
    *,
    backend: str | None,
) -> Inexact[Array, "batch time width"]:
    return _forward(a, b, h0, backend=backend)[0]
