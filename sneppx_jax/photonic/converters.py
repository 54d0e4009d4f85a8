"""The ways into and out of the chip: ranges, the DAC on operands, noise, and the converter on sums."""

import jax.numpy as jnp
from jaxtyping import Array

from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.device import PerTile, Range
from sneppx_jax.photonic.settings import Integer, Number
from sneppx_kernels.photonic.converters import Encoded, through_adc, through_dac, within_range
from sneppx_kernels.random_numbers import rules as random_numbers
from sneppx_kernels.runtime.dispatch import BackendName


def largest_code(bits: Integer) -> Array:
    """The largest code of a converter; the smallest is its negative."""
    codes_per_sign = jnp.left_shift(1, jnp.int32(bits) - 1)
    return (codes_per_sign - 1).astype(jnp.float32)


def one_range(fixed_range: Range) -> Number | None:
    """The fixed range of something that is not cut into tiles."""
    if isinstance(fixed_range, PerTile):
        raise ValueError("PerTile ranges are for matrix products; give this call a device with one range")
    return fixed_range


def encode(x: Array, axis: int, fixed_range: Range, chip: Chip) -> Encoded:
    """An operand as this chip gets it. Without a fixed range, it has one for each vector along `axis`."""
    if not chip.has_converters:
        return within_range(x, axis, one_range(fixed_range))
    return through_dac(x, axis, one_range(fixed_range), None if chip.dac_bits is None else largest_code(chip.dac_bits))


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
    return through_adc(sums, limit, None if chip.output_bits is None else largest_code(chip.output_bits))
