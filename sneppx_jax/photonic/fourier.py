"""The discrete Fourier transform on the chip.

The vendor runs it on units that do not multiply, so it is not a matrix product here: the factors are exact, and
nothing is stored in cells or cut into tiles. Each part of a result counts as a sum of `2 * size` products.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sneppx_jax._core.eager import one_call
from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.converters import convert_sums, encode, with_noise
from sneppx_kernels.photonic.converters import divided, nonzero, rounded
from sneppx_kernels.runtime.dispatch import BackendName


@one_call("backend")
def transform(x: Float[Array, "batch size 2"], chip: Chip, backend: BackendName | None) -> Float[Array, "batch size 2"]:
    """The forward transform, not normalised. Each signal has one range, for both parts."""
    batch, size, _ = x.shape
    if x.size == 0:
        return x
    terms = 2 * size
    signals = encode(x.reshape(batch, terms), 1, chip.input_range, chip)
    parts = signals.codes.reshape(x.shape)
    spectrum = jnp.fft.fft(lax.complex(parts[..., 0], parts[..., 1]))
    y = jnp.stack([spectrum.real, spectrum.imag], -1).reshape(batch, terms) * signals.unit
    if chip.gain is not None:
        y *= chip.gain
    y = with_noise(y, signals.range, jnp.float32(1), terms, chip, backend)
    if chip.converts_sums:
        x_range = nonzero(signals.range)
        y = convert_sums(divided(y, x_range), terms, chip) * x_range
    return rounded(y).astype(x.dtype).reshape(x.shape)
