"""The arithmetic of attention's three passes on a CPU. `cpu_sweep` explains rows, tiles and stripes."""

from typing import Any, NamedTuple

import numpy as np

from sneppx_kernels.attention.blocks import Operands
from sneppx_kernels.attention.cpu_sweep import (
    HEAD,
    QUERY,
    TILE,
    Stripe,
    begin,
    gather,
    gather_transposed,
    load_keys,
    scatter,
    span,
    spoil,
    sweep,
)
from sneppx_kernels.runtime.matrix import PANEL, copy, fill, matmul, transpose
from sneppx_kernels.runtime.simd import absolute, exp, load, load_within, maximum, splat, store, total, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

TOP, SUM, SHIFT = range(3)
"""What `stats` holds for each row: the largest score, the sum of weights, and a term of the derivative."""

LOWEST = float(np.finfo(np.float32).min)


@inlined
def _stripes(x: Operands, s: Stripe) -> int:
    return -(-len(x.q) * (x.q.shape[1] // x.k.shape[1]) // s.rows.shape[1])


@inlined
def _stripe_of(task: int, x: Operands, s: Stripe) -> tuple[int, int]:
    """A task's key head and stripe. Later stripes see more keys, so they go first."""
    stripes = _stripes(x, s)
    return task // stripes, stripes - 1 - task % stripes


@compiled
def _normalize(values: np.ndarray, sums: np.ndarray) -> None:
    """Divide each row of a [dim, row] tile by its sum. A row that saw no key becomes zero."""
    for r in range(0, len(sums), LANES):
        sum_ = load(sums, (r,), LANES)
        factor = where(sum_ == 0.0, 0.0, 1.0 / sum_)
        for d in range(len(values)):
            store(values, (d, r), factor * load(values, (d, r), LANES))


@compiled
def _read_stats(stats: np.ndarray, saved: np.ndarray, rows: np.ndarray) -> None:
    fill(stats, 0.0)
    for r in range(rows.shape[1]):
        stats[TOP, r] = saved[TOP, rows[QUERY, r], rows[HEAD, r]]
        stats[SUM, r] = saved[SUM, rows[QUERY, r], rows[HEAD, r]]


class Forward(NamedTuple):
    stats: Any  # [tiles, 3, TILE]
    out: Any  # [tiles, value_dim, TILE]


@compiled
def _online_softmax(scores: np.ndarray, stats: np.ndarray, out: np.ndarray) -> None:
    """Turn scores into weights under each row's largest score so far, and fade what was summed before."""
    for r in range(0, scores.shape[1], PANEL):
        top = load(stats, (TOP, r), PANEL)
        for key in range(len(scores)):
            top = maximum(load(scores, (key, r), PANEL), top)
        store(stats, (SHIFT, r), top)
    for r in range(0, scores.shape[1], LANES):
        new_top, sum_ = load(stats, (SHIFT, r), LANES), splat(0.0, LANES)
        for key in range(len(scores)):
            weight = exp(load(scores, (key, r), LANES) - new_top)
            store(scores, (key, r), weight)
            sum_ += weight
        fade = exp(load(stats, (TOP, r), LANES) - new_top)
        store(stats, (TOP, r), new_top)
        store(stats, (SUM, r), fade * load(stats, (SUM, r), LANES) + sum_)
        for d in range(len(out)):
            store(out, (d, r), fade * load(out, (d, r), LANES))


@sweep
@inlined
def _forward_sweep(w: Forward, tile: int, scores: np.ndarray, k: np.ndarray, v: np.ndarray, key: int) -> None:
    _online_softmax(scores, w.stats[tile], w.out[tile])
    matmul(w.out[tile, :, : scores.shape[1]], v.T, scores, True)


@compiled
def forward(task: int, x: Operands, results: Any, scratch: tuple[Stripe, Forward], scale: float) -> None:
    (out, saved), (s, w) = results, scratch
    kv_head, stripe = _stripe_of(task, x, s)
    count = begin(x, s, kv_head, stripe, scale)
    tiles = range(-(-count // TILE))
    for tile in tiles:
        fill(w.stats[tile, :SUM], LOWEST)
        fill(w.stats[tile, SUM:], 0.0)
        fill(w.out[tile], 0.0)
    _forward_sweep(x, s, kv_head, count, w)
    for tile in tiles:
        rows = s.rows[:, span(tile, count)]
        _normalize(w.out[tile], w.stats[tile, SUM, : rows.shape[1]])
        scatter(out, w.out[tile], rows, s.plain, 1.0)
        for r in range(rows.shape[1]):
            saved[TOP, rows[QUERY, r], rows[HEAD, r]] = w.stats[tile, TOP, r]
            saved[SUM, rows[QUERY, r], rows[HEAD, r]] = w.stats[tile, SUM, r]


class Tangent(NamedTuple):
    stats: Any  # [tiles, 3, TILE]
    dq: Any  # [tiles, dim, TILE], scaled
    dout: Any  # [tiles, value_dim, TILE]
    out: Any  # [value_dim, TILE]
    dk: Any  # [KEYS, dim]
    dv: Any  # [KEYS, value_dim]
    broken: Any  # [KEYS] int32: whether either is not finite
    dscores: Any  # [KEYS, TILE]


@sweep
@inlined
def _tangent_sweep(work: Any, tile: int, scores: np.ndarray, k: np.ndarray, v: np.ndarray, key: int) -> None:
    w, q, all_dk, all_dv = work
    keys, rows = scores.shape
    dk, dv, dscores, dout = w.dk[:keys], w.dv[:keys], w.dscores[:keys, :rows], w.dout[tile, :, :rows]
    any_broken = load_keys(dk, dv, w.broken, all_dk[key:], all_dv[key:])
    matmul(dscores, k, w.dq[tile], False)
    matmul(dscores, dk, q[tile], True)
    if any_broken:
        spoil(dscores, w.broken)
    for r in range(0, rows, LANES):
        top, shift = load(w.stats, (tile, TOP, r), LANES), load(w.stats, (tile, SHIFT, r), LANES)
        for i in range(keys):
            weight = exp(load(scores, (i, r), LANES) - top)
            dweight = where(weight == 0.0, 0.0, weight * load(dscores, (i, r), LANES))
            store(scores, (i, r), weight)
            store(dscores, (i, r), dweight)
            shift += dweight
        store(w.stats, (tile, SHIFT, r), shift)
    matmul(dout, v.T, dscores, True)
    matmul(dout, dv.T, scores, True)


@compiled
def tangent(task: int, operands: Any, dout: np.ndarray, scratch: tuple[Stripe, Tangent], scale: float) -> None:
    """dout = (dweights @ v + weights @ dv - sum(dweights) * out) / sum(weights)"""
    (x, out, saved, dq, dk, dv), (s, w) = operands, scratch
    kv_head, stripe = _stripe_of(task, x, s)
    count = begin(x, s, kv_head, stripe, scale)
    tiles = range(-(-count // TILE))
    for tile in tiles:
        rows = s.rows[:, span(tile, count)]
        _read_stats(w.stats[tile], saved, rows)
        gather_transposed(w.dq[tile], dq, rows, s.plain, scale)
        fill(w.dout[tile], 0.0)
    _tangent_sweep(x, s, kv_head, count, (w, s.q, dk[:, kv_head], dv[:, kv_head]))
    for tile in tiles:
        rows = s.rows[:, span(tile, count)]
        gather_transposed(w.out, out, rows, s.plain, 1.0)
        for d in range(len(w.out)):
            for r in range(0, rows.shape[1], LANES):
                shift = load(w.stats, (tile, SHIFT, r), LANES) * load(w.out, (d, r), LANES)
                store(w.dout, (tile, d, r), load(w.dout, (tile, d, r), LANES) - shift)
        _normalize(w.dout[tile], w.stats[tile, SUM, : rows.shape[1]])
        scatter(dout, w.dout[tile], rows, s.plain, 1.0)


class Backward(NamedTuple):
    stats: Any  # [tiles, 3, TILE]
    plain_q: Any  # [tiles, TILE, dim], scaled
    plain_dout: Any  # [tiles, TILE, value_dim], divided by the sum of weights
    dout: Any  # [tiles, value_dim, TILE], likewise
    dq: Any  # [tiles, dim, TILE]
    dk: Any  # [keys, dim]
    dv: Any  # [keys, value_dim]
    dscores: Any  # [KEYS, TILE]


@compiled
def _weigh(scores: np.ndarray, dscores: np.ndarray, stats: np.ndarray) -> None:
    """Turn scores into weights, and the weights' gradient into the scores'."""
    for r in range(0, scores.shape[1], LANES):
        top, shift = load(stats, (TOP, r), LANES), load(stats, (SHIFT, r), LANES)
        idle = load(stats, (SUM, r), LANES) == 0.0
        for key in range(len(scores)):
            weight = where(idle, 0.0, exp(load(scores, (key, r), LANES) - top))
            dscore = weight * (load(dscores, (key, r), LANES) - shift)
            store(scores, (key, r), weight)
            store(dscores, (key, r), where(weight == 0.0, 0.0, dscore))


@sweep
@inlined
def _backward_sweep(w: Backward, tile: int, scores: np.ndarray, k: np.ndarray, v: np.ndarray, key: int) -> None:
    keys, rows = scores.shape
    dscores = w.dscores[:keys, :rows]
    matmul(dscores, v, w.dout[tile], False)
    _weigh(scores, dscores, w.stats[tile])
    matmul(w.dv[key : key + keys], scores, w.plain_dout[tile, :rows], True)
    matmul(w.dk[key : key + keys], dscores, w.plain_q[tile, :rows], True)
    matmul(w.dq[tile, :, :rows], k.T, dscores, True)


@compiled
def _read_cotangent(w: Backward, tile: int, dout: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
    """Copy rows of `dout` over their sum of weights, and note each one's product with the output.

    An idle row, which sees no key or has a cotangent of zero, gets zeros for its sum, its cotangent and its query.
    """
    plain, stats = w.plain_dout[tile], w.stats[tile]
    for r in range(rows.shape[1]):
        factor = 1.0 / stats[SUM, r]
        product = size = splat(0.0, LANES)
        for d in range(0, out.shape[2], LANES):
            at = rows[QUERY, r], rows[HEAD, r], d
            cotangent = load_within(dout, at, LANES)
            part = factor * cotangent
            store(plain, (r, d), part)
            product += part * load_within(out, at, LANES)
            size += absolute(cotangent)
        stats[SHIFT, r] = total(product)
        if stats[SUM, r] == 0 or total(size) == 0:
            stats[SUM, r] = 0
            fill(plain[r : r + 1], 0.0)
            fill(w.plain_q[tile, r : r + 1], 0.0)


@compiled
def backward(task: int, operands: Any, results: Any, scratch: tuple[Stripe, Backward], scale: float) -> None:
    """One task owns a key head's gradient, or one of `len(dk)` shares of it, so threads never add to one place."""
    (x, out, saved, dout), (dq, dk, dv), (s, w) = operands, results, scratch
    kv_head, share = divmod(task, len(dk))
    fill(w.dk, 0.0)
    fill(w.dv, 0.0)
    for stripe in range(share, _stripes(x, s), max(len(dk), 1)):
        count = begin(x, s, kv_head, stripe, scale)
        tiles = range(-(-count // TILE))
        for tile in tiles:
            rows = s.rows[:, span(tile, count)]
            _read_stats(w.stats[tile], saved, rows)
            gather(w.plain_q[tile], x.q, rows, scale)
            _read_cotangent(w, tile, dout, out, rows)
            transpose(w.dout[tile], w.plain_dout[tile, : rows.shape[1], : out.shape[2]])
            fill(w.dq[tile], 0.0)
        _backward_sweep(x, s, kv_head, count, w)
        for tile in tiles:
            scatter(dq, w.dq[tile], s.rows[:, span(tile, count)], s.plain, scale)
    copy(dk[share, :, kv_head], w.dk)
    copy(dv[share, :, kv_head], w.dv)
