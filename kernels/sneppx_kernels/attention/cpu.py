"""Flash attention on a CPU: how each pass is cut into tasks, and the memory that a thread needs for it."""

from collections.abc import Callable, Sequence
from math import ceil, gcd, prod

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention import cpu_passes as passes
from sneppx_kernels.attention.cpu_decode import decode
from sneppx_kernels.attention.cpu_sweep import KEYS, TILE, Stripe
from sneppx_kernels.attention.operands import Operands, unread_option
from sneppx_kernels.runtime.bridge import CORES, Tree, floats, ints, launch, unsupported
from sneppx_kernels.runtime.matrix import padded

__all__ = ["backward", "forward", "tangent", "uncovered", "unsupported"]

STRIPE_BYTES = 512 << 10
"""The most that a stripe's queries and outputs take: about half of an L2 cache."""

FEW_ROWS = 4
"""Up to this many rows for a key head would leave most lanes of a tile empty, so they are decoded instead."""


def uncovered(x: Operands, *_: object, **params: object) -> str | None:
    return unread_option(x, params)


class _Plan:
    def __init__(self, x: Operands, batch: tuple[int, ...], scale: float) -> None:
        self.batch = batch
        self.scale = scale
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

    def launch(self, task: Callable[..., None], parts: int, operands: Tree, results: Tree, work: Tree) -> Tree:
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


def _for_tiles(x: Operands) -> Operands:
    """A tiled task takes seconds to compile, so one copy serves all options: it gets a length of 0 for None."""
    batch = (1,) * (x.band.ndim - 1)
    if x.mask is None:
        x = x._replace(mask=jnp.zeros((*batch, 0, 0, 0), bool))
    if x.k_segments is None:
        no_segments = jnp.zeros((*batch, 0), jnp.int32)
        x = x._replace(q_segments=no_segments, k_segments=no_segments)
    return x


def forward(x: Operands, *, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    plan = _Plan(x, batch, scale)
    if plan.rows <= FEW_ROWS:
        return decode(x, None, scale=scale, batch=batch)
    results = plan.out, floats(2, plan.queries, plan.heads)
    work = passes.Forward(stats=plan.per_tile(3), out=plan.per_tile(plan.value_dim))
    return plan.launch(passes.forward, plan.stripes, _for_tiles(x), results, work)


def tangent(
    x: Operands, out: Array, statistics: Array, dx: Operands, *, scale: float, batch: tuple[int, ...]
) -> Sequence[Array]:
    plan = _Plan(x, batch, scale)
    work = passes.Tangent(
        stats=plan.per_tile(3),
        dq=plan.per_tile(plan.dim),
        dout=plan.per_tile(plan.value_dim),
        out=floats(plan.value_dim, TILE),
        dk=floats(KEYS, plan.dim),
        dv=floats(KEYS, plan.value_dim),
        broken=ints(KEYS),
        dscores=floats(KEYS, TILE),
    )
    return [plan.launch(passes.tangent, plan.stripes, (_for_tiles(x), out, statistics, dx), plan.out, work)]


def backward(
    x: Operands, out: Array, statistics: Array, dout: Array, dlse: None = None, *, scale: float, batch: tuple[int, ...]
) -> Operands:
    plan = _Plan(x, batch, scale)
    work = passes.Backward(
        stats=plan.per_tile(3),
        plain_q=plan.per_tile(TILE, padded(plan.dim)),
        plain_dout=plan.per_tile(TILE, padded(plan.value_dim)),
        dout=plan.per_tile(plan.value_dim),
        dq=plan.per_tile(plan.dim),
        dk=floats(plan.keys, plan.dim),
        dv=floats(plan.keys, plan.value_dim),
        dscores=floats(KEYS, TILE),
    )
    # With too few key heads to keep the cores busy, each is shared out and the shares are added afterwards.
    wanted = min(CORES // gcd(CORES, plan.key_heads_in_batch), 4 * CORES // plan.key_heads_in_batch)
    shares = max(1, min(wanted, plan.stripes))
    summed = x.k.dtype if shares == 1 else jnp.float32
    results = (
        ShapeDtypeStruct(x.q.shape[-3:], x.q.dtype),
        ShapeDtypeStruct((shares, *x.k.shape[-3:]), summed),
        ShapeDtypeStruct((shares, *x.v.shape[-3:]), summed),
    )
    dq, dk_shares, dv_shares = plan.launch(
        passes.backward, shares, (_for_tiles(x), out, statistics, dout), results, work
    )

    def total(parts: Array) -> Array:
        return (parts.sum(-4) if shares > 1 else parts.squeeze(-4)).astype(dq.dtype)

    return Operands(q=dq, k=total(dk_shares), v=total(dv_shares))
