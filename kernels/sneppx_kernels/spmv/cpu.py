"""Sparse products on a CPU: which task serves a call, and how the work is cut."""

import functools
from collections.abc import Sequence
from math import ceil

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime import bridge
from sneppx_kernels.runtime.bridge import CORES, Tree, ints
from sneppx_kernels.runtime.partition import sum_parts
from sneppx_kernels.runtime.target import LANES
from sneppx_kernels.spmv import cpu_dense, cpu_rows, cpu_scatter, cpu_slices, cpu_walks
from sneppx_kernels.spmv.layouts import Blocks, Columns, Diagonals, Layout, Rows, Slices, Strategy, Tiles
from sneppx_kernels.spmv.sums import in_float64

PART = 1 << 15
"""Entries plus rows in one task."""

LONG_ROWS_PART = 2048 * LANES
"""The same where rows are long. Each lane then adds few enough terms for float32, however few lanes there are."""

MOST_SHARES = 8
SMALL_SUM = 1 << 17
"""The most copies of a transposed product that threads sum apart, unless each is as small as this."""

# The tasks that are written for one layout. The others come from the layout's walk.
_FOR_VECTORS = {
    (Rows, "scalar_csr"): cpu_rows.scalar_csr,
    (Rows, "vector_csr"): cpu_rows.vector_csr,
    (Rows, "merge_path"): cpu_rows.merge_path,
    (Rows, "scatter"): cpu_scatter.scatter,
    (Rows, "precise"): cpu_scatter.scatter_precisely,
    (Columns, "multiply"): cpu_rows.ell,
    (Diagonals, "multiply"): cpu_slices.diagonals_multiply,
    (Diagonals, "scatter"): cpu_slices.diagonals_scatter,
    (Diagonals, "sample"): cpu_slices.diagonals_sample,
    (Slices, "multiply"): cpu_slices.slices_multiply,
}

unsupported = functools.partial(bridge.unsupported, dtypes=("float32", "float64", "bfloat16", "float16"))


def uncovered(first: Array, x: Array, a: Layout, **_: object) -> str | None:
    return "the matrix is laid out for a TPU" if isinstance(a, Blocks) else None


class _Call:
    def __init__(self, a: Layout, x: Array, shape: tuple[int, int], batch: tuple[int, ...]) -> None:
        self.a = a
        self.batch = batch
        self.dtype = x.dtype
        self.width = x.shape[-1]
        work = (a.size + shape[0]) * ceil(self.width / 8)
        self.cost = (10 if isinstance(a, Diagonals) else 50) * work
        self.parts = a.bands.shape[-1] - 1 if isinstance(a, Tiles) else min(ceil(work / PART), 32 * CORES)
        self.dense_bytes = shape[1] * self.width * x.dtype.itemsize
        self.empty = 0 in (a.size, self.width, *shape)

    def dense(self, *shape: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(shape if self.width == 1 else (*shape, self.width), self.dtype)

    def flat(self, x: Array) -> Array:
        return x[..., 0] if self.width == 1 else x

    def launch(
        self,
        name: str,
        first: Array,
        second: Array,
        results: Tree,
        lanes: int = 0,
        in_runs: bool = False,
        **options: Tree,
    ) -> Tree:
        layout: type = type(self.a)
        if self.width > 1:
            lanes = lanes or cpu_dense.lanes_for(self.width)
            ragged = self.width % lanes != 0
            large = self.dense_bytes > cpu_walks.CACHED_BYTES
            options["variant"] = lanes, ragged, large, in_runs
            task = cpu_dense.tasks(layout, lanes, ragged, large, in_runs)[name]
        else:
            task = _FOR_VECTORS.get((layout, name)) or cpu_walks.tasks(layout)[name]
        options = {"tasks": self.parts, "settings": self.parts} | options
        operands = first, self.flat(second), self.a
        return bridge.launch(task, batch=self.batch, cost=self.cost, operands=operands, results=results, **options)


def product(
    values: Array,
    x: Array,
    a: Layout,
    *,
    shape: tuple[int, int],
    transposed: bool,
    strategy: Strategy,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    is_vector = x.shape[-1] == 1
    by_merge_path = isinstance(a, Rows) and is_vector and strategy.cpu not in ("scalar_csr", "vector_csr")
    long_sums = strategy.has_long_sums(transposed)

    def multiply(values: Array, x: Array) -> Array:
        call = _Call(a, x, shape, batch)
        result = (*batch, shape[transposed], call.width)
        if call.empty:
            y = jnp.zeros(result, x.dtype)
        elif transposed:
            y = _scatter(call, values, x, shape[1], strategy)
        elif by_merge_path:
            y = _merge_path(call, values, x, shape[0], long_sums)
        else:
            name = str(strategy.cpu) if isinstance(a, Rows) and is_vector else "multiply"
            y = call.launch(name, values, x, call.dense(shape[0]), in_runs=long_sums)
        return y.reshape(result)

    # Three tasks keep long sums accurate by themselves: a vector's precise scatter, the merge path and dense CSR.
    is_accurate = is_vector if transposed else by_merge_path or (isinstance(a, Rows) and not is_vector)
    return [in_float64(multiply, values, x) if long_sums and not is_accurate else multiply(values, x)]


def _merge_path(call: _Call, values: Array, x: Array, rows: int, long_rows: bool) -> Array:
    """Each part sums its share of a row in float32, so parts stay short where rows are long."""
    parts = ceil((call.a.size + rows) / LONG_ROWS_PART) if long_rows else call.parts
    results = call.dense(rows), ints(parts), call.dense(parts)
    y, carry_rows, carries = call.launch("merge_path", values, x, results, tasks=parts, settings=parts)
    if parts == 1:
        return y
    add_carries = jnp.vectorize(lambda y, at, x: y.at[at].add(x, mode="drop"), signature="(n),(p),(p)->(n)")
    return add_carries(y, carry_rows, carries)


def _scatter(call: _Call, values: Array, x: Array, size: int, strategy: Strategy) -> Array:
    """`A.T @ x`. Threads take whole cache lines of dense columns, or else a share of the rows and their own sum."""
    narrowest = 32 if call.dense_bytes <= 8 << 20 else 16  # Large sums are dear to add up.
    lanes = cpu_dense.lanes_for(min(call.width, max(narrowest, ceil(call.width / CORES))))
    groups = ceil(call.width / lanes)
    if call.width > 1:
        affordable = call.a.size // (4 * size)
    elif strategy.long_rows:  # The entries of a giant row lie close together, so they save a thread little.
        affordable = call.a.size // (2 * size)
    else:
        affordable = (call.a.size + x.shape[-2]) // size
    allowed = MOST_SHARES if size * min(lanes, call.width) > SMALL_SUM else CORES
    shares = max(1, min(CORES // groups, call.parts, affordable, allowed))
    options: dict[str, Tree] = {"tasks": groups * shares}
    terms = ShapeDtypeStruct((cpu_scatter.CHUNK + LANES,), x.dtype)
    if call.width > 1:  # Rows of whole vectors, because a masked store stalls the load after it.
        results = ShapeDtypeStruct((shares, size, groups * lanes), x.dtype)
        y = call.launch("scatter", values, x, results, lanes, **options)[..., : call.width]
    elif strategy.long_columns:
        sums = ShapeDtypeStruct((size,), np.float64)
        y = call.launch("precise", values, x, call.dense(shares, size), scratch=(sums, terms), **options)
    else:
        y = call.launch("scatter", values, x, call.dense(shares, size), scratch=terms, **options)
    return sum_parts(y, axis=len(call.batch))


def sample(y: Array, x: Array, a: Layout, *, shape: tuple[int, int], batch: tuple[int, ...]) -> Sequence[Array]:
    call = _Call(a, x, shape, batch)
    if call.empty:
        return [jnp.zeros((*batch, call.a.size), x.dtype)]
    return [call.launch("sample", call.flat(y), x, ShapeDtypeStruct((call.a.size,), x.dtype))]
