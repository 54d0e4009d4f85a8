"""Where a sparse matrix's values lie. A layout is a named tuple of index arrays beside a flat array of values.

`size` counts the values. `coordinates` gives each value's row and column in plain JAX, and so defines the
layout. A value whose column is outside the matrix is padding: it counts for nothing,
whatever it or the other operand holds.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

SLICE = 16
"""Rows in a slice of `Diagonals`."""

TILE_ROW_BITS, TILE_COLUMN_BITS = 14, 18


def _owners(starts: Array, count: int) -> Array:
    """For each of `count` items, which of the consecutive ranges holds it."""
    return jnp.zeros(count, jnp.int32).at[starts[1:]].add(1, mode="drop").cumsum(dtype=jnp.int32)


class Rows(NamedTuple):
    """Compressed sparse rows."""

    row_ptrs: Any  # [rows + 1] int32
    col_indices: Any  # [values] int32

    @property
    def size(self) -> int:
        return self.col_indices.shape[-1]

    def coordinates(self, rows: int) -> tuple[Array, Array]:
        return _owners(self.row_ptrs, len(self.col_indices)), self.col_indices


class Columns(NamedTuple):
    """ELL, column-major: value `j * rows + i` is entry j of row i."""

    col_indices: Any  # [values] int32, with -1 for padding

    @property
    def size(self) -> int:
        return self.col_indices.shape[-1]

    def coordinates(self, rows: int) -> tuple[Array, Array]:
        return jnp.arange(len(self.col_indices), dtype=jnp.int32) % max(rows, 1), self.col_indices


class Diagonals(NamedTuple):
    """Each slice of rows is a list of short diagonals, so a value needs no index and `x` no gather."""

    starts: Any  # [slices + 1] int32: each slice's first diagonal
    columns: Any  # [diagonals] int32: the column in the slice's first row, which may be negative
    masks: Any  # [diagonals] uint16: the rows that have an entry

    @property
    def size(self) -> int:
        return SLICE * self.columns.shape[-1]

    def coordinates(self, rows: int) -> tuple[Array, Array]:
        lane = jnp.arange(SLICE, dtype=jnp.int32)[None]
        present = (self.masks.astype(jnp.int32)[:, None] >> lane) & 1 == 1
        row = SLICE * _owners(self.starts, len(self.columns))[:, None] + lane
        return row.ravel(), jnp.where(present, self.columns[:, None] + lane, -1).ravel()


class Tiles(NamedTuple):
    """Bands of rows whose results fit the L1 cache, each sorted by column so that `x` is read in order.

    Every band is cut into the same number of tiles, 2 ** TILE_COLUMN_BITS columns wide.
    """

    bands: Any  # [bands + 1] int32: each band's first row
    starts: Any  # [tiles + 1] int32: each tile's first value
    places: Any  # [values] uint32: the column in the tile, above the row in the band

    @property
    def size(self) -> int:
        return self.places.shape[-1]

    def coordinates(self, rows: int) -> tuple[Array, Array]:
        band, tile = jnp.divmod(_owners(self.starts, len(self.places)), (len(self.starts) - 1) // (len(self.bands) - 1))
        column, row = (x.astype(jnp.int32) for x in jnp.divmod(self.places, 1 << TILE_ROW_BITS))
        return jnp.asarray(self.bands)[band] + row, (tile << TILE_COLUMN_BITS) + column


Layout = Rows | Columns | Diagonals | Tiles
