"""The definitions. A *line* is the part of an operand's row or column that lies in one tile, and has one range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sneppx_kernels.photonic.converters import NO_RANGE, nonzero, through_adc, through_dac
from sneppx_kernels.photonic.tiling import in_tiles, joined
from sneppx_kernels.random_numbers.xla import normal_table
from sneppx_kernels.runtime.operands import Operand

Matrix = Float[Array, "_ _"]
Ranges = Float[Array, "tiles lines"]


class Readout(NamedTuple):
    """What happens to a sum of products of codes. The ADC sees it as a multiple of the product of the lines' ranges."""

    scale: Operand  # []: from the sum to that multiple.
    limits: Operand  # [tiles]: the ADC's range.
    largest_code: Operand  # []: the ADC's.
    noise_stds: Operand  # [tiles], or None without noise.
    keys: Operand  # [tiles, 2]: the data of Threefry keys, or None without noise.


def encode(
    x: Matrix, fixed_ranges: Float[Array, " tiles"] | None, largest_code: Array | None, *, tile_size: int, axis: int
) -> tuple[Matrix, Ranges, Ranges]:
    """The DAC's codes, the ranges before they are rounded to bfloat16, and the ranges. Tiles lie along `axis`."""

    def of_tile(x: Array, fixed_range: Array | None) -> tuple[Array, Array, Array]:
        codes, _, ranges = through_dac(x, axis, fixed_range, largest_code)
        ranges = jnp.broadcast_to(ranges.ravel(), x.shape[1 - axis])
        peaks = jnp.abs(x).max(axis, initial=0) if fixed_range is None else ranges
        return codes, lax.stop_gradient(peaks), ranges

    codes, peaks, ranges = jax.vmap(of_tile)(in_tiles(x, axis, tile_size), fixed_ranges)
    return joined(codes, axis, x.shape[axis]), peaks, ranges


def product(
    x: Matrix,
    w: Matrix,
    x_ranges: Ranges,
    w_ranges: Ranges,
    readout: Readout,
    *,
    tile_size: int,
    transposed: bool,
    **varies: bool,
) -> tuple[Float[Array, "rows columns"], Float[Array, "tiles _ columns"]]:
    """`x @ w` or `x @ w.T` of codes, and what the ADC got. The second has rows only if a derivative needs it."""

    def add(total: Array, tile: tuple[Operand, ...]) -> tuple[Array, Array]:
        x, w, x_range, w_range, limit, noise_std, key = tile
        x_range = x_range[:, None]
        w_range = w_range[None]
        sums = readout.scale * jnp.matmul(x, w.T if transposed else w, precision="highest")
        if key is not None:
            (noise,) = normal_table(key, shape=sums.shape, transposed=False)
            sums += jnp.where((x_range > NO_RANGE) & (w_range > NO_RANGE), noise_std * noise, 0)
        total += through_adc(sums, limit, readout.largest_code) * nonzero(x_range) * nonzero(w_range)
        return total, lax.stop_gradient(sums if any(varies.values()) else sums[:0])

    x_tiles = in_tiles(x, 1, tile_size)
    w_tiles = in_tiles(w, 1 if transposed else 0, tile_size)
    zeros = jnp.zeros_like(jnp.outer(x_ranges[0], w_ranges[0]))  # Sharded as the result is.
    return lax.scan(
        add, zeros, (x_tiles, w_tiles, x_ranges, w_ranges, readout.limits, readout.noise_stds, readout.keys)
    )
