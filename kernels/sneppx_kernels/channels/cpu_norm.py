"""Batch and group norm with an activation on a CPU: two passes over the pixels forwards, and two backwards.

Every pass gives a thread the same pixels, which stay in its cache. Between the passes, XLA works out a few numbers for
each channel. The backward pass computes the activation's argument again, so only `x` is kept for it.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from sneppx_kernels.channels.cpu import task_count
from sneppx_kernels.grouped_matmul.cpu_activations import NUMBERS, activate
from sneppx_kernels.rows.cpu import COST
from sneppx_kernels.runtime.bridge import Arrays, Tree, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.partition import sum_parts
from sneppx_kernels.runtime.simd import Lanes, load_within, multiply_add, splat, store_within, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "unsupported"]

TILE = 8
"""Pixels that share one load of their channels' numbers, and one update of the sums."""
SAMPLES = 16

Settings = tuple[int, int]
"""The number of tasks, and that of the activation."""


@inlined
def _share(task: int, tasks: int, x: np.ndarray) -> tuple[int, int]:
    return task * len(x) // tasks, (task + 1) * len(x) // tasks


@inlined
def _load_affine(mean: np.ndarray, scale: np.ndarray, bias: np.ndarray, c: int) -> tuple[Lanes, Lanes, Lanes]:
    return load_within(mean, (c,), LANES), load_within(scale, (c,), LANES), load_within(bias, (c,), LANES)


@inlined
def _add_to(sums: np.ndarray, c: int, first: Lanes, second: Lanes) -> None:
    store_within(sums, (0, c), load_within(sums, (0, c), LANES) + first)
    store_within(sums, (1, c), load_within(sums, (1, c), LANES) + second)


@inlined
def _through_activation(dy: Lanes, argument: Lanes, activation: int) -> Lanes:
    _, slope = activate(argument, activation)
    return where(slope == 0.0, 0.0, dy * slope)


@compiled
def _moments(task: int, operands: Arrays, parts: np.ndarray, _: tuple[()], settings: Settings) -> None:
    """The sums of `x - center` and of its square."""
    x, centers = operands
    start, stop = _share(task, settings[0], x)
    fill(parts[task], 0.0)
    for first in range(start, stop, TILE):
        for c in range(0, x.shape[1], LANES):
            center = load_within(centers, (c,), LANES)
            total = squares = splat(0.0, LANES)
            for pixel in range(first, min(first + TILE, stop)):
                centered = load_within(x, (pixel, c), LANES) - center
                total += centered
                squares += centered * centered
            _add_to(parts[task], c, total, squares)


@compiled
def _normalize(task: int, operands: Arrays, y: np.ndarray, _: tuple[()], settings: Settings) -> None:
    x, means, scales, biases = operands
    tasks, activation = settings
    start, stop = _share(task, tasks, x)
    for first in range(start, stop, TILE):
        for c in range(0, x.shape[1], LANES):
            mean, scale, bias = _load_affine(means, scales, biases, c)
            for pixel in range(first, min(first + TILE, stop)):
                centered = load_within(x, (pixel, c), LANES) - mean
                store_within(y, (pixel, c), activate(multiply_add(centered, scale, bias), activation)[0])


@compiled
def _gradient_sums(task: int, operands: Arrays, parts: np.ndarray, _: tuple[()], settings: Settings) -> None:
    """The sums of the gradient in the activation's argument, and of that times `x - mean`."""
    x, means, scales, biases, dy = operands
    tasks, activation = settings
    start, stop = _share(task, tasks, x)
    fill(parts[task], 0.0)
    for first in range(start, stop, TILE):
        for c in range(0, x.shape[1], LANES):
            mean, scale, bias = _load_affine(means, scales, biases, c)
            total = products = splat(0.0, LANES)
            for pixel in range(first, min(first + TILE, stop)):
                centered = load_within(x, (pixel, c), LANES) - mean
                argument = multiply_add(centered, scale, bias)
                gradient = _through_activation(load_within(dy, (pixel, c), LANES), argument, activation)
                total += gradient
                products += gradient * centered
            _add_to(parts[task], c, total, products)


@compiled
def _gradient(task: int, operands: Arrays, dx: np.ndarray, _: tuple[()], settings: Settings) -> None:
    """What flows through the statistics is `from_mean + from_variance * (x - mean)`."""
    x, means, scales, biases, dy, from_means, from_variances = operands
    tasks, activation = settings
    start, stop = _share(task, tasks, x)
    for first in range(start, stop, TILE):
        for c in range(0, x.shape[1], LANES):
            mean, scale, bias = _load_affine(means, scales, biases, c)
            from_mean = load_within(from_means, (c,), LANES)
            from_variance = load_within(from_variances, (c,), LANES)
            for pixel in range(first, min(first + TILE, stop)):
                centered = load_within(x, (pixel, c), LANES) - mean
                argument = multiply_add(centered, scale, bias)
                gradient = _through_activation(load_within(dy, (pixel, c), LANES), argument, activation)
                store_within(dx, (pixel, c), gradient * scale + (from_mean + from_variance * centered))


class _Passes:
    """The passes over one `x`, and the sums and copies that lead from channels to groups and back."""

    def __init__(self, x: Array, groups: int, activation: str | None, batch: tuple[int, ...]) -> None:
        self.x = x
        self.batch = batch
        self.pixels, self.channels = x.shape[-2:]
        self.groups = groups
        self.group_width = self.channels // groups
        self.cost = COST * self.pixels * max(self.channels, LANES)
        self.tasks = task_count(self.pixels, self.cost, batch)
        self.settings = self.tasks, NUMBERS[activation]

    def _launch(self, task: Callable[..., None], operands: Sequence[Array], results: Tree) -> Array:
        return launch(
            task,
            batch=self.batch,
            tasks=self.tasks,
            cost=self.cost,
            operands=(self.x, *operands),
            results=results,
            settings=self.settings,
        )

    def map(self, task: Callable[..., None], *operands: Array) -> Array:
        return self._launch(task, operands, ShapeDtypeStruct(self.x.shape[-2:], self.x.dtype))

    def sums(self, task: Callable[..., None], *operands: Array) -> Sequence[Array]:
        parts = self._launch(task, operands, floats(self.tasks, 2, self.channels))
        return jnp.unstack(sum_parts(parts, axis=-3), axis=-2)

    def by_group(self, x: Array) -> Array:
        """The sum over each group's channels."""
        return sum_parts(x.reshape(*x.shape[:-1], self.groups, self.group_width), axis=-1)

    def by_channel(self, x: Array) -> Array:
        return jnp.repeat(x, self.group_width, axis=-1)


def forward(
    x: Array, gain: Array, bias: Array, *, groups: int, epsilon: float, activation: str | None, batch: tuple[int, ...]
) -> Sequence[Array]:
    passes = _Passes(x, groups, activation, batch)
    # Moments about the mean of a few pixels do not cancel, and need no pass of their own to find that center.
    sample = x[..., :: math.ceil(passes.pixels / SAMPLES), :].astype(jnp.float32)
    center = sum_parts(sample, axis=-2) / sample.shape[-2]
    offset, squares = (total / passes.pixels for total in passes.sums(_moments, center))
    mean = passes.by_group(center + offset) / passes.group_width
    distance = center - passes.by_channel(mean) + offset
    variance = passes.by_group(jnp.maximum(squares - offset**2, 0) + distance**2) / passes.group_width
    inverse_deviation = lax.rsqrt(variance + epsilon)
    y = passes.map(_normalize, passes.by_channel(mean), gain * passes.by_channel(inverse_deviation), bias)
    return y, mean, inverse_deviation, mean, variance


def backward(
    x: Array,
    gain: Array,
    bias: Array,
    y: Array,
    center: Array,
    inverse_deviation: Array,
    dy: Array,
    dmean: Array,
    dvariance: Array,
    *,
    groups: int,
    epsilon: float,
    activation: str | None,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    passes = _Passes(x, groups, activation, batch)
    scale = gain * passes.by_channel(inverse_deviation)
    operands = passes.by_channel(center), scale, bias, dy
    dbias, products = passes.sums(_gradient_sums, *operands)
    dgain = products * passes.by_channel(inverse_deviation)
    dmean = dmean - passes.by_group(scale * dbias)
    dvariance = dvariance - 0.5 * inverse_deviation * passes.by_group(scale * dgain)
    count = passes.pixels * passes.group_width
    dx = passes.map(_gradient, *operands, passes.by_channel(dmean / count), passes.by_channel(2 * dvariance / count))
    return dx, dgain, dbias
