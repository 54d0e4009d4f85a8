"""`dy @ w` for stored weights on a CPU: how the result is cut into tasks, and which inner product they use."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod

import numpy as np
from jax import Array

from sneppx_kernels.grouped_matmul import cpu as grouped
from sneppx_kernels.quant_matmul import cpu_slabs
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.quant_matmul.unrounded import through_floats
from sneppx_kernels.runtime import int16_pairs
from sneppx_kernels.runtime.batch import over_batch
from sneppx_kernels.runtime.bridge import Arrays, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import TILE_ROWS, fill
from sneppx_kernels.runtime.partition import TASKS_PER_CORE, block_count, block_shape, even_size, wanted_tasks
from sneppx_kernels.runtime.target import compiled

__all__ = ["product", "unsupported"]

MANY_ROWS = 128
"""From this many rows, x86 multiplies 16-bit integers. For fewer, unpacking the weights takes most of the time."""

SMALLEST_BLOCK = 8 * TILE_ROWS, 64
LARGEST_BLOCK = 88 * TILE_ROWS, 640
"""The bounds on the block of the result that one task computes."""


@functools.cache
def _task(bits: int, as_int16: bool) -> Callable[..., None]:
    add_product = cpu_slabs.by_int16(bits) if as_int16 else cpu_slabs.by_floats(bits)

    @compiled
    def backward(task: int, operands: Arrays, dx: np.ndarray, scratch: Arrays, block: tuple[int, int]) -> None:
        dy, values, scales, ends, wanted_first = operands
        first = grouped.first_matrix(wanted_first, values, ends)
        _, rows, columns = grouped.place(task, dx.shape, block)
        fill(dx[rows, columns], 0.0)
        for group in range(len(ends)):
            start, stop = grouped.rows_of(group, ends, rows.start, rows.stop)
            if start < stop:
                matrix = values[first + group], scales[first + group]
                add_product(dx[start:stop, columns], dy[start:stop], matrix, columns.start, scratch)

    return backward


def _block_shape(rows: int, inner: int, threads: int) -> tuple[int, int]:
    """A task unpacks its columns of the weights and rounds its rows, so there are as few as keep the threads busy."""
    tallest, widest = LARGEST_BLOCK
    lowest, narrowest = SMALLEST_BLOCK
    width = even_size(inner, widest, narrowest)
    strips = ceil(rows / (tallest * threads)) * threads
    height = even_size(rows, max(ceil(rows / strips), 2 * lowest), TILE_ROWS)
    return block_shape((rows, inner), threads, (TILE_ROWS, narrowest), (height, width))


def product(
    x: Array,
    values: Array,
    scales: Array | None,
    ends: Array,
    first: Array,
    *,
    format: WeightFormat | None,
    features: tuple[int, int],
    transposed: bool,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    if format is None:
        return grouped.product_from_stack(x, values, ends, first, transposed=transposed, batch=batch, normwise=True)
    if transposed:  # Only forward-mode derivatives come here.
        one_example = functools.partial(through_floats, format=format, features=features, transposed=True)
        return over_batch(one_example, batch, x, values, scales, ends, first)

    rows = x.shape[-2]
    columns, inner = features
    cost = (rows + 32 * min(rows, ends.shape[-1])) * inner * columns
    threads = ceil(wanted_tasks(cost, prod(batch)) / TASKS_PER_CORE)
    block = _block_shape(max(rows, 1), inner, threads)
    as_int16 = rows >= MANY_ROWS and int16_pairs.IS_FAST
    dx = launch(
        _task(format.bits, as_int16),
        variant=(format.name, as_int16),
        batch=batch,
        tasks=block_count((rows, inner), block),
        cost=cost,
        operands=(x, values, scales, ends, first),
        results=floats(rows, inner),
        scratch=cpu_slabs.scratch_for(block[1]),
        settings=block,
    )
    return [dx.astype(x.dtype)]
