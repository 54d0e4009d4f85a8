"""A call of a kernel, beside a direct formula for the same result."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable  # Takes the arrays and `backend=`.
    reference: Callable
    shapes: tuple
    scales: tuple = (1.0, 1.0, 1.0)
    dtypes: tuple = ("float32", "bfloat16", "float16")

    def arrays(self, dtype=jnp.float32, seed=0, batch=()):
        rng = np.random.default_rng(seed)
        pairs = zip(self.shapes, self.scales, strict=False)
        return tuple(jnp.asarray((scale * rng.normal(size=batch + shape)).astype(dtype)) for shape, scale in pairs)


def with_gain(case):
    """A second argument, for the transforms that need two."""

    def function(x, gain, backend=None):
        return case.function(gain * x, backend=backend)

    def reference(x, gain):
        return case.reference(gain * x)

    return Case(case.name, function, reference, case.shapes * 2)


def straight_through(exact, rounded):
    return exact + jax.lax.stop_gradient(rounded - exact)


def random_mask(*shape, share=0.7):
    return np.random.default_rng(1).random(shape) < share


HUGE = 2**31 - 1
