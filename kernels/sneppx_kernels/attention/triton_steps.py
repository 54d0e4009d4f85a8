"""The steps that the Triton attention kernels share. `C` is always a `Call`."""

from dataclasses import dataclass
from math import e, inf, log2

import triton
import triton.language as tl

from sneppx_kernels.attention import blocks
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.gpu import power_of_two

LOWEST, LOG2_E = tl.constexpr(blocks.LOWEST), tl.constexpr(log2(e))
INFINITY = tl.constexpr(inf)


@dataclass(frozen=True)
class Call:
    """What a kernel is compiled for.

    Scores have only the sign of the scale. Its size is applied to their differences, so that the largest weight
    is exactly 1: the GPU would fuse an earlier product into the subtraction, and keep its rounding error.
    """

    queries: int
    keys: int
    heads: int
    kv_heads: int
    group: int
    dim: int
    value_dim: int
    padded_dim: int
    padded_value_dim: int
    scale: float
    sign: float
    rate: float  # A weight is 2 ** (rate * (score - largest score)).
    precision: str
    segmented: bool
    masked: bool
    mask_head_stride: int
    mask_query_stride: int
    height: int  # Of the block that a task keeps.
    width: int  # Of the blocks that it visits.

    @property
    def first_part(self) -> int:
        """Part 0 of a span is its inner blocks and part 1 its edges. With a mask or segments, all are edges."""
        return int(self.masked or self.segmented)

    @classmethod
    def of(cls, x: Operands, scale: float, height: int, width: int, tensor_cores: bool) -> "Call":
        queries, heads, dim = x.q.shape[-3:]
        keys, kv_heads, value_dim = x.v.shape[-3:]
        mask_heads, mask_queries, _ = (1, 1, keys) if x.mask is None else x.mask.shape[-3:]
        return cls(
            queries=queries,
            keys=keys,
            heads=heads,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            dim=dim,
            value_dim=value_dim,
            padded_dim=power_of_two(dim, 16),
            padded_value_dim=power_of_two(value_dim, 16),
            scale=scale,
            sign=float((scale > 0) - (scale < 0)),
            rate=(abs(scale) or 1) * log2(e),
            # Triton's default rounds float32 factors to 11 bits. Three such products keep nearly all 24.
            precision="tf32x3" if tensor_cores and x.q.dtype.itemsize == 4 else "ieee",
            segmented=x.k_segments is not None,
            masked=x.mask is not None,
            mask_head_stride=mask_queries * keys * (mask_heads > 1),
            mask_query_stride=keys * (mask_queries > 1),
            height=height,
            width=width,
        )


@triton.jit
def load_rows(x: tl.tensor, rows: tl.tensor, present: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Rows of `x`, taken as [tokens * heads, DIM], and zeros where they are not `present`. None means all are."""
    channels = tl.arange(0, PADDED)[None, :]
    pointers = x + rows[:, None] * DIM + channels
    if present is None and DIM == PADDED:
        block = tl.load(pointers)
    elif present is None:
        block = tl.load(pointers, channels < DIM, other=0.0)
    else:
        block = tl.load(pointers, present[:, None] & (channels < DIM), other=0.0)
    return block


@triton.jit
def store_rows(x: tl.tensor, rows: tl.tensor, present: tl.tensor, DIM: tl.constexpr, block: tl.tensor) -> None:
    channels = tl.arange(0, block.shape[1])[None, :]
    tl.store(x + rows[:, None] * DIM + channels, block.to(x.dtype.element_ty), present[:, None] & (channels < DIM))


@triton.jit
def load_keys(k: tl.tensor, v: tl.tensor, rows: tl.tensor, present: tl.tensor, C: tl.constexpr) -> tl.tuple:
    keys = load_rows(k, rows, present, C.dim, C.padded_dim)
    return keys, load_rows(v, rows, present, C.value_dim, C.padded_value_dim)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32, with `a` rounded to the dtype of `b`. `total` may be None."""
    return tl.dot(a.to(b.dtype), b, total, input_precision=C.precision)


@triton.jit
def visible(options: tl.tuple, head: tl.tensor, t: tl.tensor, s: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether queries `t` see keys `s`. One is a row and the other a column."""
    first, last, mask, q_segments, k_segments = options
    seen = (s >= first + t) & (s <= last + t) & (t < C.queries) & (s < C.keys)
    if C.segmented:
        seen &= tl.load(q_segments + t, t < C.queries, other=0) == tl.load(k_segments + s, s < C.keys, other=0)
    if C.masked:
        place = head * C.mask_head_stride + t.to(tl.int64) * C.mask_query_stride + s
        seen &= tl.load(mask + place, (t < C.queries) & (s < C.keys), other=0) != 0
    return seen


@triton.jit
def load_span(spans: tl.tensor, block: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The blocks to visit, as `start, inner_start, inner_stop, stop`. All of an inner block is visible."""
    start = tl.load(spans + 4 * block)
    stop = tl.load(spans + 4 * block + 3)
    if C.first_part == 1:
        span = start, start, start, stop
    else:
        span = start, tl.load(spans + 4 * block + 1), tl.load(spans + 4 * block + 2), stop
    return span


@triton.jit
def visits(span: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    """The number of a span's blocks that lie on either edge, or else between them."""
    start, inner_start, inner_stop, stop = span
    return stop - start - (inner_stop - inner_start) if EDGE else inner_stop - inner_start


@triton.jit
def visit(span: tl.tuple, i: tl.tensor, EDGE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The positions in the i-th of those blocks."""
    start, inner_start, inner_stop, _ = span
    block = start + i + tl.where(start + i < inner_start, 0, inner_stop - inner_start) if EDGE else inner_start + i
    return block * C.width + tl.arange(0, C.width)


@triton.jit
def start_softmax(C: tl.constexpr) -> tl.tuple:
    """For each query: the largest score, the sum of the weights, and the weighted values."""
    top = tl.full([C.height], LOWEST, tl.float32)
    total = tl.full([C.height], 0.0, tl.float32)
    return top, total, tl.full([C.height, C.padded_value_dim], 0.0, tl.float32)


@triton.jit
def scores_of(a: tl.tensor, b: tl.tensor, seen: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The scores between the rows of two blocks. `seen` is None where nothing is hidden."""
    scores = product(a, tl.trans(b), None, C) * C.sign
    if seen is not None:
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def zeroed(block: tl.tensor, where: tl.tensor) -> tl.tensor:
    return tl.where(where, 0.0, block.to(tl.float32)).to(block.dtype)


@triton.jit
def not_finite(block: tl.tensor) -> tl.tensor:
    return ~(tl.abs(block.to(tl.float32)) < INFINITY)


@triton.jit
def confine_values(scores: tl.tensor, v: tl.tensor) -> tl.tuple:
    """Move what is not finite from the values, where a weight of 0 would not cancel it, to the visible scores."""
    broken = not_finite(v)
    spoiled = (tl.max(broken.to(tl.int32), 1) > 0)[None, :] & (scores > -INFINITY)
    return tl.where(spoiled, INFINITY, scores), zeroed(v, broken)


@triton.jit
def weigh(
    scores: tl.tensor, dweights: tl.tensor, top: tl.tensor, log_sum: tl.tensor, mean: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The weights and the scores' gradient. Both are 0 for a hidden key and for an idle query, whatever they hold."""
    weights = tl.where(log_sum == INFINITY, 0.0, tl.exp2((scores - top) * C.rate - log_sum))
    return weights, tl.where(weights == 0, 0.0, weights * (dweights - mean))


@triton.jit
def attend(softmax: tl.tuple, scores: tl.tensor, v: tl.tensor, C: tl.constexpr) -> tl.tuple:
    top, total, values = softmax
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2((scores - new_top[:, None]) * C.rate)
    fade = tl.exp2((top - new_top) * C.rate)
    return new_top, fade * total + tl.sum(weights, 1), product(weights, v, fade[:, None] * values, C)


@triton.jit
def store_softmax(
    out: tl.tensor, statistics: tl.tensor, rows: tl.tensor, present: tl.tensor, softmax: tl.tuple, C: tl.constexpr
) -> None:
    top, total, values = softmax
    store_rows(out, rows, present, C.value_dim, values * (1 / tl.where(total == 0, 1.0, total))[:, None])
    tl.store(statistics + rows, top, present)
    tl.store(statistics + C.queries * C.heads + rows, total, present)
