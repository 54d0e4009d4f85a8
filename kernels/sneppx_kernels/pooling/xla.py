"""The definitions. Each takes the taps along one axis, and then along the other."""

import functools
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_kernels.convolution.windows import Window, Windows
from sneppx_kernels.rows.xla import wide_type

Image = Float[Array, "height width channels"]
Images = Float[Array, "*batch height width channels"]
Winner = tuple[Array, Array]
"""Values and the numbers of their taps, which are negative for padding."""


def maxpool2d(x: Image, *, windows: Windows) -> Winner:
    """Taps count in row-major order, as float32. The first maximum or NaN wins, and padding never does."""
    values = x
    taps = jnp.zeros(x.shape, jnp.float32)
    for axis, step in ((1, 1), (0, windows[1].taps)):
        values_by_tap = windows[axis].read(values, axis, -jnp.inf)
        numbers_by_tap = windows[axis].read(taps, axis, -jnp.inf)
        candidates = [(values_by_tap[i], numbers_by_tap[i] + i * step) for i in range(windows[axis].taps)]
        values, taps = functools.reduce(_first_maximum, candidates)
    return values, taps


def window_maxima(x: Image, *, windows: Windows) -> tuple[Image]:
    maxima, _ = maxpool2d(x, windows=windows)
    return (maxima,)


def _first_maximum(first: Winner, second: Winner) -> Winner:
    first_value, first_tap = first
    second_value, second_tap = second
    first_holds = (second_value <= first_value) | jnp.isnan(first_value)
    second_wins = (first_tap < 0) | ~first_holds
    return jnp.where(second_wins, second_value, first_value), jnp.where(second_wins, second_tap, first_tap)


def window_sums(x: Images, *, windows: Windows, factor: float) -> tuple[Images]:
    """`factor` times the sum of each window, in float32 or better. Padding counts as zeros."""
    sums = x.astype(wide_type(x))
    for axis, window in enumerate(windows, x.ndim - 3):
        sums = functools.reduce(operator.add, window.read(sums, axis))
    return ((sums * factor).astype(x.dtype),)


def spread(y: Images, *, windows: Windows, factor: float) -> tuple[Images]:
    """The transpose of `window_sums`. Where the windows tile the image, it only repeats each pixel."""
    down, across = windows
    if factor == 1 and all(window == Window.tiling(window.count, window.taps) for window in windows):
        return (y.repeat(down.taps, axis=-3).repeat(across.taps, axis=-2),)
    x = jnp.zeros_like(y, shape=(*y.shape[:-3], down.size, across.size, y.shape[-1]))
    _, pullback = jax.vjp(lambda x: window_sums(x, windows=windows, factor=factor), x)
    return pullback((y,))
