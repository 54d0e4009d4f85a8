"""Attention for a few queries on a CPU, where reading the keys and values once, in order, is the whole cost.

The keys may follow those of a KV cache, and both are read in place. A task takes one *part* of the keys for all heads,
and the parts' results are merged afterwards (Flash-Decoding). With few keys, it takes them all for one key head.
The rows of a key head go through `runtime.dots` a *tile* of up to four at a time. Scores are [key, row], so one vector
holds a square of four keys and four rows.
"""

from math import ceil, prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention.cpu_copies import (
    HEAD,
    LOWEST,
    QUERY,
    SUM,
    TOP,
    cached_layer,
    cached_tokens,
    gather,
    load_keys,
    number_rows,
    spoil,
)
from sneppx_kernels.attention.cpu_options import Options, Settings, place, separate
from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.runtime.bridge import CORES, Buffer, Tree, floats, ints, launch
from sneppx_kernels.runtime.byte_products import GROUP
from sneppx_kernels.runtime.dots import MAX_ROWS, SIDE, SQUARE, add_rows, column_maxima, dot_rows
from sneppx_kernels.runtime.indexed import item, optional_view, prefetch, put
from sneppx_kernels.runtime.matrix import padded
from sneppx_kernels.runtime.sigmoids import tanh
from sneppx_kernels.runtime.simd import exp, load, load_within, maximum, splat, store, store_within, total
from sneppx_kernels.runtime.target import CACHE_LINE, LANES, compiled, inlined

BLOCK_BYTES = 24 << 10
"""About the size of a block of keys and values. While one block is multiplied, the next is prefetched."""

MIN_KEYS, MAX_KEYS = 32, 128
"""In a block. Each block costs a tile one more step of the online softmax."""

MIN_PREFETCHED_KEYS = 8
"""A block that is prefetched may be shorter, since it is of little use unless it fits the L1 cache."""

L3_BYTES = 8 << 20
"""Keys of up to this size, unless they are a KV cache's, are likely in the L3 cache. Prefetching only slows them."""

PART_KEYS = 128
"""The fewest keys that pay for a part of their own."""

L2_BYTES = 1 << 20
"""Keys and values of up to this size for each core are likely in its cache, so their order matters little."""

PAGE = 4096


class Work(NamedTuple):
    """`heads` counts the task's key heads, and `rows` those of one key head."""

    rows: Buffer  # [heads, 2, rows] int32
    q: Buffer  # [heads, rows, dim], scaled
    out: Buffer  # [heads, rows, value_dim]
    stats: Buffer  # [heads, tiles, 2, SQUARE]: the sums are apart for each of a square's keys
    fades: Buffer  # [SQUARE]
    scores: Buffer  # [keys in a block, SIDE]
    k: Buffer  # [keys in a block, dim], for a block that cannot be read in place
    v: Buffer  # [keys in a block, value_dim]
    broken: Buffer  # [keys in a block] int32


class Walk(NamedTuple):
    """What a task reads, and how."""

    first_head: int
    start: int
    stop: int
    prefetches: bool
    is_careful: bool  # Whether to keep hidden values that are not finite from the results, at the cost of a copy.


@inlined
def _adjust(options: Options | None, scores: np.ndarray, rows: np.ndarray, start: int, settings: Settings) -> None:
    if options is None:
        return
    keys = len(scores)
    if settings.softcap:
        for key in range(0, keys, SIDE):
            store(scores, (key, 0), settings.softcap * tanh(load(scores, (key, 0), SQUARE) * (1 / settings.softcap)))
    for r in range(rows.shape[1]):
        if len(options.bias):
            head, query = place(options.bias, rows, r)
            for key in range(keys):
                bias = item(options.bias, (head, query, start + key))
                put(scores, (key, r), bias if bias == -np.inf else item(scores, (key, r)) + bias)
        if len(options.mask):
            head, query = place(options.mask, rows, r)
            for key in range(keys):
                if not item(options.mask, (head, query, start + key)):
                    put(scores, (key, r), -np.inf)
        if len(options.k_segments):
            segment = options.q_segments[rows[QUERY, r]]
            for key in range(keys):
                if item(options.k_segments, (start + key,)) != segment:
                    put(scores, (key, r), -np.inf)


@inlined
def _hide_outside(scores: np.ndarray, rows: np.ndarray, low: int, high: int) -> None:
    """Query t keeps the scores in positions low + t to high + t. The rest of the last square is hidden too."""
    keys = len(scores)
    for key in range(keys, keys + -keys % SIDE):
        store(scores, (key, 0), splat(-np.inf, SIDE))
    for r in range(rows.shape[1]):
        query = item(rows, (QUERY, r))
        for key in range(min(low + query, keys)):
            put(scores, (key, r), -np.inf)
        for key in range(max(high + query + 1, 0), keys):
            put(scores, (key, r), -np.inf)


@inlined
def _online_softmax(scores: np.ndarray, stats: np.ndarray, fades: np.ndarray) -> None:
    """Turn scores into weights under each row's largest score so far, and find how much the earlier sums fade."""
    top = old_top = load(stats, (TOP, 0), SQUARE)
    for key in range(0, len(scores), SIDE):
        top = maximum(load(scores, (key, 0), SQUARE), top)
    top = column_maxima(top)
    fade = exp(old_top - top)
    sums = fade * load(stats, (SUM, 0), SQUARE)
    for key in range(0, len(scores), SIDE):
        weights = exp(load(scores, (key, 0), SQUARE) - top)
        store(scores, (key, 0), weights)
        sums += weights
    store(stats, (TOP, 0), top)
    store(stats, (SUM, 0), sums)
    store(fades, (0,), fade)


@compiled
def _attend_to_block(
    work: Work,
    head: int,
    band: np.ndarray,
    options: Options | None,
    settings: Settings,
    block: int,
    k: np.ndarray,
    v: np.ndarray,
    k_scales: np.ndarray | None,
    v_scales: np.ndarray | None,
    ahead: tuple[int, int],
    any_broken: bool,
) -> None:
    """Let the rows of one of the task's key heads attend to these keys, of which the first has the number `block`."""
    for tile in range(work.stats.shape[1]):
        own = slice(tile * MAX_ROWS, (tile + 1) * MAX_ROWS)
        rows = work.rows[head, :, own]
        start = max(0, band[0] + rows[QUERY, 0] - block)
        stop = min(len(k), band[1] + rows[QUERY, -1] + 1 - block)
        if start >= stop:
            continue
        seen = slice(start, stop)
        scores = work.scores[: stop - start]
        dot_rows(scores, work.q[head, own], k[seen], optional_view(k_scales, seen), ahead[0])
        if any_broken:
            spoil(scores, work.broken[seen])
        _adjust(options, scores, rows, block + start, settings)
        _hide_outside(scores, rows, band[0] - block - start, band[1] - block - start)
        _online_softmax(scores, work.stats[head, tile], work.fades)
        add_rows(work.out[head, own], work.fades, scores, v[seen], optional_view(v_scales, seen), ahead[1])


@inlined
def _has_room_after(stored: np.ndarray, stop: int) -> bool:
    """Whether `runtime.dots` may read the channels of the keys before `stop` up to a whole group."""
    keys, heads, dim = stored.shape
    return (keys - stop) * heads * dim >= -dim % GROUP


@inlined
def _bytes_ahead(stored: np.ndarray, head: int, keys: int) -> int:
    """From a head's first key in a block to an equal share of the next block, which is thus prefetched in order."""
    return keys * stored.strides[0] + head * (keys - 1) * stored.strides[1]


@compiled
def _prefetch_keys(stored: np.ndarray, start: int, stop: int, step: int) -> None:
    """Prefetch one cache line in every `step` bytes of these keys or values."""
    for offset in range(0, (stop - start) * stored.strides[0], max(step, 1)):
        prefetch(stored, (start, 0, offset // stored.itemsize))


@inlined
def _attend(
    work: Work,
    walk: Walk,
    band: np.ndarray,
    options: Options | None,
    settings: Settings,
    first: int,
    k: np.ndarray,
    v: np.ndarray,
    k_scales: np.ndarray | None,
    v_scales: np.ndarray | None,
) -> None:
    """Attend to the walk's share of these keys, of which the first has the number `first`."""
    block_keys = max(len(work.scores), 1)
    begin = max(walk.start - first, 0)
    end = min(walk.stop - first, len(k))
    for start in range(begin, end, block_keys):
        stop = min(start + block_keys, end)
        if walk.prefetches and start == begin:
            _prefetch_keys(k, start, stop, CACHE_LINE)
            _prefetch_keys(v, start, stop, CACHE_LINE)
        if walk.prefetches:  # Translating the addresses of the block after next takes longer than loading it.
            _prefetch_keys(k, stop + block_keys, min(stop + 2 * block_keys, end), PAGE)
            _prefetch_keys(v, stop + block_keys, min(stop + 2 * block_keys, end), PAGE)
        in_place = not walk.is_careful and _has_room_after(k, stop) and _has_room_after(v, stop)
        for head in range(len(work.q)):
            seen = slice(start, stop), walk.first_head + head
            source = k[seen], v[seen], optional_view(k_scales, seen), optional_view(v_scales, seen)
            ahead = 0, 0
            if in_place:
                if walk.prefetches and stop < end:
                    ahead = _bytes_ahead(k, head, block_keys), _bytes_ahead(v, head, block_keys)
                _attend_to_block(work, head, band, options, settings, first + start, *source, ahead, False)
            else:
                any_broken = load_keys(work.k, work.v, work.broken, *source)
                copies = work.k[: stop - start, : k.shape[2]], work.v[: stop - start, : v.shape[2]], None, None
                _attend_to_block(work, head, band, options, settings, first + start, *copies, ahead, any_broken)


@inlined
def _attend_to_cache(work: Work, walk: Walk, band: np.ndarray, cache: Cache | None, settings: Settings) -> None:
    if cache is None:
        return
    layer = cached_layer(cache)
    length = cached_tokens(cache)
    k = cache.k[layer, :length]
    v = cache.v[layer, :length]
    k_scales = optional_view(cache.k_scales, layer)
    v_scales = optional_view(cache.v_scales, layer)
    _attend(work, walk, band, None, settings, -length, k, v, k_scales, v_scales)


@inlined
def _reset(work: Work) -> None:
    for head in range(len(work.q)):
        for tile in range(work.stats.shape[1]):
            store(work.stats, (head, tile, TOP, 0), splat(LOWEST, SQUARE))
            store(work.stats, (head, tile, SUM, 0), splat(0.0, SQUARE))
        for r in range(work.out.shape[1]):
            for d in range(0, work.out.shape[2], GROUP):
                store(work.out, (head, r, d), splat(0.0, GROUP))


@inlined
def _write(out: np.ndarray, statistics: np.ndarray, work: Work, first_query: int) -> bool:
    """Write the task's results. Returns whether all are finite."""
    probe = splat(0.0, LANES)
    for own_head in range(len(work.q)):
        for tile in range(work.stats.shape[1]):
            stats = work.stats[own_head, tile]
            for lane in range(min(MAX_ROWS, work.q.shape[1] - tile * MAX_ROWS)):
                r = tile * MAX_ROWS + lane
                query = first_query + item(work.rows, (own_head, QUERY, r))
                head = item(work.rows, (own_head, HEAD, r))
                sum_ = np.float32(0)
                for key in range(SIDE):
                    sum_ += item(stats, (SUM, key * SIDE + lane))
                put(statistics, (TOP, query, head), item(stats, (TOP, lane)))
                put(statistics, (SUM, query, head), sum_)
                factor = np.float32(1) / sum_ if sum_ else np.float32(1)
                row_probe = splat(0.0, LANES)
                for d in range(0, out.shape[2], LANES):
                    part = factor * load(work.out, (own_head, r, d), LANES)
                    store_within(out, (query, head, d), part)
                    row_probe += 0.0 * part
                probe += row_probe
    return total(probe) == 0


@compiled
def _decode(
    task: int, operands: Tree, results: tuple[np.ndarray, np.ndarray], work: Work, plan: tuple[Settings, bool]
) -> None:
    """The results have each part's queries in turn."""
    x, options, cache = operands
    settings, prefetches = plan
    out, statistics = results
    queries = len(x.q)
    first_head, part = divmod(task, len(out) // queries)
    for head in range(len(work.q)):
        number_rows(work.rows[head], x, first_head + head, 0, work.q.shape[1])
        gather(work.q[head], x.q, work.rows[head], settings.scale)

    low = max(x.band[0], -cached_tokens(cache))
    high = min(x.band[1] + queries, len(x.k))
    part_keys = -(-max(0, high - low) // (len(out) // queries))
    start = low + part * part_keys
    for attempt in range(2):
        walk = Walk(first_head, start, min(start + part_keys, high), bool(prefetches), attempt > 0)
        _reset(work)
        _attend_to_cache(work, walk, x.band, cache, settings)
        _attend(work, walk, x.band, options, settings, 0, x.k, x.v, None, None)
        if _write(out, statistics, work, part * queries):
            break


@compiled
def _merge(head: int, parts: tuple[np.ndarray, np.ndarray], results: Tree, weights: np.ndarray, _: tuple[()]) -> None:
    """Average the parts' outputs by their sums of weights."""
    outs, stats = parts
    out, statistics = results
    queries = len(out)
    for query in range(queries):
        top = np.float32(LOWEST)
        for part in range(len(weights)):
            top = max(top, item(stats, (TOP, part * queries + query, head)))
        sum_ = np.float32(0)
        for part in range(len(weights)):
            fade = total(exp(splat(item(stats, (TOP, part * queries + query, head)) - top, 1)))
            weights[part] = fade * item(stats, (SUM, part * queries + query, head))
            sum_ += weights[part]
        put(statistics, (TOP, query, head), top)
        put(statistics, (SUM, query, head), sum_)
        for d in range(0, out.shape[2], LANES):
            merged = splat(0.0, LANES)
            for part in range(len(weights)):
                merged += item(weights, (part,)) * load_within(outs, (part * queries + query, head, d), LANES)
            store_within(out, (query, head, d), merged / (sum_ if sum_ else 1.0))


def _head_bytes(stored: Operands | Cache) -> int:
    """Of one token's key and value in one head."""
    return stored.k.shape[-1] * stored.k.dtype.itemsize + stored.v.shape[-1] * stored.v.dtype.itemsize


def _cuts_by_head(x: Operands, cache: Cache | None, examples: int, reach: int) -> bool:
    """Whether a task takes all keys of one head, which spares the merge. A KV cache comes from main memory."""
    if reach <= PART_KEYS:
        return True
    heads = examples * x.k.shape[-2]
    return cache is None and heads >= 2 * CORES and heads * reach * _head_bytes(x) <= CORES * L2_BYTES


def _block_keys(x: Operands, cache: Cache | None, heads: int, is_in_memory: bool) -> int:
    """Keys in a block, for a task with this many key heads."""
    fewest = MIN_PREFETCHED_KEYS if is_in_memory else MIN_KEYS
    fitting = BLOCK_BYTES // max(1, heads * _head_bytes(x if cache is None else cache))
    return min(max(fitting - fitting % fewest, fewest), MAX_KEYS)


def decode(
    x: Operands, cache: Cache | None, settings: Settings, *, batch: tuple[int, ...], reach: int
) -> tuple[Array, Array]:
    """The output and the statistics, where a query sees at most `reach` keys. There is no dropout."""
    queries, heads, dim = x.q.shape[-3:]
    _, kv_heads, value_dim = x.v.shape[-3:]
    rows = queries * heads // kv_heads
    if not rows:
        return x.zero_results(batch)
    examples = max(1, prod(batch))
    if _cuts_by_head(x, cache, examples, reach):
        parts = 1
        own_heads = 1
    else:
        parts = min(ceil(reach / PART_KEYS), ceil(2 * CORES / examples))
        own_heads = kv_heads
    is_in_memory = cache is not None or prod(x.k.shape[-3:]) * x.k.dtype.itemsize > L3_BYTES
    block_keys = _block_keys(x, cache, own_heads, is_in_memory)
    work = Work(
        rows=ints(own_heads, 2, rows),
        q=floats(own_heads, rows, padded(dim)),
        out=floats(own_heads, rows, value_dim + -value_dim % GROUP),
        stats=floats(own_heads, ceil(rows / MAX_ROWS), 2, SQUARE),
        fades=floats(SQUARE),
        scores=floats(block_keys, SIDE),
        k=floats(block_keys, padded(dim)),
        v=floats(block_keys, value_dim + -value_dim % GROUP),
        broken=ints(block_keys),
    )

    def results(parts: int) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
        dtype = x.q.dtype if parts == 1 else jnp.float32
        return ShapeDtypeStruct((parts * queries, heads, value_dim), dtype), floats(2, parts * queries, heads)

    plain, options = separate(x, settings)
    partial = launch(
        _decode,
        batch=batch,
        tasks=parts * kv_heads // own_heads,
        cost=(4 * rows + 24) * kv_heads * (reach + 16) * (dim + value_dim),
        operands=(plain, options, cache),
        results=results(parts),
        scratch=work,
        settings=(settings, is_in_memory and own_heads == kv_heads),
    )
    if parts == 1:
        return partial
    cost = 16 * parts * queries * heads * value_dim
    return launch(
        _merge, batch=batch, tasks=heads, cost=cost, operands=partial, results=results(1), scratch=floats(parts)
    )
