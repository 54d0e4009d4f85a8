"""Attention on NVIDIA GPUs: which kernel serves a call, and with which blocks."""

import functools
from collections.abc import Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention import triton_passes as passes
from sneppx_kernels.attention.blocks import Operands, backward_terms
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


def _tilings(q: Any) -> dict[int, tuple[Tiling, Tiling]]:
    return {key[2]: tilings for key, tilings in TILINGS.items() if key[:2] == (gpu.family(), q.dtype.itemsize)}


def uncovered(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> str | None:
    dim, limit = max(q.shape[-1], v.shape[-1]), max(_tilings(q))
    if dim > limit:
        return f"a {q.dtype} head may have {limit} channels on this card, not {dim}"
    if max(prod(x.shape[-3:-1]) for x in (q, k)) * max(dim, 3) > gpu.MAX_ELEMENTS:
        return f"one example may have {gpu.MAX_ELEMENTS} elements in an array"
    return None


def _launch(
    kernel: Any, x: Operands, scale: float, batch: tuple[int, ...], more: Sequence[Array], results: Sequence[Any]
) -> list[Array]:
    tilings = next(row for dim, row in _tilings(x.q).items() if max(x.q.shape[-1], x.v.shape[-1]) <= dim)
    height, width, warps, stages = tilings[kernel is not passes.attention]
    of_keys = kernel is passes.attention_dkv
    tokens, heads, _ = (x.k if of_keys else x.q).shape[-3:]
    return gpu.launch(
        kernel,
        batch=batch,
        tasks=heads * ceil(tokens / height),
        operands=(*x, x.spans(height, width, of_keys=of_keys), *more),
        results=results,
        warps=warps,
        stages=stages,
        C=Call.of(x, scale, height, width, tensor_cores=gpu.family() >= 80),
    )


def forward(*operands: Array, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    x = Operands(*operands)
    if x.empty:
        return x.zeros(batch)
    queries, heads, _ = x.q.shape[-3:]
    if queries <= FEW_QUERIES:
        return split_keys(attention_decode, x, x, scale, batch)
    out = ShapeDtypeStruct((queries, heads, x.v.shape[-1]), x.q.dtype)
    return _launch(passes.attention, x, scale, batch, (), [out, ShapeDtypeStruct((2, queries, heads), jnp.float32)])


def backward(*operands: Array, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    x, (out, statistics, dout) = Operands(*operands[:7]), operands[7:]
    if x.empty:
        return x.zero_gradients(batch)
    more = dout, backward_terms(out, statistics, dout)
    dq, *dkv = (ShapeDtypeStruct(z.shape[-3:], z.dtype) for z in x[:3])
    if not dq.size:  # Heads without channels: the scores are all zero, but the values still have a gradient.
        x = x._replace(**{name: jnp.zeros((*z.shape[:-1], 1), z.dtype) for name, z in (("q", x.q), ("k", x.k))})
        *nothing, dv = backward(*x, out, statistics, dout, scale=scale, batch=batch)
        return [*(z[..., :0] for z in nothing), dv]
    return [
        *_launch(passes.attention_dq, x, scale, batch, more, [dq]),
        *_launch(passes.attention_dkv, x, scale, batch, more, dkv),
    ]
