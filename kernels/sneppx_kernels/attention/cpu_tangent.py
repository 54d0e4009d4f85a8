"""Attention's forward-mode derivative on a CPU. `cpu_sweep` explains tiles and stripes."""

from typing import NamedTuple

import numpy as np

from sneppx_kernels.attention.cpu_copies import HEAD, QUERY, SUM, TOP, load_keys, read_tile, spoil, write_tile
from sneppx_kernels.attention.cpu_options import Settings, Tables, drop, read_transposed, through_softcap
from sneppx_kernels.attention.cpu_sweep import (
    KEYS,
    SHIFT,
    all_rows,
    begin,
    clear,
    normalize,
    read_stats,
    real_rows,
    score,
    stripe_count,
    tile_count,
)
from sneppx_kernels.runtime.bridge import Buffer, Tree
from sneppx_kernels.runtime.matrix import matmul
from sneppx_kernels.runtime.simd import exp, load, store, where
from sneppx_kernels.runtime.target import LANES, compiled


class Work(NamedTuple):
    dq: Buffer  # [tiles, dim, TILE], scaled
    dout: Buffer  # [tiles, value_dim, TILE]
    out: Buffer  # [value_dim, TILE]
    dk: Buffer  # [KEYS, dim]
    dv: Buffer  # [KEYS, value_dim]
    broken: Buffer  # [KEYS] int32: whether either is not finite
    dscores: Buffer  # [KEYS, TILE]


@compiled
def _add_bias(dbias: np.ndarray | None, tables: Tables, dscores: np.ndarray, rows: np.ndarray, start: int) -> None:
    if dbias is None:
        return
    if len(dbias):
        read_transposed(tables.offsets, tables.by_row, dbias[:, :, start : start + len(dscores)], rows)
        for key in range(len(dscores)):
            for r in range(0, dscores.shape[1], LANES):
                store(dscores, (key, r), load(dscores, (key, r), LANES) + load(tables.offsets, (key, r), LANES))


@compiled
def _weigh(scores: np.ndarray, dscores: np.ndarray, stats: np.ndarray) -> None:
    """Turn scores and their tangents into weights and theirs, and sum the latter."""
    for r in range(0, scores.shape[1], LANES):
        top = load(stats, (TOP, r), LANES)
        dsum = load(stats, (SHIFT, r), LANES)
        for key in range(len(scores)):
            weight = exp(load(scores, (key, r), LANES) - top)
            dweight = where(weight == 0.0, 0.0, weight * load(dscores, (key, r), LANES))
            store(scores, (key, r), weight)
            store(dscores, (key, r), dweight)
            dsum += dweight
        store(stats, (SHIFT, r), dsum)


@compiled
def tangent(task: int, operands: Tree, results: Tree, scratch: Tree, settings: Settings) -> None:
    """dout = (dweights @ v + weights @ dv - sum(dweights) * out) / sum(weights). A task is one stripe."""
    x, options, out, saved, dx = operands
    dout, dlse = results
    stripe, tables, work = scratch
    stripes = stripe_count(x, stripe)
    kv_head = task // stripes
    low, high = begin(x, stripe, kv_head, stripes - 1 - task % stripes)
    for tile in range(tile_count(stripe)):
        rows = stripe.rows[:, all_rows(stripe, tile)]
        read_tile(stripe.q[tile], stripe.plain, x.q, rows, settings.scale)
        read_tile(work.dq[tile], stripe.plain, dx.q, rows, settings.scale)
        read_stats(stripe.stats[tile], saved, rows)
        clear(work.dout[tile], rows.shape[1])

    dim = x.q.shape[2]
    high = min(high, len(x.k))
    for block in range(max(low, 0), high, KEYS):
        end = min(block + KEYS, high)
        is_loaded = any_broken = False
        for tile in range(tile_count(stripe)):
            start, stop = score(x, None, options, stripe, tables, settings, tile, block, end)
            if start == stop:
                continue
            if not is_loaded:
                whole = slice(block, end), kv_head
                any_broken = load_keys(work.dk, work.dv, work.broken, dx.k[whole], dx.v[whole], None, None)
                is_loaded = True
            rows = stripe.rows[:, all_rows(stripe, tile)]
            seen = slice(start - block, stop - block)
            scores = stripe.scores[: stop - start, : rows.shape[1]]
            dscores = work.dscores[: stop - start, : rows.shape[1]]
            matmul(dscores, stripe.k[seen], work.dq[tile, :dim], False)
            matmul(dscores, work.dk[seen], stripe.q[tile, :dim], True)
            if any_broken:
                spoil(dscores, work.broken[seen])
            through_softcap(options, tables, dscores, settings)
            _add_bias(dx.bias, tables, dscores, rows, start)
            _weigh(scores, dscores, stripe.stats[tile])
            drop(options, tables, scores)
            drop(options, tables, dscores)
            sums = work.dout[tile, : out.shape[2], : rows.shape[1]]
            matmul(sums, stripe.v[seen].T, dscores, True)
            matmul(sums, work.dv[seen].T, scores, True)

    for tile in range(tile_count(stripe)):
        stats = stripe.stats[tile]
        read_tile(work.out, stripe.plain, out, stripe.rows[:, all_rows(stripe, tile)], 1.0)
        rows = stripe.rows[:, real_rows(stripe, tile)]
        for d in range(len(work.out)):
            for r in range(0, rows.shape[1], LANES):
                shift = load(stats, (SHIFT, r), LANES) * load(work.out, (d, r), LANES)
                store(work.dout, (tile, d, r), load(work.dout, (tile, d, r), LANES) - shift)
        normalize(work.dout[tile], stats, rows.shape[1])
        write_tile(dout, stripe.plain, work.dout[tile], rows, 1.0)
        for r in range(rows.shape[1]):
            dlse[rows[QUERY, r], rows[HEAD, r]] = stats[SHIFT, r] / stats[SUM, r] if stats[SUM, r] else 0.0
