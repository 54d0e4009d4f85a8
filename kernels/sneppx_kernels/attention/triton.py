"""Attention on NVIDIA GPUs: which kernel serves a call, and with which blocks."""

import functools
from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import jax.numpy as jnp
import triton
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention import triton_passes as passes
from sneppx_kernels.attention.blocks import backward_terms, log_sum_exp, lse_without_values, spans
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.attention.triton_decode import attention_decode, split_keys
from sneppx_kernels.attention.triton_steps import Call, Settings
from sneppx_kernels.runtime import gpu

FEW_QUERIES = 8
"""Up to this many queries would leave most of a block and most of the card idle, so the keys are split instead."""


class Tiling(NamedTuple):
    height: int  # Of the block that a task keeps.
    width: int  # Of the blocks that it visits.
    warps: int
    stages: int


class Blocks(NamedTuple):
    forward: Tiling
    backward: Tiling


# By family, bytes in an element, and most channels in a head: the forward pass, then the backward passes.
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


def uncovered(x: Operands, *_: object, with_lse: bool = False, **__: object) -> str | None:
    dim = max(x.q.shape[-1], x.v.shape[-1])
    limit = max(_tilings(x.q))
    if dim > limit:
        return f"a {x.q.dtype} head may have {limit} channels on this card, not {dim}"
    rows = max(prod(x.q.shape[-3:-1]), prod(x.k.shape[-3:-1]))
    if rows * max(dim, 3) > gpu.MAX_ELEMENTS:
        return f"one example may have {gpu.MAX_ELEMENTS} elements in an array"
    return lse_without_values(x, with_lse)


def _lower(tiling: Tiling) -> Tiling:
    return tiling._replace(height=max(tiling.height // 2, 16))


def _narrower(tiling: Tiling) -> Tiling:
    return tiling._replace(width=max(tiling.width // 2, 16))


def _fewer_warps(tiling: Tiling) -> Tiling:
    return _lower(tiling)._replace(warps=4)


def block_sizes(x: Operands, *_: object, **__: object) -> list[Blocks]:
    """The table's tilings, then smaller ones, which let more tasks share a processor."""
    dim = max(x.q.shape[-1], x.v.shape[-1])
    by_limit = _tilings(x.q)
    tilings = by_limit[min(limit for limit in by_limit if dim <= limit)]
    largest = Blocks(*tilings)
    if x.bias is not None or x.keep is not None:  # Their blocks take shared memory too.
        largest = Blocks(*(_lower(tiling)._replace(stages=1) for tiling in tilings))
    if x.q.shape[-3] <= FEW_QUERIES:
        return [largest]
    smaller = [Blocks(*map(shrink, largest)) for shrink in (_fewer_warps, _narrower)]
    return list(dict.fromkeys([largest, *smaller]))


def _launch(
    kernel: triton.JITFunction,
    x: Operands,
    settings: Settings,
    tiling: Tiling,
    batch: tuple[int, ...],
    backward_operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
) -> list[Array]:
    height, width, warps, stages = tiling
    if kernel is passes.attention_dbias:
        heads, queries, keys = x.bias.shape[-3:]
        tasks = heads * ceil(queries / height) * ceil(keys / width)
        operands = *x, *backward_operands
    else:
        of_keys = kernel is passes.attention_dkv
        tokens, heads, _ = (x.k if of_keys else x.q).shape[-3:]
        tasks = heads * ceil(tokens / height)
        operands = *x, spans(x, height, width, of_keys=of_keys), *backward_operands
    return gpu.launch(
        kernel,
        batch=batch,
        tasks=tasks,
        operands=operands,
        results=results,
        warps=warps,
        stages=stages,
        C=Call.of(x, settings, height, width, tensor_cores=gpu.family() >= 80),
    )


def forward(
    x: Operands,
    *,
    scale: float,
    softcap: float | None,
    dropout_rate: float,
    with_lse: bool,
    blocks: Blocks,
    batch: tuple[int, ...],
    **_: object,
) -> Sequence[Array]:
    settings = Settings(scale, softcap, dropout_rate)
    queries, heads, _dim = x.q.shape[-3:]
    if x.empty:
        out, statistics = x.zero_results(batch)
    elif queries <= FEW_QUERIES:
        out, statistics = split_keys(attention_decode, x, x, settings, batch)
    else:
        results = [
            ShapeDtypeStruct((queries, heads, x.v.shape[-1]), x.q.dtype),
            ShapeDtypeStruct((2, queries, heads), jnp.float32),
        ]
        out, statistics = _launch(passes.attention, x, settings, blocks.forward, batch, (), results)
    return [out, statistics, log_sum_exp(statistics, settings.unit(x))] if with_lse else [out, statistics]


def _with_a_channel(x: Array) -> Array:
    """Heads without channels have scores of zero, but the values and the bias still have a gradient."""
    return x if x.shape[-1] else jnp.zeros((*x.shape[:-1], 1), x.dtype)


def backward(
    x: Operands,
    out: Array,
    statistics: Array,
    dout: Array,
    dlse: Array | None,
    *,
    scale: float,
    softcap: float | None,
    dropout_rate: float,
    bias_gradient: bool,
    blocks: Blocks,
    batch: tuple[int, ...],
    **_: object,
) -> Operands:
    if x.empty:
        return x.zero_gradients(batch, bias_gradient)
    settings = Settings(scale, softcap, dropout_rate)
    dim = x.q.shape[-1]
    x = x._replace(q=_with_a_channel(x.q), k=_with_a_channel(x.k))
    backward_operands = dout, backward_terms(out, statistics, dout, dlse)

    def gradients(kernel: triton.JITFunction, tiling: Tiling, *like: Array) -> list[Array]:
        results = [ShapeDtypeStruct(z.shape[-3:], z.dtype) for z in like]
        return _launch(kernel, x, settings, tiling, batch, backward_operands, results)

    (dq,) = gradients(passes.attention_dq, blocks.backward, x.q)
    dk, dv = gradients(passes.attention_dkv, blocks.backward, x.k, x.v)
    dbias = None
    if bias_gradient:
        (dbias,) = gradients(passes.attention_dbias, blocks.backward, x.bias)
    return Operands(q=dq[..., :dim], k=dk[..., :dim], v=dv, bias=dbias)
