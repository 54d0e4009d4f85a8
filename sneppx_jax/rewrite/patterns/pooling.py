"""Max and average pooling over one or two axes, and the backward pass of max pooling."""

import math

import jax
from jax import Array, lax

from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.matching import Match, require, require_floats
from sneppx_jax.rewrite.views import Values, View, leaves
from sneppx_kernels.convolution.windows import Window
from sneppx_kernels.pooling import rules as pooling

MOST_TAPS = 256


def match(node: Node) -> Match:
    image = node.operands[-1]
    is_backward = node.op == "select_and_scatter_add"
    pooled = node.operands[0] if is_backward else node
    require_floats(image, pooled)
    params = node.params
    require(not is_backward or params["select_prim"] is lax.ge_p, "it is not max pooling")
    dilations = *params.get("base_dilation", ()), *params.get("window_dilation", ())
    require(set(dilations) <= {1}, "it is dilated")

    windows = {}
    for axis, (pad, _) in enumerate(params["padding"]):
        size, count = image.type.shape[axis], pooled.type.shape[axis]
        window = Window(size, count, params["window_dimensions"][axis], params["window_strides"][axis], 1, pad)
        if window != Window(size, size, 1, 1, 1, 0):
            windows[axis] = window
    require(len(windows) in (1, 2), "its windows do not span one or two axes")
    require(math.prod(x.taps for x in windows.values()) <= MOST_TAPS, "its windows are large")
    has_pixels = all(0 <= x.pad < x.taps and x.span - x.pad <= x.size for x in windows.values())
    require(has_pixels, "its padding is negative, or fills a window")

    # The channels are the axes after the windows, or else the one before them.
    others = [axis for axis in range(image.type.ndim) if axis not in windows and image.type.shape[axis] > 1]
    channel_axes = [axis for axis in others if axis > max(windows)] or others[-1:]
    batch_axes = [axis for axis in others if axis not in channel_axes]
    *down, across = windows
    groups = batch_axes, down, [across], channel_axes
    geometry = windows[down[0]] if down else Window(1, 1, 1, 1, 1, 0), windows[across]

    def axes_of(view: View) -> list:
        return [leaves(*(view.layout[axis] for axis in group)) for group in groups]

    def pool(x: Array) -> Array:
        if node.op != "reduce_window_sum":
            return pooling.maxpool2d(x, geometry, backend=None)[0]
        return pooling.window_sums(x, geometry, backend=None)

    def compute(values: Values) -> list[Array]:
        source, target = View.whole(image), View.whole(pooled)
        x = source.read(values, *axes_of(source))
        if not is_backward:
            return [target.write(pool(x), *axes_of(target))]
        _, pullback = jax.vjp(pool, x)
        (gradient,) = pullback(target.read(values, *axes_of(target)))
        return [source.write(gradient, *axes_of(source))]

    return Match(node.operands, compute)
