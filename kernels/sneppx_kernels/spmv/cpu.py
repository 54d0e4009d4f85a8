"""Sparse products on a CPU: which task serves a call, and how the work is cut."""

import functools
from collections.abc import Sequence
from math import ceil
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import CORES, ints
from sneppx_kernels.spmv import cpu_diagonals, cpu_rows, cpu_walks
from sneppx_kernels.spmv.layouts import Columns, Diagonals, Rows, Tiles

PART = 1 << 15
"""Entries plus rows in one task."""

unsupported = functools.partial(bridge.unsupported, dtypes=("float32", "float64", "bfloat16", "float16"))


class _Call:
    def __init__(self, a: Any, x: Array, shape: tuple[int, int], batch: tuple[int, ...]) -> None:
        self.a, self.batch, self.dtype, self.width = a, batch, x.dtype, x.shape[-1]
        work = (a.size + shape[0]) * ceil(self.width / 8)
        self.cost = (10 if isinstance(a, Diagonals) else 50) * work
        self.parts = a.bands.shape[-1] - 1 if isinstance(a, Tiles) else min(ceil(work / PART), 32 * CORES)
        self.empty = 0 in (a.size, self.width, *shape)

    def dense(self, *shape: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(shape if self.width == 1 else (*shape, self.width), self.dtype)

    def flat(self, x: Array) -> Array:
        return x[..., 0] if self.width == 1 else x

    def task(self, name: str) -> Any:
        name += "_one" if self.width == 1 else "_many"
        if isinstance(self.a, Diagonals) and self.width == 1:
            return getattr(cpu_diagonals, name)
        return cpu_walks.tasks(type(self.a))[name]

    def launch(self, task: Any, first: Array, second: Array, results: Any, **options: Any) -> Any:
        options = {"tasks": self.parts, "settings": self.parts} | options
        operands = first, self.flat(second), self.a
        return bridge.launch(task, batch=self.batch, cost=self.cost, operands=operands, results=results, **options)


def product(
    values: Array,
    x: Array,
    *structure: Array,
    layout: Any,
    shape: tuple[int, int],
    transposed: bool,
    strategy: str | None,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    call = _Call(layout(*structure), x, shape, batch)
    result = (*batch, shape[transposed], call.width)
    if call.empty:
        y = jnp.zeros(result, x.dtype)
    elif transposed:
        y = _scatter(call, values, x, shape[1], precise=strategy == "precise")
    elif layout is Rows and call.width == 1 and strategy not in ("scalar_csr", "vector_csr"):
        results = call.dense(shape[0]), ints(call.parts), call.dense(call.parts)
        y, rows, carries = call.launch(cpu_rows.merge_path, values, x, results)
        if call.parts > 1:
            y = jnp.vectorize(lambda y, at, x: y.at[at].add(x, mode="drop"), signature="(n),(p),(p)->(n)")(
                y, rows, carries
            )
    else:
        if layout is Rows:
            task = getattr(cpu_rows, str(strategy)) if call.width == 1 else cpu_rows.rows_times_dense
        else:
            task = cpu_rows.ell if layout is Columns and call.width == 1 else call.task("multiply")
        y = call.launch(task, values, x, call.dense(shape[0]))
    return [y.reshape(result)]


def _scatter(call: _Call, values: Array, x: Array, size: int, precise: bool) -> Array:
    """`A.T @ x`. Threads take whole cache lines of dense columns, or else a share of the rows and their own sum."""
    width = ceil(call.width / CORES / 16) * 16
    groups = ceil(call.width / width)
    shares = max(1, min(CORES // groups, call.parts, call.a.size // (2 * size)))
    task = call.task("scatter")
    scratch: Any = ()
    if precise and call.width == 1:
        task, scratch = cpu_walks.tasks(type(call.a))["scatter_precisely"], ShapeDtypeStruct((size,), np.float64)
    y = call.launch(task, values, x, call.dense(shares, size), tasks=groups * shares, scratch=scratch, settings=width)
    return functools.reduce(jnp.add, jnp.unstack(y, axis=len(call.batch)))


def sample(
    y: Array, x: Array, *structure: Array, layout: Any, shape: tuple[int, int], batch: tuple[int, ...]
) -> Sequence[Array]:
    call = _Call(layout(*structure), x, shape, batch)
    if call.empty:
        return [jnp.zeros((*batch, call.a.size), x.dtype)]
    return [call.launch(call.task("sample"), call.flat(y), x, ShapeDtypeStruct((call.a.size,), x.dtype))]
