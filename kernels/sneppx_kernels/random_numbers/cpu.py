"""Threefry-2x32 (Salmon et al. 2011) of each element's number, in a loop that LLVM vectorises."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.target import compiled, inlined

CHUNK = 1 << 15
"""Numbers in one task."""
PARITY = 0x1BD11BDA
EVEN, ODD = (13, 15, 26, 6), (17, 29, 16, 24)
"""The rotations of the groups of rounds."""

unsupported = functools.partial(bridge.unsupported, dtypes=("uint32",))


def uncovered(key: Array, *, shape: tuple[int, ...]) -> str | None:
    return "it draws fewer than 2 ** 32 numbers" if math.prod(shape) >= 2**32 else None


@inlined
def _round(x: np.uint32, y: np.uint32, rotation: int) -> tuple[np.uint32, np.uint32]:
    x = np.uint32(x + y)
    return x, np.uint32(x ^ (y << np.uint32(rotation) | y >> np.uint32(32 - rotation)))


@inlined
def _group(
    x: np.uint32, y: np.uint32, rotations: tuple[int, ...], first: np.uint32, second: np.uint32
) -> tuple[np.uint32, np.uint32]:
    """Four rounds, and then two words of the key."""
    x, y = _round(x, y, rotations[0])
    x, y = _round(x, y, rotations[1])
    x, y = _round(x, y, rotations[2])
    x, y = _round(x, y, rotations[3])
    return np.uint32(x + first), np.uint32(y + second)


@inlined
def threefry(key0: np.uint32, key1: np.uint32, high: int, low: int) -> tuple[np.uint32, np.uint32]:
    """Two random words for a counter of two words."""
    key2 = key0 ^ key1 ^ PARITY
    x, y = _group(np.uint32(key0 + high), np.uint32(key1 + low), EVEN, key1, key2 + 1)
    x, y = _group(x, y, ODD, key2, key0 + 2)
    x, y = _group(x, y, EVEN, key0, key1 + 3)
    x, y = _group(x, y, ODD, key1, key2 + 4)
    return _group(x, y, EVEN, key2, key0 + 5)


@compiled
def _uniform(task: int, key: np.ndarray, numbers: np.ndarray, _: tuple[()], __: tuple[()]) -> None:
    key0 = key[0]
    key1 = key[1]
    chunk = numbers[task * CHUNK : (task + 1) * CHUNK]
    for i in range(len(chunk)):
        x, y = threefry(key0, key1, 0, task * CHUNK + i)
        chunk[i] = np.float32(np.int32((x ^ y) >> 9)) * np.float32(2.0**-23)


def uniform(key: Array, *, shape: tuple[int, ...], batch: tuple[int, ...]) -> Sequence[Array]:
    size = math.prod(shape)
    tasks = math.ceil(size / CHUNK)
    results = bridge.floats(size)
    numbers = bridge.launch(_uniform, batch=batch, tasks=tasks, cost=100 * size, operands=key, results=results)
    return [numbers.reshape(batch + shape)]
