"""Sums over the pixels on a CPU: one pass over memory, with partial sums for each few rows."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import CORES, floats, launch
from sneppx_kernels.runtime.matrix import copy, fill
from sneppx_kernels.runtime.simd import load_within, splat, store_within
from sneppx_kernels.runtime.target import LANES, compiled

__all__ = ["moments", "sums", "unsupported"]

PART_PIXELS = 4096
"""About the most pixels that one task sums, which bounds the rounding error."""


def unsupported(dtype: np.dtype) -> str | None:
    return bridge.unsupported(dtype, ("float32",))


@compiled
def _centered_sums(
    task: int, operands: tuple[np.ndarray, ...], parts: np.ndarray, sums: np.ndarray, _: tuple[()]
) -> None:
    y, y_center, x, x_center = operands
    images, height, width, channels = x.shape
    fill(sums, 0.0)
    for line in range(task * images * height // len(parts), (task + 1) * images * height // len(parts)):
        n, i = divmod(line, height)
        for c in range(0, channels, LANES):
            y_mid, x_mid = load_within(y_center, (c,), LANES), load_within(x_center, (c,), LANES)
            products = total = splat(0.0, LANES)
            for j in range(width):
                centered = load_within(y, (n, i, j, c), LANES) - y_mid
                products += centered * (load_within(x, (n, i, j, c), LANES) - x_mid)
                total += centered
            store_within(sums, (0, c), load_within(sums, (0, c), LANES) + products)
            store_within(sums, (1, c), load_within(sums, (1, c), LANES) + total)
    copy(parts[task], sums)


def _launch(y: Array, y_center: Array, x: Array, x_center: Array, batch: tuple[int, ...]) -> Sequence[Array]:
    """The sums of `(y - y_center) * (x - x_center)` and of `y - y_center`."""
    pixels, channels = math.prod(x.shape[-4:-1]), x.shape[-1]
    count = max(2 * CORES, math.ceil(pixels / PART_PIXELS))
    parts = launch(
        _centered_sums,
        batch=batch,
        tasks=count,
        cost=20 * pixels * max(channels, LANES),
        operands=(y, y_center, x, x_center),
        results=floats(count, 2, channels),
        scratch=floats(2, channels),
    )
    return jnp.unstack(parts.sum(-3), axis=-2)


def sums(y: Array, x: Array, center: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    return _launch(y, jnp.zeros_like(center), x, center, batch)


def moments(x: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    """The second pass, about a first estimate of the mean, also corrects that estimate."""
    count, zeros = math.prod(x.shape[-4:-1]), jnp.zeros((*batch, x.shape[-1]), x.dtype)
    estimate = _launch(x, zeros, x, zeros, batch)[1] / count
    squares, error = (total / count for total in _launch(x, estimate, x, estimate, batch))
    return estimate + error, jnp.maximum(squares - error**2, 0)
