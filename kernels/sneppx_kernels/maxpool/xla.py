"""The definition: a running maximum along each window's rows, and then down them."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_kernels.convolution.windows import Windows

Image = Float[Array, "height width channels"]
Winner = tuple[Array, Array]
"""Values and the numbers of their taps, which are negative for padding."""


def forward(x: Image, *, windows: Windows) -> Winner:
    """Taps count in row-major order, as float32. The first maximum or NaN wins, and padding never does."""
    values = x
    taps = jnp.zeros(x.shape, jnp.float32)
    for axis, step in ((1, 1), (0, windows[1].taps)):
        values_by_tap = windows[axis].read(values, axis, -jnp.inf)
        numbers_by_tap = windows[axis].read(taps, axis, -jnp.inf)
        candidates = [(values_by_tap[i], numbers_by_tap[i] + i * step) for i in range(windows[axis].taps)]
        values, taps = functools.reduce(_first_maximum, candidates)
    return values, taps


def _first_maximum(first: Winner, second: Winner) -> Winner:
    first_value, first_tap = first
    second_value, second_tap = second
    first_holds = (second_value <= first_value) | jnp.isnan(first_value)
    second_wins = (first_tap < 0) | ~first_holds
    return jnp.where(second_wins, second_value, first_value), jnp.where(second_wins, second_tap, first_tap)
