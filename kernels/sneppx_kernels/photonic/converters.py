"""The DAC on operands and the ADC on sums, in plain JAX.

Derivatives pass straight through rounding and stop at clipping. Ranges have them too, so that training sees that
noise and rounding errors grow with a range.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from sneppx_kernels.photonic import xla
from sneppx_kernels.runtime.rounding import straight_through

NO_RANGE = 2.0**-100
"""An operand below this counts as all zeros, since dividing by its range could overflow."""


def rounded(x: Array) -> Array:
    """The nearest bfloat16, as a float32 whose gradient is not rounded."""
    x = x.astype(jnp.float32)
    return straight_through(xla.nearest_bfloat16(lax.stop_gradient(x)), x)


def largest_magnitude(x: Array, axis: int) -> Array:
    """The largest magnitude of `rounded(x)`. Rounding last saves XLA a pass over `x`."""
    x = x.astype(jnp.float32)
    magnitudes = jnp.abs(lax.stop_gradient(x))
    largest = magnitudes.max(axis, keepdims=True, initial=0)

    # The derivative of JAX's own maximum is NaN if XLA computes `x` again with other roundings, and nothing equals it.
    is_largest = magnitudes == largest
    ties = jnp.maximum(is_largest.astype(jnp.float32).sum(axis, keepdims=True), 1)
    signs = jnp.where(is_largest, jnp.sign(lax.stop_gradient(x)), 0)
    mean_of_largest = (signs * x).sum(axis, keepdims=True) / ties
    return straight_through(xla.nearest_bfloat16(largest), mean_of_largest)


def divided(x: Array, unit: Array) -> Array:
    """`x / unit` for a positive `unit`, with a derivative that does not square a tiny or huge one."""
    fixed_unit = lax.stop_gradient(unit)
    # `vmap` must map a value whenever it maps its surrogate, so this 1 cannot be a constant.
    one = jnp.sign(fixed_unit)
    return x / fixed_unit * straight_through(one, -unit / fixed_unit)  # The derivative of `fixed_unit / unit`.


def clipped(x: Array, limit: ArrayLike | None) -> Array:
    if limit is None:
        return x
    return jnp.where(jnp.abs(x) > limit, jnp.sign(x) * limit, x)


def nonzero(x_range: Array) -> Array:
    """A range that it is safe to divide by."""
    return jnp.where(x_range > NO_RANGE, x_range, 1)


class Encoded(NamedTuple):
    """An operand as the chip gets it. It stands for `codes * unit`."""

    codes: Array
    unit: Array  # The value of the code 1.
    range: Array  # The largest magnitude that the operand can have.

    @property
    def full_scale(self) -> Array:
        """The range as a code, or 0 for an operand that is all zeros."""
        return divided(self.range, self.unit)


def within_range(x: Array, axis: int, fixed_range: ArrayLike | None) -> Encoded:
    """Round an operand to bfloat16 and clip it. Without a fixed range, it has one for each vector along `axis`."""
    x_range = largest_magnitude(x, axis) if fixed_range is None else jnp.full((1,) * x.ndim, fixed_range, jnp.float32)
    return Encoded(clipped(rounded(x), fixed_range), jnp.ones_like(x_range), x_range)


def through_dac(x: Array, axis: int, fixed_range: ArrayLike | None, largest_code: Array | None) -> Encoded:
    """`within_range`, in whole steps. Without a `largest_code`, the codes are any numbers in [-1, 1]."""
    values, _, x_range = within_range(x, axis, fixed_range)
    unit = nonzero(x_range)
    if largest_code is None:
        codes = values / unit
    else:
        # XLA would rewrite a division by the step, and then break ties otherwise than the CPU kernel.
        codes = jnp.rint(values * (largest_code / unit))
        unit = unit / largest_code
    unrounded = x.astype(jnp.float32) if fixed_range is None else values  # It spares a rounded copy of `x`.
    return Encoded(straight_through(lax.stop_gradient(codes), divided(unrounded, unit)), unit, x_range)


def through_adc(sums: Array, limit: Array, largest_code: Array | None) -> Array:
    """Clip sums, and round them to whole steps."""
    sums = clipped(sums, limit)
    if largest_code is None:
        return sums
    step = limit / largest_code
    steps = sums / step
    # Both subtractions are exact. In a `scan`, JAX 0.10 would give `straight_through` a second derivative of 0.
    return (steps - lax.stop_gradient(steps - jnp.rint(steps))) * step
