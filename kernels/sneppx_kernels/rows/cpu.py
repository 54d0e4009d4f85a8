"""What the row kernels share on a CPU. A task takes a run of rows, and passes over each while it is in cache.

Each pass waits for a sum or a maximum from the one before. So short rows go through a pass as a block, and the
processor works on the next row during that wait.
"""

import math
import sys
from collections.abc import Callable

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import Tree
from sneppx_kernels.runtime.partition import sum_parts, wanted_tasks
from sneppx_kernels.runtime.simd import largest, load_padded, maximum, splat
from sneppx_kernels.runtime.target import LANES, inlined

MAX_WIDTH, PART_ROWS = 1 << 18, 4096
"""The most terms in a sum along a row, and in one down the rows, which bounds the rounding errors."""
COST = 40
"""The time that an element takes, in a product's floating-point operations."""
BLOCK_ROWS, BLOCK_ELEMENTS = 16, 2048
"""The most rows in a block, and the most elements in one of several rows, which keeps it in the L1 cache."""


def uncovered(x: Array, *_: object, **__: object) -> str | None:
    return f"a row may have {MAX_WIDTH} elements, not {x.shape[-1]}" if x.shape[-1] > MAX_WIDTH else None


class Runs:
    """The rows of `x`, cut into `count` runs."""

    def __init__(self, x: Array, batch: tuple[int, ...], most_runs: int = sys.maxsize) -> None:
        self.batch = batch
        self.shape = x.shape[len(batch) :]
        self.rows = math.prod(self.shape[:-1])
        self.width = self.shape[-1]
        self.cost = COST * self.rows * (self.width + 2 * LANES)
        for_threads = min(wanted_tasks(self.cost, math.prod(batch)), self.rows, most_runs)
        self.count = max(1, for_threads, math.ceil(self.rows / PART_ROWS))

    def flat(self, x: Array) -> Array:
        """An operand with one axis of rows."""
        rank = len(self.batch)
        return x.reshape(*x.shape[:rank], self.rows, *x.shape[rank + len(self.shape) - 1 :])

    def whole(self, y: Array) -> Array:
        """The inverse, for a result."""
        return y.reshape(*self.batch, *self.shape[:-1], *y.shape[len(self.batch) + 1 :])

    def like(self, x: Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((self.rows, self.width), x.dtype)

    def launch(
        self, task: Callable[..., None], operands: Tree, results: Tree, *settings: Tree, scratch: Tree = ()
    ) -> Tree:
        return bridge.launch(
            task,
            batch=self.batch,
            tasks=self.count,
            cost=self.cost,
            operands=operands,
            results=results,
            scratch=scratch,
            settings=(self.count, *settings),
        )

    def total(self, parts: Array) -> Array:
        """The sum over the runs."""
        return sum_parts(parts, len(self.batch))


@inlined
def run_of(task: int, count: int, x: np.ndarray) -> range:
    return range(len(x) * task // count, len(x) * (task + 1) // count)


@inlined
def blocks_of(task: int, count: int, x: np.ndarray) -> range:
    """The first row of each block in a task's run."""
    run = run_of(task, count, x)
    return range(run.start, run.stop, max(1, min(BLOCK_ROWS, BLOCK_ELEMENTS // max(x.shape[1], 1))))


@inlined
def block_at(first: int, blocks: range) -> slice:
    return slice(first, min(first + blocks.step, blocks.stop))


@inlined
def largest_in(x: np.ndarray, i: int) -> float:
    top = splat(-np.inf, LANES)
    for j in range(0, x.shape[1], LANES):
        top = maximum(load_padded(x, (i, j), -np.inf, LANES), top)
    return largest(top)
