"""The grouped product in plain JAX for a GPU, which reads the matrices where they lie.

The definition gathers a matrix for each tile of rows. Here one batched product takes each group's first tile, which at
an even load holds all of its rows. A loop then takes the tiles that are left, if there are any.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact, Int

from sneppx_kernels.grouped_matmul import xla

HEADROOM = 1.5
"""A tile's height, over the mean size of a group."""


class _Tiles(NamedTuple):
    starts: Int[Array, " groups"]
    ends: Int[Array, " groups"]
    later_ends: Int[Array, " groups"]  # The running count of tiles that are not the first of their group.
    height: int

    @classmethod
    def cut(cls, ends: Array, rows: int) -> Self:
        height = min(rows, math.ceil(HEADROOM * rows / len(ends)))
        starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
        later_tiles = jnp.maximum(ends - starts - 1, 0) // height
        return cls(starts, ends, jnp.cumsum(later_tiles, dtype=ends.dtype), height)

    def first(self) -> Int[Array, "groups height"]:
        """The rows of each group's first tile. Those past the group's end are negative."""
        rows = self.starts[:, None] + jnp.arange(self.height, dtype=self.ends.dtype)[None]
        return jnp.where(rows < self.ends[:, None], rows, -1)

    def later(self, number: Array) -> tuple[Int[Array, ""], Int[Array, " height"]]:
        """The group and the rows of one of the other tiles."""
        group = group_of(self.later_ends, number)
        earlier_tiles = jnp.where(group > 0, self.later_ends[group - 1], 0)
        start = self.starts[group] + (1 + number - earlier_tiles) * self.height
        rows = start + jnp.arange(self.height, dtype=self.ends.dtype)
        return group, jnp.where(rows < self.ends[group], rows, -1)


def group_of(ends: Int[Array, " groups"], positions: Array) -> Array:
    """The last group also gets the positions after its end."""
    return jnp.searchsorted(ends[:-1], positions, side="right", method="compare_all")


def _take(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def product(
    x: Inexact[Array, "rows inner"], w: Inexact[Array, "groups _ _"], ends: Int[Array, " groups"], *, transposed: bool
) -> tuple[Inexact[Array, "rows columns"]]:
    if 0 in (*x.shape, *w.shape):
        return xla.product(x, w, ends, transposed=transposed)
    w = w.mT if transposed else w
    row = jnp.arange(len(x), dtype=ends.dtype)
    group = group_of(ends, row)
    in_a_group = (row < ends[-1])[:, None]
    if len(x) <= len(w):  # As in decoding. XLA fuses the gather into the sum, which reads only the chosen matrices.
        wide = jnp.promote_types(x.dtype, jnp.float32)
        y = (x[:, :, None].astype(wide) * w[group].astype(wide)).sum(1)
        return (jnp.where(in_a_group, y, 0).astype(x.dtype),)

    tiles = _Tiles.cut(ends, len(x))
    first_products = _take(x, tiles.first()) @ w
    y = first_products.at[group, row - tiles.starts[group]].get(mode="clip")

    def multiply_tile(number: Array, y: Array) -> Array:
        group, rows = tiles.later(number)
        return y.at[rows].set(_take(x, rows) @ w[group], mode="drop", wrap_negative_indices=False)

    y = jnp.where(in_a_group, y, 0)
    return (lax.fori_loop(jnp.zeros_like(ends[-1]), tiles.later_ends[-1], multiply_tile, y),)


def outer(
    x: Inexact[Array, "rows inner"], y: Inexact[Array, "rows columns"], ends: Int[Array, " groups"]
) -> tuple[Inexact[Array, "groups inner columns"]]:
    if 0 in (*x.shape, *y.shape, len(ends)):
        return xla.outer(x, y, ends)
    tiles = _Tiles.cut(ends, len(x))
    wide = jnp.promote_types(x.dtype, jnp.float32)

    def multiply(rows: Array) -> Array:
        return jnp.matmul(_take(x, rows).mT, _take(y, rows), preferred_element_type=wide)

    def add_tile(number: Array, sums: Array) -> Array:
        group, rows = tiles.later(number)
        return lax.dynamic_update_index_in_dim(sums, sums[group] + multiply(rows), group, 0)

    sums = lax.fori_loop(jnp.zeros_like(ends[-1]), tiles.later_ends[-1], add_tile, multiply(tiles.first()))
    return (sums.astype(x.dtype),)
