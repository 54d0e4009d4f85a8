"""Attention's two products on 16-bit integers, which x86 multiplies at up to twice the float32 rate.

They are about as exact as float16. A query, a key, or a row's weights for one block is divided by a *step*, so that its
Euclidean length becomes the largest int16. By the Cauchy-Schwarz inequality, no sum then leaves an int32. Each token
has steps of its own, so a hidden one changes nothing. `runtime.int16_pairs` describes the *words* that hold them.
"""

from typing import NamedTuple

import numpy as np

from sneppx_kernels.runtime.bridge import Buffer
from sneppx_kernels.runtime.indexed import item, put
from sneppx_kernels.runtime.int16_pairs import multiply_add, paired_across, paired_along, sums_as_floats
from sneppx_kernels.runtime.matrix import product_by
from sneppx_kernels.runtime.simd import (
    Lanes,
    absolute,
    largest,
    load,
    load_within,
    maximum,
    splat,
    square_root,
    store,
    total,
    where,
)
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.vector import operation

LENGTH = 32767.0

LARGEST_VALUE = 4095.0
"""The code of a value's largest channel. The weights of up to 256 keys sum to little more than 16 times `LENGTH`."""

_TWO_VECTORS = 2 * LANES
_FOUR_VECTORS = 4 * LANES


class FixedPoint(NamedTuple):
    """A thread's memory for the steps."""

    q_steps: Buffer  # [tiles, TILE]
    k_steps: Buffer  # [KEYS]
    v_steps: Buffer  # [KEYS]
    weight_steps: Buffer  # [TILE]
    sums: Buffer  # [value_dim, TILE]: one block's weighted values


_as_floats = operation(lambda sums: sums)(sums_as_floats)


_matmul = product_by(multiply_add)


@inlined
def _step_for(sum_of_squares: Lanes) -> Lanes:
    """It is NaN unless the sum is finite."""
    return square_root(sum_of_squares) * (1 / LENGTH) + 0.0 * sum_of_squares


@inlined
def _inverse(step: Lanes) -> Lanes:
    return where(step > 0.0, 1.0 / step, 0.0)


@compiled
def round_rows(matrix: np.ndarray, steps: np.ndarray) -> None:
    """Turn each row of queries or keys into words, in place."""
    rows, dim = matrix.shape
    for i in range(rows):
        squares = splat(0.0, LANES)
        for d in range(0, dim, LANES):
            part = load(matrix, (i, d), LANES)
            squares += part * part
        put(steps, (i,), total(squares))
    for i in range(0, rows, LANES):
        store(steps, (i,), _step_for(load(steps, (i,), LANES)))
    for i in range(rows):
        inverse = total(_inverse(load(steps, (i,), 1)))
        for d in range(0, dim, _TWO_VECTORS):
            store(matrix, (i, d // 2), paired_along(inverse * load_within(matrix, (i, d), _TWO_VECTORS)))


@compiled
def round_values(v: np.ndarray, steps: np.ndarray) -> None:
    """Turn each two keys' values into one row of words, in place."""
    keys, dim = v.shape
    for key in range(keys):
        top = splat(0.0, LANES)
        for d in range(0, dim, LANES):
            top = maximum(absolute(load(v, (key, d), LANES)), top)
        put(steps, (key,), largest(top) * np.float32(1 / LARGEST_VALUE))
    for key in range(0, keys, 2):
        second = min(key + 1, keys - 1)  # A last key without a partner is repeated, and gets a weight of 0 there.
        first_inverse = total(_inverse(load(steps, (key,), 1)))
        second_inverse = total(_inverse(load(steps, (second,), 1)))
        for d in range(0, dim, LANES):
            first_codes = first_inverse * load(v, (key, d), LANES)
            second_codes = second_inverse * load(v, (second, d), LANES)
            store(v, (key // 2, d), paired_across(first_codes, second_codes))


@compiled
def multiply_keys(scores: np.ndarray, k: np.ndarray, q: np.ndarray, k_steps: np.ndarray, q_steps: np.ndarray) -> None:
    keys, rows = scores.shape
    _matmul(scores, k, q, False)
    for r in range(0, rows, _FOUR_VECTORS):
        q_step = load(q_steps, (r,), _FOUR_VECTORS)
        for key in range(keys):
            sums = _as_floats(load(scores, (key, r), _FOUR_VECTORS))
            store(scores, (key, r), sums * q_step * item(k_steps, (key,)))


@inlined
def _round_weights(weights: np.ndarray, v_steps: np.ndarray, steps: np.ndarray) -> None:
    """Turn each two keys' weights, times the steps of their values, into one row of words, in place."""
    keys, rows = weights.shape
    for r in range(0, rows, _FOUR_VECTORS):
        squares = splat(0.0, _FOUR_VECTORS)
        for key in range(keys):
            scaled = item(v_steps, (key,)) * load(weights, (key, r), _FOUR_VECTORS)
            store(weights, (key, r), scaled)
            squares += scaled * scaled
        step = _step_for(squares)
        store(steps, (r,), step)
        inverse = _inverse(step)
        for key in range(0, keys, 2):
            second = load(weights, (key + 1, r), _FOUR_VECTORS) if key + 1 < keys else splat(0.0, _FOUR_VECTORS)
            first = load(weights, (key, r), _FOUR_VECTORS)
            store(weights, (key // 2, r), paired_across(inverse * first, inverse * second))


@compiled
def add_values(sums: np.ndarray, v: np.ndarray, start: int, weights: np.ndarray, fixed: FixedPoint) -> None:
    dim, rows = sums.shape
    _round_weights(weights, fixed.v_steps[start:], fixed.weight_steps)
    _matmul(fixed.sums[:dim, :rows], v[start // 2 :].T, weights[: (len(weights) + 1) // 2], False)
    for r in range(0, rows, LANES):
        step = load(fixed.weight_steps, (r,), LANES)
        for d in range(dim):
            store(sums, (d, r), step * _as_floats(load(fixed.sums, (d, r), LANES)) + load(sums, (d, r), LANES))
