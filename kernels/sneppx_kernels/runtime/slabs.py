"""The right-hand side of a large product, packed a slab at a time for the L2 cache.

A slab is `[panels, depth, columns]`. Each panel holds the columns of one register tile, row after row, so that
`matmul` reads it in order. Strips of the left-hand side, a few tiles high, then pass over all of the panels.
"""

import math
from collections.abc import Callable

import numpy as np

from sneppx_kernels.runtime.indexed import prefetch
from sneppx_kernels.runtime.matrix import NARROW_ROWS, PANEL, TILE_ROWS, Gathered, transpose
from sneppx_kernels.runtime.simd import load_within, store
from sneppx_kernels.runtime.target import ISA, LANES, compiled, inlined

DEPTH = 288
"""The most rows in a slab. A tile's rows of the left-hand side then take 7 kB of the L1 cache."""

WIDTH = ISA.slab_columns

STRIP = math.lcm(TILE_ROWS, NARROW_ROWS, LANES)
"""Rows in a strip: whole tiles of any width."""

_ROWS_AHEAD = 8


@inlined
def slab_shape(columns: int) -> tuple[int, int, int]:
    """For at most `WIDTH` columns."""
    return -(-columns // PANEL), DEPTH, min(PANEL, -(-columns // LANES) * LANES)


@inlined
def even_depth(inner: int) -> int:
    """The depth of the fewest equal slabs that cover an inner axis."""
    slabs = max(-(-inner // DEPTH), 1)
    return max(-(-inner // slabs), 1)


@compiled
def pack(slab: np.ndarray, b: np.ndarray) -> None:
    """Copy `b` to the top of a slab, converting the dtype."""
    for k in range(len(b)):
        for j in range(0, b.shape[1], LANES):
            prefetch(b, (k + _ROWS_AHEAD, j))
            store(slab, (j // PANEL, k, j % PANEL), load_within(b, (k, j), LANES))


@inlined
def pack_transposed(slab: np.ndarray, b: np.ndarray) -> None:
    """Likewise for `b.T`."""
    for panel in range(len(slab)):
        transpose(slab[panel, : b.shape[1]], b[panel * PANEL : (panel + 1) * PANEL])


def strip_product(matmul: Callable[..., None]) -> Callable[..., None]:
    """Make `c = a @ slab`, or `c += a @ slab`, for one strip of rows."""

    @inlined
    def multiply(c: np.ndarray, a: np.ndarray | Gathered, slab: np.ndarray, accumulate: bool) -> None:
        for panel in range(len(slab)):
            matmul(c[:, panel * PANEL : (panel + 1) * PANEL], a, slab[panel], accumulate)

    return multiply
