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
        seen = zip(windows[axis].read(values, axis, -jnp.inf), windows[axis].read(taps, axis, -jnp.inf), strict=True)
        values, taps = functools.reduce(_first_maximum, [(v, t + i * step) for i, (v, t) in enumerate(seen)])
    return values, taps


def _first_maximum(first: Winner, second: Winner) -> Winner:
    later = (first[1] < 0) | ~((second[0] <= first[0]) | jnp.isnan(first[0]))
    return jnp.where(later, second[0], first[0]), jnp.where(later, second[1], first[1])
