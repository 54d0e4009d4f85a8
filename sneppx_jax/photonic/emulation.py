"""What a device does to a product: ranges, converters, gain and noise around the rounding kernels."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import straight_through, subkey
from sneppx_jax.photonic.device import IDEAL, Device, Integer, Number, Tcos, unit_gain
from sneppx_kernels.photonic import rules, xla
from sneppx_kernels.random_numbers import rules as random_numbers
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.runtime.kernel import Kernel

_NEEDS_KEY = "a device with noise_std above 0 needs a key: pass key=jax.random.key(seed)"

_NO_RANGE = 2.0**-100
"""An operand below this counts as all zeros, since dividing by its range could overflow."""


def rounded(x: Array) -> Array:
    """The nearest bfloat16, as a float32 whose gradient is not rounded."""
    x = x.astype(jnp.float32)
    return straight_through(xla.nearest_bfloat16(lax.stop_gradient(x)), x)


class Chip(NamedTuple):
    """A checked device with its key. An effect that is known to be absent is None, and is left out of the program."""

    dac_bits: Integer | None
    adc_bits: Integer | None
    input_range: Number | None
    weight_range: Number | None
    gain: Array | None
    noise_std: Number | None
    key: Array | None

    @property
    def is_ideal(self) -> bool:
        return all(effect is None for effect in self)

    @property
    def has_converters(self) -> bool:
        return self.dac_bits is not None or self.adc_bits is not None

    @property
    def depends_on_ranges(self) -> bool:
        """Whether the errors grow with the ranges of the operands."""
        return self.has_converters or self.key is not None

    def fold_in(self, number: int | Array) -> "Chip":
        """The same chip with independent noise."""
        return self._replace(key=subkey(self.key, number))

    def with_ranges_swapped(self) -> "Chip":
        """The same chip for a product whose weights are on the left."""
        return self._replace(input_range=self.weight_range, weight_range=self.input_range)


def prepare(device: Device, key: Array | None) -> Chip:
    """Check one device and its key."""
    if not isinstance(device, Device):
        raise TypeError(f"device must be a Device, got {device!r}; for a unit's number, pass Device(npu_id=...)")
    if np.ndim(device.npu_id):
        raise ValueError(f"device is a batch of shape {np.shape(device.npu_id)}; map over it with jax.vmap")
    noise_std = _none_if_zero(device.noise_std)
    gain_std = _none_if_zero(device.gain_std)
    if key is None and noise_std is not None:
        if not isinstance(noise_std, jax.core.Tracer):
            raise ValueError(_NEEDS_KEY)
        # The gain depends on the check, so that XLA cannot remove it.
        gain_std = device.gain_std + _zero_or_raise(noise_std)
        noise_std = None
    with jax.ensure_compile_time_eval():
        gain = None if gain_std is None else unit_gain(jnp.uint32(device.npu_id), gain_std)
    return Chip(
        dac_bits=device.dac_bits,
        adc_bits=device.adc_bits,
        input_range=device.input_range,
        weight_range=device.weight_range,
        gain=gain,
        noise_std=noise_std,
        key=None if noise_std is None else key,
    )


def _none_if_zero(level: Number) -> Number | None:
    is_zero = not isinstance(level, jax.core.Tracer) and level == 0
    return None if is_zero else level


def _zero_or_raise(noise_std: Array) -> Array:
    """Check at run time that a traced noise level is zero. Python is called only if it is not."""
    level = lax.stop_gradient(jnp.float32(noise_std))
    refuse = functools.partial(jax.pure_callback, _refuse_noise, level, vmap_method="expand_dims")
    return lax.cond(level == 0, lambda level: level, refuse, level)


def _refuse_noise(noise_std: np.ndarray) -> np.ndarray:
    if np.any(noise_std):
        raise ValueError(_NEEDS_KEY)
    return noise_std


def _largest_code(bits: Integer) -> Array:
    """The largest code of a converter; the smallest is its negative."""
    codes_per_sign = jnp.left_shift(1, jnp.int32(bits) - 1)
    return (codes_per_sign - 1).astype(jnp.float32)


def _largest_magnitude(x: Array, axis: int) -> Array:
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


def _divided(x: Array, unit: Array) -> Array:
    """`x / unit`, with a derivative that does not square a tiny or huge `unit`."""
    fixed_unit = lax.stop_gradient(unit)
    one = straight_through(jnp.ones_like(unit), -unit / fixed_unit)  # With the derivative of `fixed_unit / unit`.
    return x / fixed_unit * one


def _clipped(x: Array, limit: Number | None) -> Array:
    if limit is None:
        return x
    return jnp.where(jnp.abs(x) > limit, jnp.sign(x) * limit, x)


class _Encoded(NamedTuple):
    """An operand as the chip gets it. It stands for `codes * unit`."""

    codes: Array
    unit: Array  # The value of the code 1.
    range: Array  # The largest magnitude that the operand can have.


def _encode(x: Array, axis: int, fixed_range: Number | None, chip: Chip) -> _Encoded:
    """Clip an operand and pass it through the DAC. Without a fixed range, it has one for each vector along `axis`.

    The range has a gradient, so that training sees that noise and rounding errors grow with it.
    """
    clipped = _clipped(rounded(x), fixed_range)
    if fixed_range is None:
        x_range = _largest_magnitude(x, axis)
        unrounded = x.astype(jnp.float32)  # The derivative needs no rounded copy of `x`.
    else:
        x_range = jnp.full((1,) * x.ndim, fixed_range, jnp.float32)
        unrounded = clipped
    if not chip.has_converters:
        return _Encoded(clipped, jnp.ones_like(x_range), x_range)

    unit = jnp.where(x_range > _NO_RANGE, x_range, 1)
    if chip.dac_bits is None:
        codes = clipped / unit
    else:
        unit = unit / _largest_code(chip.dac_bits)
        codes = jnp.rint(clipped / unit)
    codes = straight_through(lax.stop_gradient(codes), _divided(unrounded, unit))
    return _Encoded(codes, unit, x_range)


def _in_adc_steps(x: _Encoded, dac_bits: Integer | None, adc_bits: Integer) -> _Encoded:
    """Scale the first operand so that the ADC's steps are the whole numbers, to which the kernel rounds a product."""
    largest_product = 1 if dac_bits is None else _largest_code(dac_bits) ** 2
    steps_per_code = _largest_code(adc_bits) / largest_product
    return _Encoded(x.codes * steps_per_code, x.unit / steps_per_code, x.range)


def _with_noise(y: Array, x_range: Array, w_range: Array, terms: int, chip: Chip, backend: BackendName | None) -> Array:
    """Add the errors of `terms` products. A sum of independent Gaussian errors is one Gaussian error."""
    if chip.key is None or chip.noise_std is None:
        return y
    errors = random_numbers.normal(chip.key, y.shape, backend=backend) * x_range * w_range
    noisy = y + chip.noise_std * math.sqrt(terms) * errors
    return jnp.where(chip.noise_std == 0, y, noisy)


def _emulate(kernel: Kernel, x: Array, w: Array, chip: Chip, backend: BackendName | None, **params: bool) -> Array:
    """Run `rules.linear` or `rules.multiply` on the chip. The result has bfloat16 values in the dtype of `x`."""
    if chip.is_ideal and x.dtype == w.dtype == jnp.bfloat16:
        (y,) = kernel(x, w, integer=False, backend=backend, **params)
        return y

    is_matrix_product = kernel is rules.linear
    terms = x.shape[1] if is_matrix_product else 1
    per_column = (1, -1) if is_matrix_product else (1,)
    w_inner_axis = 1 if params.get("transposed") else 0

    features = _encode(x, -1, chip.input_range, chip)
    weights = _encode(w, w_inner_axis, chip.weight_range, chip)
    if chip.adc_bits is not None:
        features = _in_adc_steps(features, chip.dac_bits, chip.adc_bits)
    (y,) = kernel(features.codes, weights.codes, integer=chip.adc_bits is not None, backend=backend, **params)
    y = y * features.unit * weights.unit.reshape(per_column)
    if chip.gain is not None:
        y *= chip.gain
    y = _with_noise(y, features.range, weights.range.reshape(per_column), terms, chip, backend)
    return rounded(y).astype(x.dtype)


@one_call()
def attend(
    weights: Float[Array, "rows tokens"], values: Float[Array, "tokens width"], chip: Chip
) -> Float[Array, "rows width"]:
    """`weights @ values`, in which a token with a weight of 0 has no effect, not even through a range.

    Each token's values are scaled to the range 1, and its attention weights by the inverse.
    """
    tokens = len(values)
    chex.assert_shape(weights, (None, tokens))
    token_ranges = _largest_magnitude(values, 1)
    clipped_weights = _clipped(rounded(weights), chip.input_range)
    scaled_weights = clipped_weights * token_ranges.T

    if not chip.has_converters:  # Only the noise depends on the scaling.
        y = linear(weights, values, chip._replace(key=None), None, transposed=False).astype(jnp.float32)
        y = _with_noise(y, _largest_magnitude(scaled_weights, 1), jnp.float32(1), tokens, chip, None)
        return rounded(y).astype(weights.dtype)

    is_zero = token_ranges < _NO_RANGE
    scaled_values = _divided(rounded(values), jnp.where(is_zero, 1, token_ranges))
    y = linear(scaled_weights, scaled_values, chip._replace(input_range=None, weight_range=1.0), None, transposed=False)

    # A token whose values are all zero has its weights scaled to zero, so its gradient has to go around the chip.
    zero_values = jnp.where(is_zero, values.astype(jnp.float32), 0)
    y = straight_through(y, y + lax.stop_gradient(clipped_weights) @ zero_values)
    return y.astype(weights.dtype)


@one_call("backend", "transposed")
def linear(x: Array, w: Array, chip: Chip, backend: BackendName | None, transposed: bool = True) -> Array:
    """`x @ w.T`, or `x @ w`, for matrices."""
    chex.assert_rank([x, w], 2)
    return _emulate(rules.linear, x, w, chip, backend, transposed=transposed)


@one_call("backend")
def multiply(u: Array, v: Array, chip: Chip, backend: BackendName | None) -> Array:
    """`u * v` for vectors."""
    chex.assert_equal_shape([u, v])
    return _emulate(rules.multiply, u, v, chip, backend)


@one_call("backend")
def periodic(u: Array, v: Array, tcos: Tcos | None, chip: Chip, backend: BackendName | None) -> Array:
    """`tcos(u) * v` for vectors. The range of a response is 1, whatever the phases."""
    phases = rounded(u)
    response = jnp.cos(phases) if tcos is None else tcos(phases)
    if not chip.is_ideal:
        chip = chip._replace(input_range=1.0)
    return multiply(rounded(response).astype(u.dtype), v, chip, backend)


def matmul(
    x: Float[Array, "*batch inner"],
    weights: Float[Array, "columns inner"],
    *,
    device: Device = IDEAL,
    key: Array | None = None,
    backend: BackendName | None = None,
) -> Float[Array, "*batch columns"]:
    """`x @ weights.T` on the chip, for any floating dtypes: `linear_fprop` of both rounded to bfloat16.

    The result has the dtype of `x`, and gradients are not rounded to bfloat16.
    """
    *batch, inner = check_array("x", x, "*batch inner")
    columns, _ = check_array("weights", weights, "columns inner", inner=inner)
    rows = x.reshape(math.prod(batch), inner)
    y = linear(rows, weights, prepare(device, key), backend)
    return y.reshape(*batch, columns)
