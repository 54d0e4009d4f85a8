"""The two products of attention's forward pass on a CPU, in float32 or on the pairs of bfloat16s of `runtime.pairs`.

Pairs run at twice the rate. They are made in place. Scaling would round the queries, so with pairs it follows their
product: `pair_scale` is that scale, and None selects float32.
"""

import numpy as np
from llvmlite import ir

from sneppx_kernels.attention.cpu_copies import gather, read_tile
from sneppx_kernels.runtime import pairs
from sneppx_kernels.runtime.matrix import matmul, transpose
from sneppx_kernels.runtime.native import I32
from sneppx_kernels.runtime.simd import load, splat, store
from sneppx_kernels.runtime.target import LANES, compiled, inlined
from sneppx_kernels.runtime.vector import Emitter, operation


@inlined
def read_queries(
    target: np.ndarray, plain: np.ndarray, q: np.ndarray, rows: np.ndarray, scale: float, pair_scale: float | None
) -> None:
    if pair_scale is None:
        read_tile(target, plain, q, rows, scale)
    else:
        gather(plain, q, rows, 1.0)
        pairs.along_rows(plain, plain[: rows.shape[1], : q.shape[2]])
        transpose(target, plain[: rows.shape[1], : (q.shape[2] + 1) // 2])


@inlined
def prepare_keys(k: np.ndarray, v: np.ndarray, pair_scale: float | None) -> None:
    if pair_scale is not None:
        pairs.along_rows(k, k)
        pairs.down_columns(v, v)


@inlined
def multiply_keys(scores: np.ndarray, k: np.ndarray, q: np.ndarray, pair_scale: float | None) -> None:
    """`scores = k @ q`"""
    if pair_scale is None:
        matmul(scores, k, q, False)
    else:
        pairs.matmul(scores, k, q[: (len(q) + 1) // 2], False)
        for key in range(len(scores)):
            for r in range(0, scores.shape[1], LANES):
                store(scores, (key, r), pair_scale * load(scores, (key, r), LANES))


@operation(lambda first, second: first)
def _rounded_pair(emit: Emitter, first: ir.Value, second: ir.Value) -> ir.Value:
    """Ties go up, which is quicker than to even."""
    builder = emit.builder
    words = ir.VectorType(I32, first.type.count)
    low, high = (builder.add(builder.bitcast(x, words), words(0x8000)) for x in (first, second))
    return builder.bitcast(builder.or_(builder.lshr(low, words(16)), builder.and_(high, words(-0x10000))), first.type)


@compiled
def _pair_weights(weights: np.ndarray) -> None:
    keys, rows = weights.shape
    for key in range(0, keys, 2):
        for r in range(0, rows, LANES):
            below = load(weights, (key + 1, r), LANES) if key + 1 < keys else splat(0.0, LANES)
            store(weights, (key // 2, r), _rounded_pair(load(weights, (key, r), LANES), below))


@inlined
def add_values(sums: np.ndarray, v: np.ndarray, start: int, weights: np.ndarray, pair_scale: float | None) -> None:
    """`sums += v[start:].T @ weights`, where `start` is even."""
    if pair_scale is None:
        matmul(sums, v[start:].T, weights, True)
    else:
        _pair_weights(weights)
        pairs.matmul(sums, v[start // 2 :].T, weights[: (len(weights) + 1) // 2], True)
