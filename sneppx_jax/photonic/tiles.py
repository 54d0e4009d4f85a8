"""A matrix product's inner axis, cut into the tiles whose sums the chip computes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.device import PerTile, Range
from sneppx_jax.photonic.settings import Number


def tile_terms(inner: int, tile_size: int | None) -> np.ndarray:
    """The number of products in each tile. The last may have fewer."""
    if tile_size is None or inner <= tile_size:
        return np.array([inner])
    return np.diff(np.arange(0, inner, tile_size), append=inner)


def in_tiles(x: Array, axis: int, tile_size: int | None) -> Shaped[Array, "tiles ..."]:
    """The tiles along an axis, stacked on a new first one. Zeros fill up the last."""
    axis %= x.ndim
    terms = tile_terms(x.shape[axis], tile_size).tolist()
    padding = [(0, terms[0] - terms[-1] if number == axis else 0) for number in range(x.ndim)]
    tiles = jnp.pad(x, padding).reshape(*x.shape[:axis], len(terms), terms[0], *x.shape[axis + 1 :])
    return jnp.moveaxis(tiles, axis, 0)


def tile_ranges(fixed_range: PerTile, tiles: int) -> Float[Array, " tiles"]:
    if fixed_range.values.shape != (tiles,):
        given = fixed_range.values.shape[-1]
        raise ValueError(f"PerTile has {given} ranges, but the device's tile_size cuts this product into {tiles}")
    return jnp.asarray(fixed_range.values, jnp.float32)


def range_of_each_term(fixed_range: Range, inner: int, tile_size: int | None) -> Number | None:
    """A fixed range that broadcasts against the rows of a matrix that is not cut up."""
    if not isinstance(fixed_range, PerTile):
        return fixed_range
    terms = tile_terms(inner, tile_size)
    return jnp.repeat(tile_ranges(fixed_range, len(terms)), terms)[None]


def chip_of_tile(chip: Chip, number: int | Array, tiles: int) -> Chip:
    """The chip with one tile's ranges and cells. The noise is the tile's own if there are several."""

    def own(fixed_range: Range) -> Number | None:
        return tile_ranges(fixed_range, tiles)[number] if isinstance(fixed_range, PerTile) else fixed_range

    chip = chip.for_layer(number)._replace(
        input_range=own(chip.input_range), weight_range=own(chip.weight_range), output_range=own(chip.output_range)
    )
    return chip if tiles == 1 else chip.fold_in(number)
