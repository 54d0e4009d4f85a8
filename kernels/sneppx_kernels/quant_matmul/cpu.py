"""The product with stored weights on a CPU: how the result is cut into tasks, and which matrix each row meets."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import cpu as grouped
from sneppx_kernels.quant_matmul.cpu_integers import ROWS, scratch_for
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.runtime.bridge import CORES, Arrays, launch, unsupported
from sneppx_kernels.runtime.byte_products import COLUMNS
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.partition import block_count, wanted_tasks
from sneppx_kernels.runtime.target import compiled

__all__ = ["gated_product", "product", "unsupported"]

HEIGHT = 72
"""The most rows that are rounded together and then meet every column of a task."""


@functools.cache
def _task(format: WeightFormat) -> Callable[..., None]:
    multiply = format.cpu_product.load()(format)

    @compiled
    def product(
        task: int, operands: Arrays, y: np.ndarray, scratch: Arrays, settings: tuple[tuple[int, int], int]
    ) -> None:
        x, values, scales, ends, wanted_first = operands
        block, gated = settings
        first = grouped.first_matrix(wanted_first, values, ends)
        _, rows, columns = grouped.place(task, y.shape, block)
        stop = rows.start
        for group in range(len(ends)):
            start, stop = grouped.rows_of(group, ends, rows.start, rows.stop)
            if start < stop:
                matrix = values[first + group], scales[first + group]
                multiply(y[start:stop, columns], x[start:stop], matrix, columns.start, gated != 0, scratch)
        fill(y[stop : rows.stop, columns], 0.0)

    return product


def _block_shape(rows: int, columns: int, tasks: int) -> tuple[int, int]:
    """Whole register tiles for one of about `tasks` tasks. Each task rounds its rows, so blocks are kept wide."""
    strips = max(1, ceil(rows / HEIGHT))
    if strips > CORES:
        strips = ceil(strips / CORES) * CORES
    height = ROWS * max(1, ceil(rows / strips / ROWS))
    tasks_in_strip = ceil(tasks / strips)
    width = COLUMNS * max(1, ceil(columns / tasks_in_strip / COLUMNS))
    return height, width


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
    gated: bool = False,
) -> Sequence[Array]:
    if format is None:
        return grouped.product_from_stack(x, values, ends, first, transposed=True, batch=batch, normwise=True)
    rows, inner = x.shape[-2:]
    matrices_read = min(rows, ends.shape[-1])
    cost = (rows + 32 * matrices_read) * inner * columns
    if gated:
        columns //= 2
    height, width = _block_shape(rows, columns, wanted_tasks(cost, prod(batch)))
    y = launch(
        _task(format),
        variant=format.name,
        batch=batch,
        tasks=block_count((rows, columns), (height, width)),
        cost=cost,
        operands=(x, values, scales, ends, first),
        results=ShapeDtypeStruct((rows, columns), x.dtype),
        scratch=scratch_for(format, height, inner, x.dtype),
        settings=((height, width), gated),
    )
    return [y]


gated_product = functools.partial(product, gated=True)
