"""Attention on NVIDIA GPUs: which kernel serves a call, and with which blocks."""

import functools
from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import jax.numpy as jnp
import triton
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention import triton_passes as passes
from sneppx_kernels.attention.blocks import backward_terms, spans
from sneppx_kernels.attention.operands import Operands, unread_option
from sneppx_kernels.attention.triton_decode import attention_decode, split_keys
from sneppx_kernels.attention.triton_steps import Call
from sneppx_kernels.runtime import gpu

FEW_QUERIES = 8
"""Up to this many queries would leave most of a block and most of the card idle, so the keys are split instead."""


class Tiling(NamedTuple):
    height: int  # Of the block that a task keeps.
    width: int  # Of the blocks that it visits.
    warps: int
    stages: int


# By family, bytes in an element, and most channels in a head: the forward pass, then both backward passes.
TILINGS = {
    (75, 2, 128): (Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1)),
    (75, 4, 128): (Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1)),
    (80, 2, 128): (Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2)),
    (80, 2, 256): (Tiling(64, 32, 4, 2), Tiling(32, 32, 8, 1)),
    (80, 4, 128): (Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1)),
    (80, 4, 256): (Tiling(16, 16, 4, 1), Tiling(16, 16, 8, 1)),
    (90, 2, 128): (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    (90, 2, 256): (Tiling(128, 32, 8, 2), Tiling(32, 32, 8, 2)),
    (90, 4, 128): (Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 1)),
    (90, 4, 256): (Tiling(16, 16, 4, 1), Tiling(16, 16, 8, 1)),
}

unsupported = functools.partial(gpu.unsupported, dtypes=("float32", "bfloat16", "float16"))


def _tilings(q: Array) -> dict[int, tuple[Tiling, Tiling]]:
    """This card's tilings for the dtype, by the most channels in a head."""
    return {
        dim: tilings
        for (family, itemsize, dim), tilings in TILINGS.items()
        if family == gpu.family() and itemsize == q.dtype.itemsize
    }


def uncovered(x: Operands, *_: object, **params: object) -> str | None:
    if reason := unread_option(x, params):
        return reason
    dim = max(x.q.shape[-1], x.v.shape[-1])
    limit = max(_tilings(x.q))
    if dim > limit:
        return f"a {x.q.dtype} head may have {limit} channels on this card, not {dim}"
    rows = max(prod(x.q.shape[-3:-1]), prod(x.k.shape[-3:-1]))
    if rows * max(dim, 3) > gpu.MAX_ELEMENTS:
        return f"one example may have {gpu.MAX_ELEMENTS} elements in an array"
    return None


def _launch(
    kernel: triton.JITFunction,
    x: Operands,
    scale: float,
    batch: tuple[int, ...],
    backward_operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
) -> list[Array]:
    dim = max(x.q.shape[-1], x.v.shape[-1])
    by_limit = _tilings(x.q)
    forward_tiling, backward_tiling = by_limit[min(limit for limit in by_limit if dim <= limit)]
    height, width, warps, stages = forward_tiling if kernel is passes.attention else backward_tiling
    of_keys = kernel is passes.attention_dkv
    tokens, heads, _ = (x.k if of_keys else x.q).shape[-3:]
    return gpu.launch(
        kernel,
        batch=batch,
        tasks=heads * ceil(tokens / height),
        operands=(*x[:7], spans(x, height, width, of_keys=of_keys), *backward_operands),
        results=results,
        warps=warps,
        stages=stages,
        C=Call.of(x, scale, height, width, tensor_cores=gpu.family() >= 80),
    )


def forward(x: Operands, *, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    if x.empty:
        return x.zero_results(batch)
    queries, heads, _ = x.q.shape[-3:]
    if queries <= FEW_QUERIES:
        return split_keys(attention_decode, x, x[:7], scale, batch)
    out = ShapeDtypeStruct((queries, heads, x.v.shape[-1]), x.q.dtype)
    statistics = ShapeDtypeStruct((2, queries, heads), jnp.float32)
    return _launch(passes.attention, x, scale, batch, (), [out, statistics])


def backward(
    x: Operands, out: Array, statistics: Array, dout: Array, dlse: None, *, scale: float, batch: tuple[int, ...]
) -> Operands:
    if x.empty:
        return x.zero_gradients(batch)
    if x.q.shape[-1] == 0:  # Heads without channels: the scores are all zero, but the values still have a gradient.
        q = jnp.zeros((*x.q.shape[:-1], 1), x.q.dtype)
        k = jnp.zeros((*x.k.shape[:-1], 1), x.k.dtype)
        gradients = backward(x._replace(q=q, k=k), out, statistics, dout, scale=scale, batch=batch)
        return x.zero_gradients(batch)._replace(v=gradients.v)

    def like(z: Array) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(z.shape[-3:], z.dtype)

    backward_operands = dout, backward_terms(out, statistics, dout)
    (dq,) = _launch(passes.attention_dq, x, scale, batch, backward_operands, [like(x.q)])
    dk, dv = _launch(passes.attention_dkv, x, scale, batch, backward_operands, [like(x.k), like(x.v)])
    return Operands(q=dq, k=dk, v=dv)
