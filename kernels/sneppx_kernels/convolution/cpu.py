"""Convolution on a CPU: how the work is cut into tasks, and the gradient in the images as further convolutions."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.convolution import cpu_tasks
from sneppx_kernels.convolution.cpu_tasks import Bands, axis
from sneppx_kernels.convolution.windows import Window, Windows
from sneppx_kernels.runtime.bridge import CORES, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import PACKED, PANEL
from sneppx_kernels.runtime.target import LANES

__all__ = ["forward", "to_filters", "to_images", "unsupported"]

BAND_PIXELS = 384
"""About the most output pixels in a band, whose input and output then stay in the L2 cache."""


def _launch(task: Callable[..., None], x: Array, other: Array, windows: Windows, batch: tuple[int, ...]) -> Array:
    """`other` is the outputs, or the filters as a matrix with a column for each."""
    images, _, _, channels = x.shape[-4:]
    down, across = windows
    columns = other.shape[-1]
    pixels = images * down.count * across.count
    taps = down.taps * across.taps * channels
    summing = task is cpu_tasks.to_filters
    outputs = images, down.count, across.count, columns
    if 0 in (pixels, taps, columns):
        return jnp.zeros((*batch, 1, taps, columns) if summing else (*batch, *outputs), jnp.float32)

    panels = math.ceil(columns / PANEL)
    wanted = math.ceil(2 * CORES / max(1, math.prod(batch) * panels))
    lines = max(1, min(BAND_PIXELS // across.count, math.ceil(images * down.count / wanted)))
    band_images = max(1, lines // down.count)
    band_rows = math.ceil(down.count / math.ceil(down.count / lines))
    count = math.ceil(images / band_images) * math.ceil(down.count / band_rows)
    parts = min(count, wanted) if summing else count
    height = down.pixels_under(band_rows)
    width = across.pixels_under(across.count)
    pixel_offsets = ShapeDtypeStruct((band_images * band_rows * across.count,), np.int64)
    tap_offsets = ShapeDtypeStruct((taps,), np.int64)
    return launch(
        task,
        batch=batch,
        tasks=parts * panels,
        cost=2 * pixels * taps * max(columns, LANES),
        operands=(x, other),
        results=floats(parts, taps, columns) if summing else floats(*outputs),
        scratch=(floats(band_images * height * width * channels), floats(PACKED), pixel_offsets, tap_offsets),
        settings=Bands(axis(down), axis(across), channels, band_images, band_rows, height, width, count),
    )


def _tap_by_tap(x: Array, w: Array, windows: Windows, batch: tuple[int, ...]) -> Array:
    """Few filters would leave most lanes empty. So every tap gets lanes of its own, and their shifts are added up."""
    down, across = w.shape[-3:-1]
    vertical, horizontal = windows
    every_pixel = Window.fitting(vertical.size, 1, 1, 1, 0), Window.fitting(horizontal.size, 1, 1, 1, 0)
    columns = jax.lax.collapse(jnp.moveaxis(w, -4, -2), w.ndim - 4, w.ndim - 1).mT
    products = _launch(cpu_tasks.forward, x, columns, every_pixel, batch)
    terms = []
    for tap, product in enumerate(jnp.split(products, down * across, -1)):
        i, j = divmod(tap, across)
        shifted_down = vertical.read(product, product.ndim - 3)[i]
        terms.append(horizontal.read(shifted_down, product.ndim - 2)[j])
    return functools.reduce(jnp.add, terms)


def forward(x: Array, w: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    filters, down, across, channels = w.shape[-4:]
    dense = windows[0].stride == windows[1].stride == 1 and 4 <= down * across <= 16
    if dense and 0 < filters <= LANES // 4 and channels >= 8 * filters and x.size:
        y = _tap_by_tap(x, w, windows, batch)
    else:
        y = _launch(cpu_tasks.forward, x, jax.lax.collapse(w, w.ndim - 3).mT, windows, batch)
    return [y.astype(x.dtype)]


def to_filters(x: Array, y: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    parts = _launch(cpu_tasks.to_filters, x, y, windows, batch)
    w = functools.reduce(jnp.add, jnp.unstack(parts, axis=-3)).mT  # XLA's reduction of so few parts is far slower.
    return [w.reshape(*batch, y.shape[-1], windows[0].taps, windows[1].taps, x.shape[-1]).astype(x.dtype)]


def _phases(window: Window) -> list[tuple[slice, Window] | None]:
    """The pixels at each remainder modulo the stride are read by some of the taps only, if by any.

    Their gradient is a convolution of the output's at stride 1. This gives its taps and its window.
    """
    phases: list[tuple[slice, Window] | None] = []
    step = window.stride // math.gcd(window.stride, window.dilation)
    for phase in range(window.stride):
        reach = phase + window.pad
        taps = [i for i in range(window.taps) if (reach - i * window.dilation) % window.stride == 0]
        if not taps:
            phases.append(None)
            continue
        pad = (taps[-1] * window.dilation - reach) // window.stride
        dilation = step * window.dilation // window.stride
        back = Window(window.count, math.ceil(window.size / window.stride), len(taps), 1, dilation, pad)
        phases.append((slice(taps[-1], None, -step), back))
    return phases


def to_images(y: Array, w: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    down, across = windows
    images = y.shape[-4]
    channels = w.shape[-1]
    height = math.ceil(down.size / down.stride)
    width = math.ceil(across.size / across.stride)

    def phase(rows: tuple[slice, Window] | None, columns: tuple[slice, Window] | None) -> Array:
        if rows is None or columns is None or 0 in (height, width):
            return jnp.zeros((*batch, images, height, width, channels), y.dtype)
        row_taps, row_window = rows
        column_taps, column_window = columns
        filters = w[..., row_taps, column_taps, :].swapaxes(-4, -1)
        return forward(y, filters, windows=(row_window, column_window), batch=batch)[0]

    # Each phase's axis follows the axis of pixels that it interleaves.
    lines = []
    for rows in _phases(down):
        lines.append(jnp.stack([phase(rows, columns) for columns in _phases(across)], -2))
    x = jnp.stack(lines, -4)
    x = x.reshape(*batch, images, height * down.stride, width * across.stride, channels)
    return [x[..., : down.size, : across.size, :]]
