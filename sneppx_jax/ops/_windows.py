"""Windows over channel-last images: their geometry, and `im2col` with its adjoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array, check_int
from sneppx_jax._core.eager import one_call
from sneppx_jax.ops._types import as_shape
from sneppx_kernels.convolution.windows import Window

Image = Float[Array, "batch height width channels"]
IMAGE = "batch height width channels"


@dataclasses.dataclass(frozen=True)
class ConvGeometry:
    """Where the windows of a convolution or a pooling lie.

    Tap `i` of window `y` reads row `y * stride_h + i * dilation_h - pad_top`, and columns likewise. The bottom and the
    right are padded as the top and the left are, unless a call gives its own `out_h` and `out_w`.

    Attributes:
        kernel_h: The taps down a window.
        kernel_w: The taps across it.
        stride_h: The rows from one window to the next.
        stride_w: The columns from one window to the next.
        dilation_h: The rows from one tap to the next.
        dilation_w: The columns from one tap to the next.
        pad_top: The rows of padding above the image.
        pad_left: The columns of padding to its left.
    """

    kernel_h: int = 1
    kernel_w: int = 1
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    pad_top: int = 0
    pad_left: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_int(0 if name.startswith("pad") else 1, **{name: value})

    @classmethod
    def square(cls, kernel: int, stride: int = 1, dilation: int = 1, pad: int = 0) -> "ConvGeometry":
        """The same geometry along both axes.

        Args:
            kernel: The height and width of a window, in taps.
            stride: The pixels from one window to the next.
            dilation: The pixels from one tap to the next.
            pad: The zeros on every side.
        """
        return cls(kernel, kernel, stride, stride, dilation, dilation, pad, pad)


def check_geometry(g: object) -> None:
    if not isinstance(g, ConvGeometry):
        raise TypeError(f"g must be a ConvGeometry, got {g!r}")


def windows(g: ConvGeometry, shape: Sequence[int], out_h: int | None, out_w: int | None) -> tuple[Window, Window]:
    """The rows and the columns of the windows over an image of this shape."""
    check_geometry(g)
    _, height, width, _ = shape

    def with_count(window: Window, name: str, count: int | None) -> Window:
        """The caller's number of windows, or by default as many as fit."""
        if count is not None:
            check_int(1, **{name: count})
            return dataclasses.replace(window, count=int(count))
        if window.count < 1:
            raise ValueError(f"the window of {g} does not fit in an image of {height} x {width}")
        return window

    rows = Window.fitting(height, g.kernel_h, g.stride_h, g.dilation_h, g.pad_top)
    columns = Window.fitting(width, g.kernel_w, g.stride_w, g.dilation_w, g.pad_left)
    return with_count(rows, "out_h", out_h), with_count(columns, "out_w", out_w)


def check_image_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    sizes = as_shape(shape, name)
    if len(sizes) != 4:
        raise ValueError(f"{name} must be [batch, height, width, channels], got {sizes}")
    return sizes


def adjoint(linear: Callable[[Array], Array], shape: tuple[int, ...], name: str, cotangent: Array) -> Array:
    """Apply the transpose of a linear function of images of this shape. Errors call the cotangent `name`."""
    result, pullback = jax.vjp(linear, jnp.zeros(shape, cotangent.dtype))
    if cotangent.shape != result.shape:
        raise ValueError(f"{name} must have shape {result.shape} for an image of shape {shape}, got {cotangent.shape}")
    (image,) = pullback(jnp.asarray(cotangent))
    return image


@one_call("g", "out_h", "out_w")
def im2col(x: Image, g: ConvGeometry, out_h: int | None = None, out_w: int | None = None) -> Float[Array, "rows taps"]:
    """One row for each window: `[batch * out_h * out_w, kernel_h * kernel_w * channels]`, with zeros for padding.

    Args:
        x: Images, as `[batch, height, width, channels]`.
        g: The windows' size, stride, dilation and padding.
        out_h: The number of windows down, if the padding at the bottom differs from that at the top.
        out_w: The number of windows across, likewise.

    >>> im2col(jnp.arange(3.0).reshape(1, 1, 3, 1), ConvGeometry(kernel_w=2), out_w=3).tolist()
    [[0.0, 1.0], [1.0, 2.0], [2.0, 0.0]]
    """
    batch, _, _, channels = check_array("x", x, IMAGE)
    rows, columns = windows(g, x.shape, out_h, out_w)
    row_taps = jnp.stack(rows.read(x, 1), axis=3)
    patches = jnp.stack(columns.read(row_taps, 2), axis=4)
    chex.assert_shape(patches, (batch, rows.count, columns.count, rows.taps, columns.taps, channels))
    return patches.reshape(batch * rows.count * columns.count, rows.taps * columns.taps * channels)


def col2im(
    cols: Float[Array, "rows taps"],
    image_shape: Sequence[int],
    g: ConvGeometry,
    out_h: int | None = None,
    out_w: int | None = None,
) -> Image:
    """The adjoint of `im2col`: add each entry of `cols` to the pixel that it stands for.

    Args:
        cols: One row for each window, as from `im2col`.
        image_shape: The shape of the result, `[batch, height, width, channels]`.
        g: The windows' size, stride, dilation and padding.
        out_h: The number of windows down, if the padding at the bottom differs from that at the top.
        out_w: The number of windows across, likewise.
    """
    check_array("cols", cols, "rows taps")
    shape = check_image_shape("image_shape", image_shape)
    return adjoint(lambda x: im2col(x, g, out_h, out_w), shape, "cols", cols)
