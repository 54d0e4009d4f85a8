"""Attention over a cache on a CPU. A task is one head of one new token: score every key, then mix the values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime.bridge import floats, launch, unsupported
from sneppx_kernels.runtime.codes import GROUP
from sneppx_kernels.runtime.indexed import item
from sneppx_kernels.runtime.simd import exp, largest, load, load_within, maximum, splat, store, store_within, total
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["forward", "unsupported"]


@inlined
def _add_group(sum_: Any, factor: Any, rows: np.ndarray, scales: np.ndarray, i: int, d: int) -> Any:
    """Add `factor` times one group of channels of a key or value."""
    part = load_within(rows, (i, d), GROUP)
    if not scales.shape[1]:
        return sum_ + factor * part
    scale = item(scales, (i, d // GROUP))
    if scale < 0:  # The codes are cubic.
        # With the scale multiplied first, the compiler keeps this a branch, which linear codes skip.
        return sum_ + factor * (part * scale * part * part)
    return sum_ + (factor * scale) * part


@inlined
def _score(scores: np.ndarray, q: np.ndarray, keys: np.ndarray, scales: np.ndarray, scale: float) -> None:
    for i in range(len(keys)):
        product = splat(0.0, GROUP)
        for d in range(0, len(q), GROUP):
            product = _add_group(product, load_within(q, (d,), GROUP), keys, scales, i, d)
        scores[i] = np.float32(scale) * total(product)


@inlined
def _exponentiate(scores: np.ndarray, count: int) -> float:
    """Turn the first scores into unnormalised weights, and return their sum."""
    store(scores, (count,), splat(-np.inf, LANES))
    top, sum_ = splat(-np.inf, LANES), splat(0.0, LANES)
    for i in range(0, count, LANES):
        top = maximum(load(scores, (i,), LANES), top)
    shift = largest(top)
    for i in range(0, count, LANES):
        weights = exp(load(scores, (i,), LANES) - shift)
        store(scores, (i,), weights)
        sum_ += weights
    return total(sum_)


@inlined
def _mix(first: Any, second: Any, weights: np.ndarray, values: np.ndarray, scales: np.ndarray, d: int) -> Any:
    """Add the weighted values to two neighbouring groups of channels."""
    for i in range(len(values)):
        first = _add_group(first, item(weights, (i,)), values, scales, i, d)
        if d + GROUP < values.shape[1]:
            second = _add_group(second, item(weights, (i,)), values, scales, i, d + GROUP)
    return first, second


@compiled
def _forward(task: int, operands: Any, out: np.ndarray, scores: np.ndarray, settings: tuple[float, int]) -> None:
    (q, k, v, keys, values, k_scales, v_scales, layer, length), (scale, window) = operands, settings
    token, head = divmod(task, q.shape[1])
    shared = head // (q.shape[1] // k.shape[1])
    layer, length = max(0, min(layer[()], len(keys) - 1)), max(0, min(length[()], keys.shape[1]))
    start = max(0, length + token + 1 - window)
    old, new = slice(min(start, length), length), slice(max(0, start - length), token + 1)
    cached, unscaled = old.stop - old.start, k_scales[layer, :0, shared, :0]

    _score(scores, q[token, head], keys[layer, old, shared], k_scales[layer, old, shared], scale)
    _score(scores[cached:], q[token, head], k[new, shared], unscaled, scale)
    sum_ = _exponentiate(scores, cached + new.stop - new.start)
    for d in range(0, out.shape[2], 2 * GROUP):
        first = second = splat(0.0, GROUP)
        first, second = _mix(first, second, scores, values[layer, old, shared], v_scales[layer, old, shared], d)
        first, second = _mix(first, second, scores[cached:], v[new, shared], unscaled, d)
        store_within(out, (token, head, d), first / sum_)
        store_within(out, (token, head, d + GROUP), second / sum_)


def forward(*operands: Array, scale: float, window: int | None, batch: tuple[int, ...]) -> Sequence[Array]:
    q, _, v, keys, *_ = operands
    (tokens, heads, dim), value_dim = q.shape[-3:], v.shape[-1]
    reach = min(keys.shape[-3] + tokens, window or 2**62)
    out = launch(
        _forward,
        batch=batch,
        tasks=tokens * heads,
        cost=20 * tokens * heads * reach * (dim + value_dim),
        operands=operands,
        results=ShapeDtypeStruct((tokens, heads, value_dim), q.dtype),
        scratch=floats(reach + LANES),
        settings=(scale, reach),
    )
    return [out]
