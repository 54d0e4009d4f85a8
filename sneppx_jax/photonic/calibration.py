"""Choose each layer's fixed ranges from the values that it meets.

The function runs digitally. Each product sends the host a histogram of what one of its converters would get.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from sneppx_jax.photonic import emulation
from sneppx_jax.photonic.assignment import Ranges
from sneppx_jax.photonic.batches import compiled_for_each
from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.converters import largest_code
from sneppx_jax.photonic.device import Device
from sneppx_jax.photonic.placements import Placement
from sneppx_jax.photonic.replacements import ProductCall
from sneppx_jax.photonic.survey import Survey
from sneppx_jax.rewrite.programs import Program
from sneppx_kernels.photonic.converters import NO_RANGE
from sneppx_kernels.photonic.tiling import in_tiles

FIELDS = "input_range", "output_range"
"""What can be calibrated, in this order: a tile's sums are measured in units of the range of its inputs."""

_DROPPED_BITS = 19
"""A magnitude's bin is its float32 without these last bits, which leaves 16 bins to an octave."""

_BINS = 0x7F800000 >> _DROPPED_BITS
"""Those of finite numbers. One more counts infinities and NaN."""

_EDGES = (np.arange(_BINS + 1, dtype=np.uint32) << _DROPPED_BITS).view(np.float32).astype(float)
_EDGES[-1] = np.finfo(np.float32).max


class _Layer(NamedTuple):
    stack: str
    number: int


Histograms = dict[_Layer, Int[np.ndarray, "tiles bins"]]


def calibrate(
    surveys: Sequence[Survey], given: Ranges, fields: Collection[str] | None, quantile: float | None, per_tile: bool
) -> Ranges:
    """The given ranges, with new ones for these fields."""
    devices = {stack: own for survey in surveys for stack, own in survey.devices.items()}
    wanted = {field: _stacks_to_calibrate(surveys, given, field, fields) for field in FIELDS}
    if not any(wanted.values()):
        raise ValueError(
            "no layer on the chip has a range to calibrate: give the device output_bits, "
            'or pass fields="input_range" to replace the range of each row by a fixed one'
        )
    ranges = {stack: dict(own) for stack, own in given.items()}
    for field, stacks in wanted.items():
        histograms = _observe(surveys, stacks, ranges, field, per_tile) if stacks else {}
        for stack, values in _choose(histograms, devices, field, quantile).items():
            ranges.setdefault(stack, {})[field] = values
    return ranges


def _stacks_to_calibrate(
    surveys: Sequence[Survey], given: Ranges, field: str, fields: Collection[str] | None
) -> set[str]:
    def has_use(placement: Placement, device: Device) -> bool:
        if field == "output_range":
            return device.output_bits is not None or device.output_range is not None
        is_fixed = device.input_range is not None or field in given.get(placement.layer, ())
        # Attention scales its operands token by token.
        return placement.attention is None and (is_fixed or fields is not None)

    if fields is not None and field not in fields:
        return set()
    return {
        placement.layer
        for survey in surveys
        for placement in survey.on_chip
        if any(has_use(placement, device) for device in survey.devices[placement.layer] if device is not None)
    }


def _choose(
    histograms: Histograms, devices: Mapping[str, Sequence[Device | None]], field: str, quantile: float | None
) -> dict[str, Float[Array, "layers tiles"]]:
    """The ranges of each stack that met anything but zeros."""
    chosen = {}
    for stack in dict.fromkeys(layer.stack for layer in histograms):
        seen = {layer.number: counts for layer, counts in histograms.items() if layer.stack == stack}
        if any(counts[:, _BINS].any() for counts in seen.values()):
            raise ValueError(f"layer {stack!r} meets infinities or NaN in these batches, so it has no {field}")
        if len({len(counts) for counts in seen.values()}) > 1:  # Its layers are tiled in different ways.
            seen = {number: counts.sum(0, keepdims=True) for number, counts in seen.items()}

        values = np.zeros((len(devices[stack]), max(map(len, seen.values()))))
        for number, counts in seen.items():
            error = _error_of_unit_range(devices[stack][number], field)
            values[number] = [_best_range(tile[:_BINS], error, quantile) for tile in counts]
        if values.any():
            chosen[stack] = jnp.float32(_without_gaps(values))
    return chosen


def _observe(
    surveys: Sequence[Survey], stacks: Collection[str], ranges: Ranges, field: str, per_tile: bool
) -> Histograms:
    received: list[tuple[_Layer, np.ndarray]] = []  # Callbacks may run in several threads, so they only append.

    def receive(stack: str, index: Array, counts: Array) -> None:
        received.append((_Layer(stack, int(index)), np.asarray(counts, np.int64)))

    def observed(call: ProductCall, chip: Chip) -> Array:
        def multiply(x: Array, w: Array, transposed: bool) -> Array:
            values = _converted(call, chip, field, x, w, transposed)
            # The number of tiles along the tokens depends on the input, so those share a range.
            counts = _histogram(values if per_tile and call.placement.has_stored_weights else values.reshape(1, -1))
            jax.debug.callback(functools.partial(receive, call.placement.layer), call.index, counts)
            return jnp.matmul(x, w.mT if transposed else w, preferred_element_type=call.dtype)

        return call.by(multiply, chip)

    def run(survey: Survey, program: Program) -> list[Array]:
        chips = survey.chips(jax.random.key(0))  # No noise is drawn.

        def compute(call: ProductCall) -> Array:
            stack = call.placement.layer
            if stack not in stacks or not call.lhs.size or not call.rhs.size:
                return call.digital()
            return call.with_own_chip(functools.partial(observed, call), chips[stack], ranges)

        return survey.run(program, compute, jax.random.key(0))

    histograms: Histograms = {}
    for _, run_batch in compiled_for_each(surveys, run):
        jax.block_until_ready(run_batch())
        jax.effects_barrier()
        for layer, counts in received:
            histograms[layer] = _added(histograms.get(layer, np.zeros_like(counts)), counts)
        received.clear()
    return histograms


def _converted(
    call: ProductCall, chip: Chip, field: str, x: Array, w: Array, transposed: bool
) -> Float[Array, "tiles ..."]:
    """What the range `field` applies to, in a batch of products."""
    if field == "input_range":
        return in_tiles(x, -1, chip.tile_size)

    def sums(x: Array, w: Array) -> Array:
        if call.scales_tokens(chip):
            scaled = emulation.scaled_by_token(x, w.T if transposed else w, chip)
            return emulation.tile_sums(scaled.weights, scaled.values, scaled.chip, transposed=False)
        return emulation.tile_sums(x, w, chip, transposed)

    return jax.vmap(sums, out_axes=1)(x, w)


def _histogram(values: Float[Array, "tiles ..."]) -> Int[Array, "tiles bins"]:
    magnitudes = jnp.abs(values.astype(jnp.float32)).reshape(len(values), -1)
    bins = jnp.minimum(lax.bitcast_convert_type(magnitudes, jnp.int32) >> _DROPPED_BITS, _BINS)
    return lax.map(functools.partial(jnp.bincount, length=_BINS + 1), bins)


def _added(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Weights that are used both ways round have two numbers of tiles, which then share a range."""
    if len(first) == len(second):
        return first + second
    return first.sum(0, keepdims=True) + second.sum(0, keepdims=True)


def _error_of_unit_range(device: Device | None, field: str) -> float:
    """The mean squared error that the device adds to a value, if the range is 1. It grows with the range's square."""
    assert device is not None
    is_input = field == "input_range"
    converters = (device.dac_bits, device.adc_bits) if is_input else (device.output_bits,)
    rounding = sum(1 / (12 * float(largest_code(bits)) ** 2) for bits in converters if bits is not None)
    return rounding + (float(device.noise_std) ** 2 if is_input else 0)


def _best_range(counts: Int[np.ndarray, " bins"], error: float, quantile: float | None) -> float:
    """The upper edge of a bin, or 0 if all values are. Zeros are left out, since every range keeps them exact."""
    (bins,) = np.nonzero(counts * (_EDGES[:-1] > NO_RANGE))
    if not len(bins):
        return 0.0
    shares = counts[bins] / counts[bins].sum()
    candidates = _EDGES[bins + 1]
    if quantile is not None:
        shares_kept = np.cumsum(counts[bins]) / counts[bins].sum()
        return candidates[np.searchsorted(shares_kept, quantile)]
    magnitudes = (_EDGES[bins] + candidates) / 2
    clipping = np.maximum(magnitudes[None] - candidates[:, None], 0) ** 2 @ shares
    return candidates[np.argmin(clipping + error * candidates**2)]


def _without_gaps(ranges: Float[np.ndarray, "layers tiles"]) -> Float[np.ndarray, "layers tiles"]:
    """A tile that met only zeros gets its layer's largest range, and such a layer its stack's."""
    ranges = np.where(ranges > 0, ranges, ranges.max(1, keepdims=True))
    return np.where(ranges > 0, ranges, ranges.max())
