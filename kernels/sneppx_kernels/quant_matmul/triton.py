"""The product with stored weights on NVIDIA GPUs: which kernel serves a call, and with which blocks."""

import functools
from collections.abc import Sequence
from math import ceil, prod

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import triton as grouped
from sneppx_kernels.grouped_matmul.triton import Tiling
from sneppx_kernels.grouped_matmul.triton_products import Call
from sneppx_kernels.quant_matmul import layout, xla
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.quant_matmul.layout import COLUMNS, GROUP
from sneppx_kernels.quant_matmul.triton_products import Stack, quant_decode, quant_prefill
from sneppx_kernels.runtime import gpu

DECODE_ROWS = 4
"""Up to this many rows of a matrix are multiplied in integers. With more, that would no longer keep up with memory."""

BATCH_ROWS = 64
"""Up to this many take low tiles on the tensor cores."""

MIN_SPLIT_STEPS = 4

# A step gives each thread four columns of one block. A task of 16 warps has 32 KB of INT4 in flight.
DECODE_TILINGS = tuple(Tiling(DECODE_ROWS, COLUMNS, 4 * warps * GROUP, warps, 1) for warps in (8, 16, 4))

# By family and bytes in an element of `x`: for a batch of decoded rows, then for a prompt. A weight is unpacked once
# for each tile of rows, so those of a prompt are high.
TILINGS = {
    (75, 2): ((Tiling(16, 64, 32, 4, 1),), (Tiling(64, 64, 32, 8, 1),)),
    (75, 4): ((Tiling(16, 64, 32, 4, 1),), (Tiling(64, 64, 32, 8, 1),)),
    (80, 2): ((Tiling(16, 64, 128, 4, 4),), (Tiling(128, 128, 64, 8, 3), Tiling(64, 128, 64, 4, 3))),
    (80, 4): ((Tiling(16, 64, 32, 4, 3),), (Tiling(64, 64, 32, 4, 3),)),
    (90, 2): (
        (Tiling(16, 64, 128, 4, 4), Tiling(64, 64, 128, 4, 4)),
        (Tiling(256, 128, 64, 8, 3), Tiling(128, 128, 64, 8, 4), Tiling(128, 64, 64, 4, 4)),
    ),
    (90, 4): ((Tiling(16, 64, 32, 4, 3),), (Tiling(64, 64, 32, 4, 3),)),
}

unsupported = functools.partial(gpu.unsupported, dtypes=("float32", "bfloat16", "float16"))


def uncovered(
    x: Array,
    values: Array,
    scales: Array | None,
    ends: Array,
    first: Array,
    *,
    format: WeightFormat | None,
    columns: int,
) -> str | None:
    if format is None and (reason := unsupported(values.dtype)):
        return reason
    rows, inner = x.shape[-2:]
    return grouped.beyond_limits(rows, inner, columns, ends.shape[-1])


def block_sizes(
    x: Array,
    values: Array,
    scales: Array | None,
    ends: Array,
    first: Array,
    *,
    format: WeightFormat | None,
    **_: object,
) -> Sequence[Tiling]:
    rows = x.shape[-2]
    groups = ends.shape[-1]
    if format is None:
        return grouped.tilings(rows, groups, max(x.dtype.itemsize, values.dtype.itemsize))
    if rows <= DECODE_ROWS * groups:
        most_warps = 8 if gpu.family() == 75 else 16  # More would spill registers there.
        return [tiling for tiling in DECODE_TILINGS if tiling.warps <= most_warps]
    for_batch, for_prompt = TILINGS[gpu.family(), x.dtype.itemsize]
    return for_batch if rows <= BATCH_ROWS * groups else for_prompt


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
    blocks: Tiling,
) -> Sequence[Array]:
    if format is None or scales is None:
        return grouped.product(x, values, ends, first, transposed=True, batch=batch, blocks=blocks)
    rows = x.shape[-2]
    groups = ends.shape[-1]
    if 0 in (*batch, *x.shape, columns, groups):
        return [jnp.zeros((*batch, rows, columns), x.dtype)]
    integers, x_scales = xla.round_to_int8(layout.pad(x, GROUP))
    is_decoding = blocks in DECODE_TILINGS
    call = Call(
        rows=rows,
        inner=integers.shape[-1],
        columns=columns,
        groups=groups,
        height=min(blocks.height, ceil(rows / groups)) if is_decoding else blocks.height,
        width=blocks.width,
        step=blocks.step,
        precision=gpu.dot_precision(),
        dense=groups == 1,
    )
    matrices, column_tiles, inner_groups = values.shape[-4:-1]
    stack = Stack(matrices, column_tiles, inner_groups, format.bits, format.zero_point)
    launch = functools.partial(gpu.launch, batch=batch, warps=blocks.warps, stages=blocks.stages, C=call, W=stack)
    tiles = call.row_tiles * call.column_tiles
    weights = values, scales, ends, first

    if is_decoding:
        sums = integers.reshape(*x_scales.shape, GROUP).sum(-1, dtype=jnp.int32)
        result = ShapeDtypeStruct((rows, columns), x.dtype)
        return launch(quant_decode, tasks=tiles, operands=(integers, x_scales, sums, *weights), results=[result])

    splits = _splits(call, prod(batch) * tiles)
    rounded = layout.scaled(integers, x_scales).astype(x.dtype)
    parts = ShapeDtypeStruct((splits, rows, columns), x.dtype if splits == 1 else jnp.float32)
    (y,) = launch(quant_prefill, tasks=splits * tiles, operands=(rounded, *weights), results=[parts], SPLITS=splits)
    return [y.sum(-3).astype(x.dtype)]


def _splits(call: Call, tasks: int) -> int:
    """Into how many parts to cut the inner axis, so that a few rows still fill the card."""
    if call.rows > BATCH_ROWS:
        return 1
    steps = ceil(call.inner / call.step)
    most = min(gpu.BUSY_TASKS // tasks, steps // MIN_SPLIT_STEPS)
    return max((splits for splits in range(1, most + 1) if steps % splits == 0), default=1)
