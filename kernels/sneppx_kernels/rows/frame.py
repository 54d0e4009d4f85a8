"""A center and a scale that bring values near 1, so that a variance neither cancels, overflows nor underflows.

A normalised result does not depend on either of them, so derivatives treat both as constants.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


def safe_reciprocal(size: Array) -> Array:
    """`1 / size`, kept well away from overflow and from the numbers that processors flush to zero."""
    limit = 2.0 ** (jnp.finfo(size.dtype).maxexp - 8)
    return 1 / jnp.clip(size, 1 / limit, limit)


class Frame(NamedTuple):
    center: Array
    scale: Array

    @classmethod
    def of(cls, low: Array, mean: Array, high: Array, epsilon: float | Array) -> "Frame":
        """For values from `low` to `high`, whose `mean` may be rounded or have overflowed. Equal values become 0."""
        center = jnp.clip(jnp.where(jnp.isfinite(mean), mean, low / 2 + high / 2), low, high)
        spread = jnp.maximum(high / 2 - low / 2, jnp.sqrt(lax.stop_gradient(epsilon)).astype(mean.dtype))
        return cls(center, safe_reciprocal(spread))

    def apply(self, x: Array) -> Array:
        """`(x - center) * scale`. The difference of the halves cannot overflow."""
        return (0.5 * x - 0.5 * self.center) * (2 * self.scale)

    def squared(self, epsilon: float | Array) -> Array:
        """An epsilon, or any variance, in this frame."""
        return epsilon * self.scale * self.scale
