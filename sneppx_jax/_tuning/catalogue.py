"""Typical calls of every kernel that has a GPU or TPU backend, for tuning without a particular program."""

import functools
from collections.abc import Callable
from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_jax import ops, quant
from sneppx_jax._tuning.calls import Call, calls_in
from sneppx_jax.quant.weights import Precision
from sneppx_kernels.attention.cached import rules as cached
from sneppx_kernels.attention.operands import Cache
from sneppx_kernels.runtime import dispatch
from sneppx_kernels.spmv.layouts import Rows, Strategy
from sneppx_kernels.spmv.rules import multiply

Shape = tuple[int, ...]


def half_precision() -> str:
    """The 16-bit dtype of choice. Cards before sm_80 have no bfloat16."""
    return "float16" if 0 < dispatch.compute_capability() < 80 else "bfloat16"


def survey() -> list[Call]:
    """Training comes first, in case time runs out."""
    half = half_precision()
    return [
        *_training("float32", batch=16, length=128, heads=4, dim=32),
        *_training(half, batch=4, length=4096, heads=16, dim=128),
        *_decoding(half, width=4096, prompt=512),
        *_sparse(1 << 18, 1 << 22),
        *_training("float32", batch=4, length=1024, heads=8, dim=64),
        *_training(half, batch=8, length=512, heads=8, dim=64),
    ]


def _shapes(dtype: str, *shapes: Shape) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _with_gradient(function: Callable[..., Array], *args: ShapeDtypeStruct | Rows) -> list[Call]:
    def both_passes(*arrays: Array) -> object:
        out, pullback = jax.vjp(function, *arrays)
        return pullback(out)

    return calls_in(both_passes, *args)


def _training(dtype: str, *, batch: int, length: int, heads: int, dim: int) -> list[Call]:
    width = heads * dim
    rows = batch * length
    experts = 8

    def grouped_matmul(x: Array, w: Array) -> Array:
        return ops.grouped_matmul(x, w, jnp.full(experts, rows // experts))

    qkv = _shapes(dtype, *[(batch, length, heads, dim)] * 3)
    return [
        *_with_gradient(functools.partial(ops.attention, causal=True), *qkv),
        *_with_gradient(grouped_matmul, *_shapes(dtype, (rows, width), (experts, width, 2 * width))),
        *_with_gradient(ops.linear_scan, *_shapes(dtype, *[(batch, length, width)] * 2)),
    ]


def _decoding(dtype: str, *, width: int, prompt: int) -> list[Call]:
    def product(x: Array, weights: Array, precision: Precision | None) -> Array:
        return quant.matmul(x, quant.quantize(weights, precision) if precision else weights)

    def cached_attention(q: Array, k: Array, cache: Array) -> Array:
        integers, scales = quant.quantize_cache(cache)
        floats = Cache(cache[:, None], cache[:, None], None, None, jnp.zeros(1, jnp.int32), jnp.ones(1, jnp.int32))
        from_floats = cached.attention(q, k, k, floats, scale=1.0, window=None, backend=None)
        return from_floats + quant.attention_int8_hybrid(q, k, k, integers, integers, scales, scales)

    dim = width // 32
    calls = calls_in(cached_attention, *_shapes(dtype, (1, 1, 32, dim), (1, 1, 8, dim), (1, 4 * prompt, 8, dim)))
    for rows in (1, prompt):
        for precision in (*get_args(Precision), None):
            operands = _shapes(dtype, (rows, width), (width, width))
            calls += calls_in(functools.partial(product, precision=precision), *operands)
    return calls


def _sparse(rows: int, entries: int) -> list[Call]:
    """The gradients are the transposed product, and that in the values."""

    def product(values: Array, x: Array, layout: Rows, kernel: str) -> Array:
        strategy = Strategy(gpu=kernel)
        return multiply(values, layout, x, shape=(rows, rows), transposed=False, strategy=strategy, backend=None)

    floats = _shapes("float32", (entries,), (rows,))
    layout = Rows(*_shapes("int32", (rows + 1,), (entries,)))
    kernels = "vector_csr", "merge_path", "scalar_csr"
    return [call for x in kernels for call in _with_gradient(functools.partial(product, kernel=x), *floats, layout)]
