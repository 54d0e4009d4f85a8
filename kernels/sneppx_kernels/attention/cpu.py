"""Flash attention on a CPU: how each pass is cut into tasks, and the memory that a thread needs for it."""

from collections.abc import Callable, Sequence
from math import ceil, prod

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.attention import cpu_backward, cpu_forward, cpu_tangent, dropout
from sneppx_kernels.attention.cpu_backward import Split
from sneppx_kernels.attention.cpu_copies import SUM, TOP
from sneppx_kernels.attention.cpu_decode import decode
from sneppx_kernels.attention.cpu_fixed_point import FixedPoint
from sneppx_kernels.attention.cpu_options import Settings, Tables, separate
from sneppx_kernels.attention.cpu_sweep import KEYS, TILE, Stripe
from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.runtime import int16_pairs
from sneppx_kernels.runtime.bridge import CORES, Tree, floats, ints, launch, unsupported
from sneppx_kernels.runtime.matrix import padded
from sneppx_kernels.runtime.partition import sum_parts
from sneppx_kernels.runtime.target import MULTIPLIES_PAIRS

__all__ = ["backward", "forward", "tangent", "unsupported"]

STRIPE_BYTES = 512 << 10
"""The most that a stripe's tiles take: about half of an L2 cache."""

FEW_ROWS = 16
"""Up to this many rows for a key head do not pay for copying the keys, so they are decoded instead."""

FEW_SCORES = 32 * 32
"""Nor do this many scores for a key head pay for transposing its rows."""

STRIPES_PER_CORE = 12
"""Causal stripes differ in cost, so it takes this many to keep the cores evenly busy."""

CACHED_STRIPES_PER_CORE = 6
"""Every stripe reads all of a KV cache, so they differ less, and each costs another copy of it."""

SPAN_KEYS = 256
"""The fewest keys that pay for reading every query and cotangent once more."""


class _Plan:
    def __init__(self, x: Operands, batch: tuple[int, ...]) -> None:
        self.batch = batch
        self.queries, self.heads, self.dim = x.q.shape[-3:]
        self.keys, self.kv_heads, self.value_dim = x.v.shape[-3:]
        self.group = self.heads // self.kv_heads
        self.key_heads_in_batch = max(1, prod(batch) * self.kv_heads)
        self.all_tiles = ceil(self.queries * self.group / TILE)
        self.out = ShapeDtypeStruct((self.queries, self.heads, self.value_dim), x.q.dtype)

    def stripe_tiles(self, channels: int, stripes: int | None = None) -> int:
        """Tiles in a stripe that holds this many channels for each row, if a key head should have so many stripes."""
        if stripes is None:
            stripes = ceil(STRIPES_PER_CORE * CORES / self.key_heads_in_batch)
        fitting = STRIPE_BYTES // (4 * TILE * max(1, channels))
        return max(1, min(fitting, self.all_tiles // stripes))

    def launch(
        self,
        task: Callable[..., None],
        *,
        tiles: int,
        parts: int,
        operands: Tree,
        results: Tree,
        work: Tree,
        settings: Tree,
        reach: int | None = None,
        fixed: FixedPoint | None = None,
    ) -> Tree:
        """Run this many `parts` of each key head."""
        stripe = Stripe(
            state=ints(4),
            rows=ints(2, tiles * TILE),
            stats=floats(tiles, 3, TILE),
            plain=floats(TILE, padded(max(self.dim, self.value_dim))),
            q=floats(tiles, padded(self.dim), TILE),
            k=floats(KEYS, padded(self.dim)),
            v=floats(KEYS, padded(self.value_dim)),
            broken=ints(KEYS),
            scores=floats(KEYS, TILE),
            fixed=fixed,
        )
        tables = Tables(
            by_row=floats(TILE, KEYS),
            offsets=floats(KEYS, TILE),
            kept=floats(KEYS, TILE),
            slopes=floats(KEYS, TILE),
            words=ints(TILE),
        )
        _, options = operands[0]
        return launch(
            task,
            batch=self.batch,
            tasks=self.kv_heads * parts,
            cost=2 * (self.queries + 32) * self.heads * ((reach or self.keys) + 16) * (self.dim + self.value_dim),
            operands=(*operands[0], *operands[1:]),
            results=results,
            scratch=(stripe, None if options is None else tables, work),
            settings=settings,
        )

    def affordable_shares(self) -> int:
        """Copies of the keys' and values' gradients: two, or as many as fit in the room of one stripe for each core."""
        share_bytes = 4 * self.key_heads_in_batch * self.keys * (self.dim + self.value_dim)
        return max(2, CORES * STRIPE_BYTES // max(1, share_bytes))

    def split(self, most_shares: int) -> Split:
        """The quickest way to cut the backward pass, which has five products in one pass and seven in two."""
        heads = self.key_heads_in_batch

        def one_pass(shares: int) -> float:
            return 5 * ceil(heads * shares / CORES) / shares * (1 + shares / 100)  # Each share must also be added.

        shares = min(range(1, max(1, min(most_shares, self.all_tiles)) + 1), key=one_pass)
        spans = max(1, min(ceil(4 * CORES / heads), self.keys // SPAN_KEYS))
        two_passes = 7 * heads / min(CORES, heads * spans)
        return Split(shares, 1) if one_pass(shares) <= two_passes else Split(1, spans)


def _settings(scale: float, softcap: float | None, dropout_rate: float) -> Settings:
    return Settings(float(scale), float(softcap or 0), dropout.threshold(dropout_rate))


def tiled(
    x: Operands, cache: Cache | None, settings: Settings, *, batch: tuple[int, ...], reach: int
) -> tuple[Array, Array]:
    """Like `decode`, for many queries."""
    plan = _Plan(x, batch)
    stripes = None if cache is None else ceil(CACHED_STRIPES_PER_CORE * CORES / plan.key_heads_in_batch)
    tiles = plan.stripe_tiles(plan.dim + plan.value_dim, stripes)
    fixed = None
    has_codes = cache is not None and (cache.k_scales is not None or cache.v_scales is not None)
    # Pairs cut a wider cache down to bfloat16, which loses nothing of keys and values that were written from it.
    if MULTIPLIES_PAIRS and x.q.dtype == jnp.bfloat16 and not has_codes:
        settings = settings._replace(pair_scale=settings.scale)
    elif int16_pairs.IS_FAST and cache is not None and cache.k.dtype == jnp.float16:
        fixed = FixedPoint(
            q_steps=floats(tiles, TILE),
            k_steps=floats(KEYS),
            v_steps=floats(KEYS),
            weight_steps=floats(TILE),
            sums=floats(plan.value_dim, TILE),
        )
    return plan.launch(
        cpu_forward.forward,
        tiles=tiles,
        parts=ceil(plan.all_tiles / tiles),
        operands=(separate(x, settings), cache),
        results=(plan.out, floats(2, plan.queries, plan.heads)),
        work=floats(tiles, padded(plan.value_dim), TILE),
        settings=settings,
        reach=reach,
        fixed=fixed,
    )


def forward(
    x: Operands,
    *,
    scale: float,
    batch: tuple[int, ...],
    softcap: float | None = None,
    dropout_rate: float = 0.0,
    with_lse: bool = False,
    **_: object,
) -> Sequence[Array]:
    plan = _Plan(x, batch)
    rows = plan.queries * plan.group
    is_small = plan.queries == 1 or rows <= FEW_ROWS or 0 < rows * plan.keys <= FEW_SCORES
    has_dropout = x.keep is not None or x.q_seeds is not None
    attend = decode if is_small and not has_dropout else tiled
    out, statistics = attend(x, None, _settings(scale, softcap, dropout_rate), batch=batch, reach=plan.keys)
    if not with_lse:
        return out, statistics
    return out, statistics, statistics[..., TOP, :, :] + jnp.log(statistics[..., SUM, :, :])


def tangent(
    x: Operands,
    out: Array,
    statistics: Array,
    dx: Operands,
    *,
    scale: float,
    batch: tuple[int, ...],
    softcap: float | None = None,
    dropout_rate: float = 0.0,
    with_lse: bool = False,
    **_: object,
) -> Sequence[Array]:
    plan = _Plan(x, batch)
    settings = _settings(scale, softcap, dropout_rate)
    plain, options = separate(x, settings)
    if options is not None and dx.bias is None:
        dx = dx._replace(bias=options.bias[..., :0, :, :])
    tiles = plan.stripe_tiles(2 * plan.dim + plan.value_dim)
    work = cpu_tangent.Work(
        dq=floats(tiles, padded(plan.dim), TILE),
        dout=floats(tiles, padded(plan.value_dim), TILE),
        out=floats(padded(plan.value_dim), TILE),
        dk=floats(KEYS, padded(plan.dim)),
        dv=floats(KEYS, padded(plan.value_dim)),
        broken=ints(KEYS),
        dscores=floats(KEYS, TILE),
    )
    dout, dlse = plan.launch(
        cpu_tangent.tangent,
        tiles=tiles,
        parts=ceil(plan.all_tiles / tiles),
        operands=((plain, options), out, statistics, dx),
        results=(plan.out, floats(plan.queries, plan.heads)),
        work=work,
        settings=settings,
    )
    return [dout, dlse] if with_lse else [dout]


def backward(
    x: Operands,
    out: Array,
    statistics: Array,
    dout: Array,
    dlse: Array | None = None,
    *,
    scale: float,
    batch: tuple[int, ...],
    softcap: float | None = None,
    dropout_rate: float = 0.0,
    bias_gradient: bool = False,
    **_: object,
) -> Operands:
    plan = _Plan(x, batch)
    settings = _settings(scale, softcap, dropout_rate)
    plain, options = separate(x, settings, needed=dlse is not None)
    dbias = None
    if options is not None:
        dlse = statistics[..., SUM, :0, :] if dlse is None else dlse
        bias_heads, *bias_shape = x.bias.shape[-3:] if bias_gradient else (0, 0, 0)
        dbias = floats(plan.kv_heads, min(bias_heads, plan.group), *bias_shape)

    split = plan.split(most_shares=1 if bias_gradient else plan.affordable_shares())
    channels = 3 * plan.dim + 2 * plan.value_dim
    if split.spans > 1:
        tiles = plan.stripe_tiles(channels)
        parts = split.spans + ceil(plan.all_tiles / tiles)
    else:
        tiles = plan.stripe_tiles(channels, stripes=1 if split.shares == 1 else 4 * split.shares)
        parts = split.shares
    work = cpu_backward.Work(
        plain_q=floats(tiles, TILE, padded(plan.dim)),
        plain_dout=floats(tiles, TILE, padded(plan.value_dim)),
        dout=floats(tiles, padded(plan.value_dim), TILE),
        dq=floats(tiles, padded(plan.dim), TILE),
        dscores=floats(KEYS, TILE),
    )
    dq, dk, dv, dbias = plan.launch(
        cpu_backward.backward,
        tiles=tiles,
        parts=parts,
        operands=((plain, options), out, statistics, (dout, dlse)),
        results=(
            ShapeDtypeStruct(x.q.shape[-3:], x.q.dtype),
            floats(split.shares, *x.k.shape[-3:]),
            floats(split.shares, *x.v.shape[-3:]),
            dbias,
        ),
        work=work,
        settings=(settings, split),
    )

    def total(shares: Array) -> Array:
        return sum_parts(shares, axis=-4).astype(dq.dtype)

    gradients = Operands(q=dq, k=total(dk), v=total(dv))
    if not bias_gradient:
        return gradients
    dbias = dbias.sum(-4) if x.bias.shape[-3] == 1 else dbias.reshape(*batch, *x.bias.shape[-3:])
    return gradients._replace(bias=dbias.astype(x.bias.dtype))
