"""The ways into and out of the chip: ranges, the DAC on operands, noise, and the converter on sums."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from sneppx_jax._core.numerics import straight_through
from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.device import PerTile, Range
from sneppx_jax.photonic.settings import Integer, Number
from sneppx_kernels.photonic import xla
from sneppx_kernels.random_numbers import rules as random_numbers
from sneppx_kernels.runtime.dispatch import BackendName

NO_RANGE = 2.0**-100
"""An operand below this counts as all zeros, since dividing by its range could overflow."""


def rounded(x: Array) -> Array:
    """The nearest bfloat16, as a float32 whose gradient is not rounded."""
    x = x.astype(jnp.float32)
    return straight_through(xla.nearest_bfloat16(lax.stop_gradient(x)), x)


def largest_code(bits: Integer) -> Array:
    """The largest code of a converter; the smallest is its negative."""
    codes_per_sign = jnp.left_shift(1, jnp.int32(bits) - 1)
    return (codes_per_sign - 1).astype(jnp.float32)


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
    """`x / unit`, with a derivative that does not square a tiny or huge `unit`."""
    fixed_unit = lax.stop_gradient(unit)
    one = straight_through(jnp.ones_like(unit), -unit / fixed_unit)  # With the derivative of `fixed_unit / unit`.
    return x / fixed_unit * one


def clipped(x: Array, limit: Number | None) -> Array:
    if limit is None:
        return x
    return jnp.where(jnp.abs(x) > limit, jnp.sign(x) * limit, x)


def one_range(fixed_range: Range) -> Number | None:
    """The fixed range of something that is not cut into tiles."""
    if isinstance(fixed_range, PerTile):
        raise ValueError("PerTile ranges are for matrix products; give this call a device with one range")
    return fixed_range


class Encoded(NamedTuple):
    """An operand as the chip gets it. It stands for `codes * unit`."""

    codes: Array
    unit: Array  # The value of the code 1.
    range: Array  # The largest magnitude that the operand can have.

    @property
    def full_scale(self) -> Array:
        """The range as a code, or 0 for an operand that is all zeros."""
        return divided(self.range, self.unit)


def encode(x: Array, axis: int, fixed_range: Range, chip: Chip) -> Encoded:
    """Clip an operand and pass it through the DAC. Without a fixed range, it has one for each vector along `axis`.

    The range has a gradient, so that training sees that noise and rounding errors grow with it.
    """
    limit = one_range(fixed_range)
    values = clipped(rounded(x), limit)
    if limit is None:
        x_range = largest_magnitude(x, axis)
        unrounded = x.astype(jnp.float32)  # The derivative needs no rounded copy of `x`.
    else:
        x_range = jnp.full((1,) * x.ndim, limit, jnp.float32)
        unrounded = values
    if not chip.has_converters:
        return Encoded(values, jnp.ones_like(x_range), x_range)

    unit = nonzero(x_range)
    if chip.dac_bits is None:
        codes = values / unit
    else:
        unit = unit / largest_code(chip.dac_bits)
        codes = jnp.rint(values / unit)
    codes = straight_through(lax.stop_gradient(codes), divided(unrounded, unit))
    return Encoded(codes, unit, x_range)


def nonzero(x_range: Array) -> Array:
    """A range that it is safe to divide by."""
    return jnp.where(x_range > NO_RANGE, x_range, 1)


def with_noise(
    y: Array, x_range: Array, w_range: Array, terms: Integer, chip: Chip, backend: BackendName | None
) -> Array:
    """Add the errors of `terms` products. A sum of independent Gaussian errors is one Gaussian error."""
    if chip.key is None or chip.noise_std is None:
        return y
    errors = random_numbers.normal(chip.key, y.shape, backend=backend) * x_range * w_range
    noisy = y + chip.noise_std * terms**0.5 * errors
    return jnp.where(chip.noise_std == 0, y, noisy)


def convert_sums(sums: Array, largest_sum: int, chip: Chip) -> Array:
    """Clip and round sums that are given as multiples of the product of the operands' ranges."""
    fixed_range = one_range(chip.output_range)
    limit = jnp.float32(max(largest_sum, 1) if fixed_range is None else fixed_range)
    sums = clipped(sums, limit)
    if chip.output_bits is None:
        return sums
    step = limit / largest_code(chip.output_bits)
    steps = sums / step
    return straight_through(jnp.rint(lax.stop_gradient(steps)), steps) * step
