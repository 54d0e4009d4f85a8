"""Convolutions of channel-last images and sequences.

Args:
    bias: One for each output channel, or None.
    groups: Cut the channels and the filters into this many equal groups. A filter reads only its own group. One group
        for each channel is a depthwise convolution.
"""

from __future__ import annotations

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array, check_int, check_same_dtype
from sneppx_jax._core.eager import one_call
from sneppx_jax.ops._windows import IMAGE, ConvGeometry, Image, check_geometry, windows
from sneppx_kernels.convolution import rules
from sneppx_kernels.convolution.windows import Window
from sneppx_kernels.convolution.xla import plus_bias
from sneppx_kernels.runtime.dispatch import BackendName

Padding = int | tuple[int, int] | Literal["causal"]


def _group_size(name: str, count: int, groups: int) -> int:
    check_int(1, groups=groups)
    if count % groups:
        raise ValueError(f"groups must divide the {count} {name}, got {groups}")
    return count // groups


def _kernel_filters(x: Array, weight: Array, layout: str, groups: int, **sizes: int) -> Array:
    """Check the filters, and move their first axis to the end, where the kernels have it."""
    check_array("weight", weight, layout, jnp.floating, **sizes)
    check_same_dtype(x=x, weight=weight)
    _group_size("filters", len(weight), groups)
    return jnp.moveaxis(weight, 0, -1)


def _check_bias(x: Array, bias: Array | None, outputs: int) -> None:
    if bias is not None:
        check_array("bias", bias, "out", out=outputs)
        check_same_dtype(x=x, bias=bias)


@one_call("g", "out_h", "out_w", "groups", "backend")
def conv2d(
    x: Image,
    weight: Float[Array, "out kernel_h kernel_w group_channels"],
    bias: Float[Array, " out"] | None,
    g: ConvGeometry,
    out_h: int | None = None,
    out_w: int | None = None,
    *,
    groups: int = 1,
    backend: BackendName | None = None,
) -> Float[Array, "batch out_h out_w out"]:
    """`im2col(x, g) @ weight.reshape(out, -1).T + bias` as an image, without building the columns.

    Args:
        x: Images, as `[batch, height, width, channels]`.
        weight: The filters, as `[out, kernel_h, kernel_w, channels / groups]`.
        g: The windows' size, stride, dilation and padding.
        out_h: The height of the result, if the padding at the bottom differs from that at the top.
        out_w: Its width, likewise.

    >>> conv2d(jnp.ones((1, 8, 8, 3)), jnp.ones((16, 3, 3, 3)), None, ConvGeometry.square(3, stride=2, pad=1)).shape
    (1, 4, 4, 16)
    """
    channels = _group_size("channels of x", check_array("x", x, IMAGE)[-1], groups)
    places = windows(g, x.shape, out_h, out_w)
    sizes = {"kernel_h": g.kernel_h, "kernel_w": g.kernel_w, "channels": channels}
    w = _kernel_filters(x, weight, "out kernel_h kernel_w channels", groups, **sizes)
    _check_bias(x, bias, len(weight))
    return rules.convolve(jnp.asarray(x), w, bias, places, groups, backend=backend)


@one_call("g", "out_h", "out_w", "groups", "backend")
def conv_transpose2d(
    x: Image,
    weight: Float[Array, "channels kernel_h kernel_w group_out"],
    bias: Float[Array, " out"] | None,
    g: ConvGeometry,
    out_h: int | None = None,
    out_w: int | None = None,
    *,
    groups: int = 1,
    backend: BackendName | None = None,
) -> Float[Array, "batch out_h out_w out"]:
    """The adjoint of `conv2d` with the same weight, plus a bias: each pixel of `x` is spread over its window.

    The result ends where the last window does, less the padding, unless `out_h` and `out_w` give another size.

    Args:
        x: Images, as `[batch, height, width, channels]`.
        weight: The filters, as `[channels, kernel_h, kernel_w, out / groups]`.
        g: The windows' size, stride, dilation and padding.
        out_h: The height of the result, if the padding at the bottom differs from that at the top.
        out_w: Its width, likewise.

    >>> conv_transpose2d(jnp.ones((1, 4, 4, 16)), jnp.ones((16, 2, 2, 3)), None, ConvGeometry.square(2, stride=2)).shape
    (1, 8, 8, 3)
    """
    _, height, width, channels = check_array("x", x, IMAGE)
    check_geometry(g)

    def window(name: str, size: int | None, count: int, taps: int, stride: int, dilation: int, pad: int) -> Window:
        if size is None:
            size = (count - 1) * stride + (taps - 1) * dilation + 1 - 2 * pad
            if size < 1:
                raise ValueError(f"the padding of {g} leaves nothing of {height} x {width} windows; use less")
        check_int(1, **{name: size})
        return Window(*map(int, (size, count, taps, stride, dilation, pad)))

    rows = window("out_h", out_h, height, g.kernel_h, g.stride_h, g.dilation_h, g.pad_top)
    columns = window("out_w", out_w, width, g.kernel_w, g.stride_w, g.dilation_w, g.pad_left)
    sizes = {"channels": channels, "kernel_h": g.kernel_h, "kernel_w": g.kernel_w}
    w = _kernel_filters(x, weight, "channels kernel_h kernel_w out", groups, **sizes)
    y = rules.convolve_transposed(jnp.asarray(x), w, (rows, columns), groups, backend=backend)
    _check_bias(x, bias, y.shape[-1])
    return plus_bias(y, bias)


@one_call("stride", "dilation", "padding", "groups", "backend")
def conv1d(
    x: Float[Array, "batch time channels"],
    weight: Float[Array, "out kernel group_channels"],
    bias: Float[Array, " out"] | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    padding: Padding = 0,
    groups: int = 1,
    backend: BackendName | None = None,
) -> Float[Array, "batch out_time out"]:
    """`conv2d` along one axis.

    Args:
        x: Sequences, as `[batch, time, channels]`.
        weight: The filters, as `[out, kernel, channels / groups]`.
        stride: The steps from one window to the next.
        dilation: The steps from one tap to the next.
        padding: The zeros on either side, a pair for before and after, or "causal", which keeps each output from
            reading a later step.

    >>> conv1d(jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((1, 2, 1)), padding="causal").ravel().tolist()
    [0.0, 1.0, 3.0, 5.0]
    """
    _, time, channels = check_array("x", x, "batch time channels")
    w = _kernel_filters(
        x, weight, "out kernel channels", groups, channels=_group_size("channels of x", channels, groups)
    )
    check_int(1, kernel=len(w), stride=stride, dilation=dilation)
    reach = (len(w) - 1) * dilation
    before, after = _zeros_around(padding, reach)
    if before + time + after <= reach:
        raise ValueError(f"a window of {reach + 1} steps does not fit in {time}; use more padding")
    _check_bias(x, bias, len(weight))
    one_row = Window.fitting(1, 1, 1, 1, 0)
    steps = Window.padded(time, len(w), stride, dilation, (before, after))
    return rules.convolve(jnp.asarray(x)[:, None], w[None], bias, (one_row, steps), groups, backend=backend)[:, 0]


def _zeros_around(padding: Padding, reach: int) -> tuple[int, int]:
    if padding == "causal":
        return reach, 0
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    if isinstance(padding, str) or len(pair) != 2:
        raise ValueError(f'padding must be a number, a pair or "causal", got {padding!r}')
    for zeros in pair:
        check_int(0, padding=zeros)
    return pair
