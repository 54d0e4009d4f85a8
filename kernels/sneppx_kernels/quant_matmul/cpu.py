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
from sneppx_kernels.runtime.codes import COLUMNS, GROUP, RECORD, add_group, store_record
from sneppx_kernels.runtime.indexed import prefetch
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.tile import store_tile, zero_tile

__all__ = ["integer_multiply", "product", "unsupported"]

ROWS = 6 if LANES == 16 else 2
"""A register tile's height. It holds an int32 and a float32 sum for each result."""

HEIGHT = 48
"""Rows that are rounded together and then meet every column of a task."""

FLOAT_HEIGHT = 512
"""Rows of a task with float weights."""

AHEAD = 4096
"""How far ahead, in bytes, weights are fetched."""


@compiled
def _round_rows(records: np.ndarray, x: np.ndarray, zero_point: int) -> None:
    """Write the rows as [tile, group, record]. A short last tile keeps stale records, whose results are dropped."""
    for i in range(len(x)):
        for group in range(records.shape[1]):
            values = simd.load_within(x, (i, group * GROUP), GROUP)
            top = simd.largest(simd.absolute(values))
            codes = simd.nearest_integer(values * (np.float32(127) / top if top > TINY else np.float32(0)))
            total = simd.total(codes)  # NaN unless every value is finite
            scale = top / np.float32(127) + np.float32(0) * total
            correction = -zero_point * int(total) if total == total else 0
            store_record(records, (i // ROWS, group, i % ROWS * RECORD), codes, correction, scale)


def integer_multiply(format: WeightFormat) -> Callable[..., None]:
    """The inner product of the formats whose blocks `add_group` reads."""
    bits = format.bits
    zero_point = format.zero_point
    cache_lines = COLUMNS * format.group * bits // (8 * 64)  # Of one block.

    def tiled(rows: int) -> Callable[..., None]:
        @inlined
        def multiply_tile(
            y: np.ndarray, i: int, j: int, records: np.ndarray, blocks: np.ndarray, scales: np.ndarray
        ) -> None:
            tile = zero_tile(rows, COLUMNS)
            for group in range(len(blocks)):
                if i == 0:
                    for line in range(cache_lines):
                        prefetch(blocks[group], (AHEAD + 64 * line,))
                tile = add_group(tile, records, blocks, group, simd.load(scales, (group, 0), COLUMNS), bits)
            store_tile(y, i, j, tile)

        return multiply_tile

    tall = tiled(ROWS)
    single = tiled(1)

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
        _round_rows(records, x, zero_point)
        for j in range(0, y.shape[1], COLUMNS):
            tile = (columns.start + j) // COLUMNS
            blocks, block_scales = values[matrix, tile], scales[matrix, tile]
            for i in range(0, len(y), ROWS):
                if len(y) - i > ROWS // 2:
                    tall(y, i, j, records[i // ROWS], blocks, block_scales)
                else:
                    for r in range(i, len(y)):
                        single(y, r, j, records[i // ROWS, :, (r - i) * RECORD :], blocks, block_scales)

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
        height, dtype = HEIGHT, x.dtype
        scratch = floats(ceil(min(rows, height) / ROWS), ceil(inner / GROUP), ROWS * RECORD)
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
