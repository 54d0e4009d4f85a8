"""Attention for a few queries on a CPU, where reading the keys and values once, in order, is the whole cost.

The keys may follow those of a KV cache, which is read in place as floats or as INT8 codes. A *row* is one query of one
head, and a task takes neighbouring rows. Lanes lie along a head's channels, and nothing is copied or transposed.
"""

from math import ceil, gcd, prod
from typing import NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention.cpu_passes import LOWEST, SUM, TOP
from sneppx_kernels.attention.cpu_sweep import HEAD, QUERY, gather
from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.runtime.bridge import CORES, Buffer, floats, ints, launch
from sneppx_kernels.runtime.codes import GROUP
from sneppx_kernels.runtime.indexed import item, optional_view, prefetch, put
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import (
    Lanes,
    exp,
    largest,
    load,
    load_within,
    maximum,
    splat,
    store,
    store_within,
    total,
)
from sneppx_kernels.runtime.target import LANES, compiled, inlined

BLOCK_BYTES = 64 << 10
"""About the size of a block of keys and values, which all of a task's rows visit while it is in cache."""

MIN_KEYS, MAX_KEYS = 32, 256
"""In a block. Each block costs a row one more step of the online softmax."""

STEP = min(GROUP, 2 * LANES)
"""Channels in a vector. They share one scale."""

CACHE_LINE = 64
KV_HEAD = 2


class Work(NamedTuple):
    rows: Buffer  # [3, rows] int32: each row's query, head and key head
    q: Buffer  # [rows, dim], scaled
    out: Buffer  # [rows, value_dim]
    stats: Buffer  # [2, rows]
    scores: Buffer  # [keys in a block], for the row at hand


# Numba compiles a test of an argument for None away, so each optional array is the argument of a small function.


@inlined
def _add_product(sums: Lanes, factor: Lanes, rows: np.ndarray, scales: np.ndarray | None, i: int, d: int) -> Lanes:
    """Add `factor` times the channels from `d` on of a key or a value."""
    channels = load_within(rows, (i, d), STEP)
    if scales is None:
        return sums + factor * channels
    scale = item(scales, (i, d // GROUP))
    if scale < 0:  # The codes are cubic.
        # With the scale multiplied first, the compiler keeps this a branch, which linear codes skip.
        return sums + factor * (channels * scale * channels * channels)
    return sums + (factor * scale) * channels


@inlined
def _hide_masked(scores: np.ndarray, mask: np.ndarray | None, query: int, head: int, start: int, stop: int) -> bool:
    """Give -inf to the keys from `start` to `stop` that the mask hides. Returns whether there are any."""
    if mask is None:
        return False
    shown = mask[min(head, len(mask) - 1), min(query, mask.shape[1] - 1)]
    any_hidden = False
    for key in range(start, stop):
        if not shown[key]:
            scores[key - start] = -np.inf
            any_hidden = True
    return any_hidden


@inlined
def _hide_other_segments(
    scores: np.ndarray, q_segments: np.ndarray, k_segments: np.ndarray | None, query: int, start: int, stop: int
) -> bool:
    """Likewise for the keys of other segments."""
    if k_segments is None:
        return False
    any_hidden = False
    for key in range(start, stop):
        if k_segments[key] != q_segments[query]:
            scores[key - start] = -np.inf
            any_hidden = True
    return any_hidden


@inlined
def _fetch(rows: np.ndarray, i: int, d: int) -> None:
    """Start loading the cache lines that begin within one vector of a key's or a value's channels."""
    if d * rows.itemsize % CACHE_LINE == 0:
        prefetch(rows, (i, d))
    if STEP * rows.itemsize > CACHE_LINE:
        prefetch(rows, (i, d + STEP // 2))


@inlined
def _score(work: Work, row: int, k: np.ndarray, scales: np.ndarray | None, v: np.ndarray, fetch_ahead: bool) -> None:
    """Score one row against up to a block of keys, four at a time."""
    last = len(k) - 1
    store(work.scores, (last - last % LANES,), splat(-np.inf, LANES))  # For the lanes past the last key.
    for key in range(0, len(k), 4):
        keys = key, min(key + 1, last), min(key + 2, last), min(key + 3, last)
        first = second = third = fourth = splat(0.0, STEP)
        for d in range(0, k.shape[1], STEP):
            q = load(work.q, (row, d), STEP)
            first = _add_product(first, q, k, scales, keys[0], d)
            second = _add_product(second, q, k, scales, keys[1], d)
            third = _add_product(third, q, k, scales, keys[2], d)
            fourth = _add_product(fourth, q, k, scales, keys[3], d)
            if fetch_ahead:  # Later keys, and these keys' values.
                for i in range(4):
                    _fetch(k, key + i + MIN_KEYS, d)
                    _fetch(v, key + i, d)
        put(work.scores, (keys[0],), total(first))
        put(work.scores, (keys[1],), total(second))
        put(work.scores, (keys[2],), total(third))
        put(work.scores, (keys[3],), total(fourth))


@inlined
def _weigh(work: Work, row: int, keys: int) -> float:
    """One step of the online softmax: turn the scores into weights. Returns the factor for what was summed before."""
    old_top = work.stats[TOP, row]
    tops = splat(old_top, LANES)
    for i in range(0, keys, LANES):
        tops = maximum(load(work.scores, (i,), LANES), tops)
    top = largest(tops)
    sums = splat(0.0, LANES)
    for i in range(0, keys, LANES):
        weights = exp(load(work.scores, (i,), LANES) - top)
        store(work.scores, (i,), weights)
        sums += weights
    fade = total(exp(splat(old_top - top, 1)))
    work.stats[TOP, row] = top
    work.stats[SUM, row] = fade * work.stats[SUM, row] + total(sums)
    return fade


@inlined
def _add_values(work: Work, row: int, fade: float, v: np.ndarray, scales: np.ndarray | None, any_hidden: bool) -> None:
    """Add the weighted values to a row's output, two vectors of channels at a time."""
    for d in range(0, v.shape[1], 2 * STEP):
        first = fade * load(work.out, (row, d), STEP)
        second = fade * load(work.out, (row, d + STEP), STEP)
        for i in range(len(v)):
            weight = item(work.scores, (i,))
            if any_hidden and weight == 0:  # A hidden value may be NaN.
                continue
            first = _add_product(first, weight, v, scales, i, d)
            if d + STEP < v.shape[1]:
                second = _add_product(second, weight, v, scales, i, d + STEP)
        store(work.out, (row, d), first)
        store(work.out, (row, d + STEP), second)


@inlined
def _attend(
    work: Work,
    rows: int,
    x: Operands,
    shift: int,
    k: np.ndarray,
    v: np.ndarray,
    k_scales: np.ndarray | None,
    v_scales: np.ndarray | None,
) -> None:
    """Let the task's rows attend to these keys, whose numbers are `shift` more than the band's."""
    first_seen = x.band[0] + shift
    last_seen = x.band[1] + shift
    end = min(len(k), last_seen + len(x.q))
    block_keys = max(len(work.scores), 1)
    for block in range(max(0, first_seen), end, block_keys):
        fetched_head = -1
        for row in range(rows):
            query = work.rows[QUERY, row]
            kv_head = work.rows[KV_HEAD, row]
            start = max(block, first_seen + query)
            stop = min(block + block_keys, end, last_seen + query + 1)
            if start >= stop:
                continue
            seen = slice(start, stop), kv_head
            _score(work, row, k[seen], optional_view(k_scales, seen), v[seen], kv_head != fetched_head)
            fetched_head = kv_head
            any_hidden = _hide_masked(work.scores, x.mask, query, work.rows[HEAD, row], start, stop)
            any_hidden |= _hide_other_segments(work.scores, x.q_segments, x.k_segments, query, start, stop)
            fade = _weigh(work, row, stop - start)
            _add_values(work, row, fade, v[seen], optional_view(v_scales, seen), any_hidden)


@inlined
def _attend_to_cache(work: Work, rows: int, x: Operands, cache: Cache | None) -> None:
    if cache is None:
        return
    layer = max(0, min(cache.layer[()], len(cache.k) - 1))
    length = max(0, min(cache.length[()], cache.k.shape[1]))
    k = cache.k[layer, :length]
    v = cache.v[layer, :length]
    _attend(work, rows, x, length, k, v, optional_view(cache.k_scales, layer), optional_view(cache.v_scales, layer))


@compiled
def _decode(
    task: int, operands: tuple[Operands, Cache | None], results: tuple[np.ndarray, np.ndarray], work: Work, scale: float
) -> None:
    x, cache = operands
    out, statistics = results
    queries, heads, _ = x.q.shape
    group = heads // x.k.shape[1]
    first_row = task * len(work.q)
    rows = min(len(work.q), queries * heads - first_row)
    for row in range(rows):
        head, query = divmod(first_row + row, queries)
        work.rows[QUERY, row] = query
        work.rows[HEAD, row] = head
        work.rows[KV_HEAD, row] = head // group
        work.stats[TOP, row] = LOWEST
        work.stats[SUM, row] = 0.0
    fill(work.q, 0.0)
    gather(work.q, x.q, work.rows[:, :rows], scale)
    fill(work.out, 0.0)

    _attend_to_cache(work, rows, x, cache)
    _attend(work, rows, x, 0, x.k, x.v, None, None)

    for row in range(rows):
        query = work.rows[QUERY, row]
        head = work.rows[HEAD, row]
        sum_ = work.stats[SUM, row]
        statistics[TOP, query, head] = work.stats[TOP, row]
        statistics[SUM, query, head] = sum_
        for d in range(0, out.shape[2], LANES):
            store_within(out, (query, head, d), load(work.out, (row, d), LANES) / (sum_ if sum_ else 1.0))


def _block_keys(x: Operands, cache: Cache | None, rows: int) -> int:
    """Keys in a block, for a task with this many rows."""
    stored = x if cache is None else cache
    queries, heads, _ = x.q.shape[-3:]
    key_heads = ceil(rows * x.k.shape[-2] / max(1, queries * heads))
    head_bytes = stored.k.shape[-1] * stored.k.dtype.itemsize + stored.v.shape[-1] * stored.v.dtype.itemsize
    fitting = BLOCK_BYTES // max(1, key_heads * head_bytes)
    return min(max(fitting - fitting % MIN_KEYS, MIN_KEYS), MAX_KEYS)


def decode(
    x: Operands, cache: Cache | None, *, scale: float, batch: tuple[int, ...], reach: int | None = None
) -> tuple[Array, Array]:
    """The output and the statistics. Beside a cache, `x` has no mask or segments, and a query sees `reach` keys."""
    queries, heads, dim = x.q.shape[-3:]
    keys, _, value_dim = x.v.shape[-3:]
    all_rows = queries * heads
    wanted_tasks = CORES // gcd(CORES, prod(batch))
    rows = max(1, ceil(all_rows / wanted_tasks))
    work = Work(
        rows=ints(3, rows),
        q=floats(rows, dim + -dim % STEP),
        out=floats(rows, value_dim + -value_dim % (2 * STEP)),
        stats=floats(2, rows),
        scores=floats(_block_keys(x, cache, rows)),
    )
    return launch(
        _decode,
        batch=batch,
        tasks=ceil(all_rows / rows),
        cost=20 * all_rows * (reach or keys) * (dim + value_dim),
        operands=(x, cache),
        results=(ShapeDtypeStruct((queries, heads, value_dim), x.q.dtype), floats(2, queries, heads)),
        scratch=work,
        settings=float(scale),
    )
