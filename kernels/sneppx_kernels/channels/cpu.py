"""Sums over the pixels on a CPU: one pass over memory, with partial sums for each few rows."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import floats, launch
from sneppx_kernels.runtime.matrix import copy, fill
from sneppx_kernels.runtime.partition import wanted_tasks
from sneppx_kernels.runtime.simd import load_within, maximum, splat, store_within
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["extent", "powers", "sums", "unsupported"]

PART_PIXELS = 4096
"""About the most pixels that one task sums, which bounds the rounding error."""
FEWEST_PIXELS = 32
"""And the fewest, so that the partial sums stay small beside the images."""


def unsupported(dtype: np.dtype) -> str | None:
    return bridge.unsupported(dtype, ("float32",))


def task_count(pixels: int, cost: int, batch: tuple[int, ...]) -> int:
    for_threads = min(wanted_tasks(cost, math.prod(batch)), pixels // FEWEST_PIXELS)
    return max(1, for_threads, math.ceil(pixels / PART_PIXELS))


@inlined
def _lines_of(task: int, tasks: int, x: np.ndarray) -> range:
    lines = x.shape[0] * x.shape[1]
    return range(task * lines // tasks, (task + 1) * lines // tasks)


@compiled
def _extent(task: int, x: np.ndarray, parts: np.ndarray, found: np.ndarray, _: tuple[()]) -> None:
    """Finds the greatest of `-x`, the greatest of `x`, and the sum."""
    _images, height, width, channels = x.shape
    fill(found[:2], -np.inf)
    fill(found[2:], 0.0)
    for line in _lines_of(task, len(parts), x):
        n, i = divmod(line, height)
        for c in range(0, channels, LANES):
            negated_low = load_within(found, (0, c), LANES)
            top = load_within(found, (1, c), LANES)
            total = splat(0.0, LANES)
            for j in range(width):
                value = load_within(x, (n, i, j, c), LANES)
                negated_low = maximum(0.0 - value, negated_low)
                top = maximum(value, top)
                total += value
            store_within(found, (0, c), negated_low)
            store_within(found, (1, c), top)
            store_within(found, (2, c), load_within(found, (2, c), LANES) + total)
    copy(parts[task], found)


@compiled
def _framed_sums(
    task: int, operands: tuple[np.ndarray, ...], parts: np.ndarray, sums: np.ndarray, of_squares: int
) -> None:
    """Finds the sums of `y * framed` and of `y`. With `of_squares`, the framed values stand for `y`."""
    y, x, center, scale = operands
    _, height, width, channels = x.shape
    fill(sums, 0.0)
    for line in _lines_of(task, len(parts), x):
        n, i = divmod(line, height)
        for c in range(0, channels, LANES):
            half_center = 0.5 * load_within(center, (c,), LANES)
            twice_scale = 2.0 * load_within(scale, (c,), LANES)
            products = total = splat(0.0, LANES)
            for j in range(width):
                framed = (0.5 * load_within(x, (n, i, j, c), LANES) - half_center) * twice_scale
                factor = framed if of_squares else load_within(y, (n, i, j, c), LANES)
                products += factor * framed
                total += factor
            store_within(sums, (0, c), load_within(sums, (0, c), LANES) + products)
            store_within(sums, (1, c), load_within(sums, (1, c), LANES) + total)
    copy(parts[task], sums)


def _launch(
    task: Callable[..., None],
    x: Array,
    operands: object,
    quantities: int,
    batch: tuple[int, ...],
    settings: object = (),
) -> Array:
    """Each task's part of some quantities, as [*batch, tasks, quantities, channels]."""
    pixels = math.prod(x.shape[-4:-1])
    channels = x.shape[-1]
    cost = 20 * pixels * max(channels, LANES)
    count = task_count(pixels, cost, batch)
    return launch(
        task,
        batch=batch,
        tasks=count,
        cost=cost,
        operands=operands,
        results=floats(count, quantities, channels),
        scratch=floats(quantities, channels),
        settings=settings,
    )


def extent(x: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    negated_lows, tops, totals = jnp.unstack(_launch(_extent, x, x, 3, batch), axis=-2)
    return -negated_lows.max(-2), totals.sum(-2) / math.prod(x.shape[-4:-1]), tops.max(-2)


def sums(y: Array, x: Array, center: Array, scale: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    parts = _launch(_framed_sums, x, (y, x, center, scale), 2, batch, settings=False)
    return jnp.unstack(parts.sum(-3), axis=-2)


def powers(x: Array, center: Array, scale: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    parts = _launch(_framed_sums, x, (x, x, center, scale), 2, batch, settings=True)
    return jnp.unstack(parts.sum(-3), axis=-2)
