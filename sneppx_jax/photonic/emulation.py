"""What a device does to a product: ranges, converters, gain and noise around the rounding kernels."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sneppx_jax._checks import check_array
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import straight_through, subkey
from sneppx_jax.photonic.device import IDEAL, Device, Tcos, unit_gain
from sneppx_kernels.draws import rules as draws
from sneppx_kernels.photonic import rules, xla
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.runtime.kernel import Kernel

_NEEDS_KEY = "a device with noise_std above 0 needs a key: pass key=jax.random.key(seed)"

_NO_RANGE = 2.0**-100
"""An operand below this counts as all zeros, since dividing by its range could overflow."""


def rounded(x: Array) -> Array:
    """The nearest bfloat16, as a float32 whose gradient is not rounded."""
    x = x.astype(jnp.float32)
    return straight_through(xla.nearest_bfloat16(lax.stop_gradient(x)), x)


def _is_zero(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and bool(x == 0)


def _refuse_noise(noise_std: np.ndarray) -> np.ndarray:
    if np.any(noise_std):
        raise ValueError(_NEEDS_KEY)
    return noise_std


class Chip(NamedTuple):
    """A checked device with its key. An effect that is known to be absent is None, and costs nothing under `jit`."""

    dac_bits: Any
    adc_bits: Any
    input_range: Any
    weight_range: Any
    gain: Array | None
    noise_std: Any
    key: Array | None

    def fold_in(self, number: Any) -> "Chip":
        """The same chip with independent noise."""
        return self._replace(key=subkey(self.key, number))

    def with_ranges_swapped(self) -> "Chip":
        """The same chip for a product whose weights are on the left."""
        return self._replace(input_range=self.weight_range, weight_range=self.input_range)


def prepare(device: Device, key: Array | None) -> Chip:
    if not isinstance(device, Device):
        raise TypeError(f"device must be a Device, got {device!r}; for a unit's number, pass Device(npu_id=...)")
    if shape := np.shape(device.npu_id):
        raise ValueError(f"device is a batch of shape {shape}; map over it with jax.vmap")
    noise_std, gain_std = (None if _is_zero(x) else x for x in (device.noise_std, device.gain_std))
    if key is None and noise_std is not None:
        if not isinstance(noise_std, jax.core.Tracer):
            raise ValueError(_NEEDS_KEY)
        # The level is known only at run time. Python is called only if it is not zero, and then raises.
        level = lax.stop_gradient(jnp.float32(device.noise_std))
        refuse = functools.partial(jax.pure_callback, _refuse_noise, level, vmap_method="expand_dims")
        zero = lax.cond(level == 0, lambda level: level, refuse, level)
        noise_std, gain_std = None, device.gain_std + zero
    with jax.ensure_compile_time_eval():
        gain = None if gain_std is None else unit_gain(jnp.uint32(device.npu_id), gain_std)
    return Chip(
        device.dac_bits,
        device.adc_bits,
        device.input_range,
        device.weight_range,
        gain=gain,
        noise_std=noise_std,
        key=None if noise_std is None else key,
    )


def _levels(bits: Any) -> Array:
    """The largest code of a converter; the smallest is its negative."""
    return (jnp.left_shift(1, jnp.int32(bits) - 1) - 1).astype(jnp.float32)


def _largest(x: Array, axis: int) -> Array:
    """The largest magnitude of `rounded(x)`. Rounding last saves XLA a pass over `x`."""
    x = x.astype(jnp.float32)
    magnitudes = jnp.abs(lax.stop_gradient(x))
    largest = magnitudes.max(axis, keepdims=True, initial=0)
    # The derivative of JAX's own maximum is NaN if XLA computes `x` again with other roundings, and nothing equals it.
    is_largest = magnitudes == largest
    ties = jnp.maximum(is_largest.astype(jnp.float32).sum(axis, keepdims=True), 1)
    signs = jnp.where(is_largest, jnp.sign(lax.stop_gradient(x)), 0)
    return straight_through(xla.nearest_bfloat16(largest), (signs * x).sum(axis, keepdims=True) / ties)


def _divided(x: Array, unit: Array) -> Array:
    """`x / unit`, with a derivative that does not square a tiny or huge `unit`."""
    fixed = lax.stop_gradient(unit)
    return x / fixed * straight_through(jnp.ones_like(unit), -unit / fixed)


def _clipped(x: Array, limit: Any) -> Array:
    return x if limit is None else jnp.where(jnp.abs(x) > limit, jnp.sign(x) * limit, x)


def _encode(x: Array, axis: int, limit: Any, bits: Any, normalize: bool) -> tuple[Array, Array, Array]:
    """An operand as the chip gets it: its codes, the value of one code, and its range, both shared along `axis`.

    The range has a gradient, so that training sees that noise and rounding errors grow with it.
    """
    given = _clipped(rounded(x), limit)
    span = _largest(x, axis) if limit is None else jnp.full((1,) * x.ndim, limit, jnp.float32)
    if bits is None and not normalize:
        return given, jnp.ones_like(span), span
    unit = jnp.where(span > _NO_RANGE, span, 1) / (1 if bits is None else _levels(bits))
    codes = given / unit if bits is None else jnp.rint(given / unit)
    unrounded = x.astype(jnp.float32) if limit is None else given  # Its derivative needs no rounded copy of `x`.
    return straight_through(lax.stop_gradient(codes), _divided(unrounded, unit)), unit, span


def _with_noise(y: Array, x_span: Array, w_span: Array, terms: int, chip: Chip, backend: BackendName | None) -> Array:
    """The sum of independent Gaussian errors, one for each product, is one Gaussian error."""
    if chip.key is None:
        return y
    errors = draws.normal(chip.key, y.shape, backend=backend) * x_span * w_span
    return jnp.where(chip.noise_std == 0, y, y + chip.noise_std * math.sqrt(terms) * errors)


def _emulate(kernel: Kernel, x: Array, w: Array, chip: Chip, **params: Any) -> Array:
    """Run a kernel on the chip. The result has bfloat16 values in the dtype of `x`."""
    if x.dtype == w.dtype == jnp.bfloat16 and not jax.tree.leaves(chip):
        return kernel(x, w, integer=False, **params)[0]
    digitized = chip.adc_bits is not None
    terms, across = (x.shape[1], (1, -1)) if kernel is rules.linear else (1, (1,))
    u, x_unit, x_span = _encode(x, -1, chip.input_range, chip.dac_bits, digitized)
    v, w_unit, w_span = _encode(w, int(params.get("transposed", 0)), chip.weight_range, chip.dac_bits, digitized)
    if digitized:
        largest_product = 1 if chip.dac_bits is None else _levels(chip.dac_bits) ** 2
        steps = _levels(chip.adc_bits) / largest_product
        u, x_unit = u * steps, x_unit / steps
    y = kernel(u, v, integer=digitized, **params)[0] * x_unit * w_unit.reshape(across)
    if chip.gain is not None:
        y *= chip.gain
    y = _with_noise(y, x_span, w_span.reshape(across), terms, chip, params["backend"])
    return rounded(y).astype(x.dtype)


@one_call()
def mix(
    shares: Float[Array, "rows tokens"], values: Float[Array, "tokens width"], chip: Chip
) -> Float[Array, "rows width"]:
    """`shares @ values`, in which a token with a share of 0 has no effect, not even through a range.

    Each token's values are scaled to the range 1, and its shares by the inverse.
    """
    sizes = _largest(values, 1)
    sizes = jnp.where(sizes < _NO_RANGE, 1, sizes)
    scaled_shares = _clipped(rounded(shares), chip.input_range) * sizes.T
    if chip.dac_bits is None and chip.adc_bits is None:  # Only the noise depends on the scaling.
        y = linear(shares, values, chip._replace(key=None), None, transposed=False).astype(jnp.float32)
        y = rounded(_with_noise(y, _largest(scaled_shares, 1), jnp.float32(1), len(values), chip, None))
    else:
        chip = chip._replace(input_range=None, weight_range=1.0)
        y = linear(scaled_shares, _divided(rounded(values), sizes), chip, None, transposed=False)
    return y.astype(shares.dtype)


@one_call("backend", "transposed")
def linear(x: Array, w: Array, chip: Chip, backend: BackendName | None, transposed: bool = True) -> Array:
    """`x @ w.T`, or `x @ w`, for matrices."""
    return _emulate(rules.linear, x, w, chip, transposed=transposed, backend=backend)


@one_call("backend")
def multiply(u: Array, v: Array, chip: Chip, backend: BackendName | None) -> Array:
    """`u * v` for vectors."""
    return _emulate(rules.multiply, u, v, chip, backend=backend)


@one_call("backend")
def periodic(u: Array, v: Array, tcos: Tcos | None, chip: Chip, backend: BackendName | None) -> Array:
    """`tcos(u) * v` for vectors. The range of a response is 1, whatever the phases."""
    response = rounded((jnp.cos if tcos is None else tcos)(rounded(u))).astype(u.dtype)
    return multiply(response, v, chip._replace(input_range=1.0) if jax.tree.leaves(chip) else chip, backend)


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
    return linear(x.reshape(math.prod(batch), inner), weights, prepare(device, key), backend).reshape(*batch, columns)
