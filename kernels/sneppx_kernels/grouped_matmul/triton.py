"""The grouped product on NVIDIA GPUs: with which blocks its kernels run."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul.triton_products import Call, grouped_outer, grouped_product
from sneppx_kernels.runtime import gpu

MAX_GROUPS = 4095
"""Each task reads the ends of all groups to find its own."""

FEW_ROWS = 32
"""With no more rows in the mean group, a product is bound by reading the matrices."""


class Tiling(NamedTuple):
    height: int  # Of a task's tile of the result.
    width: int
    step: int  # Along the summed axis.
    warps: int
    stages: int


# By family and bytes in an element. On sm_90, each four warps multiply 64 rows straight from shared memory.
TILINGS = {
    (75, 2): (Tiling(64, 64, 16, 8, 1),),
    (75, 4): (Tiling(64, 64, 16, 8, 1),),
    (80, 2): (Tiling(128, 128, 32, 4, 4), Tiling(128, 256, 32, 8, 3), Tiling(64, 64, 64, 4, 3)),
    (80, 4): (Tiling(64, 64, 32, 4, 3),),
    (90, 2): (Tiling(128, 256, 64, 8, 3), Tiling(128, 128, 64, 8, 3), Tiling(64, 64, 64, 4, 4)),
    (90, 4): (Tiling(128, 64, 32, 8, 3), Tiling(64, 64, 32, 4, 3)),
}

# Narrow tiles make enough tasks, and long steps keep enough bytes in flight.
FEW_ROWS_TILINGS = {
    (75, 2): (Tiling(16, 32, 32, 4, 1),),
    (75, 4): (Tiling(16, 32, 32, 4, 1),),
    (80, 2): (Tiling(16, 64, 128, 4, 4), Tiling(16, 32, 256, 4, 4)),
    (80, 4): (Tiling(16, 64, 64, 4, 4),),
    (90, 2): (Tiling(16, 64, 128, 4, 5), Tiling(16, 32, 256, 4, 5)),
    (90, 4): (Tiling(16, 64, 64, 4, 4),),
}

unsupported = functools.partial(gpu.unsupported, dtypes=("float32", "bfloat16", "float16"))


def beyond_limits(rows: int, inner: int, columns: int, groups: int) -> str | None:
    if groups > MAX_GROUPS:
        return f"a call may have {MAX_GROUPS} groups, not {groups}"
    if max(rows * inner, rows * columns, inner * columns) > gpu.MAX_ELEMENTS:
        return f"the rows, the result and one matrix may each have {gpu.MAX_ELEMENTS} elements"
    return None


def uncovered(x: Array, other: Array, ends: Array, *, transposed: bool = False) -> str | None:
    """`other` is the stack of matrices for a product, and `y` for `outer`."""
    rows, inner = x.shape[-2:]
    return beyond_limits(rows, inner, other.shape[-2 if transposed else -1], ends.shape[-1])


def tilings(rows: int, groups: int, itemsize: int) -> Sequence[Tiling]:
    table = FEW_ROWS_TILINGS if rows <= FEW_ROWS * groups else TILINGS
    return table[gpu.family(), itemsize]


def block_sizes(x: Array, other: Array, ends: Array, **_: object) -> Sequence[Tiling]:
    if other.ndim == x.ndim:  # The tiles of `outer` are cut from the matrices, however few the rows.
        return TILINGS[gpu.family(), x.dtype.itemsize]
    return tilings(x.shape[-2], ends.shape[-1], x.dtype.itemsize)


def _call(x: Array, columns: int, ends: Array, blocks: Tiling, dense: bool = False) -> Call:
    rows, inner = x.shape[-2:]
    groups = ends.shape[-1]
    return Call(rows, inner, columns, groups, blocks.height, blocks.width, blocks.step, gpu.dot_precision(), dense)


def product(
    x: Array,
    w: Array,
    ends: Array,
    first: Array | None = None,
    *,
    transposed: bool,
    batch: tuple[int, ...],
    blocks: Tiling,
) -> Sequence[Array]:
    """With `first`, the groups take consecutive matrices from there on, and a single group takes every row."""
    dense = first is not None and ends.shape[-1] == 1
    call = _call(x, w.shape[-2 if transposed else -1], ends, blocks, dense)
    result = ShapeDtypeStruct((call.rows, call.columns), x.dtype)
    if 0 in (*batch, *result.shape, call.inner, call.groups):
        return [jnp.zeros(batch + result.shape, x.dtype)]
    return gpu.launch(
        grouped_product,
        batch=batch,
        tasks=call.row_tiles * call.column_tiles,
        operands=(x, w, ends, first),
        results=[result],
        warps=blocks.warps,
        stages=blocks.stages,
        C=call,
        MATRICES=w.shape[-3],
        TRANSPOSED=transposed,
    )


def outer(x: Array, y: Array, ends: Array, *, batch: tuple[int, ...], blocks: Tiling) -> Sequence[Array]:
    call = _call(x, y.shape[-1], ends, blocks)
    result = ShapeDtypeStruct((call.groups, call.inner, call.columns), x.dtype)
    if 0 in (*batch, *result.shape, call.rows):
        return [jnp.zeros(batch + result.shape, x.dtype)]
    return gpu.launch(
        grouped_outer,
        batch=batch,
        tasks=call.groups * call.inner_tiles * call.column_tiles,
        operands=(x, y, ends),
        results=[result],
        warps=blocks.warps,
        stages=blocks.stages,
        C=call,
    )
