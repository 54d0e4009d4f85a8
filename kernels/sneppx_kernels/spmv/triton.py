"""Sparse products on NVIDIA GPUs: which kernel serves a call, and with which blocks."""

import functools
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime import gpu
from sneppx_kernels.runtime.batch import common_batch, over_batch
from sneppx_kernels.spmv import triton_merge as merge
from sneppx_kernels.spmv import xla
from sneppx_kernels.spmv.layouts import Columns, Layout, Rows, Strategy
from sneppx_kernels.spmv.sums import in_float64
from sneppx_kernels.spmv.triton_products import Shape, spmv_rows, spmv_sample


class Sizes(NamedTuple):
    vector: int  # Entries that a task has in flight, for a vector.
    dense: int  # Elements of the dense operand that it has in flight, for a matrix.
    part: int  # Steps of the merge path in a task.


SIZES = {75: Sizes(256, 2048, 512), 80: Sizes(512, 4096, 1024), 90: Sizes(512, 4096, 1024)}

unsupported = functools.partial(gpu.unsupported, dtypes=("float32", "float64", "bfloat16", "float16"))


def uncovered(first: Array, x: Array, a: Layout, *, shape: tuple[int, int], **_: object) -> str | None:
    if max(*shape, a.size) > gpu.MAX_ELEMENTS:
        return f"a matrix may have {gpu.MAX_ELEMENTS} rows, columns and entries"
    return None


def product(
    values: Array,
    x: Array,
    a: Layout,
    *,
    shape: tuple[int, int],
    transposed: bool,
    strategy: Strategy,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    if transposed or not isinstance(a, Rows | Columns):  # The entries of a row are scattered, and not worth sorting.
        scatter = functools.partial(xla.product_for_gpu, shape=shape, transposed=transposed, strategy=strategy)
        return over_batch(scatter, batch, values, x, a)
    dims = Shape(*shape, a.size, x.shape[-1])
    if 0 in (*batch, *shape, dims.entries, dims.width):
        return [jnp.zeros((*batch, dims.rows, dims.width), x.dtype)]
    if isinstance(a, Rows) and dims.width == 1 and strategy.gpu not in ("scalar_csr", "vector_csr"):
        return [_merge_path(values, x, a, dims, batch)[..., None]]
    one_lane = isinstance(a, Columns) or strategy.gpu == "scalar_csr"

    def by_rows(values: Array, x: Array) -> Array:
        return _by_rows(values, x, a, dims, batch, one_lane)[0]

    return [in_float64(by_rows, values, x) if strategy.long_rows else by_rows(values, x)]


def _block(dims: Shape) -> tuple[int, int]:
    """The entries and the dense columns that a task takes at a time."""
    sizes = SIZES[gpu.family()]
    dense = gpu.power_of_two(dims.width, high=64)
    return min(sizes.vector, sizes.dense // dense), dense


def _by_rows(
    values: Array, x: Array, a: Rows | Columns, dims: Shape, batch: tuple[int, ...], one_lane: bool
) -> list[Array]:
    entries, dense = _block(dims)
    if one_lane:
        lanes = 1
    else:
        half_mean_row = ceil(dims.entries / dims.rows / 2)
        most_lanes = entries if dims.width == 1 else 8
        lanes = gpu.power_of_two(half_mean_row, 2, most_lanes)
    rows_per_task = entries // lanes
    row_ptrs = a[0]  # ELL has none, and the kernel does not read what stands in for them.
    return gpu.launch(
        spmv_rows,
        batch=batch,
        tasks=ceil(dims.rows / rows_per_task) * ceil(dims.width / dense),
        operands=(values, x, row_ptrs, a.col_indices),
        results=[ShapeDtypeStruct((dims.rows, dims.width), x.dtype)],
        S=dims,
        ELL=isinstance(a, Columns),
        ROWS=rows_per_task,
        LANES=lanes,
        DENSE=dense,
    )


def _merge_path(values: Array, x: Array, a: Rows, dims: Shape, batch: tuple[int, ...]) -> Array:
    part = SIZES[gpu.family()].part
    parts = ceil((dims.rows + dims.entries) / part)
    launch = functools.partial(gpu.launch, batch=batch, S=dims, PART=part)
    carried = ShapeDtypeStruct((parts,), x.dtype)
    (first_rows,) = launch(
        merge.spmv_merge_split,
        batch=a.row_ptrs.shape[:-1],
        tasks=parts // 128 + 1,
        operands=[a.row_ptrs],
        results=[ShapeDtypeStruct((parts + 1,), jnp.int32)],
        PARTS=parts,
        BLOCK=128,
    )
    y, carries = launch(
        merge.spmv_merge,
        tasks=parts,
        operands=(values, x, *a, first_rows),
        results=[ShapeDtypeStruct((dims.rows,), x.dtype), carried],
        ROWS=128,
    )
    rows, sums = launch(
        merge.spmv_merge_carries,
        tasks=ceil(parts / 16),
        operands=(a.row_ptrs, first_rows, carries),
        results=[ShapeDtypeStruct((parts,), jnp.int32), carried],
        PARTS=parts,
        BLOCK=16,
        LANES=64,
    )
    # No row comes twice, so the order of these additions cannot matter.
    return over_batch(lambda y, rows, sums: y.at[rows].add(sums, mode="drop"), batch, y, rows, sums)


def sample(y: Array, x: Array, a: Layout, *, shape: tuple[int, int], batch: tuple[int, ...]) -> Sequence[Array]:
    dims = Shape(*shape, a.size, x.shape[-1])
    if 0 in (*batch, *shape, dims.entries, dims.width):
        return [jnp.zeros((*batch, dims.entries), x.dtype)]
    coordinates = over_batch(lambda a: a.coordinates(dims.rows), common_batch(len(batch), a), a)
    entries, dense = _block(dims)
    return gpu.launch(
        spmv_sample,
        batch=batch,
        tasks=ceil(dims.entries / entries),
        operands=(y, x, *coordinates),
        results=[ShapeDtypeStruct((dims.entries,), x.dtype)],
        S=dims,
        ENTRIES=entries,
        DENSE=dense,
    )
