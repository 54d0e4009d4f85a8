"""The product with stored weights on a CPU. Integer weights are multiplied as they lie, and never become floats."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import cpu as grouped
from sneppx_kernels.grouped_matmul import cpu_blocks
from sneppx_kernels.quant_matmul.layout import bits_of
from sneppx_kernels.quant_matmul.xla import TINY
from sneppx_kernels.runtime import simd
from sneppx_kernels.runtime.bridge import CORES, floats, launch, unsupported
from sneppx_kernels.runtime.codes import COLUMNS, GROUP, RECORD, add_group, store_record
from sneppx_kernels.runtime.indexed import prefetch
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.tile import store_tile, zero_tile

__all__ = ["product", "unsupported"]

ROWS = 6 if LANES == 16 else 2
"""A register tile's height. It holds an int32 and a float32 sum for each result."""

HEIGHT = 48
"""Rows that are rounded together and then meet every column of a task."""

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


def _integer_multiply(bits: int) -> Callable[..., None]:
    def tiled(rows: int) -> Any:
        @inlined
        def multiply_tile(y: Any, i: int, j: int, records: Any, blocks: Any, scales: Any) -> None:
            tile = zero_tile(rows, COLUMNS)
            for group in range(len(blocks)):
                if i == 0:
                    for line in range(2 * bits):
                        prefetch(blocks[group], (AHEAD + 64 * line,))
                tile = add_group(tile, records, blocks, group, simd.load(scales, (group, 0), COLUMNS), bits)
            store_tile(y, i, j, tile)

        return multiply_tile

    tall, single = tiled(ROWS), tiled(1)

    @compiled
    def multiply(y: Any, x: Any, values: Any, scales: Any, matrix: int, columns: slice, records: Any) -> None:
        _round_rows(records, x, 1 << (bits - 1))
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
def _float_multiply(y: Any, x: Any, values: Any, _: Any, matrix: int, columns: slice, panel: Any) -> None:
    cpu_blocks.multiply(y, x, values[matrix, columns], True, panel)


@functools.cache
def _task(bits: int | None) -> Callable[..., None]:
    multiply = _float_multiply if bits is None else _integer_multiply(bits)

    @compiled
    def product(task: int, operands: Any, y: np.ndarray, scratch: np.ndarray, block: tuple[int, int]) -> None:
        x, values, scales, ends, first = operands
        first = max(0, min(first[()], len(values) - len(ends)))
        _, rows, columns = grouped.place(task, y.shape, block)
        stop = rows.start
        for group in range(len(ends)):
            start, stop = grouped.rows_of(group, ends, rows.start, rows.stop)
            if start < stop:
                multiply(y[start:stop, columns], x[start:stop], values, scales, first + group, columns, scratch)
        fill(y[stop : rows.stop, columns], 0.0)

    return product


def product(x: Array, values: Array, *rest: Array, columns: int, batch: tuple[int, ...]) -> Sequence[Array]:
    rows, inner = x.shape[-2:]
    bits = bits_of(values) if values.dtype == jnp.uint8 else None
    height, dtype = (HEIGHT, x.dtype) if bits else (512, jnp.float32)
    strips, tiles = ceil(rows / height), max(1, ceil(columns / COLUMNS))
    width = COLUMNS * ceil(tiles / ceil(4 * CORES / max(1, prod(batch) * strips)))
    width = width if bits or rows <= cpu_blocks.FEW_DOTS else min(256, ceil(width / 64) * 64)
    records = floats(ceil(min(rows, height) / ROWS), ceil(inner / GROUP), ROWS * RECORD)
    y = launch(
        _task(bits),
        variant=bits,
        batch=batch,
        tasks=strips * ceil(columns / width),
        cost=(rows + 32 * min(rows, rest[1].shape[-1])) * inner * columns,
        operands=(x.astype(dtype), values, *rest),
        results=ShapeDtypeStruct((rows, columns), dtype),
        scratch=records if bits else floats(*cpu_blocks.PANEL),
        settings=(height, width),
    )
    return [y.astype(x.dtype)]
