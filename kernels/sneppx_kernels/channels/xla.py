"""The definitions. Each works on `x - center`, so that a large mean costs no precision."""

import jax.numpy as jnp
from jaxtyping import Array, Float

Images = Float[Array, "images height width channels"]
PerChannel = Float[Array, " channels"]
PIXELS = 0, 1, 2


def affine(gain: PerChannel, shift: PerChannel, x: Images, center: PerChannel) -> tuple[Images]:
    gain, shift, center = (jnp.expand_dims(each, PIXELS) for each in (gain, shift, center))
    return ((x - center) * gain + shift,)


def sums(y: Images, x: Images, center: PerChannel) -> tuple[PerChannel, PerChannel]:
    """The transpose of `affine` in its gain and its shift."""
    return jnp.sum(y * (x - jnp.expand_dims(center, PIXELS)), PIXELS), jnp.sum(y, PIXELS)


def moments(x: Images) -> tuple[PerChannel, PerChannel]:
    return jnp.mean(x, PIXELS), jnp.var(x, PIXELS)
