"""Copy rows of `x` and a slab of `w` into the cache, divided by their norms, and compute their statistics."""

import numpy as np
from llvmlite import ir

from sneppx_kernels.grouped_matmul.winograd.tile import COLUMNS, EXCESS, NORM
from sneppx_kernels.runtime.indexed import prefetch
from sneppx_kernels.runtime.matrix import fill, transpose
from sneppx_kernels.runtime.simd import Lanes, absolute, largest, load, load_within, maximum, splat, store, total
from sneppx_kernels.runtime.target import LANES, LINE_FLOATS, compiled, inlined
from sneppx_kernels.runtime.vector import Emitter, operation

_ROWS_AHEAD = 8
_TINY = float(np.finfo(np.float32).tiny)


@operation(lambda sums, _: sums)
def _norms(emit: Emitter, sums: ir.Value, peaks: ir.Value) -> ir.Value:
    """From the sum of the magnitudes and the largest: a little over the Euclidean norm, with no square to overflow."""
    return emit.builder.fmul(emit.lanewise("sqrt", sums), emit.lanewise("sqrt", peaks))


@compiled
def prepare_rows(rows: np.ndarray, statistics: np.ndarray, x: np.ndarray, third: int) -> None:
    """Copy a tile's rows of `x`, divided by their norms and with zeros up to three thirds."""
    for i in range(len(x)):
        sums = peaks = splat(0.0, COLUMNS)
        for k in range(0, x.shape[1], COLUMNS):
            magnitudes = absolute(load_within(x, (i, k), COLUMNS))
            sums += magnitudes
            peaks = maximum(magnitudes, peaks)
        statistics[NORM, i] = total(_norms(splat(total(sums), 1), splat(largest(peaks), 1)))
    for i in range(len(x)):
        inverse = np.float32(1) / max(statistics[NORM, i], np.float32(_TINY))
        for k in range(0, 3 * third, COLUMNS):
            store(rows, (i, k), load_within(x, (i, k), COLUMNS) * inverse)
    for i in range(len(x)):
        excess = splat(0.0, COLUMNS)
        for k in range(0, third, COLUMNS):
            x0 = load_within(rows[:, :third], (i, k), COLUMNS)
            x1 = load_within(rows[:, third : 2 * third], (i, k), COLUMNS)
            excess += x0 * x1
        statistics[EXCESS, i] = total(excess)


@inlined
def _store_with_difference(panel: np.ndarray, k: int, values: Lanes) -> None:
    store(panel, (k, 0), values)
    store(panel, (k, LANES), load(panel, (k, LANES), LANES) - load(panel, (k, 0), LANES))


@compiled
def _prepare_panel(panel: np.ndarray, statistics: np.ndarray, depth: int, third: int) -> None:
    """Divide the columns by their norms, and bring them to the form that `add_terms` takes."""
    fill(panel[depth : 3 * third], 0.0)
    sums = peaks = splat(0.0, COLUMNS)
    for k in range(third):
        w0 = absolute(load(panel, (k, 0), COLUMNS))
        w1 = absolute(load(panel, (third + k, 0), COLUMNS))
        w2 = absolute(load(panel, (2 * third + k, 0), COLUMNS))
        sums += w0 + w1 + w2
        peaks = maximum(maximum(w0, maximum(w1, w2)), peaks)
    norms = _norms(sums, peaks)
    inverses = 1.0 / maximum(_TINY, norms)
    excess = splat(0.0, COLUMNS)
    for k in range(third):
        w0 = load(panel, (k, 0), COLUMNS) * inverses
        w1 = load(panel, (third + k, 0), COLUMNS) * inverses
        excess += w0 * w1
        _store_with_difference(panel, k, w0)
        _store_with_difference(panel, third + k, w1)
        store(panel, (2 * third + k, 0), load(panel, (2 * third + k, 0), COLUMNS) * inverses)
    store(statistics, (EXCESS, 0), excess)
    store(statistics, (NORM, 0), norms)


@inlined
def prefetch_row(block: np.ndarray, i: int) -> None:
    for j in range(0, block.shape[1] + LINE_FLOATS - 1, LINE_FLOATS):
        prefetch(block, (i, j))


@compiled
def pack(slab: np.ndarray, statistics: np.ndarray, w: np.ndarray, third: int) -> None:
    """Copy `w` to panels of a tile's columns."""
    panels = -(-w.shape[1] // COLUMNS)
    for k in range(len(w)):
        for panel in range(panels):
            for j in range(0, COLUMNS, LINE_FLOATS):
                prefetch(w, (k + _ROWS_AHEAD, panel * COLUMNS + j))
            store(slab, (panel, k, 0), load_within(w, (k, panel * COLUMNS), COLUMNS))
    for panel in range(panels):
        _prepare_panel(slab[panel], statistics[panel], len(w), third)


@compiled
def pack_transposed(slab: np.ndarray, statistics: np.ndarray, w: np.ndarray, third: int) -> None:
    """Likewise for `w.T`."""
    width, depth = w.shape
    for panel in range(-(-width // COLUMNS)):
        stop = (panel + 1) * COLUMNS
        if stop > width:
            fill(slab[panel], 0.0)
        transpose(slab[panel, :depth], w[stop - COLUMNS : stop])
        for i in range(stop, min(stop + COLUMNS, width)):
            prefetch_row(w, i)
        _prepare_panel(slab[panel], statistics[panel], depth, third)
