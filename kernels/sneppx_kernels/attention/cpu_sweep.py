"""The walk over visible blocks that attention's forward, tangent and backward passes share on a CPU.

A *row* is one query of one head, numbered so that the heads that read the same keys are neighbours. Rows lie
along the vector lanes, in *tiles*; scores are therefore [key, row], and a softmax never reduces across lanes.
A *stripe* of tiles shares each block of keys that is copied into cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.bridge import Buffer, Tree
from sneppx_kernels.runtime.matrix import fill, matmul, transpose
from sneppx_kernels.runtime.simd import Lanes, load, load_within, splat, store, store_within, total, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined

TILE = 64
KEYS = 128


class Stripe(NamedTuple):
    """A thread's memory for the walk."""

    rows: Buffer  # [3, tiles * TILE] int32: each row's query, head and segment
    plain: Buffer  # [TILE, any]: one tile, a row at a time, on its way to or from being transposed
    q: Buffer  # [tiles, dim, TILE], scaled
    k: Buffer  # [KEYS, dim]
    v: Buffer  # [KEYS, value_dim]
    broken: Buffer  # [KEYS] int32: whether the key or its value is not finite
    scores: Buffer  # [KEYS, TILE]
    shown: Buffer  # [KEYS, TILE]: the mask


QUERY, HEAD, SEGMENT = range(3)


@compiled
def gather(target: np.ndarray, source: np.ndarray, rows: np.ndarray, scale: float) -> None:
    """Copy these rows of a [query, head, dim] array, scaled."""
    for r in range(rows.shape[1]):
        for d in range(0, source.shape[2], LANES):
            store(target, (r, d), scale * load_within(source, (rows[QUERY, r], rows[HEAD, r], d), LANES))


@compiled
def scatter(target: np.ndarray, tile: np.ndarray, rows: np.ndarray, plain: np.ndarray, scale: float) -> None:
    """Write a [dim, row] tile, scaled, to these rows of a [query, head, dim] array."""
    transpose(plain, tile[:, : rows.shape[1]])
    for r in range(rows.shape[1]):
        for d in range(0, target.shape[2], LANES):
            store_within(target, (rows[QUERY, r], rows[HEAD, r], d), scale * load(plain, (r, d), LANES))


@inlined
def gather_transposed(tile: np.ndarray, source: np.ndarray, rows: np.ndarray, plain: np.ndarray, scale: float) -> None:
    gather(plain, source, rows, scale)
    transpose(tile, plain[: rows.shape[1], : source.shape[2]])


@inlined
def span(tile: int, count: int) -> slice:
    """A tile's place among the `count` rows of a stripe."""
    return slice(tile * TILE, min((tile + 1) * TILE, count))


@inlined
def begin(x: Operands, stripe: Stripe, kv_head: int, number: int, scale: float) -> int:
    """Load the queries of stripe `number`. Returns how many rows it has."""
    group = x.q.shape[1] // x.k.shape[1]
    size = stripe.rows.shape[1]
    count = min(size, len(x.q) * group - number * size)
    query, member = divmod(number * size, group)
    for r in range(count):
        stripe.rows[QUERY, r] = query
        stripe.rows[HEAD, r] = kv_head * group + member
        stripe.rows[SEGMENT, r] = x.q_segments[query] if len(x.q_segments) else 0
        member += 1
        if member == group:
            query += 1
            member = 0
    for tile in range(-(-count // TILE)):
        gather_transposed(stripe.q[tile], x.q, stripe.rows[:, span(tile, count)], stripe.plain, scale)
    return count


@compiled
def _copy_checked(target: np.ndarray, source: np.ndarray) -> bool:
    """Fill `target` from the top of `source`. Returns whether all of it is finite."""
    probe = splat(0.0, LANES)
    for key in range(len(target)):
        row_probe = splat(0.0, LANES)
        for d in range(0, target.shape[1], LANES):
            part = load_within(source, (key, d), LANES)
            store_within(target, (key, d), part)
            row_probe += 0.0 * part
        probe += row_probe
    return total(probe) == 0


@compiled
def load_keys(k: np.ndarray, v: np.ndarray, broken: np.ndarray, k_source: np.ndarray, v_source: np.ndarray) -> bool:
    """Copy a block of keys and values. Returns whether any is not finite, and if so marks those in `broken`.

    They become zeros, since a hidden key's weight of 0 would not cancel them. `spoil` passes them on where seen.
    """
    if _copy_checked(k, k_source) & _copy_checked(v, v_source):
        return False
    for key in range(len(k)):
        one = slice(key, key + 1)
        broken[key] = not (_copy_checked(k[one], k_source[one]) and _copy_checked(v[one], v_source[one]))
        if broken[key]:
            fill(k[one], 0.0)
            fill(v[one], 0.0)
    return True


@compiled
def spoil(scores: np.ndarray, broken: np.ndarray) -> None:
    """Give NaN to the broken keys, before any is hidden."""
    for key in range(len(scores)):
        if broken[key]:
            fill(scores[key : key + 1], np.nan)


@inlined
def _keys_in_band(band: np.ndarray, rows: np.ndarray, low: int, high: int) -> tuple[int, int]:
    return max(low, band[0] + rows[QUERY, 0]), min(high, band[1] + rows[QUERY, -1] + 1)


@compiled
def _extremes(ids: np.ndarray) -> tuple[int, int]:
    low = high = ids[0]
    for i in range(len(ids)):
        low = min(low, ids[i])
        high = max(high, ids[i])
    return low, high


@compiled
def _read_mask(plain: np.ndarray, mask: np.ndarray, rows: np.ndarray) -> float:
    """Copy each row's part of a [head, query, key] mask, and count what it shows."""
    shown = splat(0.0, LANES)
    for r in range(rows.shape[1]):
        head = min(rows[HEAD, r], mask.shape[0] - 1)
        query = min(rows[QUERY, r], mask.shape[1] - 1)
        for key in range(0, mask.shape[2], LANES):
            part = load_within(mask, (head, query, key), LANES)
            store(plain, (r, key), part)
            shown += part
    return total(shown)


@inlined
def _hide(scores: np.ndarray, key: int, r: int, seen: Lanes) -> None:
    store(scores, (key, r), where(seen, load(scores, (key, r), LANES), -np.inf))


@compiled
def _hide_outside(scores: np.ndarray, queries: np.ndarray, low: int, high: int) -> None:
    """Query t keeps the scores in positions low + t to high + t."""
    for key in range(len(scores)):
        if key - high > queries[0] or key - low < queries[-1]:
            for r in range(0, len(queries), LANES):
                t = load(queries, (r,), LANES)
                _hide(scores, key, r, (key - high <= t) & (t <= key - low))


@compiled
def _hide_other_segments(scores: np.ndarray, q_segments: np.ndarray, k_segments: np.ndarray) -> None:
    for key in range(len(scores)):
        for r in range(0, len(q_segments), LANES):
            _hide(scores, key, r, load(q_segments, (r,), LANES) == k_segments[key])


@compiled
def _hide_masked(scores: np.ndarray, shown: np.ndarray) -> None:
    for key in range(len(scores)):
        for r in range(0, scores.shape[1], LANES):
            _hide(scores, key, r, load(shown, (key, r), LANES) > 0.0)


def sweep(visit: Callable[..., None]) -> Callable[..., None]:
    """Make the walk over one stripe, which calls `visit(work, tile, scores, k, v, first_key)`.

    `scores` is [key, row], with -inf where hidden; `k` and `v` hold the same keys. Blocks that a tile cannot
    see are neither loaded nor multiplied.
    """

    @inlined
    def walk(x: Operands, stripe: Stripe, kv_head: int, count: int, work: Tree) -> None:
        low, high = _keys_in_band(x.band, stripe.rows[:, :count], 0, len(x.k))
        for block in range(low, high, KEYS):
            end = min(block + KEYS, high)
            loaded = any_broken = False
            for tile in range(-(-count // TILE)):
                rows = stripe.rows[:, span(tile, count)]
                start, stop = _keys_in_band(x.band, rows, block, end)
                if start >= stop:
                    continue
                scores = stripe.scores[: stop - start, : rows.shape[1]]
                mixed = False
                masked = False
                if len(x.k_segments):
                    q_low, q_high = _extremes(rows[SEGMENT])
                    k_low, k_high = _extremes(x.k_segments[start:stop])
                    if q_high < k_low or k_high < q_low:
                        continue
                    mixed = min(q_low, k_low) < max(q_high, k_high)
                if len(x.mask):
                    shown = _read_mask(stripe.plain, x.mask[:, :, start:stop], rows)
                    if shown == 0:
                        continue
                    masked = shown < scores.size
                if not loaded:
                    k = stripe.k[: end - block]
                    v = stripe.v[: end - block]
                    any_broken = load_keys(k, v, stripe.broken, x.k[block:, kv_head], x.v[block:, kv_head])
                    loaded = True

                k = stripe.k[start - block : stop - block]
                v = stripe.v[start - block : stop - block]
                matmul(scores, k, stripe.q[tile], False)
                if any_broken:
                    spoil(scores, stripe.broken[start - block :])
                _hide_outside(scores, rows[QUERY], x.band[0] - start, x.band[1] - start)
                if mixed:
                    _hide_other_segments(scores, rows[SEGMENT], x.k_segments[start:])
                if masked:
                    transpose(stripe.shown, stripe.plain[: rows.shape[1], : stop - start])
                    _hide_masked(scores, stripe.shown)
                visit(work, tile, scores, k, v, start)

    return walk
