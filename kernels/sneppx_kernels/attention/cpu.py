"""Flash attention on a CPU: how each pass is cut into tasks, and the memory that a thread needs for it."""

from collections.abc import Callable, Sequence
from math import ceil, gcd, prod
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention import cpu_decode as decode
from sneppx_kernels.attention import cpu_passes as passes
from sneppx_kernels.attention.blocks import Operands
from sneppx_kernels.attention.cpu_sweep import KEYS, TILE, Stripe
from sneppx_kernels.runtime.bridge import CORES, floats, ints, launch, unsupported
from sneppx_kernels.runtime.matrix import padded

__all__ = ["backward", "forward", "tangent", "unsupported"]

STRIPE_BYTES = 512 << 10
"""The most that a stripe's queries and outputs take: about half of an L2 cache."""

FEW_ROWS = 4
"""Up to this many rows for a key head would leave most lanes of a tile empty, so they are decoded instead."""


class _Plan:
    def __init__(self, x: Operands, batch: tuple[int, ...], scale: float) -> None:
        self.batch, self.scale = batch, scale
        self.queries, self.heads, self.dim = x.q.shape[-3:]
        self.keys, self.kv_heads, self.value_dim = x.v.shape[-3:]
        self.key_heads_in_batch = max(1, prod(batch) * self.kv_heads)
        self.rows = self.queries * self.heads // self.kv_heads
        tiles = ceil(self.rows / TILE)
        fitting = STRIPE_BYTES // (4 * TILE * max(1, self.dim + self.value_dim))
        self.tiles = max(1, min(fitting, tiles, self.key_heads_in_batch * tiles // (4 * CORES)))
        self.stripes = ceil(tiles / self.tiles)
        self.out = ShapeDtypeStruct((self.queries, self.heads, self.value_dim), x.q.dtype)

    def per_tile(self, height: int, width: int = TILE) -> ShapeDtypeStruct:
        return floats(self.tiles, height, width)

    def launch(self, task: Callable[..., None], parts: int, operands: Any, results: Any, work: Any) -> Any:
        stripe = Stripe(
            rows=ints(3, self.tiles * TILE),
            plain=floats(TILE, padded(max(self.dim, self.value_dim, KEYS))),
            q=self.per_tile(self.dim),
            k=floats(KEYS, self.dim),
            v=floats(KEYS, self.value_dim),
            broken=ints(KEYS),
            scores=floats(KEYS, TILE),
            shown=floats(KEYS, TILE),
        )
        return launch(
            task,
            batch=self.batch,
            tasks=self.kv_heads * parts,
            cost=2 * (self.queries + 32) * self.heads * (self.keys + 16) * (self.dim + self.value_dim),
            operands=operands,
            results=results,
            scratch=(stripe, work),
            settings=self.scale,
        )


def forward(*operands: Array, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    x = Operands(*operands)
    p = _Plan(x, batch, scale)
    results = p.out, floats(2, p.queries, p.heads)
    if p.rows <= FEW_ROWS:
        return _decode(x, p, results)
    work = passes.Forward(stats=p.per_tile(3), out=p.per_tile(p.value_dim))
    return p.launch(passes.forward, p.stripes, x, results, work)


def _decode(x: Operands, p: _Plan, results: Any) -> Sequence[Array]:
    kv_heads = ceil(p.kv_heads / min(p.kv_heads, CORES // gcd(CORES, prod(p.batch))))
    rows = kv_heads * p.rows
    work = decode.Work(
        rows=ints(3, rows),
        q=floats(rows, padded(p.dim)),
        out=floats(rows, padded(p.value_dim)),
        stats=floats(2, rows),
        scores=floats(rows, decode.KEYS),
    )
    return launch(
        decode.forward,
        batch=p.batch,
        tasks=ceil(p.kv_heads / kv_heads),
        cost=20 * p.queries * p.heads * p.keys * (p.dim + p.value_dim),
        operands=x,
        results=results,
        scratch=work,
        settings=(kv_heads, p.scale),
    )


def tangent(*operands: Array, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    x = Operands(*operands[:7])
    p = _Plan(x, batch, scale)
    work = passes.Tangent(
        stats=p.per_tile(3),
        dq=p.per_tile(p.dim),
        dout=p.per_tile(p.value_dim),
        out=floats(p.value_dim, TILE),
        dk=floats(KEYS, p.dim),
        dv=floats(KEYS, p.value_dim),
        broken=ints(KEYS),
        dscores=floats(KEYS, TILE),
    )
    return [p.launch(passes.tangent, p.stripes, (x, *operands[7:]), p.out, work)]


def backward(*operands: Array, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    x = Operands(*operands[:7])
    p = _Plan(x, batch, scale)
    work = passes.Backward(
        stats=p.per_tile(3),
        plain_q=p.per_tile(TILE, padded(p.dim)),
        plain_dout=p.per_tile(TILE, padded(p.value_dim)),
        dout=p.per_tile(p.value_dim),
        dq=p.per_tile(p.dim),
        dk=floats(p.keys, p.dim),
        dv=floats(p.keys, p.value_dim),
        dscores=floats(KEYS, TILE),
    )
    # With too few key heads to keep the cores busy, each is shared out and the shares are added afterwards.
    wanted = min(CORES // gcd(CORES, p.key_heads_in_batch), 4 * CORES // p.key_heads_in_batch)
    shares = max(1, min(wanted, p.stripes))
    summed = x.k.dtype if shares == 1 else jnp.float32
    results = (
        ShapeDtypeStruct(x.q.shape[-3:], x.q.dtype),
        ShapeDtypeStruct((shares, *x.k.shape[-3:]), summed),
        ShapeDtypeStruct((shares, *x.v.shape[-3:]), summed),
    )
    dq, *parts = p.launch(passes.backward, shares, (x, *operands[7:]), results, work)
    return [dq, *((part.sum(-4) if shares > 1 else part.squeeze(-4)).astype(dq.dtype) for part in parts)]
