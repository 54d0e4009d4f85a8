"""Max pooling, whose derivatives follow the winning taps, and two linear kernels that transpose into each other."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from sneppx_kernels.convolution.windows import Windows
from sneppx_kernels.pooling import xla
from sneppx_kernels.pooling.xla import Images
from sneppx_kernels.runtime.derivatives import define_derivatives, define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.operands import Static
from sneppx_kernels.runtime.sharding import left_to_xla

MAX_TAPS = 2**24
"""The numbers of taps are held in float32."""


def _like_pooled(x: ShapeDtypeStruct, *, windows: Windows, **_: Static) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((down.count, across.count, x.shape[-1]), x.dtype)]


def _like_image(y: ShapeDtypeStruct, *, windows: Windows, **_: Static) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((down.size, across.size, y.shape[-1]), y.dtype)]


def _maxima_and_taps(x: ShapeDtypeStruct, *, windows: Windows) -> list[ShapeDtypeStruct]:
    (maxima,) = _like_pooled(x, windows=windows)
    return [maxima, ShapeDtypeStruct(maxima.shape, np.float32)]


_maxpool2d = Kernel(
    "maxpool2d",
    ranks={"x": 3},
    results=_maxima_and_taps,
    xla=xla.maxpool2d,
    tuned={"cpu": Implementation("sneppx_kernels.pooling.cpu", "forward")},
)
define_derivatives(_maxpool2d, differentiable=["x"], result_ranks={"y": 3, "taps": 3})

_window_maxima = Kernel(
    "window_maxima",
    ranks={"x": 3},
    results=_like_pooled,
    xla=xla.window_maxima,
    tuned={"cpu": Implementation("sneppx_kernels.pooling.cpu_lines", "window_maxima")},
)


def _drop_unused_taps(used: Sequence[bool], *context: object) -> tuple[list[bool], JaxprEqn | None]:
    """JAX's dead-code elimination calls this. The maxima alone take a third of the time."""
    call = cast(JaxprEqn, context[-1])  # Later versions of JAX first say which operands are live.
    needs_maxima, needs_taps = used
    if needs_taps:
        return [True], call
    if needs_maxima:
        return [True], call.replace(primitive=_window_maxima, outvars=call.outvars[:1])
    return [False], None


partial_eval.dce_rules[_maxpool2d] = _drop_unused_taps


def maxpool2d(x: Images, windows: Windows, *, backend: str | None) -> Sequence[Array]:
    """The maxima, and the number of each one's tap. Every window must hold a pixel."""
    return _maxpool2d(x, windows=windows, backend=backend)


def _linear(name: str, operand: str, results: Callable[..., list[ShapeDtypeStruct]]) -> Kernel:
    kernel = Kernel(
        name,
        ranks={operand: 3},
        results=results,
        xla=getattr(xla, name),
        tuned={"cpu": Implementation("sneppx_kernels.pooling.cpu_lines", name)},
        xla_if_partitioned=True,
    )
    define_product_rule(kernel, operand)
    return kernel


_window_sums = _linear("window_sums", "x", _like_pooled)
_spread = _linear("spread", "y", _like_image)


@_window_sums.define_transpose
def _transpose_window_sums(cotangents: Sequence[Array], x: Array, **params: Static) -> dict[str, Array]:
    return {"x": _spread(*cotangents, **params)[0]}


@_spread.define_transpose
def _transpose_spread(cotangents: Sequence[Array], y: Array, **params: Static) -> dict[str, Array]:
    return {"y": _window_sums(*cotangents, **params)[0]}


def window_sums(x: Images, windows: Windows, factor: float = 1.0, *, backend: str | None) -> Images:
    """`factor` times the sum of each window."""
    if left_to_xla(backend, x):
        return xla.window_sums(x, windows=windows, factor=factor)[0]
    return _window_sums(x, windows=windows, factor=factor, backend=backend)[0]


def spread(y: Images, windows: Windows, *, backend: str | None) -> Images:
    """Each pixel added to all of its window."""
    if left_to_xla(backend, y):
        return xla.spread(y, windows=windows, factor=1.0)[0]
    return _spread(y, windows=windows, factor=1.0, backend=backend)[0]
