"""Attention on TPUs: the grid of each pass, and the blocks that each of its steps gets.

Arrays are turned to [examples, heads, tokens, channels] and padded to whole blocks. The spans are prefetched, so
a step that has nothing to do asks for the same blocks as the one before it, and nothing is copied.
"""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from sneppx_kernels.attention import blocks
from sneppx_kernels.attention import pallas_passes as passes
from sneppx_kernels.attention.nonfinite import broken, zeroed
from sneppx_kernels.attention.operands import Operands, unread_option
from sneppx_kernels.runtime import dispatch, tpu
from sneppx_kernels.runtime.batch import Examples, common_batch
from sneppx_kernels.runtime.tpu import Ref

BLOCK = 512
MAX_DIM = 256

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("float32", "bfloat16", "float16"))


def uncovered(x: Operands, *_: object, **params: object) -> str | None:
    if reason := unread_option(x, params):
        return reason
    dim = max(x.q.shape[-1], x.v.shape[-1])
    if dim > MAX_DIM:
        return f"a head may have {MAX_DIM} channels, not {dim}"
    examples = prod(common_batch(x.band.ndim - 1, x.band, x.mask, x.q_segments, x.k_segments))
    most_blocks = ceil(max(x.q.shape[-3], x.k.shape[-3]) / BLOCK)
    scalars_each = 2 + 4 * most_blocks  # The band, and a span for each block.
    if examples * scalars_each > tpu.SCALAR_WORDS:
        return f"the spans of {examples} examples with their own options do not fit scalar memory"
    return None


Blocked = tuple[Array, pl.BlockSpec]
"""An operand, and the block of it that each step gets."""


class _Place(NamedTuple):
    """Where a step of the grid works."""

    head: Array
    query_block: Array
    key_block: Array
    active: Array  # Whether it has anything to do.


def _block_side(tokens: int) -> int:
    return min(BLOCK, tpu.LANES * ceil(tokens / tpu.LANES))


class _Pass:
    """One launch, over the grid [example, head, kept block, group member, visited block].

    A task is one value of the first three axes. It keeps a block of queries and visits the blocks of keys. With
    `of_keys` it keeps a block of keys, and visits the blocks of queries of each query head in the key head's group.
    """

    def __init__(self, x: Operands, batch: tuple[int, ...], *, of_keys: bool = False) -> None:
        self.x = x
        self.batch = batch
        self.of_keys = of_keys
        queries, heads, _ = x.q.shape[-3:]
        keys, kv_heads, _ = x.k.shape[-3:]
        self.height = _block_side(queries)
        self.width = _block_side(keys)
        self.group = heads // kv_heads
        query_blocks = ceil(queries / self.height)
        key_blocks = ceil(keys / self.width)
        if of_keys:
            self.grid = prod(batch), kv_heads, key_blocks, self.group, query_blocks
            self.kept_side = self.width
            visited_side = self.height
        else:
            self.grid = prod(batch), heads, query_blocks, 1, key_blocks
            self.kept_side = self.height
            visited_side = self.width
        self.band = Examples.of(x.band, batch)
        self.spans = Examples.of(blocks.spans(x, self.kept_side, visited_side, of_keys=of_keys), batch)
        self.dtype = jnp.float32 if x.q.dtype == jnp.float16 else x.q.dtype  # The chip has no float16.

    def place(self, example: Array, head: Array, kept: Array, member: Array, step: Array, _: Ref, spans: Ref) -> _Place:
        kept_blocks = self.grid[2]
        span_offset = 4 * (self.spans.row(example) * kept_blocks + kept)
        start = spans[span_offset]
        stop = spans[span_offset + 3]
        # Steps past the end of the span stay on its last block.
        visited = jnp.maximum(jnp.minimum(start + step, stop - 1), 0)
        active = start + step < stop
        if self.of_keys:
            return _Place(head * self.group + member, visited, kept, active)
        return _Place(head, kept, visited, active)

    def blocked(self, x: Array, rows: str | None, columns: str | None = None) -> Blocked:
        """[*batch, heads or 1, rows, columns], where each of the last two runs over "queries", "keys" or neither."""
        sizes = {"queries": self.height, "keys": self.width}
        shape = [sizes.get(side or "", size) for side, size in zip((rows, columns), x.shape[-2:], strict=True)]
        examples = Examples.of(tpu.padded(x, *shape), self.batch)
        heads_each = self.x.q.shape[-2] // x.shape[-3]

        def index(example: Array, *rest: Ref) -> tuple[Array | int, ...]:
            place = self.place(example, *rest)
            block_of: dict[str | None, Array | int] = {"queries": place.query_block, "keys": place.key_block, None: 0}
            return examples.row(example), jax.lax.div(place.head, heads_each), block_of[rows], block_of[columns]

        return examples.rows, pl.BlockSpec((None, None, *shape), index)

    def tokens(self, x: Array, side: str) -> Blocked:
        return self.blocked(tpu.padded(x.swapaxes(-2, -3).astype(self.dtype), tpu.LANES), side)

    def operands(self) -> Operands:
        """Each operand as a `Blocked`, but for the band, which is prefetched."""
        x = self.x
        blocked = Operands(self.tokens(x.q, "queries"), self.tokens(x.k, "keys"), self.tokens(x.v, "keys"))
        if x.mask is not None and x.mask.shape[-2] > 1:
            blocked = blocked._replace(mask=self.blocked(x.mask.astype(jnp.int8), "queries", "keys"))
        elif x.mask is not None:
            blocked = blocked._replace(mask=self.blocked(x.mask.astype(jnp.int32), None, "keys"))
        if x.k_segments is not None:
            column = self.blocked(x.q_segments[..., None, :, None], "queries")
            row = self.blocked(x.k_segments[..., None, None, :], None, "keys")
            blocked = blocked._replace(q_segments=column, k_segments=row)
        return blocked

    def run(
        self,
        body: Callable[..., None],
        scale: float,
        backward_operands: Sequence[Blocked],
        like: Sequence[Array],
        statistics: int = 0,
    ) -> list[Array]:
        """Run `body(step, operands, *backward_operands, *results, *accumulators)` over the grid.

        There is a result and an accumulator for each array in `like`, whose shape and dtype the result takes.
        After those results come `statistics` more, with one number for each query.
        """
        examples, heads, kept_blocks, members, visited_blocks = self.grid
        operands = self.operands()
        given = {name: pair for name, pair in operands._asdict().items() if pair is not None}
        widths = [tpu.LANES * max(1, ceil(x.shape[-1] / tpu.LANES)) for x in like]

        def kernel(band: Ref, spans: Ref, *refs: Ref) -> None:
            example, head, kept, member, visit = map(pl.program_id, range(len(self.grid)))
            place = self.place(example, head, kept, member, visit, band, spans)
            band_offset = 2 * self.band.row(example)
            step = passes.Step(
                first=(member == 0) & (visit == 0),
                last=(member == members - 1) & (visit == visited_blocks - 1),
                active=place.active,
                first_query=place.query_block * self.height,
                first_key=place.key_block * self.width,
                band=(band[band_offset], band[band_offset + 1]),
                keys=self.x.k.shape[-3],
                scale=scale,
            )
            named_refs = dict(zip(given, refs, strict=False))
            other_refs = refs[len(given) :]
            body(step, Operands(**named_refs), *other_refs)

        def result(width: int, dtype: DTypeLike) -> tuple[ShapeDtypeStruct, pl.BlockSpec]:
            block_shape = None, None, self.kept_side, width
            spec = pl.BlockSpec(block_shape, lambda example, head, kept, *_: (example, head, kept, 0))
            return ShapeDtypeStruct((examples, heads, kept_blocks * self.kept_side, width), dtype), spec

        results = tpu.launch(
            kernel,
            name=body.__name__,
            grid=self.grid,
            ordered=2,
            scalars=(self.band.rows, self.spans.rows),
            operands=[*given.values(), *backward_operands],
            results=[result(width, self.dtype) for width in widths] + [result(1, jnp.float32)] * statistics,
            scratch=[(self.kept_side, width) for width in widths],
        )

        # Cut off the padding, and put the tokens back before the heads.
        tokens = like[0].shape[-3]
        results = [x.reshape(self.batch + x.shape[1:])[..., :tokens, :] for x in results]
        outputs = []
        for output, template in zip(results[: len(like)], like, strict=True):
            channels = template.shape[-1]
            outputs.append(output[..., :channels].swapaxes(-2, -3).astype(template.dtype))
        return outputs + [statistic[..., 0] for statistic in results[len(like) :]]


def forward(x: Operands, *, scale: float, padded: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    zeros = x.zero_results(batch)
    if x.empty:
        return zeros
    if padded:
        # A hidden key's score is replaced, but its value is only multiplied by 0. So a value that is not finite
        # is set to 0 and its key to NaN, which reaches just the queries that see the key.
        x = x._replace(k=jnp.where(broken(x.v)[..., None], jnp.nan, x.k), v=zeroed(x.v))
    out, *statistics = _Pass(x, batch).run(passes.attention, scale, (), zeros[:1], statistics=2)
    return out, jnp.stack(statistics, axis=-3).swapaxes(-1, -2)


def backward(
    x: Operands,
    out: Array,
    statistics: Array,
    dout: Array,
    dlse: None,
    *,
    scale: float,
    padded: bool,
    batch: tuple[int, ...],
) -> Operands:
    if x.empty:
        return x.zero_gradients(batch)
    terms = jnp.moveaxis(blocks.backward_terms(out, statistics, dout), -3, -1)

    def gradients(backward_pass: _Pass, body: Callable[..., None], *like: Array) -> list[Array]:
        overhang = [(0, 0)] * (terms.ndim - 2) + [(0, -terms.shape[-2] % backward_pass.height), (0, 0)]
        whole_blocks = jnp.pad(terms, overhang, constant_values=jnp.inf)  # The queries past the end are idle.
        backward_operands = backward_pass.tokens(dout, "queries"), backward_pass.blocked(whole_blocks, "queries")
        return backward_pass.run(body, scale, backward_operands, like)

    (dq,) = gradients(_Pass(x, batch), passes.attention_dq, x.q)
    dk, dv = gradients(_Pass(x, batch, of_keys=True), passes.attention_dkv, x.k, x.v)
    return Operands(q=dq, k=dk, v=dv)
