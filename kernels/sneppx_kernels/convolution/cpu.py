"""Convolution on a CPU as a matrix product whose left side, the `im2col` matrix, is read in place from the image.

Entry (i, p) of that matrix lies at `rows[i] + columns[p]` in the padded image, for two small tables of offsets.
Swapping the tables gives its transpose, so one task serves the convolution and both of its gradients.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.convolution.gathered import add_gathered_outer, offsets_from
from sneppx_kernels.convolution.windows import Window, Windows
from sneppx_kernels.runtime.bridge import CORES, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import PANEL, copy
from sneppx_kernels.runtime.simd import load
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.tile import load_tile, store_tile, zero_tile

__all__ = ["forward", "to_filters", "to_images", "unsupported"]

HEIGHT = 384
"""The most rows of the result that one task computes: whole register tiles of either height."""

DEPTH = 144
"""Rows in the packed panel of the right-hand side, which fills most of the L1 cache."""

Walk = tuple[tuple[int, int, int], tuple[int, int, int]]
"""Three nested loops through a flat image: their counts and their steps."""


@compiled
def _tabulate(table: np.ndarray, first: int, walk: Walk) -> None:
    """The offsets that a walk visits, from its step number `first` on."""
    (_, middle, inner), (a, b, c) = walk
    rest, k = divmod(first, inner)
    i, j = divmod(rest, middle)
    for n in range(len(table)):
        table[n] = i * a + j * b + k * c
        k += 1
        if k == inner:
            j, k = j + 1, 0
            if j == middle:
                i, j = i + 1, 0


def _tiled(height: int, lanes: int) -> Any:
    @inlined
    def multiply(y: np.ndarray, x: np.ndarray, rows: np.ndarray, columns: np.ndarray, w: np.ndarray, add: bool) -> None:
        for i in range(0, len(y), height):
            tile = load_tile(y, i, 0, height, lanes) if add else zero_tile(height, lanes)
            starts = offsets_from(rows, i, height)
            for p in range(len(columns)):
                tile = add_gathered_outer(tile, x, starts, columns[p], load(w, (p, 0), lanes))
            store_tile(y, i, 0, tile)

    return multiply


_wide, _half, _narrow = _tiled(6, PANEL), _tiled(8, PANEL // 2), _tiled(8, LANES)


@compiled
def _product(task: int, operands: Any, y: np.ndarray, scratch: Any, settings: Any) -> None:
    """One block of `y[part]`, the product over one part of the inner axis."""
    (x, w), (panel, row_table, column_table), (row_walk, column_walk, height, depth) = operands, scratch, settings
    rest, j = divmod(task, -(-y.shape[2] // PANEL))
    part, i = divmod(rest, -(-y.shape[1] // height))
    block = y[part, i * height : (i + 1) * height, j * PANEL : (j + 1) * PANEL]
    rows, width = row_table[: len(block)], block.shape[1]
    _tabulate(rows, i * height, row_walk)
    start, stop = part * depth, min((part + 1) * depth, len(w))
    for k in range(start, stop, DEPTH):
        columns = column_table[: stop - k]
        packed = panel[: len(columns), :width]
        _tabulate(columns, k, column_walk)
        copy(packed, w[k:, j * PANEL :])
        if width > PANEL // 2:
            _wide(block, x, rows, columns, packed, k > start)
        elif width > LANES:
            _half(block, x, rows, columns, packed, k > start)
        else:
            _narrow(block, x, rows, columns, packed, k > start)


def _multiply(x: Array, w: Array, windows: Windows, transposed: bool, batch: tuple[int, ...]) -> Array:
    """`im2col(x) @ w`, or `im2col(x).T @ w`, in float32."""
    margins = [(0, 0, 0)] * (x.ndim - 3) + [(*window.padding, 0) for window in windows] + [(0, 0, 0)]
    x = jax.lax.pad(x.astype(jnp.float32), jnp.float32(0), margins)
    (images, height, width, channels), (down, across) = x.shape[-4:], windows
    line = width * channels
    pixels = (images, down.count, across.count), (height * line, down.stride * line, across.stride * channels)
    taps = (down.taps, across.taps, channels), (down.dilation * line, across.dilation * channels, 1)
    row_walk, column_walk = (taps, pixels) if transposed else (pixels, taps)
    rows, (inner, columns) = math.prod(row_walk[0]), w.shape[-2:]
    if 0 in (rows, inner, columns):
        return jnp.zeros((*batch, rows, columns), jnp.float32)

    # Few rows and a long inner axis, as in the filters' gradient, leave too few blocks: cut that axis as well.
    blocks, panels = math.ceil(rows / HEIGHT), math.ceil(columns / PANEL)
    wanted = math.ceil(4 * CORES / max(1, math.prod(batch) * panels))
    depth = max(math.ceil(inner / math.ceil(wanted / blocks)), 4 * DEPTH) if transposed else inner
    parts = math.ceil(inner / depth)
    block_height = 24 * math.ceil(rows / max(blocks, math.ceil(wanted / parts)) / 24)
    y = launch(
        _product,
        batch=batch,
        tasks=parts * math.ceil(rows / block_height) * panels,
        cost=2 * rows * inner * max(columns, LANES),
        operands=(x.reshape(*x.shape[:-4], images * height * line), w.astype(jnp.float32)),
        results=floats(parts, rows, columns),
        scratch=(floats(DEPTH, PANEL), *(jax.ShapeDtypeStruct((n,), np.int64) for n in (block_height, DEPTH))),
        settings=(row_walk, column_walk, block_height, depth),
    )
    return y.sum(-3)


def forward(x: Array, w: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    y = _multiply(x, jax.lax.collapse(w, w.ndim - 3).mT, windows, False, batch)
    return [y.reshape(*batch, x.shape[-4], windows[0].count, windows[1].count, w.shape[-4]).astype(x.dtype)]


def to_filters(x: Array, y: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    w = _multiply(x, jax.lax.collapse(y, y.ndim - 4, y.ndim - 1), windows, True, batch).mT
    return [w.reshape(*batch, y.shape[-1], windows[0].taps, windows[1].taps, x.shape[-1]).astype(x.dtype)]


def _phases(window: Window) -> list[tuple[slice, Window] | None]:
    """The pixels at each remainder modulo the stride are read by some of the taps only, if by any.

    Their gradient is a convolution of the output's at stride 1. This gives its taps and its window.
    """
    phases: list[tuple[slice, Window] | None] = []
    step = window.stride // math.gcd(window.stride, window.dilation)
    for phase in range(window.stride):
        reach = phase + window.pad
        taps = [i for i in range(window.taps) if (reach - i * window.dilation) % window.stride == 0]
        if not taps:
            phases.append(None)
            continue
        pad, dilation = (taps[-1] * window.dilation - reach) // window.stride, step * window.dilation // window.stride
        back = Window(window.count, math.ceil(window.size / window.stride), len(taps), 1, dilation, pad)
        phases.append((slice(taps[-1], None, -step), back))
    return phases


def to_images(y: Array, w: Array, *, windows: Windows, batch: tuple[int, ...]) -> Sequence[Array]:
    (down, across), images, channels = windows, y.shape[-4], w.shape[-1]
    height, width = (math.ceil(window.size / window.stride) for window in windows)

    def phase(rows: tuple[slice, Window] | None, columns: tuple[slice, Window] | None) -> Array:
        if rows is None or columns is None or 0 in (height, width):
            return jnp.zeros((*batch, images, height, width, channels), y.dtype)
        filters = w[..., rows[0], columns[0], :].swapaxes(-4, -1)
        return forward(y, filters, windows=(rows[1], columns[1]), batch=batch)[0]

    x = jnp.stack([jnp.stack([phase(rows, columns) for columns in _phases(across)], -2) for rows in _phases(down)], -4)
    x = x.reshape(*batch, images, height * down.stride, width * across.stride, channels)
    return [x[..., : down.size, : across.size, :]]
