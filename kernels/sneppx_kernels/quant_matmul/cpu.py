"""The product with stored weights on a CPU: how the result is cut into tasks, and which matrix each row meets."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import cpu as grouped
from sneppx_kernels.grouped_matmul import cpu_blocks
from sneppx_kernels.quant_matmul.cpu_integers import ROWS
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.runtime.bridge import CORES, floats, launch, unsupported
from sneppx_kernels.runtime.byte_products import COLUMNS, GROUP, record_words
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.target import compiled, inlined

__all__ = ["product", "unsupported"]

HEIGHT = 72
"""The most rows that are rounded together and then meet every column of a task."""

FLOAT_HEIGHT = 512
"""Rows of a task with float weights."""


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
