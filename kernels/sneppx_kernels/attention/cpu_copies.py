"""Copies between attention's operands and a thread's float32 scratch, whose rows are padded to whole vectors.

A *row* is one query of one head. A table of rows is [2, rows] int32, with each one's query and head.
"""

import numpy as np

from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.runtime.byte_products import GROUP
from sneppx_kernels.runtime.dots import SIDE
from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.matrix import transpose
from sneppx_kernels.runtime.simd import Lanes, load, load_within, splat, store, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled, inlined

QUERY, HEAD = range(2)

TOP, SUM = range(2)
"""The statistics of a row's softmax: the largest score, and the sum of the weights under it."""

LOWEST = float(np.finfo(np.float32).min)


@inlined
def whole_vectors(count: int) -> int:
    return count + -count % LANES


@inlined
def number_rows(rows: np.ndarray, x: Operands, kv_head: int, first: int, count: int) -> None:
    """List `count` of a key head's rows, query by query, from number `first`. Further entries repeat the last."""
    group = x.q.shape[1] // x.k.shape[1]
    query, member = divmod(first, group)
    for r in range(rows.shape[1]):
        rows[QUERY, r] = query
        rows[HEAD, r] = kv_head * group + member
        if r + 1 < count:
            member += 1
        if member == group:
            query += 1
            member = 0


@compiled
def gather(target: np.ndarray, source: np.ndarray, rows: np.ndarray, scale: float) -> None:
    """Copy these rows of a [query, head, dim] array, scaled."""
    for r in range(rows.shape[1]):
        query = item(rows, (QUERY, r))
        head = item(rows, (HEAD, r))
        for d in range(0, source.shape[2], LANES):
            store(target, (r, d), scale * load_within(source, (query, head, d), LANES))


@compiled
def scatter(target: np.ndarray, source: np.ndarray, rows: np.ndarray, scale: float) -> None:
    """The reverse of `gather`."""
    for r in range(rows.shape[1]):
        query = item(rows, (QUERY, r))
        head = item(rows, (HEAD, r))
        for d in range(0, target.shape[2], LANES):
            store_within(target, (query, head, d), scale * load(source, (r, d), LANES))


@compiled
def read_tile(target: np.ndarray, plain: np.ndarray, source: np.ndarray, rows: np.ndarray, scale: float) -> None:
    """Copy these rows of a [query, head, dim] array, scaled, to `plain` and as [dim, row] to `target`."""
    gather(plain, source, rows, scale)
    transpose(target, plain[: rows.shape[1], : len(target)])


@compiled
def write_tile(target: np.ndarray, plain: np.ndarray, source: np.ndarray, rows: np.ndarray, scale: float) -> None:
    """The reverse of `read_tile`."""
    transpose(plain, source[:, : whole_vectors(rows.shape[1])])
    scatter(target, plain, rows, scale)


@inlined
def _decoded(source: np.ndarray, scales: np.ndarray | None, key: int, d: int) -> Lanes:
    channels = load_within(source, (key, d), LANES)
    if scales is None:
        return channels
    scale = item(scales, (key, d // GROUP))
    return scale * channels * channels * channels if scale < 0 else scale * channels


@compiled
def _copy_checked(target: np.ndarray, source: np.ndarray, scales: np.ndarray | None) -> bool:
    """Copy keys or values. Returns whether all are finite."""
    probe = splat(0.0, LANES)
    for key in range(len(source)):
        row_probe = splat(0.0, LANES)
        for d in range(0, source.shape[1], LANES):
            part = _decoded(source, scales, key, d)
            store(target, (key, d), part)
            row_probe += 0.0 * part
        probe += row_probe
    return total(probe) == 0


@compiled
def _clear_broken(k: np.ndarray, v: np.ndarray, broken: np.ndarray, dim: int, value_dim: int) -> None:
    for key in range(len(broken)):
        probe = splat(0.0, LANES)
        for d in range(0, dim, LANES):
            probe += 0.0 * load(k, (key, d), LANES)
        for d in range(0, value_dim, LANES):
            probe += 0.0 * load(v, (key, d), LANES)
        broken[key] = total(probe) != 0
        if broken[key]:
            for d in range(0, dim, LANES):
                store(k, (key, d), splat(0.0, LANES))
            for d in range(0, value_dim, LANES):
                store(v, (key, d), splat(0.0, LANES))


@compiled
def load_keys(
    k: np.ndarray,
    v: np.ndarray,
    broken: np.ndarray,
    k_source: np.ndarray,
    v_source: np.ndarray,
    k_scales: np.ndarray | None,
    v_scales: np.ndarray | None,
) -> bool:
    """Copy one head's block of keys and values. Returns whether any is not finite, and if so marks those in `broken`.

    They become zeros, since a hidden key's weight of 0 would not cancel them. `spoil` passes them on where seen.
    """
    keys, dim = k_source.shape
    keys_are_finite = _copy_checked(k, k_source, k_scales)
    values_are_finite = _copy_checked(v, v_source, v_scales)
    if keys_are_finite and values_are_finite:
        return False
    _clear_broken(k, v, broken[:keys], dim, v_source.shape[1])
    return True


@compiled
def spoil(scores: np.ndarray, broken: np.ndarray) -> None:
    """Give NaN to the broken keys among [key, row] scores, before any is hidden."""
    for key in range(len(scores)):
        if broken[key]:
            for r in range(0, scores.shape[1], SIDE):
                store(scores, (key, r), splat(np.nan, SIDE))


@inlined
def cached_tokens(cache: Cache | None) -> int:
    """Keys are numbered from the first new one, so the cached ones have the numbers from minus this to -1."""
    if cache is None:
        return 0
    return max(0, min(cache.length[()], cache.k.shape[1]))


@inlined
def cached_layer(cache: Cache) -> int:
    return max(0, min(cache.layer[()], len(cache.k) - 1))
