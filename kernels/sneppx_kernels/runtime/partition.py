"""How work is cut into tasks for the cores, and how the tasks' partial results are added up."""

import functools
from math import ceil

import jax.numpy as jnp
from jax import Array

from sneppx_kernels.runtime.bridge import CORES
from sneppx_kernels.runtime.handler import COST_PER_THREAD

TASKS_PER_CORE = 4
"""Enough that the others can make up for a core that starts late."""

Shape = tuple[int, int]


def wanted_tasks(cost: int, examples: int = 1) -> int:
    """Tasks for each example, which takes `cost` operations: a few for every core that the work pays for."""
    threads = min(CORES, examples * cost // COST_PER_THREAD)
    return ceil(TASKS_PER_CORE * threads / examples) if threads > 1 else 1


def even_size(size: int, largest: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces of at most `largest` that cover `size`, rounded up to a multiple."""
    size = max(size, 1)
    pieces = ceil(size / largest)
    return ceil(size / (pieces * multiple)) * multiple


def block_count(shape: Shape, block: Shape) -> int:
    return ceil(shape[0] / block[0]) * ceil(shape[1] / block[1])


def block_shape(shape: Shape, tasks: int, smallest: Shape, largest: Shape) -> Shape:
    """The block of a product's result for one of about `tasks` tasks. Its sides are multiples of `smallest`.

    A block copies its columns of the right-hand side, and only reads its rows of the left. So it is kept tall.
    """
    height = even_size(shape[0], largest[0], smallest[0])
    width = even_size(shape[1], largest[1], smallest[1])
    while block_count(shape, (height, width)) < tasks and (height, width) != smallest:
        if width == smallest[1] or height > max(2 * width, smallest[0]):
            height = even_size(shape[0], ceil(height / 2), smallest[0])
        else:
            width = even_size(shape[1], ceil(width / 2), smallest[1])
    return height, width


def sum_parts(parts: Array, axis: int) -> Array:
    """The sum over the tasks' axis. XLA's reduction of a few parts is far slower than adding them."""
    if 0 < parts.shape[axis] <= 16:
        return functools.reduce(jnp.add, jnp.unstack(parts, axis=axis))
    return parts.sum(axis)
