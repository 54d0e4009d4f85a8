"""The rope on a CPU, on the way from joined heads to queries, keys and values, or back."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.rows.cpu import COST, run_of
from sneppx_kernels.runtime.bridge import Arrays, Tree, launch, unsupported
from sneppx_kernels.runtime.matrix import copy
from sneppx_kernels.runtime.partition import wanted_tasks
from sneppx_kernels.runtime.simd import load_within, store_within
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["rotate_and_split", "rotate_back_and_join", "unsupported"]


@inlined
def _rotate(target: np.ndarray, source: np.ndarray, cos: np.ndarray, sin: np.ndarray, direction: float) -> None:
    """Fill `target`, which is one token's [heads, dim], from the top of `source`."""
    half = cos.shape[1]
    for head in range(len(target)):
        for j in range(0, half, LANES):
            cosine = load_within(cos, (0, j), LANES)
            sine = direction * load_within(sin, (0, j), LANES)
            first = load_within(source[:, :half], (head, j), LANES)
            second = load_within(source[:, half:], (head, j), LANES)
            store_within(target[:, :half], (head, j), first * cosine - second * sine)
            store_within(target[:, half:], (head, j), second * cosine + first * sine)


@compiled
def _split(task: int, operands: Arrays, results: Arrays, _: tuple[()], count: int) -> None:
    heads, cos, sin = operands
    q, k, v = results
    keys_start = q.shape[1]
    values_start = keys_start + k.shape[1]
    for i in run_of(task, count, heads):
        _rotate(q[i], heads[i], cos[i], sin[i], 1.0)
        _rotate(k[i], heads[i, keys_start:], cos[i], sin[i], 1.0)
        copy(v[i], heads[i, values_start:])


@compiled
def _join(task: int, operands: Arrays, heads: np.ndarray, _: tuple[()], count: int) -> None:
    q, k, v, cos, sin = operands
    keys_start = q.shape[1]
    values_start = keys_start + k.shape[1]
    for i in run_of(task, count, heads):
        _rotate(heads[i, :keys_start], q[i], cos[i], sin[i], -1.0)
        _rotate(heads[i, keys_start:values_start], k[i], cos[i], sin[i], -1.0)
        copy(heads[i, values_start:], v[i])


def _launch(task: Callable[..., None], operands: Tree, results: Tree, size: int, batch: tuple[int, ...]) -> Tree:
    cost = COST * size
    tasks = wanted_tasks(cost, prod(batch))
    return launch(task, batch=batch, tasks=tasks, cost=cost, operands=operands, results=results, settings=tasks)


def rotate_and_split(heads: Array, cos: Array, sin: Array, *, kv_heads: int, batch: tuple[int, ...]) -> Sequence[Array]:
    time, count, dim = heads.shape[-3:]
    parts = tuple(ShapeDtypeStruct((time, own, dim), heads.dtype) for own in (count - 2 * kv_heads, kv_heads, kv_heads))
    return _launch(_split, (heads, cos, sin), parts, time * count * dim, batch)


def rotate_back_and_join(
    q: Array, k: Array, v: Array, cos: Array, sin: Array, *, batch: tuple[int, ...]
) -> Sequence[Array]:
    time, count, dim = q.shape[-3:]
    heads = ShapeDtypeStruct((time, count + 2 * k.shape[-2], dim), q.dtype)
    return [_launch(_join, (q, k, v, cos, sin), heads, heads.size, batch)]
