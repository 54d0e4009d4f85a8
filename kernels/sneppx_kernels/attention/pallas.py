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

from sneppx_kernels.attention import pallas_passes as passes
from sneppx_kernels.attention.blocks import backward_terms, log_sum_exp, lse_without_values, spans
from sneppx_kernels.attention.nonfinite import broken, zeroed
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.attention.pallas_passes import Settings
from sneppx_kernels.runtime import dispatch, tpu
from sneppx_kernels.runtime.batch import Examples, common_batch
from sneppx_kernels.runtime.tpu import Ref


class Blocks(NamedTuple):
    queries: int
    keys: int


BLOCKS = Blocks(512, 512), Blocks(256, 512), Blocks(512, 256), Blocks(256, 256)
MAX_DIM = 256

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("float32", "bfloat16", "float16"))


def _spans_fit(x: Operands, blocks: Blocks) -> bool:
    examples = prod(common_batch(x.band.ndim - 1, x.band, x.mask, x.q_segments, x.k_segments))
    most_blocks = max(ceil(x.q.shape[-3] / blocks.queries), ceil(x.k.shape[-3] / blocks.keys))
    scalars_each = 2 + 4 * most_blocks  # The band, and a span for each block.
    return examples * scalars_each <= tpu.SCALAR_WORDS


def uncovered(x: Operands, *_: object, with_lse: bool, **__: object) -> str | None:
    dim = max(x.q.shape[-1], x.v.shape[-1])
    if dim > MAX_DIM:
        return f"a head may have {MAX_DIM} channels, not {dim}"
    if not _spans_fit(x, BLOCKS[0]):
        return "the spans of so many examples with their own options do not fit scalar memory"
    return lse_without_values(x, with_lse)


def block_sizes(x: Operands, *_: object, **__: object) -> list[Blocks]:
    """Smaller blocks skip more of what is hidden."""
    largest, *smaller = BLOCKS
    if max(x.q.shape[-3], x.k.shape[-3]) <= min(BLOCKS[-1]):
        return [largest]
    return [largest, *(blocks for blocks in smaller if _spans_fit(x, blocks))]


Blocked = tuple[Array, pl.BlockSpec]
"""An operand, and the block of it that each step gets."""


class _Place(NamedTuple):
    """Where a step of the grid works."""

    head: Array
    query_block: Array
    key_block: Array
    active: Array  # Whether it has anything to do.


def _block_side(tokens: int, most: int) -> int:
    return min(most, tpu.LANES * ceil(tokens / tpu.LANES))


class _Pass:
    """One launch, over the grid [example, head, kept block, group member, visited block].

    A task is one value of the first three axes. It keeps a block of queries and visits the blocks of keys. With
    `of_keys` it keeps a block of keys, and visits the blocks of queries of each query head in the key head's group.
    """

    def __init__(
        self, x: Operands, settings: Settings, blocks: Blocks, batch: tuple[int, ...], *, of_keys: bool = False
    ) -> None:
        self.x = x
        self.settings = settings
        self.batch = batch
        self.of_keys = of_keys
        queries, heads, _ = x.q.shape[-3:]
        keys, kv_heads, _ = x.k.shape[-3:]
        self.height = _block_side(queries, blocks.queries)
        self.width = _block_side(keys, blocks.keys)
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
        self.spans = Examples.of(spans(x, self.kept_side, visited_side, of_keys=of_keys), batch)
        self.dtype = jnp.float32 if x.q.dtype == jnp.float16 else x.q.dtype  # The chip has no float16.

    def span(self, example: Array, kept: Array, all_spans: Ref) -> tuple[Array, Array]:
        """The first block that a task has to visit, and the one after its last."""
        kept_blocks = self.grid[2]
        offset = 4 * (self.spans.row(example) * kept_blocks + kept)
        return all_spans[offset], all_spans[offset + 3]

    def place(self, example: Array, head: Array, kept: Array, member: Array, step: Array, _: Ref, spans: Ref) -> _Place:
        start, stop = self.span(example, kept, spans)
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

    def pairs(self, x: Array, narrow: DTypeLike, wide: DTypeLike) -> Blocked:
        """A mask or a bias. A block of one row must have a dtype of 32 bits."""
        if x.shape[-2] > 1:
            return self.blocked(x.astype(narrow), "queries", "keys")
        return self.blocked(x.astype(wide), None, "keys")

    def operands(self) -> Operands:
        """Each operand as a `Blocked`, but for the band, which is prefetched."""
        x = self.x
        blocked = Operands(self.tokens(x.q, "queries"), self.tokens(x.k, "keys"), self.tokens(x.v, "keys"))
        if x.mask is not None:
            blocked = blocked._replace(mask=self.pairs(x.mask, jnp.int8, jnp.int32))
        if x.keep is not None:
            blocked = blocked._replace(keep=self.pairs(x.keep, jnp.int8, jnp.int32))
        if x.bias is not None:
            narrow = jnp.promote_types(x.bias.dtype, self.dtype)
            blocked = blocked._replace(bias=self.pairs(x.bias, narrow, jnp.float32))
        if x.q_seeds is not None:
            column = self.blocked(x.q_seeds[..., None], "queries")
            row = self.blocked(x.k_seeds[..., None, None, :], None, "keys")
            blocked = blocked._replace(q_seeds=column, k_seeds=row)
        if x.k_segments is not None:
            column = self.blocked(x.q_segments[..., None, :, None], "queries")
            row = self.blocked(x.k_segments[..., None, None, :], None, "keys")
            blocked = blocked._replace(q_segments=column, k_segments=row)
        return blocked

    def launch(
        self,
        body: Callable[..., None],
        backward_operands: Sequence[Blocked],
        results: Sequence[tuple[ShapeDtypeStruct, pl.BlockSpec]],
        scratch: Sequence[tuple[int, ...]] = (),
    ) -> list[Array]:
        """Run `body(step, operands, *backward_operands, *results, *scratch)` over the grid."""
        *_, members, visited_blocks = self.grid
        given = {name: pair for name, pair in self.operands()._asdict().items() if pair is not None}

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
                settings=self.settings,
            )
            named_refs = dict(zip(given, refs, strict=False))
            other_refs = refs[len(given) :]
            body(step, Operands(**named_refs), *other_refs)

        return tpu.launch(
            kernel,
            name=body.__name__,
            grid=self.grid,
            ordered=2,
            scalars=(self.band.rows, self.spans.rows),
            operands=[*given.values(), *backward_operands],
            results=results,
            scratch=scratch,
        )

    def backward_operands(self, dout: Array, terms: Array) -> tuple[Blocked, Blocked]:
        overhang = [(0, 0)] * (terms.ndim - 2) + [(0, -terms.shape[-2] % self.height), (0, 0)]
        whole_blocks = jnp.pad(terms, overhang, constant_values=jnp.inf)  # The queries past the end are idle.
        return self.tokens(dout, "queries"), self.blocked(whole_blocks, "queries")

    def run(
        self,
        body: Callable[..., None],
        backward_operands: Sequence[Blocked],
        like: Sequence[Array],
        statistics: int = 0,
    ) -> list[Array]:
        """Launch with a result and an accumulator for each array in `like`, whose shape and dtype the result takes.

        After those results come `statistics` more, with one number for each query.
        """
        examples, heads, kept_blocks, *_ = self.grid
        widths = [tpu.LANES * max(1, ceil(x.shape[-1] / tpu.LANES)) for x in like]

        def result(width: int, dtype: DTypeLike) -> tuple[ShapeDtypeStruct, pl.BlockSpec]:
            block_shape = None, None, self.kept_side, width
            spec = pl.BlockSpec(block_shape, lambda example, head, kept, *_: (example, head, kept, 0))
            return ShapeDtypeStruct((examples, heads, kept_blocks * self.kept_side, width), dtype), spec

        results = self.launch(
            body,
            backward_operands,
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


class _BiasPass(_Pass):
    """A task keeps a block of keys for one query head. It visits every block of queries, as each may have a result."""

    def __init__(self, x: Operands, settings: Settings, blocks: Blocks, batch: tuple[int, ...]) -> None:
        super().__init__(x, settings, blocks, batch, of_keys=True)
        examples, kv_heads, key_blocks, group, query_blocks = self.grid
        self.grid = examples, kv_heads * group, key_blocks, 1, query_blocks

    def place(self, example: Array, head: Array, kept: Array, member: Array, step: Array, _: Ref, spans: Ref) -> _Place:
        start, stop = self.span(example, kept, spans)
        return _Place(head, step, kept, (start <= step) & (step < stop))

    def gradient(self, dout: Array, terms: Array) -> Array:
        examples, heads, key_blocks, *_ = self.grid
        bias_heads, rows, keys = self.x.bias.shape[-3:]
        height = self.height if rows > 1 else 1

        def index(
            example: Array, head: Array, kept: Array, member: Array, step: Array, *_: Ref
        ) -> tuple[Array | int, ...]:
            return example, head, step if rows > 1 else 0, kept

        shape = examples, heads, height * ceil(rows / height), key_blocks * self.width
        result = ShapeDtypeStruct(shape, jnp.float32), pl.BlockSpec((None, None, height, self.width), index)
        (padded,) = self.launch(passes.attention_dbias, self.backward_operands(dout, terms), [result])
        by_head = padded[..., :rows, :keys].reshape(*self.batch, heads, rows, keys)
        summed = by_head if bias_heads > 1 else by_head.sum(-3, keepdims=True)
        return summed.astype(self.x.bias.dtype)


def forward(
    x: Operands,
    *,
    scale: float,
    softcap: float | None,
    dropout_rate: float,
    padded: bool,
    with_lse: bool,
    blocks: Blocks,
    batch: tuple[int, ...],
    **_: object,
) -> Sequence[Array]:
    out, statistics = x.zero_results(batch)
    if not x.empty:
        if padded:
            # A hidden key's score is replaced, but its value is only multiplied by 0. So a value that is not finite
            # is set to 0 and its key to NaN, which reaches just the queries that see the key.
            x = x._replace(k=jnp.where(broken(x.v)[..., None], jnp.nan, x.k), v=zeroed(x.v))
        forward_pass = _Pass(x, Settings(scale, softcap, dropout_rate), blocks, batch)
        out, top, total = forward_pass.run(passes.attention, (), [out], statistics=2)
        statistics = jnp.stack([top, total], axis=-3).swapaxes(-1, -2)
    return [out, statistics, log_sum_exp(statistics)] if with_lse else [out, statistics]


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
    terms = jnp.moveaxis(backward_terms(out, statistics, dout, dlse), -3, -1)
    of_queries = _Pass(x, settings, blocks, batch)
    of_keys = _Pass(x, settings, blocks, batch, of_keys=True)
    (dq,) = of_queries.run(passes.attention_dq, of_queries.backward_operands(dout, terms), [x.q])
    dk, dv = of_keys.run(passes.attention_dkv, of_keys.backward_operands(dout, terms), [x.k, x.v])
    dbias = _BiasPass(x, settings, blocks, batch).gradient(dout, terms) if bias_gradient else None
    return Operands(q=dq, k=dk, v=dv, bias=dbias)
