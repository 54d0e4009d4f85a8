"""Products and copies of cache-sized matrices, for compiled code. Rows must be contiguous unless noted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sneppx_kernels.runtime.indexed import reshaped
from sneppx_kernels.runtime.native import Intrinsic
from sneppx_kernels.runtime.simd import load, load_within, store, store_within, zeros
from sneppx_kernels.runtime.target import ISA, LANES, compiled, inlined
from sneppx_kernels.runtime.tile import load_tile, outer_adder, store_tile, transposed, zero_tile
from sneppx_kernels.runtime.vector import Emitter

TILE_ROWS, _TILE_VECTORS = ISA.float_tile
PANEL = LANES * _TILE_VECTORS
"""Columns in the widest register tile."""

PACKED = 96 * 64
"""Floats in the packed part of `gathered_matmul`'s right-hand side, which takes half of the L1 cache."""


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
    half = _tiled(add_outer, 8, PANEL // 2)
    single = _tiled(add_outer, 8, LANES)

    @compiled
    def matmul(c: np.ndarray, a: np.ndarray, b: np.ndarray, accumulate: bool) -> None:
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


def _gathered_product(rows: int, lanes: int) -> Callable[..., None]:
    """Make `gathered_matmul` for tiles of this shape."""
    multiply_tile = _tiled(outer_adder(Emitter.multiply_add), rows, lanes)

    @inlined
    def multiply(c: np.ndarray, a: Gathered, b: np.ndarray, scratch: np.ndarray, accumulate: bool) -> None:
        inner = len(a.column_offsets)
        rounds = -(-inner // (PACKED // lanes))
        depth = -(-inner // rounds)
        for number in range(rounds):
            start = number * depth
            part = Gathered(a.source, a.row_offsets, a.column_offsets[start : start + depth])
            packed = reshaped(scratch, (len(part.column_offsets), lanes))
            for p in range(len(packed)):
                store(packed, (p, 0), load_within(b, (start + p, 0), lanes))
            for i in range(0, len(c), rows):
                multiply_tile(c, part, packed, i, 0, accumulate or start > 0)

    return multiply


_gathered_wide = _gathered_product(TILE_ROWS, PANEL)
_gathered_half = _gathered_product(8, PANEL // 2)
_gathered_narrow = _gathered_product(10, LANES)


@compiled
def gathered_matmul(c: np.ndarray, a: Gathered, b: np.ndarray, scratch: np.ndarray, accumulate: bool) -> None:
    """`c = a @ b`, or `c += a @ b`, for `a` with some columns and `b` at most `PANEL` wide.

    `scratch` has `PACKED` floats.
    """
    if c.shape[1] > PANEL // 2:
        _gathered_wide(c, a, b, scratch, accumulate)
    elif c.shape[1] > LANES:
        _gathered_half(c, a, b, scratch, accumulate)
    else:
        _gathered_narrow(c, a, b, scratch, accumulate)


@compiled
def copy(target: np.ndarray, source: np.ndarray) -> None:
    """Fill `target` from the top left of `source`, converting the dtype."""
    for i in range(target.shape[0]):
        for j in range(0, target.shape[1], LANES):
            store_within(target, (i, j), load_within(source, (i, j), LANES))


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
            store_within(target, (i, j), zeros(target, LANES) + value)
