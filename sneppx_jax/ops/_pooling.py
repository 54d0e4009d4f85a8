"""Pooling and upsampling of channel-last images. Each backward function is JAX's transpose of its forward one.

Args:
    x: Images, as `[batch, height, width, channels]`.
    g: The windows' size, stride, dilation and padding.
    dy: The gradient in the forward function's output.
    input_shape: The shape of the forward function's input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sneppx_jax._core.checks import check_array, check_int
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.norms import without_overflow
from sneppx_jax.ops._windows import IMAGE, ConvGeometry, Image, adjoint, check_image_shape, windows
from sneppx_kernels.convolution.windows import Window
from sneppx_kernels.pooling import rules
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.scatter.rows import take_rows

T = TypeVar("T")
Indices = Int[Array, "batch height width channels"]


class PoolResult(NamedTuple, Generic[T]):
    """The maximum of each window, and its place."""

    output: T
    indices: T  # Where each maximum lies in the flattened input.


@one_call("g", "out_h", "out_w", "backend")
def maxpool2d(
    x: Image, g: ConvGeometry, out_h: int | None = None, out_w: int | None = None, *, backend: BackendName | None = None
) -> PoolResult[Array]:
    """The maximum of each window, and its index in `x.ravel()`. The first maximum or NaN wins; padding never does.

    Args:
        out_h: The number of windows down, if the padding at the bottom differs from that at the top.
        out_w: The number of windows across, likewise.

    >>> y, indices = maxpool2d(jnp.array([1.0, 5.0, 5.0]).reshape(1, 1, 3, 1), ConvGeometry(kernel_w=2))
    >>> y.ravel().tolist(), indices.ravel().tolist()
    ([5.0, 5.0], [1, 1])
    """
    check_array("x", x, IMAGE)
    rows, columns = windows(g, x.shape, out_h, out_w)
    index_type = jax.dtypes.canonicalize_dtype(int)
    if not jax.export.is_symbolic_dim(x.size) and x.size > jnp.iinfo(index_type).max:
        raise ValueError(f"x has {x.size} elements, too many for {index_type} indices; split the batch or enable x64")
    if rows.taps * columns.taps > rules.MAX_TAPS:
        raise ValueError(f"a window may have at most {rules.MAX_TAPS} taps, got {rows.taps} x {columns.taps}")
    if not (_every_window_has_a_pixel(rows) and _every_window_has_a_pixel(columns)):
        raise ValueError(
            f"one of the {rows.count} x {columns.count} windows of {g} holds only padding for an image of "
            f"{x.shape[1]} x {x.shape[2]}; use less padding or fewer windows"
        )
    y, taps = rules.maxpool2d(x, (rows, columns), backend=backend)
    chex.assert_equal_shape([y, taps])
    return PoolResult(y, _flat_indices(taps, rows, columns, index_type))


def _flat_indices(taps: Indices, rows: Window, columns: Window, dtype: np.dtype) -> Indices:
    """The index in the flattened input of one tap of each window. A window's taps are numbered row by row."""
    image, window_row, window_column, channel = (jax.lax.broadcasted_iota(dtype, taps.shape, axis) for axis in range(4))
    tap_row, tap_column = jnp.divmod(taps.astype(dtype), columns.taps)
    row = rows.stride * window_row + rows.dilation * tap_row - rows.pad
    column = columns.stride * window_column + columns.dilation * tap_column - columns.pad
    pixel = (image * rows.size + row) * columns.size + column
    return pixel * taps.shape[-1] + channel


def _every_window_has_a_pixel(window: Window) -> bool:
    origins = np.arange(window.count) * window.stride - window.pad
    first_taps = np.maximum(0, -(origins // window.dilation))  # Each window's first tap that is not before the image.
    positions = origins + first_taps * window.dilation
    return bool(np.all((first_taps < window.taps) & (positions < window.size)))


def maxpool2d_backward(dy: Image, indices: Indices, input_shape: Sequence[int], g: ConvGeometry) -> Image:
    """Add each entry of `dy` to the input at its index.

    Args:
        indices: As `maxpool2d` returned them.
    """
    shape = check_image_shape("input_shape", input_shape)
    batch, _, _, channels = shape
    _, out_h, out_w, _ = check_array("dy", dy, IMAGE, batch=batch, channels=channels)
    check_array("indices", indices, IMAGE, jnp.integer, batch=batch, height=out_h, width=out_w, channels=channels)
    windows(g, shape, out_h, out_w)  # Only to check the geometry.

    def gather_maxima(x: Image) -> Image:
        return take_rows(x.reshape(-1, 1), indices)[..., 0]

    return adjoint(gather_maxima, shape, "dy", dy)


@one_call("g", "out_h", "out_w", "backend")
def avgpool2d(
    x: Image, g: ConvGeometry, out_h: int | None = None, out_w: int | None = None, *, backend: BackendName | None = None
) -> Image:
    """The sum of each window over its full area, in which padding counts as zeros.

    Args:
        out_h: The number of windows down, if the padding at the bottom differs from that at the top.
        out_w: The number of windows across, likewise.
    """
    check_array("x", x, IMAGE)
    return rules.window_sums(x, windows(g, x.shape, out_h, out_w), 1 / (g.kernel_h * g.kernel_w), backend=backend)


def avgpool2d_backward(dy: Image, input_shape: Sequence[int], g: ConvGeometry) -> Image:
    """Spread each entry of `dy` over its window. The height and width of `dy` count the windows."""
    _, out_h, out_w, _ = check_array("dy", dy, IMAGE)
    shape = check_image_shape("input_shape", input_shape)
    return adjoint(lambda x: avgpool2d(x, g, out_h, out_w), shape, "dy", dy)


@one_call("scale_h", "scale_w", "backend")
def upsample2d(x: Image, scale_h: int, scale_w: int, *, backend: BackendName | None = None) -> Image:
    """Repeat each pixel `scale_h` times down and `scale_w` times across.

    Args:
        scale_h: The factor for the height.
        scale_w: The factor for the width.
    """
    _, height, width, _ = check_array("x", x, IMAGE)
    check_int(1, scale_h=scale_h, scale_w=scale_w)
    return rules.spread(x, (Window.tiling(height, scale_h), Window.tiling(width, scale_w)), backend=backend)


def upsample2d_backward(dy: Image, input_shape: Sequence[int], scale_h: int, scale_w: int) -> Image:
    """Sum the copies of each pixel.

    Args:
        scale_h: The factor for the height.
        scale_w: The factor for the width.
    """
    check_array("dy", dy, IMAGE)
    shape = check_image_shape("input_shape", input_shape)
    return adjoint(lambda x: upsample2d(x, scale_h, scale_w), shape, "dy", dy)


@one_call()
def spatial_mean(x: Image) -> Float[Array, "batch channels"]:
    """The mean of each channel of each image."""
    check_array("x", x, IMAGE)
    return without_overflow(lambda x: jnp.mean(x, (1, 2)), x, degree=1)


def spatial_mean_backward(dy: Float[Array, "batch channels"], input_shape: Sequence[int]) -> Image:
    """`dy / (height * width)` at every pixel."""
    check_array("dy", dy, "batch channels")
    shape = check_image_shape("input_shape", input_shape)
    return adjoint(spatial_mean, shape, "dy", dy)
