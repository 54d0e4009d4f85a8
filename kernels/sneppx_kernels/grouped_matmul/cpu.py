"""The grouped product on a CPU: how a result is cut into blocks, and which rows and weights each one takes."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import cpu_activations, cpu_blocks
from sneppx_kernels.grouped_matmul.cpu_blocks import FEW_DOTS, PANEL, STAGED_DEPTH
from sneppx_kernels.grouped_matmul.winograd import blocks as winograd
from sneppx_kernels.runtime.bridge import Arrays, Tree, floats, launch, unsupported
from sneppx_kernels.runtime.indexed import reshaped
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.partition import TASKS_PER_CORE, block_count, block_shape, sum_parts, wanted_tasks
from sneppx_kernels.runtime.target import ADDS_BESIDE_MULTIPLYING, LANES, MULTIPLIES_PAIRS, compiled, inlined

__all__ = ["affine", "affine_with_slopes", "normwise_outer", "normwise_product", "outer", "product", "unsupported"]

SMALLEST_BLOCK = 32, 64
LARGEST_BLOCK = 1024, 256
"""The bounds on the block of the result that one task computes."""
LARGEST_PAIRS_BLOCK = 528, 192
"""Likewise when the block's sums are kept in scratch."""
LARGEST_STAGED_BLOCK = 256, 256
"""Likewise when its operands are, too."""

SHARED_BLOCK = 128, 128
SHARE_ROWS = 512
"""Rather than take smaller blocks of an outer product, tasks take shares of at least so many rows."""


Method = Literal["floats", "pairs", "staged floats", "staged pairs", "winograd"]
"""Whether floats or pairs of bfloat16s are multiplied, and whether the operands are first copied to that form.

The last has a *normwise* error, which a caller must allow: see `winograd`.
"""


@inlined
def rows_of(group: int, ends: np.ndarray, low: int, high: int) -> tuple[int, int]:
    """The rows of a group that lie in [low, high), whatever `ends` holds."""
    start = min(max(ends[group - 1] if group else 0, low), high)
    return start, min(max(ends[group], start), high)


@inlined
def first_matrix(wanted: np.ndarray, stack: np.ndarray, ends: np.ndarray) -> int:
    """The first group's place in a stack, such that every group has a matrix, whatever `wanted` holds."""
    return max(0, min(int(wanted[()]), len(stack) - len(ends)))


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
def _matrix_shape(x: np.ndarray) -> tuple[int, int]:
    """The rows of a product may have several axes, as the pixels of a 1 x 1 convolution do."""
    rows = 1
    for size in x.shape[:-1]:
        rows *= size
    return rows, x.shape[-1]


@inlined
def _in_place(y: np.ndarray, x: np.ndarray, w: np.ndarray, transposed: tuple[bool, bool], panel: np.ndarray) -> None:
    x_transposed, w_transposed = transposed
    cpu_blocks.multiply(y, x.T if x_transposed else x, w, w_transposed, panel)


@functools.cache
def _tasks(method: Method) -> dict[str, Callable[..., None]]:
    """The tasks, by name."""
    by_method: dict[Method, Callable[..., None]] = {
        "floats": _in_place,
        "pairs": cpu_blocks.multiply_pairs,
        "staged floats": cpu_blocks.staged(paired=False),
        "staged pairs": cpu_blocks.staged(paired=True),
        "winograd": winograd.multiply,
    }
    multiply = by_method[method]

    @compiled
    def product(
        task: int, operands: Arrays, result: np.ndarray, scratch: Tree, settings: tuple[tuple[int, int], int]
    ) -> None:
        left, stack, ends, first = operands
        w = stack[first_matrix(first, stack, ends) :]
        x = reshaped(left, _matrix_shape(left))
        y = reshaped(result, _matrix_shape(result))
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
        """`w` has a matrix for each share of each group's rows."""
        left, right, ends = operands
        x = reshaped(left, _matrix_shape(left))
        y = reshaped(right, _matrix_shape(right))
        matrix, rows, columns = place(task, w.shape[1:], block)
        shares = len(w) // len(ends)
        group, share = divmod(matrix, shares)
        start, stop = rows_of(group, ends, 0, len(x))
        taken = slice(start + (stop - start) * share // shares, start + (stop - start) * (share + 1) // shares)
        multiply(w[matrix, rows, columns], x[taken, rows], y[taken, columns], (True, False), scratch)

    @compiled
    def affine(
        task: int, operands: Arrays, results: Arrays, scratch: Tree, settings: tuple[tuple[int, int], int, int]
    ) -> None:
        x, w, bias = operands
        y, slopes = results
        block, transposed, activation = settings
        _, rows, columns = place(task, y.shape, block)
        matrix = w[columns, :] if transposed else w[:, columns]
        multiply(y[rows, columns], x[rows], matrix, (False, transposed != 0), scratch)
        cpu_activations.finish(y[rows, columns], slopes[rows, columns], bias[columns], activation)

    return {"product": product, "outer": outer, "affine": affine}


def _method_for(x: Array, w: Array, transposed: tuple[bool, bool], few_rows: bool) -> Method:
    """A 16-bit `x` is converted beforehand if the weights serve so few rows that reading them is the whole cost."""
    if x.dtype == jnp.float32 or few_rows:
        return "floats"
    if not (MULTIPLIES_PAIRS and x.dtype == w.dtype == jnp.bfloat16):
        return "staged floats"
    inner = x.shape[-1]
    lies_in_pairs = transposed == (False, True) and inner > 0 and inner % 2 == 0
    return "pairs" if lies_in_pairs else "staged pairs"


def _suits_winograd(x: Array, *sides: int) -> bool:
    """`sides` are those of one group's product."""
    return ADDS_BESIDE_MULTIPLYING and x.dtype == jnp.float32 and min(sides) >= winograd.SMALLEST


class _Plan:
    """How to compute a result of this shape in about `tasks` tasks, from operands that may be transposed."""

    def __init__(self, method: Method, transposed: tuple[bool, bool], tasks: int, shape: tuple[int, int]) -> None:
        self.method = method
        if self.method == "floats":
            self.block = block_shape(shape, tasks, SMALLEST_BLOCK, LARGEST_BLOCK)
        elif self.method == "winograd":
            self.block = winograd.block_for(shape, threads=ceil(tasks / TASKS_PER_CORE))
        elif self.method == "pairs":
            self.block = block_shape(shape, tasks, SMALLEST_BLOCK, LARGEST_PAIRS_BLOCK)
        else:  # Small blocks convert their operands more often.
            self.block = block_shape(shape, tasks // 2, SMALLEST_BLOCK, LARGEST_STAGED_BLOCK)
        self.count = block_count(shape, self.block)
        self.scratch = self._scratch(transposed)

    def _scratch(self, transposed: tuple[bool, bool]) -> Tree:
        if self.method == "floats":
            return floats(*PANEL)
        if self.method == "winograd":
            return winograd.scratch_for(self.block)
        height, width = self.block
        x_transposed, w_transposed = transposed
        x_stage = (STAGED_DEPTH, height) if x_transposed else (height, STAGED_DEPTH)
        w_stage = (width, STAGED_DEPTH) if w_transposed else (STAGED_DEPTH, width)
        stages = [self.block] if self.method == "pairs" else [x_stage, w_stage, self.block]
        # One more vector in a row spreads a column over the cache's sets.
        return floats(*PANEL), *(floats(rows, columns + LANES) for rows, columns in stages)


class _Product:
    """A call that multiplies the rows of `x` by `w`, which has a matrix for each of `groups`."""

    def __init__(
        self, x: Array, w: Array, groups: int, transposed: bool, batch: tuple[int, ...], normwise: bool = False
    ) -> None:
        *row_axes, inner = x.shape[len(batch) :]
        rows = prod(row_axes)
        columns = w.shape[-2 if transposed else -1]
        self.batch = batch
        self.cost = 2 * (rows + 16 * min(rows, groups)) * inner * columns
        tasks = wanted_tasks(self.cost, prod(batch))
        method = _method_for(x, w, (False, transposed), few_rows=rows <= FEW_DOTS * groups)
        if normwise and _suits_winograd(x, rows // max(groups, 1), inner, columns):
            method = "winograd"
        self.plan = _Plan(method, (False, transposed), tasks, (rows, columns))
        dtype = jnp.float32 if method == "floats" else x.dtype
        self.factors = x.astype(dtype), w
        self.result = ShapeDtypeStruct((*row_axes, columns), dtype)

    def launch(self, name: str, others: tuple[Array, ...], results: Tree, *settings: int) -> Tree:
        return launch(
            _tasks(self.plan.method)[name],
            variant=self.plan.method,
            batch=self.batch,
            tasks=self.plan.count,
            cost=self.cost,
            operands=(*self.factors, *others),
            results=results,
            scratch=self.plan.scratch,
            settings=(self.plan.block, *settings),
        )


def product(
    x: Array, w: Array, ends: Array, *, transposed: bool, batch: tuple[int, ...], normwise: bool = False
) -> Sequence[Array]:
    first = jnp.zeros((1,) * len(batch), jnp.int32)
    return product_from_stack(x, w, ends, first, transposed=transposed, batch=batch, normwise=normwise)


def product_from_stack(
    x: Array, stack: Array, ends: Array, first: Array, *, transposed: bool, batch: tuple[int, ...], normwise: bool
) -> Sequence[Array]:
    """The groups' matrices are those of the stack from `first` on."""
    call = _Product(x, stack, ends.shape[-1], transposed, batch, normwise)
    return [call.launch("product", (ends, first), call.result, transposed).astype(x.dtype)]


def affine(
    x: Array,
    w: Array,
    bias: Array,
    *,
    transposed: bool,
    activation: str | None,
    batch: tuple[int, ...],
    with_slopes: bool = False,
) -> Sequence[Array]:
    """Slopes that are not wanted have no rows, which spares compiling another task."""
    call = _Product(x, w, 1, transposed, batch)
    results = call.result, call.result if with_slopes else call.result.update(shape=(0, 0))
    y, slopes = call.launch("affine", (bias,), results, transposed, cpu_activations.NUMBERS[activation])
    return [y.astype(x.dtype), slopes.astype(x.dtype)] if with_slopes else [y.astype(x.dtype)]


affine_with_slopes = functools.partial(affine, with_slopes=True)


def outer(x: Array, y: Array, ends: Array, *, batch: tuple[int, ...], normwise: bool = False) -> Sequence[Array]:
    *row_axes, inner = x.shape[len(batch) :]
    rows = prod(row_axes)
    columns = y.shape[-1]
    groups = ends.shape[-1]
    shape = inner, columns
    cost = 2 * (rows + 16 * groups) * inner * columns
    tasks = wanted_tasks(cost // max(groups, 1), prod(batch) * groups)
    most_shares = rows // (SHARE_ROWS * max(groups, 1))
    shares = max(1, min(most_shares, tasks // max(block_count(shape, SHARED_BLOCK), 1)))
    method = _method_for(x, y, (True, False), few_rows=False)
    if normwise and _suits_winograd(x, rows // max(groups, 1), inner, columns):
        method = "winograd"
    plan = _Plan(method, (True, False), max(tasks // shares, 1), shape)
    parts = launch(
        _tasks(plan.method)["outer"],
        variant=plan.method,
        batch=batch,
        tasks=groups * shares * plan.count,
        cost=cost,
        operands=(x, y, ends),
        results=ShapeDtypeStruct((groups * shares, *shape), x.dtype if shares == 1 else jnp.float32),
        scratch=plan.scratch,
        settings=plan.block,
    )
    return [sum_parts(parts.reshape(*batch, groups, shares, *shape), axis=-3).astype(x.dtype)]


normwise_product = functools.partial(product, normwise=True)
normwise_outer = functools.partial(outer, normwise=True)
