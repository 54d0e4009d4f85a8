"""What a device does to a product: tiles, converters, cells, gain and noise around the rounding kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array
from sneppx_jax._core.eager import one_call
from sneppx_jax.photonic.chip import Chip, prepare
from sneppx_jax.photonic.converted_sums import converted_sums
from sneppx_jax.photonic.converters import convert_sums, encode, largest_code, with_noise
from sneppx_jax.photonic.device import IDEAL, Device
from sneppx_jax.photonic.settings import Integer
from sneppx_jax.photonic.tcos import Tcos
from sneppx_jax.photonic.tiles import chip_of_tile, range_of_each_term
from sneppx_kernels.grouped_matmul import rules as dense
from sneppx_kernels.photonic import rules
from sneppx_kernels.photonic.converters import NO_RANGE, Encoded, clipped, divided, largest_magnitude, nonzero, rounded
from sneppx_kernels.photonic.tiling import in_tiles, tile_terms
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.runtime.rounding import straight_through


def _in_adc_steps(x: Encoded, chip: Chip) -> Encoded:
    """Scale the first operand so that the ADC's steps are the whole numbers, to which the kernel rounds a product."""
    if chip.adc_bits is None:
        return x
    largest_product = 1 if chip.dac_bits is None else largest_code(chip.dac_bits) ** 2
    steps_per_code = largest_code(chip.adc_bits) / largest_product
    return Encoded(x.codes * steps_per_code, x.unit / steps_per_code, x.range)


def _with_gain(y: Array, chip: Chip) -> Array:
    return y if chip.gain is None else y * chip.gain


def _tile_operands(x: Array, w: Array, chip: Chip, transposed: bool) -> tuple[Encoded, Encoded]:
    """One tile's operands as they are multiplied. The ranges and units of `w` come as a row, like its results."""
    w_axis = 1 if transposed else 0
    features = encode(x, 1, chip.input_range, chip)
    weights = encode(w, w_axis, chip.weight_range, chip)

    # The zeros that fill up a short tile use no cells. Their errors vanish against the other operand's zeros.
    if chip.input_cells is not None:
        features = features._replace(codes=chip.input_cells.read_back(features.codes, features.full_scale, 1))
    if chip.weight_cells is not None:
        weights = weights._replace(codes=chip.weight_cells.read_back(weights.codes, weights.full_scale, w_axis))
    return _in_adc_steps(features, chip), Encoded(
        weights.codes, weights.unit.reshape(1, -1), weights.range.reshape(1, -1)
    )


def _add_up(features: Encoded, weights: Encoded, chip: Chip, backend: BackendName | None, transposed: bool) -> Array:
    """The sums of the products of the codes."""
    if chip.converts_only_sums:
        return dense.linear(features.codes, weights.codes, transposed=transposed, backend=backend)
    integer = chip.adc_bits is not None
    return rules.linear(features.codes, weights.codes, integer=integer, transposed=transposed, backend=backend)[0]


def _relative(sums: Array, features: Encoded, weights: Encoded) -> Array:
    """Sums of products of codes, as multiples of the product of the ranges."""
    x_code = lax.stop_gradient(features.unit / nonzero(features.range))
    w_code = lax.stop_gradient(weights.unit / nonzero(weights.range))
    return sums * x_code * w_code


def _operands_in_tiles(x: Array, w: Array, chip: Chip, transposed: bool) -> tuple[Encoded, Encoded]:
    """`_tile_operands` of every tile, stacked."""
    x_tiles = in_tiles(x, 1, chip.tile_size)
    w_tiles = in_tiles(w, 1 if transposed else 0, chip.tile_size)

    def of_tile(x: Array, w: Array, number: Array) -> tuple[Encoded, Encoded]:
        return _tile_operands(x, w, chip_of_tile(chip, number, len(x_tiles)), transposed)

    return jax.vmap(of_tile)(x_tiles, w_tiles, jnp.arange(len(x_tiles)))


def _tile(
    features: Encoded, weights: Encoded, terms: Integer, chip: Chip, backend: BackendName | None, transposed: bool
) -> Array:
    """One tile's sums in float32. `terms` leaves out the zeros that fill up a short tile."""
    sums = _add_up(features, weights, chip, backend, transposed)
    if not chip.converts_sums:
        y = _with_gain(sums * features.unit * weights.unit, chip)
        return with_noise(y, features.range, weights.range, terms, chip, backend)

    sums = _with_gain(_relative(sums, features, weights), chip)
    sums = with_noise(sums, features.range > NO_RANGE, weights.range > NO_RANGE, terms, chip, backend)
    return convert_sums(sums, features.codes.shape[1], chip) * nonzero(features.range) * nonzero(weights.range)


def _all_tiles(x: Array, w: Array, chip: Chip, backend: BackendName | None, transposed: bool) -> Array:
    """The tiles' sums, added digitally and in order."""
    terms = tile_terms(x.shape[1], chip.tile_size)
    if len(terms) == 1:
        chip = chip_of_tile(chip, 0, 1)
        return _tile(*_tile_operands(x, w, chip, transposed), x.shape[1], chip, backend, transposed)

    def add(total: Array, tile: tuple[Encoded, Encoded, Array, Array]) -> tuple[Array, None]:
        features, weights, own_terms, number = tile
        own_chip = chip_of_tile(chip, number, len(terms))
        return total + _tile(features, weights, own_terms, own_chip, backend, transposed), None

    features, weights = _operands_in_tiles(x, w, chip, transposed)
    first_weights = weights.codes[0, :, 0] if transposed else weights.codes[0, 0]
    zeros = jnp.zeros_like(jnp.outer(features.codes[0, :, 0], first_weights))  # Sharded as the result is.
    total, _ = lax.scan(add, zeros, (features, weights, jnp.float32(terms), jnp.arange(len(terms))))
    return total


@one_call("transposed")
def tile_sums(x: Array, w: Array, chip: Chip, transposed: bool = True) -> Float[Array, "tiles rows columns"]:
    """What the converter on each tile's sum gets, without the noise, in the units of `output_range`."""

    def of_tile(features: Encoded, weights: Encoded) -> Array:
        return _with_gain(_relative(_add_up(features, weights, chip, None, transposed), features, weights), chip)

    return jax.vmap(of_tile)(*_operands_in_tiles(x, w, chip, transposed))


@one_call("backend", "transposed")
def linear(x: Array, w: Array, chip: Chip, backend: BackendName | None, transposed: bool = True) -> Array:
    """`x @ w.T`, or `x @ w`, for matrices. The result has bfloat16 values in the dtype of `x`."""
    chex.assert_rank([x, w], 2)
    if chip.is_ideal and x.dtype == w.dtype == jnp.bfloat16:
        return rules.linear(x, w, integer=False, transposed=transposed, backend=backend)[0]
    product = converted_sums if chip.converts_only_sums else _all_tiles
    y = product(x, w, chip, backend, transposed)
    if chip.compensation is not None:
        y *= chip.compensation
    return rounded(y).astype(x.dtype)


class ScaledAttention(NamedTuple):
    """The product `weights @ values` as the chip gets it. Each token's values have the range 1."""

    weights: Float[Array, "rows tokens"]
    values: Float[Array, "tokens width"]
    chip: Chip


def scaled_by_token(
    weights: Float[Array, "rows tokens"], values: Float[Array, "tokens width"], chip: Chip
) -> ScaledAttention:
    """Move each token's range from its values to its attention weights."""
    token_ranges = largest_magnitude(values, 1)
    return ScaledAttention(
        _clipped_weights(weights, chip) * token_ranges.T,
        divided(rounded(values), jnp.where(token_ranges < NO_RANGE, 1, token_ranges)),
        chip._replace(input_range=None, weight_range=1.0),
    )


def _clipped_weights(weights: Float[Array, "rows tokens"], chip: Chip) -> Float[Array, "rows tokens"]:
    return clipped(rounded(weights), range_of_each_term(chip.input_range, weights.shape[1], chip.tile_size))


@one_call()
def attend(
    weights: Float[Array, "rows tokens"], values: Float[Array, "tokens width"], chip: Chip
) -> Float[Array, "rows width"]:
    """`weights @ values`, in which a token with a weight of 0 has no effect, not even through a range.

    Each token's values are scaled to the range 1, and its attention weights by the inverse. The cells hold the values.
    """
    tokens = len(values)
    chex.assert_shape(weights, (None, tokens))
    token_ranges = largest_magnitude(values, 1)
    scaled = scaled_by_token(weights, values, chip)

    if not chip.has_converters and chip.tile_size is None and chip.compensation is None:
        # Only the errors depend on the scaling, so a device without any gives the bits of an ordinary product.
        if chip.weight_cells is not None:
            values = chip.weight_cells.block(0).read_back(rounded(values), token_ranges, 0)
        exact_chip = chip._replace(key=None, weight_cells=None)
        y = linear(weights, values, exact_chip, None, transposed=False).astype(jnp.float32)
        y = with_noise(y, largest_magnitude(scaled.weights, 1), jnp.float32(1), tokens, chip, None)
        return rounded(y).astype(weights.dtype)

    y = linear(scaled.weights, scaled.values, scaled.chip, None, transposed=False)

    # A token whose values are all zero has its weights scaled to zero, so its gradient has to go around the chip.
    zero_values = jnp.where(token_ranges < NO_RANGE, values.astype(jnp.float32), 0)
    y = straight_through(y, y + lax.stop_gradient(_clipped_weights(weights, chip)) @ zero_values)
    return y.astype(weights.dtype)


@one_call("backend")
def multiply(u: Array, v: Array, chip: Chip, backend: BackendName | None) -> Array:
    """`u * v` for vectors. The result has bfloat16 values in the dtype of `u`."""
    chex.assert_equal_shape([u, v])
    chip = chip.elementwise()
    if chip.is_ideal and u.dtype == v.dtype == jnp.bfloat16:
        return rules.multiply(u, v, integer=False, backend=backend)[0]
    first = _in_adc_steps(encode(u, 0, chip.input_range, chip), chip)
    second = encode(v, 0, chip.weight_range, chip)
    (y,) = rules.multiply(first.codes, second.codes, integer=chip.adc_bits is not None, backend=backend)
    y = _with_gain(y * first.unit * second.unit, chip)
    y = with_noise(y, first.range, second.range, 1, chip, backend)
    return rounded(y).astype(u.dtype)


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

    Args:
        x: The features.
        weights: One row for each column of the result.
        device: The chip.
        key: For the noise, if the device has any.
        backend: The kernels to use. By default, the fastest.
    """
    *batch, inner = check_array("x", x, "*batch inner")
    columns, _ = check_array("weights", weights, "columns inner", inner=inner)
    rows = x.reshape(math.prod(batch), inner)
    y = linear(rows, weights, prepare(device, key), backend)
    return y.reshape(*batch, columns)
