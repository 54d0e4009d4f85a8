"""The arithmetic of attention's three passes on a CPU. `cpu_sweep` explains rows, tiles and stripes."""

from typing import NamedTuple

import numpy as np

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
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.bridge import Buffer, Tree
from sneppx_kernels.runtime.matrix import PANEL, copy, fill, matmul, transpose
from sneppx_kernels.runtime.simd import absolute, exp, load, load_within, maximum, splat, store, total, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

TOP, SUM, SHIFT = range(3)
"""What `stats` holds for each row: the largest score, the sum of weights, and a term of the derivative."""

LOWEST = float(np.finfo(np.float32).min)


@inlined
def _stripes(x: Operands, stripe: Stripe) -> int:
    return -(-len(x.q) * (x.q.shape[1] // x.k.shape[1]) // stripe.rows.shape[1])


@inlined
def _stripe_of(task: int, x: Operands, stripe: Stripe) -> tuple[int, int]:
    """A task's key head and stripe. Later stripes see more keys, so they go first."""
    stripes = _stripes(x, stripe)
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
    stats: Buffer  # [tiles, 3, TILE]
    out: Buffer  # [tiles, value_dim, TILE]


@compiled
def _online_softmax(scores: np.ndarray, stats: np.ndarray, out: np.ndarray) -> None:
    """Turn scores into weights under each row's largest score so far, and fade what was summed before."""
    for r in range(0, scores.shape[1], PANEL):
        top = load(stats, (TOP, r), PANEL)
        for key in range(len(scores)):
            top = maximum(load(scores, (key, r), PANEL), top)
        store(stats, (SHIFT, r), top)
    for r in range(0, scores.shape[1], LANES):
        new_top = load(stats, (SHIFT, r), LANES)
        sum_ = splat(0.0, LANES)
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
def _forward_sweep(work: Forward, tile: int, scores: np.ndarray, k: np.ndarray, v: np.ndarray, key: int) -> None:
    _online_softmax(scores, work.stats[tile], work.out[tile])
    matmul(work.out[tile, :, : scores.shape[1]], v.T, scores, True)


@compiled
def forward(task: int, x: Operands, results: Tree, scratch: tuple[Stripe, Forward], scale: float) -> None:
    out, saved = results
    stripe, work = scratch
    kv_head, number = _stripe_of(task, x, stripe)
    count = begin(x, stripe, kv_head, number, scale)
    tiles = range(-(-count // TILE))
    for tile in tiles:
        fill(work.stats[tile, :SUM], LOWEST)
        fill(work.stats[tile, SUM:], 0.0)
        fill(work.out[tile], 0.0)
    _forward_sweep(x, stripe, kv_head, count, work)
    for tile in tiles:
        rows = stripe.rows[:, span(tile, count)]
        _normalize(work.out[tile], work.stats[tile, SUM, : rows.shape[1]])
        scatter(out, work.out[tile], rows, stripe.plain, 1.0)
        for r in range(rows.shape[1]):
            saved[TOP, rows[QUERY, r], rows[HEAD, r]] = work.stats[tile, TOP, r]
            saved[SUM, rows[QUERY, r], rows[HEAD, r]] = work.stats[tile, SUM, r]


class Tangent(NamedTuple):
    stats: Buffer  # [tiles, 3, TILE]
    dq: Buffer  # [tiles, dim, TILE], scaled
    dout: Buffer  # [tiles, value_dim, TILE]
    out: Buffer  # [value_dim, TILE]
    dk: Buffer  # [KEYS, dim]
    dv: Buffer  # [KEYS, value_dim]
    broken: Buffer  # [KEYS] int32: whether either is not finite
    dscores: Buffer  # [KEYS, TILE]


@sweep
@inlined
def _tangent_sweep(context: Tree, tile: int, scores: np.ndarray, k: np.ndarray, v: np.ndarray, key: int) -> None:
    work, q, all_dk, all_dv = context
    keys, rows = scores.shape
    dk = work.dk[:keys]
    dv = work.dv[:keys]
    dscores = work.dscores[:keys, :rows]
    dout = work.dout[tile, :, :rows]
    any_broken = load_keys(dk, dv, work.broken, all_dk[key:], all_dv[key:])
    matmul(dscores, k, work.dq[tile], False)
    matmul(dscores, dk, q[tile], True)
    if any_broken:
        spoil(dscores, work.broken)
    for r in range(0, rows, LANES):
        top = load(work.stats, (tile, TOP, r), LANES)
        shift = load(work.stats, (tile, SHIFT, r), LANES)
        for i in range(keys):
            weight = exp(load(scores, (i, r), LANES) - top)
            dweight = where(weight == 0.0, 0.0, weight * load(dscores, (i, r), LANES))
            store(scores, (i, r), weight)
            store(dscores, (i, r), dweight)
            shift += dweight
        store(work.stats, (tile, SHIFT, r), shift)
    matmul(dout, v.T, dscores, True)
    matmul(dout, dv.T, scores, True)


@compiled
def tangent(task: int, operands: Tree, dout: np.ndarray, scratch: tuple[Stripe, Tangent], scale: float) -> None:
    """dout = (dweights @ v + weights @ dv - sum(dweights) * out) / sum(weights)"""
    x, out, saved, dx = operands
    stripe, work = scratch
    kv_head, number = _stripe_of(task, x, stripe)
    count = begin(x, stripe, kv_head, number, scale)
    tiles = range(-(-count // TILE))
    for tile in tiles:
        rows = stripe.rows[:, span(tile, count)]
        _read_stats(work.stats[tile], saved, rows)
        gather_transposed(work.dq[tile], dx.q, rows, stripe.plain, scale)
        fill(work.dout[tile], 0.0)
    _tangent_sweep(x, stripe, kv_head, count, (work, stripe.q, dx.k[:, kv_head], dx.v[:, kv_head]))
    for tile in tiles:
        rows = stripe.rows[:, span(tile, count)]
        gather_transposed(work.out, out, rows, stripe.plain, 1.0)
        for d in range(len(work.out)):
            for r in range(0, rows.shape[1], LANES):
                shift = load(work.stats, (tile, SHIFT, r), LANES) * load(work.out, (d, r), LANES)
                store(work.dout, (tile, d, r), load(work.dout, (tile, d, r), LANES) - shift)
        _normalize(work.dout[tile], work.stats[tile, SUM, : rows.shape[1]])
        scatter(dout, work.dout[tile], rows, stripe.plain, 1.0)


class Backward(NamedTuple):
    stats: Buffer  # [tiles, 3, TILE]
    plain_q: Buffer  # [tiles, TILE, dim], scaled
    plain_dout: Buffer  # [tiles, TILE, value_dim], divided by the sum of weights
    dout: Buffer  # [tiles, value_dim, TILE], likewise
    dq: Buffer  # [tiles, dim, TILE]
    dk: Buffer  # [keys, dim]
    dv: Buffer  # [keys, value_dim]
    dscores: Buffer  # [KEYS, TILE]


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


@sweep
@inlined
def _backward_sweep(work: Backward, tile: int, scores: np.ndarray, k: np.ndarray, v: np.ndarray, key: int) -> None:
    keys, rows = scores.shape
    dscores = work.dscores[:keys, :rows]
    matmul(dscores, v, work.dout[tile], False)
    _weigh(scores, dscores, work.stats[tile])
    matmul(work.dv[key : key + keys], scores, work.plain_dout[tile, :rows], True)
    matmul(work.dk[key : key + keys], dscores, work.plain_q[tile, :rows], True)
    matmul(work.dq[tile, :, :rows], k.T, dscores, True)


@compiled
def _read_cotangent(work: Backward, tile: int, dout: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
    """Copy rows of `dout` over their sum of weights, and note each one's product with the output.

    An idle row, which sees no key or has a cotangent of zero, gets zeros for its sum, its cotangent and its query.
    """
    plain = work.plain_dout[tile]
    stats = work.stats[tile]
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
            fill(work.plain_q[tile, r : r + 1], 0.0)


@compiled
def backward(task: int, operands: Tree, results: Tree, scratch: tuple[Stripe, Backward], scale: float) -> None:
    """One task owns a key head's gradient, or one of `len(dk)` shares of it, so threads never add to one place."""
    x, out, saved, dout = operands
    dq, dk, dv = results
    stripe, work = scratch
    kv_head, share = divmod(task, len(dk))
    fill(work.dk, 0.0)
    fill(work.dv, 0.0)
    for number in range(share, _stripes(x, stripe), max(len(dk), 1)):
        count = begin(x, stripe, kv_head, number, scale)
        tiles = range(-(-count // TILE))
        for tile in tiles:
            rows = stripe.rows[:, span(tile, count)]
            _read_stats(work.stats[tile], saved, rows)
            gather(work.plain_q[tile], x.q, rows, scale)
            _read_cotangent(work, tile, dout, out, rows)
            transpose(work.dout[tile], work.plain_dout[tile, : rows.shape[1], : out.shape[2]])
            fill(work.dq[tile], 0.0)
        _backward_sweep(x, stripe, kv_head, count, work)
        for tile in tiles:
            scatter(dq, work.dq[tile], stripe.rows[:, span(tile, count)], stripe.plain, scale)
    copy(dk[share, :, kv_head], work.dk)
    copy(dv[share, :, kv_head], work.dv)
