"""Attention's backward pass on a CPU. `cpu_sweep` explains tiles and stripes.

The gradients of the keys, the values and the bias are summed in the results, where each task owns its place.
"""

from typing import NamedTuple

import numpy as np

from sneppx_kernels.attention.cpu_copies import HEAD, QUERY, SUM, TOP, read_tile, whole_vectors, write_tile
from sneppx_kernels.attention.cpu_options import Settings, Tables, drop, place, through_softcap
from sneppx_kernels.attention.cpu_sweep import (
    KEYS,
    SHIFT,
    all_rows,
    begin,
    clear,
    read_stats,
    real_rows,
    score,
    stripe_count,
    tile_count,
)
from sneppx_kernels.runtime.bridge import Buffer, Tree
from sneppx_kernels.runtime.indexed import item, put
from sneppx_kernels.runtime.matrix import fill, matmul, transpose
from sneppx_kernels.runtime.simd import absolute, exp, load, load_within, splat, store, store_within, total, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined


class Work(NamedTuple):
    plain_q: Buffer  # [tiles, TILE, dim], scaled
    plain_dout: Buffer  # [tiles, TILE, value_dim], divided by the sum of weights
    dout: Buffer  # [tiles, value_dim, TILE], likewise
    dq: Buffer  # [tiles, dim, TILE]
    dscores: Buffer  # [KEYS, TILE]


class Split(NamedTuple):
    """How a key head's work is cut into tasks. One of the two is 1.

    Attributes:
        shares: Each takes every so many stripes, and has its own copy of the keys' and values' gradients.
        spans: Each takes a range of the keys. With several, the queries' gradients take a second pass, by stripes.
    """

    shares: int
    spans: int


@inlined
def _lse_cotangent(dlse: np.ndarray | None, query: int, head: int) -> np.float32:
    if dlse is None:
        return np.float32(0)
    return item(dlse, (query, head)) if len(dlse) else np.float32(0)


@compiled
def _read_cotangent(
    work: Work, stats: np.ndarray, tile: int, out: np.ndarray, cotangents: Tree, rows: np.ndarray
) -> None:
    """Copy rows of `dout` over their sum of weights, and note each one's product with the output, less `dlse`.

    An idle row, which sees no key or has cotangents of zero, gets zeros for its sum, its cotangent and its query.
    """
    dout, dlse = cotangents
    for r in range(rows.shape[1]):
        query = item(rows, (QUERY, r))
        head = item(rows, (HEAD, r))
        sum_ = item(stats, (SUM, r))
        factor = np.float32(1) / sum_
        product = size = splat(0.0, LANES)
        for d in range(0, out.shape[2], LANES):
            cotangent = load_within(dout, (query, head, d), LANES)
            part = factor * cotangent
            store(work.plain_dout, (tile, r, d), part)
            product += part * load_within(out, (query, head, d), LANES)
            size += absolute(cotangent)
        lse_cotangent = _lse_cotangent(dlse, query, head)
        put(stats, (SHIFT, r), total(product) - factor * lse_cotangent)
        if sum_ == 0 or (total(size) == 0 and lse_cotangent == 0):
            put(stats, (SUM, r), 0.0)
            fill(work.plain_dout[tile, r : r + 1], 0.0)
            fill(work.plain_q[tile, r : r + 1], 0.0)
    transpose(work.dout[tile], work.plain_dout[tile, : rows.shape[1]])


@compiled
def _weigh(scores: np.ndarray, dscores: np.ndarray, stats: np.ndarray) -> None:
    """Turn scores into weights, and the weights' gradient into the scores'."""
    for r in range(0, scores.shape[1], LANES):
        top = load(stats, (TOP, r), LANES)
        shift = load(stats, (SHIFT, r), LANES)
        idle = load(stats, (SUM, r), LANES) == 0.0
        for key in range(len(scores)):
            weight = where(idle, 0.0, exp(load(scores, (key, r), LANES) - top))
            dscore = weight * (load(dscores, (key, r), LANES) - shift)
            store(scores, (key, r), weight)
            store(dscores, (key, r), where(weight == 0.0, 0.0, dscore))


@compiled
def _clear_bias(dbias: np.ndarray | None, kv_head: int, low: int, high: int) -> None:
    if dbias is None:
        return
    for member in range(dbias.shape[1]):
        fill(dbias[kv_head, member, :, low:high], 0.0)


@compiled
def _add_to_bias(
    dbias: np.ndarray | None, tables: Tables, dscores: np.ndarray, rows: np.ndarray, kv_head: int, start: int
) -> None:
    """`dbias` is [kv_heads, heads in a group or 1 or 0, queries or 1, keys]."""
    if dbias is None:
        return
    if dbias.shape[1] == 0:
        return
    keys = len(dscores)
    own = dbias[kv_head, :, :, start : start + keys]
    transpose(tables.by_row, dscores)
    for r in range(rows.shape[1]):
        member = item(rows, (HEAD, r)) % len(own)
        _, query = place(own, rows, r)
        for key in range(0, keys, LANES):
            sums = load_within(own, (member, query, key), LANES) + load(tables.by_row, (r, key), LANES)
            store_within(own, (member, query, key), sums)


@compiled
def backward(task: int, operands: Tree, results: Tree, scratch: Tree, settings: tuple[Settings, Split]) -> None:
    x, options, out, saved, cotangents = operands
    dq, all_dk, all_dv, dbias = results
    stripe, tables, work = scratch
    scoring, split = settings
    stripes = stripe_count(x, stripe)
    owners = split.shares * split.spans
    kv_head, part = divmod(task, owners if split.spans == 1 else owners + stripes)
    owns_keys = part < owners
    owns_queries = split.spans == 1 or not owns_keys
    share = part % split.shares
    dk = all_dk[share, :, kv_head]
    dv = all_dv[share, :, kv_head]
    if owns_keys:
        span_keys = whole_vectors(-(-len(x.k) // split.spans))
        first_key = part // split.shares * span_keys
        last_key = min(first_key + span_keys, len(x.k))
        numbers = range(share, stripes, max(split.shares, 1))
        fill(dk[first_key:last_key], 0.0)
        fill(dv[first_key:last_key], 0.0)
        _clear_bias(dbias, kv_head, first_key, last_key)
    else:
        first_key = 0
        last_key = len(x.k)
        numbers = range(owners + stripes - 1 - part, owners + stripes - part)

    for number in numbers:
        low, high = begin(x, stripe, kv_head, number)
        low = max(low, first_key)
        high = min(high, last_key)
        if low >= high and not owns_queries:
            continue
        for tile in range(tile_count(stripe)):
            rows = stripe.rows[:, all_rows(stripe, tile)]
            read_tile(stripe.q[tile], work.plain_q[tile], x.q, rows, scoring.scale)
            read_stats(stripe.stats[tile], saved, rows)
            _read_cotangent(work, stripe.stats[tile], tile, out, cotangents, rows)
            clear(work.dq[tile], rows.shape[1])

        for block in range(low, high, KEYS):
            for tile in range(tile_count(stripe)):
                start, stop = score(x, None, options, stripe, tables, scoring, tile, block, min(block + KEYS, high))
                if start == stop:
                    continue
                rows = stripe.rows[:, real_rows(stripe, tile)]
                count = rows.shape[1]
                width = whole_vectors(count)
                seen = slice(start - block, stop - block)
                weights = stripe.scores[: stop - start, :width]
                dscores = work.dscores[: stop - start, :width]
                matmul(dscores, stripe.v[seen], work.dout[tile, : out.shape[2]], False)
                drop(options, tables, dscores)
                _weigh(weights, dscores, stripe.stats[tile])
                if owns_keys:
                    _add_to_bias(dbias, tables, dscores, rows, kv_head, start)
                through_softcap(options, tables, dscores, scoring)
                if owns_keys:
                    drop(options, tables, weights)
                    matmul(dv[start:stop], weights, work.plain_dout[tile, :count], True)
                    matmul(dk[start:stop], dscores, work.plain_q[tile, :count], True)
                if owns_queries:
                    matmul(work.dq[tile, : dq.shape[2], :width], stripe.k[seen].T, dscores, True)

        if owns_queries:
            for tile in range(tile_count(stripe)):
                write_tile(dq, stripe.plain, work.dq[tile], stripe.rows[:, real_rows(stripe, tile)], scoring.scale)
