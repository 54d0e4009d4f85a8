"""The product with stored weights on a CPU. Integer weights are multiplied as they lie, and never become floats."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import cpu as grouped
from sneppx_kernels.grouped_matmul import cpu_blocks
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.quant_matmul.xla import TINY
from sneppx_kernels.runtime import simd
from sneppx_kernels.runtime.bridge import CORES, floats, launch, unsupported
from sneppx_kernels.runtime.byte_products import COLUMNS, GROUP, record_words
from sneppx_kernels.runtime.codes import add_group, largest_magnitude, store_record
from sneppx_kernels.runtime.indexed import item, prefetch, put
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.target import ISA, LANES, compiled, inlined
from sneppx_kernels.runtime.tile import store_tile, zero_tile

__all__ = ["integer_multiply", "product", "unsupported"]

ROWS, _VECTORS = ISA.integer_tile
WIDTH = _VECTORS * LANES
"""A register tile's height and width."""

SHORT_ROWS = 4
"""The height of the tile for a few last rows."""

HEIGHT = 72
"""The most rows that are rounded together and then meet every column of a task."""

FLOAT_HEIGHT = 512
"""Rows of a task with float weights."""

AHEAD = 4096
"""How far ahead, in bytes, weights are fetched for a single row."""

_LINE = 64


def _row_rounder(bits: int) -> Callable[..., None]:
    record = record_words(bits)

    @inlined
    def round_rows(records: np.ndarray, x: np.ndarray) -> None:
        """Write the rows as [tile, group, record]. A short last tile keeps stale records, whose results are dropped."""
        for i in range(len(x)):
            own = records[i // ROWS, :, i % ROWS * record :]
            # Two short loops overlap their iterations better than a long one.
            for group in range(len(own)):
                put(own, (group, 0), largest_magnitude(simd.load_within(x, (i, group * GROUP), GROUP)))
            for group in range(len(own)):
                top = item(own, (group, 0))
                inverse = np.float32(127) / top if top > TINY else np.float32(0)
                scale = top / np.float32(127) + (top - top)  # NaN unless every value is finite
                store_record(own, (group, 0), simd.load_within(x, (i, group * GROUP), GROUP) * inverse, scale, bits)

    return round_rows


def _tile_multiplier(bits: int, rows: int, width: int) -> Callable[..., None]:
    @inlined
    def multiply_tile(
        y: np.ndarray,
        corner: tuple[int, int],
        records: np.ndarray,
        blocks: np.ndarray,
        scales: np.ndarray,
        fetched: tuple[int, int],
    ) -> None:
        """Compute the tile from `y[corner]`, and prefetch the bytes in the range `fetched` after each block's start."""
        i, j = corner
        column = j % COLUMNS
        for row in range(i, i + rows):  # A store that misses the cache would hold up all that follow it.
            prefetch(y, (row, j))
            prefetch(y, (row, j + width // 2))
        tile = zero_tile(rows, width)
        for group in range(len(blocks)):
            for offset in range(fetched[0], fetched[1], _LINE):
                prefetch(blocks, (group, offset))
            tile = add_group(tile, records, blocks, (group, column), simd.load(scales, (group, column), width), bits)
        store_tile(y, i, j, tile)

    return multiply_tile


def integer_multiply(format: WeightFormat) -> Callable[..., None]:
    """The inner product of the formats whose blocks `add_group` reads."""
    bits = format.bits
    block_bytes = COLUMNS * format.group * bits // 8
    round_rows = _row_rounder(bits)
    tall = _tile_multiplier(bits, ROWS, WIDTH)
    short = _tile_multiplier(bits, SHORT_ROWS, WIDTH)
    single = _tile_multiplier(bits, 1, COLUMNS)

    @compiled
    def multiply(
        y: np.ndarray,
        x: np.ndarray,
        values: np.ndarray,
        scales: np.ndarray,
        matrix: int,
        columns: slice,
        records: np.ndarray,
    ) -> None:
        round_rows(records, x)
        # The register tiles that share some blocks also share the work of prefetching the next ones.
        sharing = -(-len(y) // ROWS) * (COLUMNS // WIDTH)
        share = -(-block_bytes // (sharing * _LINE)) * _LINE
        for first in range(0, y.shape[1], COLUMNS):
            tile = (columns.start + first) // COLUMNS
            blocks = values[matrix, tile]
            block_scales = scales[matrix, tile]
            if len(y) == 1:
                single(y, (0, first), records[0], blocks, block_scales, (AHEAD, AHEAD + block_bytes))
                continue
            start = len(blocks) * block_bytes
            end = start + block_bytes
            for i in range(0, len(y), ROWS):
                for j in range(first, first + COLUMNS, WIDTH):
                    stop = min(start + share, end)
                    if len(y) - i <= SHORT_ROWS < ROWS:
                        short(y, (i, j), records[i // ROWS], blocks, block_scales, (start, stop))
                    else:
                        tall(y, (i, j), records[i // ROWS], blocks, block_scales, (start, stop))
                    start = stop

    return multiply


@inlined
def _float_multiply(
    y: np.ndarray, x: np.ndarray, values: np.ndarray, _: np.ndarray, matrix: int, columns: slice, panel: np.ndarray
) -> None:
    cpu_blocks.multiply(y, x, values[matrix, columns], True, panel)


@functools.cache
def _task(format: WeightFormat | None) -> Callable[..., None]:
    multiply = _float_multiply if format is None else format.cpu_product.load()(format)

    @compiled
    def product(
        task: int, operands: tuple[np.ndarray, ...], y: np.ndarray, scratch: np.ndarray, block: tuple[int, int]
    ) -> None:
        x, values, scales, ends, wanted_first = operands
        first = max(0, min(int(wanted_first[()]), len(values) - len(ends)))
        _, rows, columns = grouped.place(task, y.shape, block)
        stop = rows.start
        for group in range(len(ends)):
            start, stop = grouped.rows_of(group, ends, rows.start, rows.stop)
            if start < stop:
                multiply(y[start:stop, columns], x[start:stop], values, scales, first + group, columns, scratch)
        fill(y[stop : rows.stop, columns], 0.0)

    return product


def _task_height(rows: int) -> int:
    """Rows for each task with integer weights: whole register tiles, in strips that the cores can share evenly."""
    strips = ceil(rows / HEIGHT)
    if strips > CORES:
        strips = ceil(strips / CORES) * CORES
    return ROWS * max(1, ceil(rows / max(1, strips) / ROWS))


def _task_width(rows: int, columns: int, strips: int, is_quantized: bool) -> int:
    """Columns for each task, in whole tiles, so that each core gets about four tasks."""
    tiles = max(1, ceil(columns / COLUMNS))
    tasks_in_strip = ceil(4 * CORES / max(1, strips))
    width = COLUMNS * ceil(tiles / tasks_in_strip)
    if is_quantized or rows <= cpu_blocks.FEW_DOTS:
        return width
    return min(256, ceil(width / 64) * 64)  # The float product works on panels of these widths.


def product(
    x: Array,
    values: Array,
    scales: Array | None,
    ends: Array,
    first: Array,
    *,
    format: WeightFormat | None,
    columns: int,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    rows, inner = x.shape[-2:]
    if format is None:
        height, dtype = FLOAT_HEIGHT, np.dtype(np.float32)
        scratch = floats(*cpu_blocks.PANEL)
    else:
        height, dtype = _task_height(rows), x.dtype
        scratch = floats(height // ROWS, ceil(inner / GROUP), ROWS * record_words(format.bits))
    strips = ceil(rows / height)
    width = _task_width(rows, columns, prod(batch) * strips, format is not None)
    matrices_read = min(rows, ends.shape[-1])
    y = launch(
        _task(format),
        variant=format and format.name,
        batch=batch,
        tasks=strips * ceil(columns / width),
        cost=(rows + 32 * matrices_read) * inner * columns,
        operands=(x.astype(dtype), values, scales, ends, first),
        results=ShapeDtypeStruct((rows, columns), dtype),
        scratch=scratch,
        settings=(height, width),
    )
    return [y.astype(x.dtype)]
