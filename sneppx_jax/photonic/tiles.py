"""The ranges, cells and noise of each tile of a product."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.device import PerTile, Range
from sneppx_jax.photonic.settings import Number
from sneppx_kernels.photonic.tiling import tile_terms


def tile_ranges(fixed_range: Number | PerTile, tiles: int) -> Float[Array, " tiles"]:
    if not isinstance(fixed_range, PerTile):
        return jnp.full(tiles, fixed_range, jnp.float32)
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
