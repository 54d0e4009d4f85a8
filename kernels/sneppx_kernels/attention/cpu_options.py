"""Attention's options on a CPU: masks, segments, the bias, the softcap and dropout, on a tile's [key, row] scores.

A task is compiled twice at most: with None for `Options`, which leaves all of this out, and with every option.
Numba drops a test for None only where it is of a function's own argument, so each function here starts with one.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from llvmlite import ir

from sneppx_kernels.attention import dropout
from sneppx_kernels.attention.cpu_copies import HEAD, QUERY, whole_vectors
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.bridge import Buffer
from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.matrix import transpose
from sneppx_kernels.runtime.native import I32
from sneppx_kernels.runtime.operands import Operand
from sneppx_kernels.runtime.sigmoids import tanh
from sneppx_kernels.runtime.simd import absolute, load, load_within, splat, store, total, where
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.vector import Emitter, operation


class Options(NamedTuple):
    """As in `Operands`, but one that is absent has a length of 0."""

    mask: Operand
    q_segments: Operand
    k_segments: Operand
    bias: Operand
    keep: Operand
    q_seeds: Operand
    k_seeds: Operand


class Settings(NamedTuple):
    scale: float
    softcap: float = 0.0  # 0 for none.
    threshold: int = 0  # Of dropout.
    pair_scale: float | None = None  # See `cpu_products`.


class Tables(NamedTuple):
    """A thread's memory for the options of one tile and one block of keys."""

    by_row: Buffer  # [TILE, KEYS]: any of the others, on its way to being transposed
    offsets: Buffer  # [KEYS, TILE]: the bias, with -inf where the mask hides a key
    kept: Buffer  # [KEYS, TILE]: 0 where dropout zeroes the weight, and else 1
    slopes: Buffer  # [KEYS, TILE]: the softcap's derivative
    words: Buffer  # [TILE] int32: each row's segment or seed


SKIP, PLAIN, MIXED, OFFSET = -1, 0, 1, 2
"""What `survey` finds: nothing is visible, or any of two flags: the segments differ, and there are offsets to add."""


def separate(x: Operands, settings: Settings, *, needed: bool = False) -> tuple[Operands, Options | None]:
    """`x` without its options, and those, which are None if there are none and they are not `needed`."""
    plain = Operands(x.q, x.k, x.v, x.band)
    given = Options(*(getattr(x, name) for name in Options._fields))
    if not needed and not settings.softcap and all(option is None for option in given):
        return plain, None

    def absent(rank: int, dtype: type) -> Array:
        return jnp.zeros((1,) * (x.band.ndim - 1) + (0,) * rank, dtype)

    stand_ins = Options(
        mask=absent(3, bool),
        q_segments=absent(1, jnp.int32),
        k_segments=absent(1, jnp.int32),
        bias=absent(3, jnp.float32),
        keep=absent(3, bool),
        q_seeds=absent(2, jnp.int32),
        k_seeds=absent(1, jnp.int32),
    )
    pairs = zip(given, stand_ins, strict=True)
    return plain, Options(*(stand_in if option is None else option for option, stand_in in pairs))


@inlined
def place(array: np.ndarray, rows: np.ndarray, r: int) -> tuple[int, int]:
    """A row's index in an array of [heads or 1, queries or 1, keys]."""
    return min(item(rows, (HEAD, r)), array.shape[0] - 1), min(item(rows, (QUERY, r)), array.shape[1] - 1)


@compiled
def _extremes(ids: np.ndarray) -> tuple[int, int]:
    low = high = ids[0]
    for i in range(len(ids)):
        low = min(low, ids[i])
        high = max(high, ids[i])
    return low, high


@inlined
def _is_same_for_all_rows(options: Options) -> bool:
    return max(options.mask.shape[0], options.mask.shape[1], options.bias.shape[0], options.bias.shape[1]) == 1


@compiled
def _read_offsets(by_row: np.ndarray, mask: np.ndarray, bias: np.ndarray, rows: np.ndarray, keys: int) -> int:
    """Join the mask and the bias, which start at the block's first key."""
    shown = size = splat(0.0, LANES)
    for r in range(rows.shape[1]):
        mask_head, mask_query = place(mask, rows, r)
        bias_head, bias_query = place(bias, rows, r)
        for key in range(0, keys, LANES):
            offsets = load_within(bias, (bias_head, bias_query, key), LANES) if len(bias) else splat(0.0, LANES)
            if len(mask):
                offsets = where(load_within(mask, (mask_head, mask_query, key), LANES) > 0.0, offsets, -np.inf)
            store(by_row, (r, key), offsets)
            shown += where(offsets == -np.inf, splat(0.0, LANES), 1.0)
            size += absolute(offsets)
    if total(shown) == 0:
        return SKIP
    return PLAIN if total(size) == 0 else OFFSET


@compiled
def survey(options: Options | None, tables: Tables, rows: np.ndarray, start: int, stop: int) -> int:
    """Find what the options do to these rows and keys, before any is multiplied."""
    if options is None:
        return PLAIN
    found = PLAIN
    if len(options.k_segments):
        for r in range(rows.shape[1]):
            tables.words[r] = options.q_segments[rows[QUERY, r]]
        q_low, q_high = _extremes(tables.words[: rows.shape[1]])
        k_low, k_high = _extremes(options.k_segments[start:stop])
        if q_high < k_low or k_high < q_low:
            return SKIP
        if min(q_low, k_low) < max(q_high, k_high):
            found = MIXED
    if len(options.mask) or len(options.bias):
        distinct = rows[:, : 1 if _is_same_for_all_rows(options) else rows.shape[1]]
        mask = options.mask[:, :, start:]
        bias = options.bias[:, :, start:]
        found |= _read_offsets(tables.by_row, mask, bias, distinct, stop - start)
    return found


@compiled
def adjust(
    options: Options | None, tables: Tables, scores: np.ndarray, start: int, found: int, settings: Settings
) -> None:
    """Apply the softcap, and then what `survey` has found."""
    if options is None:
        return
    keys, width = scores.shape
    if settings.softcap:
        for key in range(keys):
            for r in range(0, width, LANES):
                capped = tanh(load(scores, (key, r), LANES) * (1 / settings.softcap))
                store(scores, (key, r), settings.softcap * capped)
                store(tables.slopes, (key, r), 1.0 - capped * capped)
    if found & OFFSET:
        is_shared = _is_same_for_all_rows(options)
        if not is_shared:
            transpose(tables.offsets, tables.by_row[:width, : whole_vectors(keys)])
        for key in range(keys):
            shared = splat(item(tables.by_row, (0, key)), LANES)
            for r in range(0, width, LANES):
                offsets = shared if is_shared else load(tables.offsets, (key, r), LANES)
                store(scores, (key, r), where(offsets == -np.inf, offsets, load(scores, (key, r), LANES) + offsets))
    if found & MIXED:
        for key in range(keys):
            segment = item(options.k_segments, (start + key,))
            for r in range(0, width, LANES):
                is_same = load(tables.words, (r,), LANES) == segment
                store(scores, (key, r), where(is_same, load(scores, (key, r), LANES), -np.inf))


@compiled
def is_negligible(options: Options | None, scores: np.ndarray, tops: np.ndarray) -> bool:
    """Whether a bias, such as a mask of -1e9, leaves every weight exactly 0 under each row's largest score."""
    if options is None:
        return False
    if len(options.bias) == 0:
        return False
    for key in range(len(scores)):
        counted = splat(0.0, LANES)
        for r in range(0, scores.shape[1], LANES):
            counted += where(load(scores, (key, r), LANES) - load(tops, (r,), LANES) < -88.0, splat(0.0, LANES), 1.0)
        if total(counted):
            return False
    return True


@compiled
def read_transposed(target: np.ndarray, by_row: np.ndarray, source: np.ndarray, rows: np.ndarray) -> None:
    """Copy these rows of a [heads or 1, queries or 1, keys] array as [key, row]."""
    keys = source.shape[2]
    for r in range(rows.shape[1]):
        head, query = place(source, rows, r)
        for key in range(0, keys, LANES):
            store(by_row, (r, key), load_within(source, (head, query, key), LANES))
    transpose(target, by_row[: rows.shape[1], : whole_vectors(keys)])


@operation(lambda q_seeds, k_seed: q_seeds)
def _hashed(emit: Emitter, q_seeds: ir.Value, k_seed: ir.Value) -> ir.Value:
    """The hash of `dropout.kept`."""
    builder = emit.builder
    words = q_seeds.type
    bits = builder.xor(q_seeds, emit.splat(builder.trunc(k_seed, I32), words.count))
    bits = builder.mul(bits, words(dropout.FIRST_FACTOR))
    bits = builder.xor(bits, builder.lshr(bits, words(dropout.SHIFT)))
    return builder.mul(bits, words(dropout.SECOND_FACTOR))


@compiled
def draw(options: Options | None, tables: Tables, rows: np.ndarray, start: int, stop: int, settings: Settings) -> None:
    """Find the weights that dropout keeps, for `drop`."""
    if options is None:
        return
    if len(options.keep):
        read_transposed(tables.kept, tables.by_row, options.keep[:, :, start:stop], rows)
    if len(options.k_seeds):
        for r in range(rows.shape[1]):
            tables.words[r] = options.q_seeds[rows[HEAD, r], rows[QUERY, r]]
        for key in range(stop - start):
            k_seed = item(options.k_seeds, (start + key,))
            for r in range(0, rows.shape[1], LANES):
                is_dropped = _hashed(load(tables.words, (r,), LANES), k_seed) < settings.threshold
                store(tables.kept, (key, r), where(is_dropped, splat(0.0, LANES), 1.0))


@compiled
def _multiply(values: np.ndarray, factors: np.ndarray) -> None:
    """A zero stays zero, since a hidden score's factor may be NaN."""
    for key in range(len(values)):
        for r in range(0, values.shape[1], LANES):
            value = load(values, (key, r), LANES)
            store(values, (key, r), where(value == 0.0, value, value * load(factors, (key, r), LANES)))


@inlined
def drop(options: Options | None, tables: Tables, weights: np.ndarray) -> None:
    if options is None:
        return
    if len(options.keep) or len(options.k_seeds):
        _multiply(weights, tables.kept)


@inlined
def through_softcap(options: Options | None, tables: Tables, dscores: np.ndarray, settings: Settings) -> None:
    if options is None:
        return
    if settings.softcap:
        _multiply(dscores, tables.slopes)
