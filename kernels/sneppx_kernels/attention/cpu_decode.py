"""Attention for a few queries on a CPU, where reading the keys and values once, in order, is the whole cost.

A task takes neighbouring key heads. Lanes lie along a head's channels, and nothing is copied or transposed.
"""

from typing import Any, NamedTuple

import numpy as np

from sneppx_kernels.attention.blocks import Operands
from sneppx_kernels.attention.cpu_passes import LOWEST, SUM, TOP
from sneppx_kernels.attention.cpu_sweep import HEAD, QUERY, gather
from sneppx_kernels.runtime.indexed import prefetch, put
from sneppx_kernels.runtime.matrix import PANEL, fill
from sneppx_kernels.runtime.simd import exp, largest, load, load_within, maximum, splat, store, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled, inlined

KEYS = 32
KV_HEAD = 2


class Work(NamedTuple):
    rows: Any  # [3, rows] int32: each row's query, head and key head
    q: Any  # [rows, dim], scaled
    out: Any  # [rows, value_dim]
    stats: Any  # [2, rows]
    scores: Any  # [rows, KEYS]


@inlined
def _hide(x: Operands, w: Work, r: int, block: int, start: int, stop: int) -> int:
    """Give -inf to the keys from `start` to `stop` that an option hides from a row. Returns how many are left."""
    query, head, seen = w.rows[QUERY, r], w.rows[HEAD, r], 0
    for key in range(start, stop):
        if (len(x.k_segments) and x.k_segments[key] != x.q_segments[query]) or (
            len(x.mask) and not x.mask[min(head, len(x.mask) - 1), min(query, x.mask.shape[1] - 1), key]
        ):
            w.scores[r, key - block] = -np.inf
        else:
            seen += 1
    return seen


@inlined
def _score(x: Operands, w: Work, r: int, block: int) -> int:
    """Score one row against a block of keys, four at a time. Returns how many it sees."""
    query, k, v = w.rows[QUERY, r], x.k[:, w.rows[KV_HEAD, r]], x.v[:, w.rows[KV_HEAD, r]]
    start, stop = max(block, x.band[0] + query), min(block + KEYS, len(k), x.band[1] + query + 1)
    for i in range(0, KEYS, LANES):
        store(w.scores, (r, i), splat(-np.inf, LANES))
    for key in range(start, stop, 4):
        keys = key, min(key + 1, stop - 1), min(key + 2, stop - 1), min(key + 3, stop - 1)
        a = b = c = e = splat(0.0, LANES)
        for d in range(0, k.shape[1], LANES):
            q = load(w.q, (r, d), LANES)
            a += q * load_within(k, (keys[0], d), LANES)
            b += q * load_within(k, (keys[1], d), LANES)
            c += q * load_within(k, (keys[2], d), LANES)
            e += q * load_within(k, (keys[3], d), LANES)
            for i in range(4):
                prefetch(k, (key + i + KEYS, d))
                prefetch(v, (key + i, d))
        for i, product in enumerate((a, b, c, e)):
            put(w.scores, (r, keys[i] - block), total(product))
    return _hide(x, w, r, block, start, stop) if len(x.k_segments) or len(x.mask) else max(0, stop - start)


@inlined
def _accumulate(w: Work, r: int, v: np.ndarray, seen: int) -> None:
    """One step of the online softmax, for one row and the values of its block, of which it sees `seen`."""
    top, sum_ = splat(w.stats[TOP, r], LANES), splat(0.0, LANES)
    for i in range(0, KEYS, LANES):
        top = maximum(load(w.scores, (r, i), LANES), top)
    new_top = largest(top)
    for i in range(0, KEYS, LANES):
        weight = exp(load(w.scores, (r, i), LANES) - new_top)
        store(w.scores, (r, i), weight)
        sum_ += weight
    fade = total(exp(splat(w.stats[TOP, r] - new_top, 1)))
    w.stats[TOP, r], w.stats[SUM, r] = new_top, fade * w.stats[SUM, r] + total(sum_)
    for d in range(0, v.shape[1], PANEL):
        out = fade * load_within(w.out, (r, d), PANEL)
        if seen == len(v):
            for i in range(len(v)):
                out += w.scores[r, i] * load_within(v, (i, d), PANEL)
        else:
            for i in range(len(v)):
                if w.scores[r, i] != 0:  # A hidden value may be NaN.
                    out += w.scores[r, i] * load_within(v, (i, d), PANEL)
        store_within(w.out, (r, d), out)


@compiled
def forward(task: int, x: Operands, results: Any, w: Work, settings: tuple[int, float]) -> None:
    (out, saved), (kv_heads, scale) = results, settings
    group, count = x.q.shape[1] // x.k.shape[1], 0
    for kv_head in range(task * kv_heads, min((task + 1) * kv_heads, x.k.shape[1])):
        for head in range(kv_head * group, (kv_head + 1) * group):
            for query in range(len(x.q)):
                w.rows[QUERY, count], w.rows[HEAD, count], w.rows[KV_HEAD, count] = query, head, kv_head
                w.stats[TOP, count], w.stats[SUM, count] = LOWEST, 0.0
                count += 1
    gather(w.q, x.q, w.rows[:, :count], scale)
    fill(w.out, 0.0)

    stop = min(len(x.k), x.band[1] + len(x.q))
    for block in range(max(0, x.band[0]), stop, KEYS):
        for r in range(count):
            seen = _score(x, w, r, block)
            if seen:
                _accumulate(w, r, x.v[block : min(block + KEYS, stop), w.rows[KV_HEAD, r]], seen)

    for r in range(count):
        query, head, sum_ = w.rows[QUERY, r], w.rows[HEAD, r], w.stats[SUM, r]
        saved[TOP, query, head], saved[SUM, query, head] = w.stats[TOP, r], sum_
        for d in range(0, out.shape[2], LANES):
            store_within(out, (query, head, d), load(w.out, (r, d), LANES) / (sum_ if sum_ else 1.0))
