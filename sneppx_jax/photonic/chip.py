"""A device as the emulation takes it: checked, with its key, and without the effects that are absent."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from sneppx_jax._core.numerics import subkey
from sneppx_jax.photonic.cells import Cells, compensation, unit_key
from sneppx_jax.photonic.device import Device, Range, unit_gain
from sneppx_jax.photonic.settings import Integer, Number, none_if_zero

_NEEDS_KEY = "a device with noise_std above 0 needs a key: pass key=jax.random.key(seed)"


@jax.tree_util.register_static
class TileSize(int):
    """An integer that `jit` does not trace."""


class Chip(NamedTuple):
    """A checked device with its key. An effect that is known to be absent is None, and is left out of the program.

    The `input_` fields are for the operand that a product gets first, and the `weight_` fields for the other.
    """

    dac_bits: Integer | None = None
    adc_bits: Integer | None = None
    input_range: Range = None
    weight_range: Range = None
    gain: Array | None = None
    noise_std: Number | None = None
    key: Array | None = None
    tile_size: TileSize | None = None
    output_bits: Integer | None = None
    output_range: Range = None
    input_cells: Cells | None = None
    weight_cells: Cells | None = None
    compensation: Array | None = None

    @property
    def is_ideal(self) -> bool:
        return all(effect is None for effect in self)

    @property
    def converts_sums(self) -> bool:
        return self.output_bits is not None or self.output_range is not None

    @property
    def converts_only_sums(self) -> bool:
        """Whether products are exact, and the converter on their sum is all that rounds them."""
        return self.output_bits is not None and self.adc_bits is None

    @property
    def has_converters(self) -> bool:
        return self.dac_bits is not None or self.adc_bits is not None or self.converts_sums

    @property
    def depends_on_ranges(self) -> bool:
        """Whether the errors grow with the ranges of the operands."""
        has_cells = self.input_cells is not None or self.weight_cells is not None
        return self.has_converters or has_cells or self.key is not None

    def fold_in(self, number: int | Array) -> "Chip":
        """The same chip with independent noise."""
        return self._replace(key=subkey(self.key, number))

    def for_layer(self, number: Integer) -> "Chip":
        """The same chip with other cells, and so with independent weight errors and drift."""
        return self._replace(
            input_cells=self.input_cells and self.input_cells.block(number),
            weight_cells=self.weight_cells and self.weight_cells.block(number),
        )

    def with_ranges_swapped(self) -> "Chip":
        """The same chip with `weight_range` for the first operand. The cells still hold the second."""
        return self._replace(input_range=self.weight_range, weight_range=self.input_range)

    def with_weights_first(self) -> "Chip":
        """The same chip for a product whose weights are on the left."""
        return self.with_ranges_swapped()._replace(input_cells=self.weight_cells, weight_cells=self.input_cells)

    def elementwise(self) -> "Chip":
        """The same chip for products that are not added up, and whose operands are not stored."""
        return Chip(
            self.dac_bits, self.adc_bits, self.input_range, self.weight_range, self.gain, self.noise_std, self.key
        )


def prepare(device: Device, key: Array | None) -> Chip:
    """Check one device and its key."""
    if not isinstance(device, Device):
        raise TypeError(f"device must be a Device, got {device!r}; for a unit's number, pass Device(npu_id=...)")
    if device.shape:
        hint = ", after device.ravel()" if len(device.shape) > 1 else ""
        raise ValueError(f"device is a batch of shape {device.shape}; map over it with jax.vmap{hint}")
    noise_std = none_if_zero(device.noise_std)
    gain_std = none_if_zero(device.gain_std)
    if key is None and noise_std is not None:
        if not isinstance(noise_std, jax.core.Tracer):
            raise ValueError(_NEEDS_KEY)
        # The gain depends on the check, so that XLA cannot remove it.
        gain_std = device.gain_std + _zero_or_raise(noise_std)
        noise_std = None
    return Chip(
        dac_bits=device.dac_bits,
        adc_bits=device.adc_bits,
        input_range=device.input_range,
        weight_range=device.weight_range,
        gain=None if gain_std is None else unit_gain(jnp.uint32(device.npu_id), gain_std),
        noise_std=noise_std,
        key=None if noise_std is None else key,
        tile_size=None if device.tile_size is None else TileSize(device.tile_size),
        output_bits=device.output_bits,
        output_range=device.output_range,
        weight_cells=_cells(device),
        compensation=None if device.drift is None else compensation(device.drift),
    )


def _cells(device: Device) -> Cells | None:
    error_std = none_if_zero(device.weight_noise_std)
    if error_std is None and device.drift is None:
        return None
    return Cells(unit_key(device.npu_id), error_std, device.drift).block(device.layer)


def _zero_or_raise(noise_std: Array) -> Array:
    """Check at run time that a traced noise level is zero. Python is called only if it is not."""
    level = lax.stop_gradient(jnp.float32(noise_std))
    refuse = functools.partial(jax.pure_callback, _refuse_noise, level, vmap_method="expand_dims")
    return lax.cond(level == 0, lambda level: level, refuse, level)


def _refuse_noise(noise_std: np.ndarray) -> np.ndarray:
    if np.any(noise_std):
        raise ValueError(_NEEDS_KEY)
    return noise_std
