"""Expert parallelism: each device has some of an SER layer's experts, and one all-reduce adds up their outputs."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from sneppx_jax._sharding import Place
from sneppx_jax.ser import Expert
from sneppx_kernels.runtime.dispatch import BackendName


class ShardedExperts(Expert):
    """A layer's stacked experts, divided along their first axis."""

    def __init__(self, experts: Expert, place: Place) -> None:
        self.activation, self.w_in, self.w_out = experts.activation, experts.w_in, experts.w_out
        self.place, self.whole = place, jax.tree.structure(experts)

    @classmethod
    def divide(cls, experts: Expert, place: Place) -> Self:
        if len(shape := experts.w_in.shape) != 3:
            raise ValueError(f"experts must be one layer's, with w_in of shape [experts, width, hidden]; got {shape}")
        if shape[0] % place.devices:
            raise ValueError(f"the {place.devices} devices along {place.axis!r} must divide num_experts={shape[0]}")
        return cls(place.put(experts, place.along(0)), place)

    def gathered(self) -> Expert:
        return jax.tree.unflatten(self.whole, jax.device_get(jax.tree.leaves(self)))

    def mix(self, x: Array, chosen: Array, weights: Array, backend: BackendName | None) -> Array:
        def own_part(experts: Self, x: Array, chosen: Array, weights: Array) -> Array:
            count = experts.w_in.shape[0]
            chosen -= count * lax.axis_index(self.place.axis)
            chosen = jnp.where((chosen >= 0) & (chosen < count), chosen, count)
            return lax.psum(experts._mix(x, chosen, weights, backend), self.place.axis)

        tokens = jax.P(self.place.batch_axes(len(x)))
        return self.place.run(own_part, (self, x, chosen, weights), (self.place.along(0), *[tokens] * 3), tokens)
