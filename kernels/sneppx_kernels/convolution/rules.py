"""A convolution and its two gradients: three bilinear kernels that transpose into each other."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.convolution import xla
from sneppx_kernels.convolution.windows import Window, Windows
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import Arrays, define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel, WithTangents
from sneppx_kernels.runtime.operands import Ranks, Static


def _like_outputs(
    x: ShapeDtypeStruct, w: ShapeDtypeStruct, *_: object, windows: Windows, groups: int
) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((x.shape[0], down.count, across.count, w.shape[3]), x.dtype)]


def _like_images(y: ShapeDtypeStruct, w: ShapeDtypeStruct, *, windows: Windows, groups: int) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((y.shape[0], down.size, across.size, groups * w.shape[2]), y.dtype)]


def _like_filters(x: ShapeDtypeStruct, y: ShapeDtypeStruct, *, windows: Windows, groups: int) -> list[ShapeDtypeStruct]:
    down, across = windows
    return [ShapeDtypeStruct((down.taps, across.taps, x.shape[3] // groups, y.shape[3]), x.dtype)]


def _kernel(name: str, function: str, ranks: Ranks, results: Callable[..., list[ShapeDtypeStruct]]) -> Kernel:
    return Kernel(
        name,
        ranks=ranks,
        results=results,
        xla=getattr(xla, function),
        tuned={"cpu": Implementation("sneppx_kernels.convolution.cpu", function)},
        xla_if_partitioned=True,
    )


# `x` is like the images, `w` like the filters and `y` like the outputs.
_forward = _kernel("conv2d", "forward", {"x": 4, "w": 4, "bias": 1}, _like_outputs)
_to_images = _kernel("conv2d_images", "to_images", {"y": 4, "w": 4}, _like_images)
_to_filters = _kernel("conv2d_filters", "to_filters", {"x": 4, "y": 4}, _like_filters)
define_product_rule(_to_images, "y", "w")
define_product_rule(_to_filters, "x", "y")


@_forward.define_jvp
def _forward_jvp(arrays: Arrays, tangents: Arrays, **params: Static) -> WithTangents:
    (y,) = _forward.call_by_name(arrays, **params)
    changes = {name: tangent for name, tangent in tangents.items() if not isinstance(tangent, ad.Zero)}
    terms: list[Array] = []
    if "x" in changes:
        terms += _forward(changes["x"], arrays["w"], None, **params)
    if "w" in changes:
        terms += _forward(arrays["x"], changes["w"], None, **params)
    dy = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(y)
    return [y], [jnp.broadcast_to(xla.plus_bias(dy, changes.get("bias")), y.shape)]


@_forward.define_transpose
def _transpose_forward(
    cotangents: Sequence[Array], x: Array, w: Array, bias: Array | None, **params: Static
) -> dict[str, Array]:
    (y,) = cotangents
    gradients = {"bias": y.sum((-4, -3, -2))} if ad.is_undefined_primal(bias) else {}
    if ad.is_undefined_primal(x):
        gradients["x"] = _to_images(y, w, **params)[0]
    elif ad.is_undefined_primal(w):
        gradients["w"] = _to_filters(x, y, **params)[0]
    return gradients


@_to_images.define_transpose
def _transpose_to_images(cotangents: Sequence[Array], y: Array, w: Array, **params: Static) -> dict[str, Array]:
    (x,) = cotangents
    if ad.is_undefined_primal(y):
        return {"y": _forward(x, w, None, **params)[0]}
    return {"w": _to_filters(x, y, **params)[0]}


@_to_filters.define_transpose
def _transpose_to_filters(cotangents: Sequence[Array], x: Array, y: Array, **params: Static) -> dict[str, Array]:
    (w,) = cotangents
    if ad.is_undefined_primal(x):
        return {"x": _to_images(y, w, **params)[0]}
    return {"y": _forward(x, w, None, **params)[0]}


def convolve(
    x: xla.Images, w: xla.Filters, bias: xla.Bias | None, windows: Windows, groups: int, *, backend: str | None
) -> xla.Outputs:
    if sharding.left_to_xla(backend, *jax.tree.leaves((x, w, bias))):
        return xla.forward(x, w, bias, windows=windows, groups=groups)[0]
    return _forward(x, w, bias, windows=windows, groups=groups, backend=backend)[0]


def convolve_transposed(
    y: xla.Outputs, w: xla.Filters, windows: Windows, groups: int, *, backend: str | None
) -> xla.Images:
    """The adjoint of `convolve` in its images."""
    if sharding.left_to_xla(backend, y, w):
        return xla.to_images(y, w, windows=windows, groups=groups)[0]
    return _to_images(y, w, windows=windows, groups=groups, backend=backend)[0]


def conv(
    x: Array,
    w: Array,
    *,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int] | None = None,
    input_dilation: Sequence[int] | None = None,
    groups: int = 1,
    backend: str | None = None,
) -> Array:
    """`jax.lax.conv_general_dilated` over one or two axes, in the layouts NHWC and HWIO."""
    ones = (1,) * len(strides)
    dilation = dilation or ones
    input_dilation = input_dilation or ones
    if len(strides) == 1:
        images = conv(
            x[:, None],
            w[None],
            strides=(1, *strides),
            padding=((0, 0), *padding),
            dilation=(1, *dilation),
            input_dilation=(1, *input_dilation),
            groups=groups,
            backend=backend,
        )
        return images[:, 0]

    def window(axis: int) -> Window:
        return Window.padded(x.shape[1 + axis], w.shape[axis], strides[axis], dilation[axis], padding[axis])

    if max(input_dilation) == 1:
        return convolve(x, w, None, (window(0), window(1)), groups, backend=backend)

    def adjoint_window(axis: int) -> Window:
        """Spreading the pixels apart is the adjoint of a stride."""
        size = x.shape[1 + axis]
        before, after = padding[axis]
        reach = (w.shape[axis] - 1) * dilation[axis]
        spread = max((size - 1) * input_dilation[axis] + 1, 0)
        outputs = max(before + spread + after - reach, 0)
        return Window(outputs, size, w.shape[axis], input_dilation[axis], dilation[axis], reach - before)

    windows = adjoint_window(0), adjoint_window(1)
    y = convolve_transposed(x, _adjoint_filters(w, groups), windows, groups, backend=backend)
    return y[:, :: strides[0], :: strides[1]]


def _adjoint_filters(w: xla.Filters, groups: int) -> xla.Filters:
    """Reverse the taps, and swap each group's inputs and outputs."""
    down, across, inputs, outputs = w.shape
    by_group = w[::-1, ::-1].reshape(down, across, inputs, groups, outputs // groups)
    return by_group.swapaxes(2, 4).reshape(down, across, outputs // groups, groups * inputs)
