"""A convolution and its two gradients: three bilinear kernels that transpose into each other."""

from collections.abc import Callable, Sequence

from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.convolution import xla
from sneppx_kernels.convolution.windows import Windows
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.operands import Static


def _like_outputs(x: ShapeDtypeStruct, w: ShapeDtypeStruct, *, windows: Windows) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((len(x), down.count, across.count, len(w)), x.dtype)]


def _like_images(y: ShapeDtypeStruct, w: ShapeDtypeStruct, *, windows: Windows) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((len(y), down.size, across.size, w.shape[-1]), y.dtype)]


def _like_filters(x: ShapeDtypeStruct, y: ShapeDtypeStruct, *, windows: Windows) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((y.shape[-1], down.taps, across.taps, x.shape[-1]), x.dtype)]


def _bilinear(
    name: str, function: str, factors: Sequence[str], results: Callable[..., list[ShapeDtypeStruct]]
) -> Kernel:
    kernel = Kernel(
        name,
        ranks=dict.fromkeys(factors, 4),
        results=results,
        xla=getattr(xla, function),
        tuned={"cpu": Implementation("sneppx_kernels.convolution.cpu", function)},
        xla_if_partitioned=True,
    )
    define_product_rule(kernel, *factors)
    return kernel


# `x` is like the images, `w` like the filters and `y` like the outputs.
_forward = _bilinear("conv2d", "forward", ("x", "w"), _like_outputs)
_to_images = _bilinear("conv2d_images", "to_images", ("y", "w"), _like_images)
_to_filters = _bilinear("conv2d_filters", "to_filters", ("x", "y"), _like_filters)


@_forward.define_transpose
def _transpose_forward(cotangents: Sequence[Array], x: Array, w: Array, **params: Static) -> dict[str, Array]:
    (y,) = cotangents
    if ad.is_undefined_primal(x):
        return {"x": _to_images(y, w, **params)[0]}
    return {"w": _to_filters(x, y, **params)[0]}


@_to_images.define_transpose
def _transpose_to_images(cotangents: Sequence[Array], y: Array, w: Array, **params: Static) -> dict[str, Array]:
    (x,) = cotangents
    if ad.is_undefined_primal(y):
        return {"y": _forward(x, w, **params)[0]}
    return {"w": _to_filters(x, y, **params)[0]}


@_to_filters.define_transpose
def _transpose_to_filters(cotangents: Sequence[Array], x: Array, y: Array, **params: Static) -> dict[str, Array]:
    (w,) = cotangents
    if ad.is_undefined_primal(x):
        return {"x": _to_images(y, w, **params)[0]}
    return {"y": _forward(x, w, **params)[0]}


def conv2d(x: xla.Images, w: xla.Filters, windows: Windows, *, backend: str | None) -> xla.Outputs:
    if sharding.left_to_xla(backend, x, w):
        return xla.forward(x, w, windows=windows)[0]
    return _forward(x, w, windows=windows, backend=backend)[0]
