"""Products and copies of cache-sized matrices, for compiled code. Rows must be contiguous unless noted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sneppx_kernels.runtime.indexed import prefetch
from sneppx_kernels.runtime.native import Intrinsic
from sneppx_kernels.runtime.simd import load, load_within, store_within, zeros
from sneppx_kernels.runtime.target import ISA, LANES, compiled, inlined
from sneppx_kernels.runtime.tile import load_tile, outer_adder, store_tile, transposed, zero_tile
from sneppx_kernels.runtime.vector import Emitter

TILE_ROWS, _TILE_VECTORS = ISA.float_tile
PANEL = LANES * _TILE_VECTORS
"""Columns in the widest register tile."""

NARROW_ROWS = 8
"""Rows in a tile of half that width or less, which needs as many sums to hide the latency of adding to one."""

_PREFETCH_DEPTH = 96
"""From this depth, a tile's product takes long enough to fetch the sums of the tile below."""


class Gathered(NamedTuple):
    """A float32 matrix that is never built: its entry (i, j) is `source[row_offsets[i] + column_offsets[j]]`."""

    source: np.ndarray
    row_offsets: np.ndarray
    column_offsets: np.ndarray


def padded(columns: int) -> int:
    """Round up to whole vectors, as `matmul` needs for the memory behind its right-hand side."""
    return -(-columns // LANES) * LANES


def _tiled(add_outer: Intrinsic, rows: int, lanes: int) -> Callable[..., int]:
    """Make the product for the one register tile that starts at `c[i, j]`. It returns the tile's height."""

    @inlined
    def multiply(c: np.ndarray, a: np.ndarray | Gathered, b: np.ndarray, i: int, j: int, accumulate: bool) -> int:
        if len(b) >= _PREFETCH_DEPTH:
            for row in range(rows, 2 * rows):
                for line in range(0, lanes, 16):
                    prefetch(c, (i + row, j + line))
        # Going on from the earlier sums makes a result independent of how the inner axis is cut.
        tile = load_tile(c, i, j, rows, lanes) if accumulate else zero_tile(rows, lanes)
        for p in range(b.shape[0]):
            tile = add_outer(tile, a, i, p, load(b, (p, j), lanes))
        store_tile(c, i, j, tile)
        return rows

    return multiply


def product_by(multiply_add: Callable[..., object]) -> Callable[..., None]:
    """Make `matmul`, given the way to emit `x * y + z`."""
    add_outer = outer_adder(multiply_add)
    tall = _tiled(add_outer, TILE_ROWS, PANEL)
    short = _tiled(add_outer, 4, PANEL)
    single = _tiled(add_outer, NARROW_ROWS, LANES)
    half = _tiled(add_outer, NARROW_ROWS, PANEL // 2) if PANEL > 2 * LANES else single

    @compiled
    def matmul(c: np.ndarray, a: np.ndarray | Gathered, b: np.ndarray, accumulate: bool) -> None:
        """`c = a @ b`, or `c += a @ b`. `a` is float32, and may have any strides.

        Each row of `b` is read up to the next whole vector, so it must be that wide or lie in padded scratch.
        """
        height, width = c.shape
        j = 0
        while j < width:
            if width - j > PANEL - LANES:
                lanes = PANEL
            elif width - j > LANES:
                lanes = PANEL // 2
            else:
                lanes = LANES
            i = 0
            while i < height:
                if lanes == LANES:
                    i += single(c, a, b, i, j, accumulate)
                elif lanes < PANEL:
                    i += half(c, a, b, i, j, accumulate)
                elif height - i > 8 or 4 < height - i <= TILE_ROWS:
                    i += tall(c, a, b, i, j, accumulate)
                else:
                    i += short(c, a, b, i, j, accumulate)
            j += lanes

    return matmul


matmul = product_by(Emitter.multiply_add)


@inlined
def _vector_start(j: int, width: int) -> int:
    """A row's last vector overlaps the one before, which spares it a masked store."""
    return max(min(j, width - LANES), 0)


@compiled
def copy(target: np.ndarray, source: np.ndarray) -> None:
    """Fill `target` from the top left of `source`, converting the dtype."""
    for i in range(target.shape[0]):
        for j in range(0, target.shape[1], LANES):
            place = i, _vector_start(j, target.shape[1])
            store_within(target, place, load_within(source, place, LANES))


@compiled
def transpose(target: np.ndarray, source: np.ndarray) -> None:
    """Write `source.T` to the top left of `target`, converting the dtype, with zeros up to whole vectors."""
    for i in range(0, source.shape[0], LANES):
        for j in range(0, source.shape[1], LANES):
            store_tile(target, j, i, transposed(load_tile(source, i, j, LANES, LANES)))


@compiled
def fill(target: np.ndarray, value: float) -> None:
    for i in range(target.shape[0]):
        for j in range(0, target.shape[1], LANES):
            store_within(target, (i, _vector_start(j, target.shape[1])), zeros(target, LANES) + value)
