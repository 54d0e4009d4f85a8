"""Max pooling as a kernel over images. Its derivatives follow the winning taps."""

from collections.abc import Sequence

import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float

from sneppx_kernels.convolution.windows import Windows
from sneppx_kernels.maxpool import xla
from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

MAX_TAPS = 2**24
"""The numbers of taps are held in float32."""


def _results(x: ShapeDtypeStruct, *, windows: Windows) -> list[ShapeDtypeStruct]:
    down, across = windows
    shape = down.count, across.count, x.shape[-1]
    return [ShapeDtypeStruct(shape, x.dtype), ShapeDtypeStruct(shape, np.float32)]


_forward = Kernel(
    "maxpool2d",
    ranks={"x": 3},
    results=_results,
    xla=xla.forward,
    tuned={"cpu": Implementation("sneppx_kernels.maxpool.cpu", "forward")},
)
define_derivatives(_forward, differentiable=["x"], result_ranks={"y": 3, "taps": 3})


def maxpool2d(
    x: Float[Array, "batch height width channels"], windows: Windows, *, backend: str | None
) -> Sequence[Array]:
    """The maxima, and the number of each one's tap. Every window must hold a pixel."""
    return _forward(x, windows=windows, backend=backend)
