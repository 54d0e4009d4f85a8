"""Convolutions, pooling and the norms over channels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import sneppx_jax as sx
from sneppx_kernels.channels import rules as channel_rules
from sneppx_kernels.convolution import rules as convolution_rules
from tests.kernels.cases.case import Case, with_gain


def _patches(x, g, extents, fill):
    """[batch, out_h, out_w, taps, channels], by indexing."""
    sizes = dataclasses.astuple(g)
    rows, columns = (
        np.arange(count)[:, None] * stride + np.arange(taps) * dilation - pad
        for count, (taps, stride, dilation, pad) in zip(extents, (sizes[::2], sizes[1::2]), strict=True)
    )
    picked = x.at[:, rows[:, None, :, None], columns[None, :, None, :]]
    patches = picked.get(mode="fill", fill_value=fill, wrap_negative_indices=False)
    return patches.reshape(len(x), *extents, g.kernel_h * g.kernel_w, x.shape[-1])


def _grouped_windows(x, w, g, extents, groups):
    out, *_, channels = w.shape
    taps = g.kernel_h * g.kernel_w
    patches = _patches(x, g, extents, 0).reshape(len(x), *extents, taps, groups, channels)
    y = jnp.einsum("nhwtgc,gftc->nhwgf", patches, w.reshape(groups, out // groups, taps, channels))
    return y.reshape(len(x), *extents, out)


def convolution(name, shape, out, extents, *geometry, groups=1, dtypes=Case.dtypes):
    g = sx.ops.ConvGeometry(*geometry)
    filter_shape = *geometry[:2], shape[-1] // groups

    def function(x, w, bias, backend=None):
        return sx.ops.conv2d(x, w, bias, g, *extents, groups=groups, backend=backend)

    def reference(x, w, bias):
        return _grouped_windows(x, w, g, extents, groups) + bias

    scales = 1.0, max(np.prod(filter_shape), 1) ** -0.5, 1.0
    return Case(f"conv2d-{name}", function, reference, (shape, (out, *filter_shape), (out,)), scales, dtypes)


def general_convolution(name, shape, filters, strides, padding, dilation=None, input_dilation=None, groups=1):
    """The arguments of JAX's own convolution, over one axis or two."""
    layouts = ("NHWC", "HWIO", "NHWC") if len(shape) == 4 else ("NWC", "WIO", "NWC")

    def reference(x, w):
        return jax.lax.conv_general_dilated(x, w, strides, padding, input_dilation, dilation, layouts, groups)

    options = {"strides": strides, "padding": padding, "dilation": dilation, "input_dilation": input_dilation}
    function = functools.partial(convolution_rules.conv, groups=groups, **options)
    return Case(f"conv-{name}", function, reference, (shape, filters))


def maxpool(name, shape, extents, *geometry):
    g = sx.ops.ConvGeometry(*geometry)

    def reference(x):
        patches = _patches(x, g, extents, -np.inf)
        return jnp.take_along_axis(patches, patches.argmax(3, keepdims=True), 3)[:, :, :, 0]

    def function(x, backend=None):
        return sx.ops.maxpool2d(x, g, *extents, backend=backend).output

    return Case(f"maxpool2d-{name}", function, reference, (shape,))


def avgpool(name, shape, extents, *geometry):
    g = sx.ops.ConvGeometry(*geometry)

    def function(x, backend=None):
        return sx.ops.avgpool2d(x, g, *extents, backend=backend)

    return Case(f"avgpool2d-{name}", function, lambda x: _patches(x, g, extents, 0).mean(3), (shape,))


def upsample(name, shape, down, across):
    function = functools.partial(sx.ops.upsample2d, scale_h=down, scale_w=across)
    return Case(f"upsample2d-{name}", function, lambda x: x.repeat(down, 1).repeat(across, 2), (shape,))


def in_turn(name, *cases):
    """Several kernels for the compile time of one case."""

    def function(x, backend=None):
        return functools.reduce(lambda x, case: case.function(x, backend=backend), cases, x)

    def reference(x):
        return functools.reduce(lambda x, case: case.reference(x), cases, x)

    return Case(name, function, reference, cases[0].shapes)


def group_norm(name, pixels, channels, groups):
    """With SiLU. The statistics are results too."""

    def function(x, gain, bias, backend=None):
        options = {"groups": groups, "epsilon": 1e-5, "activation": "silu", "backend": backend}
        y, mean, variance = channel_rules.norm(x, jnp.float32(gain), jnp.float32(bias), **options)
        return jnp.concatenate([y.ravel(), 30 * mean.astype(y.dtype), variance.astype(y.dtype)])

    def reference(x, gain, bias):
        grouped = x.reshape(pixels, groups, -1)
        mean, variance = grouped.mean((0, 2)), grouped.var((0, 2))
        z = ((grouped - mean[:, None]) / jnp.sqrt(variance[:, None] + 1e-5)).reshape(x.shape) * gain + bias
        return jnp.concatenate([(z / (1 + jnp.exp(-z))).ravel(), 30 * mean, variance])

    shapes = (pixels, channels), (channels,), (channels,)
    return Case(f"group_norm-{name}", function, reference, shapes, dtypes=Case.dtypes[:2])


def batchnorm(name, *shape):
    def reference(x, gamma, beta):
        return gamma * (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) + beta

    def function(*arrays, backend=None):
        return sx.ops.batchnorm2d(*arrays, backend=backend).output

    return Case(f"batchnorm2d-{name}", function, reference, (shape, shape[-1:], shape[-1:]))


SMALL = [
    convolution("small", (2, 3, 2, 2), 3, (2, 1), 2, 2),
    with_gain(in_turn("pooling-small", maxpool("", (2, 4, 3, 2), (3, 2), 2, 2), avgpool("", (), (2, 2), 2, 1))),
    batchnorm("small", 2, 3, 2, 3),
]

TYPICAL = [
    convolution("ragged", (3, 13, 11, 19), 70, (7, 9), 3, 2, 2, 1, 1, 3, 1, 0),
    convolution("depthwise", (3, 13, 11, 19), 19, (7, 9), 3, 2, 2, 1, 1, 3, 1, 0, groups=19, dtypes=Case.dtypes[:2]),
    maxpool("ragged", (3, 13, 11, 19), (7, 9), 3, 2, 2, 1, 1, 3, 1, 0),
    avgpool("ragged", (3, 13, 11, 19), (7, 9), 3, 2, 2, 1, 1, 3, 1, 0),
    batchnorm("ragged", 3, 13, 11, 19),
    group_norm("ragged", 4201, 21, groups=3),
]

EDGES = [
    convolution("strips", (1, 45, 40, 3), 20, (45, 40), 3, 3, 1, 1, 1, 1, 1, 1),
    convolution("few-filters", (2, 9, 8, 17), 2, (9, 10), 3, 2, 1, 1, 2, 1, 2, 1),
    convolution("few-channels", (2, 15, 14, 1), 9, (8, 7), 7, 7, 2, 2, 1, 1, 3, 3),
    convolution("deep", (9, 4, 4, 150), 5, (2, 2), 3, 3),
    convolution("unread-pixels", (2, 12, 12, 2), 3, (2, 3), 2, 1, 3, 2, 3, 1),
    convolution("only-padding", (2, 3, 3, 2), 3, (9, 9), 2, 2, 2, 2, 1, 1, 6, 7),
    convolution("no-images", (0, 3, 3, 2), 3, (2, 2), 2, 2),
    convolution("no-channels", (2, 3, 3, 0), 3, (2, 2), 2, 2),
    convolution("no-filters", (2, 3, 3, 2), 0, (2, 2), 2, 2),
    convolution("pointwise", (3, 7, 5, 170), 21, (7, 5), 1, 1),
    convolution("groups", (2, 7, 6, 12), 51, (4, 6), 3, 3, 2, 1, 1, 1, 1, 1, groups=3),
    convolution("depth-multiplier", (2, 7, 6, 5), 10, (7, 6), 3, 3, 1, 1, 1, 1, 1, 1, groups=5),
    convolution("wide-depthwise", (2, 20, 21, 203), 203, (20, 21), 5, 3, 1, 1, 1, 1, 2, 1, groups=203),
    convolution("many-slabs", (2, 5, 5, 300), 270, (3, 3), 2, 1, 2, 2),
    convolution("strided-stem", (2, 15, 14, 2), 24, (8, 7), 5, 5, 2, 2, 1, 1, 2, 2),
    general_convolution("long-sequence", (2, 1301, 5), (4, 5, 9), (1,), [(9, 0)], (3,)),
    general_convolution("depthwise-sequence", (2, 1301, 20), (4, 1, 20), (2,), [(3, 0)], groups=20),
    general_convolution("cropped", (2, 9, 8, 3), (2, 3, 3, 5), (1, 2), [(-2, 1), (0, -1)]),
    general_convolution("transposed", (2, 5, 6, 6), (3, 2, 3, 10), (1, 2), [(2, 1), (0, 3)], (1, 2), (2, 3), 2),
    avgpool("runs-of-rows", (1, 91, 60, 40), (46, 30), 3, 3, 2, 2, 1, 1, 1, 1),
    avgpool("only-padding", (2, 3, 3, 2), (9, 9), 2, 1, 2, 2, 1, 1, 6, 7),
    upsample("runs-of-rows", (1, 31, 30, 40), 3, 2),
    upsample("no-rows", (2, 0, 3, 2), 2, 2),
    maxpool("runs-of-rows", (1, 61, 60, 40), (31, 30), 3, 3, 2, 2, 1, 1, 1, 1),
    maxpool("dilated-padding", (2, 7, 7, 1), (4, 3), 3, 3, 2, 3, 3, 2, 4, 3),
    maxpool("no-channels", (2, 3, 3, 0), (2, 2), 2, 2),
    batchnorm("many-parts", 2, 100, 101, 1),
    batchnorm("no-channels", 2, 3, 3, 0),
]
