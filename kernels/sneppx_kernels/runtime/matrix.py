"""Products and copies of cache-sized matrices, for compiled code. Rows must be contiguous unless noted."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sneppx_kernels.runtime.simd import load, load_within, store_within, zeros
from sneppx_kernels.runtime.target import LANES, REGISTERS, compiled, inlined
from sneppx_kernels.runtime.tile import load_tile, outer_adder, store_tile, transposed, zero_tile
from sneppx_kernels.runtime.vector import Emitter

PANEL = LANES * (4 if REGISTERS == 32 else 2)
"""Columns in the widest register tile."""


def padded(columns: int) -> int:
    """Round up to whole vectors, as `matmul` needs for the memory behind its right-hand side."""
    return -(-columns // LANES) * LANES


def _tiled(add_outer: Any, rows: int, lanes: int) -> Any:
    @inlined
    def multiply(c: np.ndarray, a: np.ndarray, b: np.ndarray, i: int, j: int, accumulate: bool) -> int:
        tile = load_tile(c, i, j, rows, lanes) if accumulate else zero_tile(rows, lanes)
        for p in range(b.shape[0]):
            tile = add_outer(tile, a, i, p, load(b, (p, j), lanes))
        store_tile(c, i, j, tile)
        return rows

    return multiply


def product_by(multiply_add: Callable[..., Any]) -> Any:
    """Make `matmul`, given the way to emit `x * y + z`."""
    add_outer, shapes = outer_adder(multiply_add), ((6, PANEL), (4, PANEL), (8, PANEL // 2), (8, LANES))
    tall, short, half, single = (_tiled(add_outer, *shape) for shape in shapes)

    @compiled
    def matmul(c: np.ndarray, a: np.ndarray, b: np.ndarray, accumulate: bool) -> None:
        """`c = a @ b`, or `c += a @ b`. `a` is float32, and may have any strides.

        Each row of `b` is read up to the next whole vector, so it must be that wide or lie in padded scratch.
        """
        height, width = c.shape
        j = 0
        while j < width:
            lanes = PANEL if width - j > PANEL - LANES else PANEL // 2 if width - j > LANES else LANES
            i = 0
            while i < height:
                if lanes == LANES:
                    i += single(c, a, b, i, j, accumulate)
                elif lanes < PANEL:
                    i += half(c, a, b, i, j, accumulate)
                elif height - i > 8 or 4 < height - i <= 6:
                    i += tall(c, a, b, i, j, accumulate)
                else:
                    i += short(c, a, b, i, j, accumulate)
            j += lanes

    return matmul


matmul = product_by(Emitter.multiply_add)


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
