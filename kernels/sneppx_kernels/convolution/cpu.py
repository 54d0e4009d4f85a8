"""Convolution on a CPU: how the work is cut into tasks."""

from collections.abc import Sequence
from math import ceil, prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.convolution import cpu_narrow, cpu_tasks
from sneppx_kernels.convolution.cpu_bands import Axis, Bands
from sneppx_kernels.convolution.cpu_tasks import Blocks, Scratch
from sneppx_kernels.convolution.windows import Window, Windows
from sneppx_kernels.convolution.xla import plus_bias
from sneppx_kernels.grouped_matmul import cpu as products
from sneppx_kernels.runtime.bridge import floats, launch, unsupported
from sneppx_kernels.runtime.matrix import PANEL, padded
from sneppx_kernels.runtime.partition import block_count, block_shape, even_size, sum_parts, wanted_tasks
from sneppx_kernels.runtime.slabs import DEPTH, WIDTH
from sneppx_kernels.runtime.target import LANES, LINE_FLOATS

__all__ = ["forward", "to_filters", "to_images", "unsupported"]

BAND_WINDOWS = 2 * DEPTH
"""The most windows in a band, and the most rows in a task's block of the filters' gradient."""
FEWEST_WINDOWS = 32
FILTER_CHANNELS = 128
"""The most channels in that block, whose pixels then fit in the L2 cache beside it."""

DEPTHWISE_CHANNELS = 192
DEPTHWISE_FLOATS = 1 << 15
"""About the most channels and floats under a depthwise band, which has little work to hide a cache miss."""
DEPTHWISE_COST = 8
"""The time of a depthwise product, in those of a dense one."""


def _is_depthwise(inputs: int, outputs: int, groups: int) -> bool:
    return inputs == outputs == groups > 1


def _is_pointwise(windows: Windows, groups: int) -> bool:
    """Whether the convolution is one matrix product of the pixels as they lie."""
    return groups == 1 and all(window == Window.fitting(window.size, 1, 1, window.dilation, 0) for window in windows)


def _one_group(x: Array) -> Array:
    """The group ends of a product that takes every pixel of these images."""
    return jnp.full((1,) * (x.ndim - 3), prod(x.shape[-4:-1]), jnp.int32)


def _cost(windows: int, taps: int, inputs: int, outputs: int, groups: int) -> int:
    if _is_depthwise(inputs, outputs, groups):
        return 2 * DEPTHWISE_COST * windows * taps * max(inputs, LANES)
    return 2 * windows * taps * inputs * max(outputs // groups, LANES)


def _depthwise_block(windows: int, channels: int, tasks: int, down: Axis, across: Axis) -> tuple[int, int]:
    """The windows and the channels of a band."""
    width = even_size(channels, DEPTHWISE_CHANNELS, LINE_FLOATS)  # Tasks should not share a cache line.
    fitting = DEPTHWISE_FLOATS // (width * down.stride * across.stride)
    shared_out = ceil(windows * ceil(channels / width) / tasks)
    two_rows = min(2 * across.windows, BAND_WINDOWS)  # Fewer would copy each row of pixels three times.
    return max(FEWEST_WINDOWS, two_rows, min(fitting, shared_out)), width


def _scratch(bands: Bands, channels: int, taps: int, packed: int, sums: tuple[int, int]) -> Scratch:
    def offsets(count: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((count,), np.int64)

    rows, columns = sums
    buffers = floats(bands.staged_floats(channels)), offsets(prod(bands.box)), offsets(taps), floats(packed)
    return Scratch._make((*buffers, floats(rows, padded(columns))))


def _convolve(
    x: Array, w: Array, bias: Array | None, windows: Windows, groups: int, transposed: bool, batch: tuple[int, ...]
) -> Array:
    """The convolution or its transpose."""
    images, height, width, inputs = x.shape[-4:]
    outputs = groups * w.shape[-2] if transposed else w.shape[-1]
    down, across = (Axis.of(window, transposed) for window in windows)
    shape = images, down.outputs, across.outputs, outputs
    if 0 in (*shape, height, width, inputs):
        return plus_bias(jnp.zeros((*batch, *shape), x.dtype), bias)
    if _is_pointwise(windows, groups):
        (y,) = products.product(x, w.squeeze(-4), _one_group(x), transposed=transposed, batch=batch)
        return plus_bias(y, bias)
    if groups == 1 and cpu_narrow.pays(inputs, outputs, down, across):
        by_tap = jax.lax.collapse(w if transposed else w.mT, w.ndim - 4, w.ndim - 1)[..., None, None, :, :]
        every_pixel = Window.fitting(height, 1, 1, 1, 0), Window.fitting(width, 1, 1, 1, 0)
        terms = _convolve(x.astype(jnp.float32), by_tap.astype(jnp.float32), None, every_pixel, 1, True, batch)
        return plus_bias(cpu_narrow.add_taps(terms, down, across).astype(x.dtype), bias)

    count = images * down.windows * across.windows
    taps = down.taps * across.taps
    cost = _cost(count, taps, inputs, outputs, groups)
    depthwise = _is_depthwise(inputs, outputs, groups)
    if depthwise:
        band_windows, channels = _depthwise_block(count, inputs, wanted_tasks(cost, prod(batch)), down, across)
        blocks = Blocks(1, channels, channels)
    else:
        tasks = wanted_tasks(cost // groups, prod(batch) * groups)
        smallest = FEWEST_WINDOWS, PANEL
        band_windows, filters = block_shape((count, outputs // groups), tasks, smallest, (BAND_WINDOWS, WIDTH))
        blocks = Blocks(groups, inputs // groups, filters)
    bands = Bands.of(images, down, across, band_windows)
    depth = taps if depthwise else DEPTH
    in_place = x.dtype == jnp.float32
    sums = 0 if in_place and down.phases * across.phases == 1 else prod(bands.box), blocks.outputs
    no_bias = jnp.zeros((1,) * len(batch) + (0,), x.dtype)
    return launch(
        cpu_tasks.convolution(depthwise, in_place),
        variant=depthwise,
        batch=batch,
        tasks=bands.total * blocks.groups * ceil(outputs / (blocks.groups * blocks.outputs)),
        cost=cost,
        operands=(x, w, no_bias if bias is None else bias),
        results=ShapeDtypeStruct(shape, x.dtype),
        scratch=_scratch(bands, blocks.inputs, depth, depth * blocks.outputs, sums),
        settings=(bands, blocks, transposed),
    )


def forward(
    x: Array, w: Array, bias: Array | None, *, windows: Windows, groups: int, batch: tuple[int, ...]
) -> Sequence[Array]:
    return [_convolve(x, w, bias, windows, groups, False, batch)]


def to_images(y: Array, w: Array, *, windows: Windows, groups: int, batch: tuple[int, ...]) -> Sequence[Array]:
    return [_convolve(y, w, None, windows, groups, True, batch)]


def to_filters(x: Array, y: Array, *, windows: Windows, groups: int, batch: tuple[int, ...]) -> Sequence[Array]:
    """Tasks take blocks of the filters. If those are too few, each block is summed in shares of the bands."""
    images, height, width, inputs = x.shape[-4:]
    outputs = y.shape[-1]
    down, across = (Axis.of(window, False) for window in windows)
    count = images * down.windows * across.windows
    taps = down.taps * across.taps
    shape = down.taps, across.taps, inputs // groups, outputs
    if 0 in (count, height, width, *shape):
        return [jnp.zeros((*batch, *shape), x.dtype)]
    if _is_pointwise(windows, groups):
        return [products.outer(x, y, _one_group(x), batch=batch)[0].reshape(*batch, *shape)]

    cost = _cost(count, taps, inputs, outputs, groups)
    tasks = wanted_tasks(cost, prod(batch))
    depthwise = _is_depthwise(inputs, outputs, groups)
    if depthwise:
        band_windows, channels = _depthwise_block(count, inputs, tasks, down, across)
        blocks = Blocks(1, 1, channels)
    else:
        most_shares = ceil(count / (2 * BAND_WINDOWS))
        largest = min(ceil(BAND_WINDOWS / taps), FILTER_CHANNELS), WIDTH
        group_shape = inputs // groups, outputs // groups
        group_tasks = ceil(tasks / (groups * most_shares))
        channels, filters = block_shape(group_shape, group_tasks, (LINE_FLOATS, PANEL), largest)
        band_windows = BAND_WINDOWS if channels * down.stride * across.stride <= FILTER_CHANNELS else DEPTH
        blocks = Blocks(groups, channels, filters)
    bands = Bands.of(images, down, across, band_windows)
    block_tasks = blocks.groups * block_count((inputs // groups, outputs // blocks.groups), blocks[1:])
    shares = min(bands.total, ceil(tasks / block_tasks))
    rows = taps * min(blocks.inputs, inputs // groups)
    parts = launch(
        cpu_tasks.filters_gradient(depthwise),
        variant=depthwise,
        batch=batch,
        tasks=shares * block_tasks,
        cost=cost,
        operands=(x, y),
        results=floats(shares, taps, *shape[2:]),
        scratch=_scratch(bands, channels, rows, 0 if depthwise else DEPTH * blocks.outputs, (rows, blocks.outputs)),
        settings=(bands, blocks),
    )
    return [sum_parts(parts, axis=-4).reshape(*batch, *shape).astype(x.dtype)]
