"""The grouped product on a CPU: how a result is cut into blocks, and which rows and weights each one takes."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import cpu_blocks
from sneppx_kernels.grouped_matmul.cpu_blocks import FEW_DOTS, PANEL
from sneppx_kernels.runtime.bridge import CORES, Tree, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.target import LANES, MULTIPLIES_PAIRS, compiled, inlined

__all__ = ["outer", "product", "unsupported"]

BLOCKS = (512, 256), (256, 128), (256, 64), (64, 64)
"""Shapes for the block of the result that one task computes."""
STAGED_BLOCKS = (256, 256), (256, 128), (128, 128), (128, 64), (64, 64)
"""Likewise when its operands are copied first, which squarer blocks do less often."""

Arrays = tuple[np.ndarray, ...]


@inlined
def rows_of(group: int, ends: np.ndarray, low: int, high: int) -> tuple[int, int]:
    """The rows of a group that lie in [low, high), whatever `ends` holds."""
    start = min(max(ends[group - 1] if group else 0, low), high)
    return start, min(max(ends[group], start), high)


@inlined
def place(task: int, shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, slice, slice]:
    """A task's matrix, and its rows and columns there."""
    height, width = block
    rest, j = divmod(task, -(-shape[1] // width))
    matrix, i = divmod(rest, -(-shape[0] // height))
    rows = slice(i * height, min((i + 1) * height, shape[0]))
    columns = slice(j * width, (j + 1) * width)
    return matrix, rows, columns


@inlined
def _in_place(y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: tuple[bool, bool], panel: np.ndarray) -> None:
    x_transposed, w_transposed = transposed
    cpu_blocks.multiply(y, x.T if x_transposed else x, w, w_transposed, panel)


@functools.cache
def _tasks(paired: bool | None) -> dict[str, Callable[..., None]]:
    """The product and the outer product. None reads a float32 `x` in place."""
    multiply = _in_place if paired is None else cpu_blocks.staged(paired)

    @compiled
    def product(
        task: int, operands: Arrays, y: np.ndarray, scratch: Tree, settings: tuple[tuple[int, int], int]
    ) -> None:
        x, w, ends = operands
        block, transposed = settings
        _, rows, columns = place(task, y.shape, block)
        stop = rows.start
        for group in range(len(ends)):
            start, stop = rows_of(group, ends, rows.start, rows.stop)
            if start < stop:
                matrix = w[group, columns, :] if transposed else w[group, :, columns]
                multiply(y[start:stop, columns], x[start:stop], matrix, (False, transposed != 0), scratch)
        fill(y[stop : rows.stop, columns], 0.0)

    @compiled
    def outer(task: int, operands: Arrays, w: np.ndarray, scratch: Tree, block: tuple[int, int]) -> None:
        x, y, ends = operands
        group, rows, columns = place(task, w.shape[1:], block)
        start, stop = rows_of(group, ends, 0, len(x))
        multiply(w[group, rows, columns], x[start:stop, rows], y[start:stop, columns], (True, False), scratch)

    return {"product": product, "outer": outer}


class _Plan:
    """How to compute `matrices` results of this shape from `x` and `w`, either of which may be transposed.

    A 16-bit `x` is staged in the kernel, unless the weights serve so few rows that reading them is the whole cost.
    """

    def __init__(
        self, x: Array, w: Array, transposed: tuple[bool, bool], matrices: int, shape: tuple[int, int], few_rows: bool
    ) -> None:
        staged = x.dtype != jnp.float32 and not few_rows
        self.dtype = x.dtype if staged else jnp.float32
        self.paired = (MULTIPLIES_PAIRS and x.dtype == w.dtype == jnp.bfloat16) if staged else None
        for height, width in STAGED_BLOCKS if staged else BLOCKS:  # The largest that leaves every core a few.
            self.block = height, width
            self.count = ceil(shape[0] / height) * ceil(shape[1] / width)
            if matrices * self.count >= (2 if staged else 4) * CORES:
                break
        depth, _ = PANEL
        x_transposed, w_transposed = transposed
        x_stage = (depth, height) if x_transposed else (height, depth)
        w_stage = (width, depth) if w_transposed else (depth, width)
        stages = x_stage, w_stage, self.block
        # One more vector in a row spreads a column over the cache's sets.
        buffers = [floats(rows, columns + LANES) for rows, columns in stages]
        self.scratch = (floats(*PANEL), *buffers) if staged else floats(*PANEL)


def product(x: Array, w: Array, ends: Array, *, transposed: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    rows, inner = x.shape[-2:]
    columns = w.shape[-2 if transposed else -1]
    groups = ends.shape[-1]
    plan = _Plan(x, w, (False, transposed), prod(batch), (rows, columns), few_rows=rows <= FEW_DOTS * groups)
    y = launch(
        _tasks(plan.paired)["product"],
        variant=plan.paired,
        batch=batch,
        tasks=plan.count,
        cost=2 * (rows + 16 * min(rows, groups)) * inner * columns,
        operands=(x.astype(plan.dtype), w, ends),
        results=ShapeDtypeStruct((rows, columns), plan.dtype),
        scratch=plan.scratch,
        settings=(plan.block, transposed),
    )
    return [y.astype(x.dtype)]


def outer(x: Array, y: Array, ends: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    rows, inner = x.shape[-2:]
    columns = y.shape[-1]
    groups = ends.shape[-1]
    plan = _Plan(x, y, (True, False), prod(batch) * groups, (inner, columns), few_rows=False)
    w = launch(
        _tasks(plan.paired)["outer"],
        variant=plan.paired,
        batch=batch,
        tasks=groups * plan.count,
        cost=2 * (rows + 16 * groups) * inner * columns,
        operands=(x, y, ends),
        results=ShapeDtypeStruct((groups, inner, columns), x.dtype),
        scratch=plan.scratch,
        settings=plan.block,
    )
    return [w]
