"""A matrix product's inner axis, cut into the tiles whose sums the chip computes."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped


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


def joined(tiles: Shaped[Array, "tiles ..."], axis: int, size: int) -> Array:
    """The inverse of `in_tiles`, for an axis of this size."""
    count, *shape = tiles.shape
    shape[axis] *= count
    return lax.slice_in_dim(jnp.moveaxis(tiles, 0, axis).reshape(shape), 0, size, axis=axis)
