"""Attention on TPUs: the grid of each pass, and the blocks that each of its steps gets.

Arrays are turned to [examples, heads, tokens, channels] and padded to whole blocks. The spans are prefetched, so
a step that has nothing to do asks for the same blocks as the one before it, and nothing is copied.
"""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from sneppx_kernels.attention import pallas_passes as passes
from sneppx_kernels.attention.blocks import Operands, backward_terms
from sneppx_kernels.attention.nonfinite import broken, zeroed
from sneppx_kernels.runtime import dispatch, tpu
from sneppx_kernels.runtime.batch import Examples, common_batch

BLOCK, MAX_DIM = 512, 256

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("float32", "bfloat16", "float16"))


def uncovered(q: Any, k: Any, v: Any, band: Any, mask: Any, *rest: Any, **_: Any) -> str | None:
    if (dim := max(q.shape[-1], v.shape[-1])) > MAX_DIM:
        return f"a head may have {MAX_DIM} channels, not {dim}"
    examples = prod(common_batch(band.ndim - 1, band, mask, *rest[:2]))
    if examples * (2 + 4 * ceil(max(q.shape[-3], k.shape[-3]) / BLOCK)) > tpu.SCALAR_WORDS:
        return f"the spans of {examples} examples with their own options do not fit scalar memory"
    return None


class _Pass:
    """A grid of examples, heads, the blocks that tasks keep, then the heads and the blocks that they visit."""

    def __init__(self, x: Operands, batch: tuple[int, ...], *, of_keys: bool = False) -> None:
        self.x, self.batch, self.of_keys = x, batch, of_keys
        (queries, heads, _), (keys, kv_heads, _) = x.q.shape[-3:], x.k.shape[-3:]
        self.height, self.width = (min(BLOCK, tpu.LANES * ceil(n / tpu.LANES)) for n in (queries, keys))
        self.group = heads // kv_heads
        down, across = ceil(queries / self.height), ceil(keys / self.width)
        own = (kv_heads, across, self.group, down) if of_keys else (heads, down, 1, across)
        self.grid = prod(batch), *own
        sides = (self.width, self.height) if of_keys else (self.height, self.width)
        self.band, self.spans = (Examples.of(z, batch) for z in (x.band, x.spans(*sides, of_keys=of_keys)))
        self.dtype = jnp.float32 if x.q.dtype == jnp.float16 else x.q.dtype  # The chip has no float16.

    def place(self, example: Any, head: Any, kept: Any, member: Any, step: Any, _: Any, spans: Any) -> tuple[Any, ...]:
        """A step's query head, its block of queries, its block of keys, and whether it has anything to do."""
        at = 4 * (self.spans.row(example) * self.grid[2] + kept)
        start, stop = spans[at], spans[at + 3]
        visited = jnp.maximum(jnp.minimum(start + step, stop - 1), 0)
        blocks = (head * self.group + member, visited, kept) if self.of_keys else (head, kept, visited)
        return *blocks, start + step < stop

    def blocked(self, x: Array, rows: str | None, columns: str | None = None) -> tuple[Array, pl.BlockSpec]:
        """[*batch, heads or 1, rows, columns], where each of the last two runs over "queries", "keys" or neither."""
        sizes = {"queries": self.height, "keys": self.width}
        shape = [sizes.get(side or "", size) for side, size in zip((rows, columns), x.shape[-2:], strict=True)]
        examples = Examples.of(tpu.padded(x, *shape), self.batch)
        heads_each = self.x.q.shape[-2] // x.shape[-3]

        def index(example: Any, *rest: Any) -> tuple[Any, ...]:
            head, down, across, _ = self.place(example, *rest)
            blocks = {"queries": down, "keys": across, None: 0}
            return examples.row(example), jax.lax.div(head, heads_each), blocks[rows], blocks[columns]

        return examples.rows, pl.BlockSpec((None, None, *shape), index)

    def tokens(self, x: Array, side: str) -> tuple[Array, pl.BlockSpec]:
        return self.blocked(tpu.padded(x.swapaxes(-2, -3).astype(self.dtype), tpu.LANES), side)

    def operands(self) -> Operands:
        x = self.x
        many_rows = x.mask.shape[-2] > 1
        mask = x.mask.astype(jnp.int8 if many_rows else jnp.int32), "queries" if many_rows else None, "keys"
        segments: Any = None, None
        if x.k_segments.size:
            column, row = x.q_segments[..., None, :, None], x.k_segments[..., None, None, :]
            segments = self.blocked(column, "queries"), self.blocked(row, None, "keys")
        qkv = self.tokens(x.q, "queries"), self.tokens(x.k, "keys"), self.tokens(x.v, "keys")
        return Operands(*qkv, None, self.blocked(*mask) if x.mask.size else None, *segments)

    def run(
        self, body: Callable[..., None], scale: float, more: Sequence[Any], like: Sequence[Array], scalars: int = 0
    ) -> list[Array]:
        """Results shaped `like` these, each summed in scratch memory. Then `scalars` more, of one number a row."""
        operands = self.operands()
        given = {name: pair for name, pair in operands._asdict().items() if pair is not None}
        side = self.width if self.of_keys else self.height
        widths = [tpu.LANES * max(1, ceil(x.shape[-1] / tpu.LANES)) for x in like]

        def kernel(band: Any, spans: Any, *refs: Any) -> None:
            example, *_, member, visit = ids = [pl.program_id(axis) for axis in range(len(self.grid))]
            _, down, across, active = self.place(*ids, band, spans)  # type: ignore[call-arg]
            at = 2 * self.band.row(example)
            step = passes.Step(
                first=(member == 0) & (visit == 0),
                last=(member == self.grid[3] - 1) & (visit == self.grid[4] - 1),
                active=active,
                query=down * self.height,
                key=across * self.width,
                band=(band[at], band[at + 1]),
                keys=self.x.k.shape[-3],
                scale=scale,
            )
            body(step, operands._replace(**dict(zip(given, refs, strict=False))), *refs[len(given) :])

        def result(width: int, dtype: Any) -> tuple[ShapeDtypeStruct, pl.BlockSpec]:
            spec = pl.BlockSpec((None, None, side, width), lambda example, head, kept, *_: (example, head, kept, 0))
            return ShapeDtypeStruct((*self.grid[:2], self.grid[2] * side, width), dtype), spec

        results = tpu.launch(
            kernel,
            name=body.__name__,
            grid=self.grid,
            ordered=2,
            scalars=(self.band.rows, self.spans.rows),
            operands=[*given.values(), *more],
            results=[result(width, self.dtype) for width in widths] + [result(1, jnp.float32)] * scalars,
            scratch=[(side, width) for width in widths],
        )
        whole = [x.reshape(self.batch + x.shape[1:])[..., : like[0].shape[-3], :] for x in results]
        cut = [x[..., : y.shape[-1]].swapaxes(-2, -3).astype(y.dtype) for x, y in zip(whole, like, strict=False)]
        return cut + [x[..., 0] for x in whole[len(like) :]]


def forward(*operands: Array, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    x = Operands(*operands)
    zeros = x.zeros(batch)
    if x.empty:
        return zeros
    # A hidden key's score is replaced, but its value is only multiplied by 0. So the key carries the value's NaN.
    x = x._replace(k=jnp.where(broken(x.v)[..., None], jnp.nan, x.k), v=zeroed(x.v))
    out, *statistics = _Pass(x, batch).run(passes.attention, scale, (), zeros[:1], scalars=2)
    return out, jnp.stack(statistics, axis=-3).swapaxes(-1, -2)


def backward(*operands: Array, scale: float, batch: tuple[int, ...]) -> Sequence[Array]:
    x, (out, statistics, dout) = Operands(*operands[:7]), operands[7:]
    if x.empty:
        return x.zero_gradients(batch)
    terms = jnp.moveaxis(backward_terms(out, statistics, dout), -3, -1)

    def gradients(p: _Pass, body: Callable[..., None], *like: Array) -> list[Array]:
        overhang = [(0, 0)] * (terms.ndim - 2) + [(0, -terms.shape[-2] % p.height), (0, 0)]
        whole_blocks = jnp.pad(terms, overhang, constant_values=jnp.inf)  # The queries past the end are idle.
        return p.run(body, scale, (p.tokens(dout, "queries"), p.blocked(whole_blocks, "queries")), like)

    return [
        *gradients(_Pass(x, batch), passes.attention_dq, x.q),
        *gradients(_Pass(x, batch, of_keys=True), passes.attention_dkv, x.k, x.v),
    ]
