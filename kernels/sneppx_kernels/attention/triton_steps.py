"""The steps that the Triton attention kernels share. `C` is always a `Call`.

The online softmax of a block of queries is the tuple `(running_max, running_sum, accumulator)`: for each query, the
largest score so far, the sum of its weights, and the sum of its weighted values.
"""

from dataclasses import dataclass
from math import e, inf, log2

import triton
import triton.language as tl

from sneppx_kernels.attention import blocks
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.gpu import power_of_two

LOWEST = tl.constexpr(blocks.LOWEST)
LOG2_E = tl.constexpr(log2(e))
INFINITY = tl.constexpr(inf)


@dataclass(frozen=True)
class Call:
    """What a kernel is compiled for.

    Scores are multiplied only by the sign of the scale. Its magnitude is applied after the running maximum has been
    subtracted, so that the largest weight is exactly 1. Were it applied before, the GPU would fuse the multiplication
    into the subtraction, and the largest score would differ from the maximum by a rounding error.
    """

    queries: int
    keys: int
    heads: int
    kv_heads: int
    group: int  # Query heads that share a key head.
    dim: int
    value_dim: int
    padded_dim: int
    padded_value_dim: int
    scale: float
    sign: float
    exp2_scale: float  # A weight is 2 ** (exp2_scale * (score - running maximum)).
    precision: str
    segmented: bool
    masked: bool
    mask_head_stride: int
    mask_query_stride: int
    height: int  # Of the block that a task keeps.
    width: int  # Of the blocks that it visits.

    @property
    def edges_only(self) -> bool:
        """Whether every block needs masking, since a mask or segments may hide a key anywhere."""
        return self.masked or self.segmented

    @property
    def first_loop(self) -> int:
        """Where a kernel's loop over `EDGE` starts: 0 visits the inner blocks, and 1 the edge blocks."""
        return int(self.edges_only)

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
            exp2_scale=(abs(scale) or 1) * log2(e),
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
    pointers = x + rows[:, None] * DIM + channels
    rounded = block.to(x.dtype.element_ty)
    tl.store(pointers, rounded, present[:, None] & (channels < DIM))


@triton.jit
def load_keys(k: tl.tensor, v: tl.tensor, rows: tl.tensor, present: tl.tensor, C: tl.constexpr) -> tl.tuple:
    keys = load_rows(k, rows, present, C.dim, C.padded_dim)
    values = load_rows(v, rows, present, C.value_dim, C.padded_value_dim)
    return keys, values


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32, with `a` rounded to the dtype of `b`. `total` may be None."""
    return tl.dot(a.to(b.dtype), b, total, input_precision=C.precision)


@triton.jit
def visible(masking: tl.tuple, head: tl.tensor, query_pos: tl.tensor, key_pos: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether each query sees each key. One of the two arrays of positions is a row, and the other a column.

    The band is the range of `key_pos - query_pos` that causality and the sliding window allow.
    """
    band_low, band_high, mask, q_segments, k_segments = masking
    in_band = (key_pos >= band_low + query_pos) & (key_pos <= band_high + query_pos)
    seen = in_band & (query_pos < C.queries) & (key_pos < C.keys)
    if C.segmented:
        query_segment = tl.load(q_segments + query_pos, query_pos < C.queries, other=0)
        key_segment = tl.load(k_segments + key_pos, key_pos < C.keys, other=0)
        seen &= query_segment == key_segment
    if C.masked:
        offsets = head * C.mask_head_stride + query_pos.to(tl.int64) * C.mask_query_stride + key_pos
        allowed = tl.load(mask + offsets, (query_pos < C.queries) & (key_pos < C.keys), other=0)
        seen &= allowed != 0
    return seen


@triton.jit
def load_span(spans: tl.tensor, block: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The blocks to visit, as `start, inner_start, inner_stop, stop`.

    All of an inner block is visible. The edge blocks, before and after the inner ones, need masking.
    """
    start = tl.load(spans + 4 * block)
    stop = tl.load(spans + 4 * block + 3)
    if C.edges_only:
        inner_start = start
        inner_stop = start
    else:
        inner_start = tl.load(spans + 4 * block + 1)
        inner_stop = tl.load(spans + 4 * block + 2)
    return start, inner_start, inner_stop, stop


@triton.jit
def count_blocks(span: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    """The number of a span's edge blocks, or else of its inner blocks."""
    start, inner_start, inner_stop, stop = span
    return (stop - start) - (inner_stop - inner_start) if EDGE else inner_stop - inner_start


@triton.jit
def block_positions(span: tl.tuple, i: tl.tensor, EDGE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The token positions in a span's i-th edge block, or else in its i-th inner block."""
    start, inner_start, inner_stop, _ = span
    if EDGE:
        block = start + i
        block += tl.where(block < inner_start, 0, inner_stop - inner_start)  # Skip over the inner blocks.
    else:
        block = inner_start + i
    return block * C.width + tl.arange(0, C.width)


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
def confine_values(scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Keep a NaN or an infinity in a value from reaching the queries that do not see its key.

    A weight of 0 would not cancel it. So it is set to 0, and the key's visible scores are made infinite, which
    gives NaN to just the queries that see the key.
    """
    broken = not_finite(values)
    key_is_broken = tl.max(broken.to(tl.int32), 1) > 0
    sees_broken_key = key_is_broken[None, :] & (scores > -INFINITY)
    scores = tl.where(sees_broken_key, INFINITY, scores)
    return scores, zeroed(values, broken)


@triton.jit
def start_softmax(C: tl.constexpr) -> tl.tuple:
    """The online softmax before any key."""
    running_max = tl.full([C.height], LOWEST, tl.float32)
    running_sum = tl.full([C.height], 0.0, tl.float32)
    accumulator = tl.full([C.height, C.padded_value_dim], 0.0, tl.float32)
    return running_max, running_sum, accumulator


@triton.jit
def update_softmax(softmax: tl.tuple, scores: tl.tensor, values: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Add a block of keys to the online softmax."""
    running_max, running_sum, accumulator = softmax
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    weights = tl.exp2((scores - new_max[:, None]) * C.exp2_scale)
    # The sums so far are relative to the old maximum.
    rescale = tl.exp2((running_max - new_max) * C.exp2_scale)
    running_sum = rescale * running_sum + tl.sum(weights, 1)
    accumulator = product(weights, values, rescale[:, None] * accumulator, C)
    return new_max, running_sum, accumulator


@triton.jit
def store_softmax(
    out: tl.tensor, statistics: tl.tensor, rows: tl.tensor, present: tl.tensor, softmax: tl.tuple, C: tl.constexpr
) -> None:
    """Store the normalised output, and as `statistics` a plane of maxima and then a plane of sums."""
    running_max, running_sum, accumulator = softmax
    reciprocal = 1 / tl.where(running_sum == 0, 1.0, running_sum)  # A query that sees no key gets zeros.
    store_rows(out, rows, present, C.value_dim, accumulator * reciprocal[:, None])
    tl.store(statistics + rows, running_max, present)
    sums = statistics + C.queries * C.heads
    tl.store(sums + rows, running_sum, present)


@triton.jit
def softmax_backward(
    scores: tl.tensor, dweights: tl.tensor, max_score: tl.tensor, log2_sum: tl.tensor, delta: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The recomputed weights and the scores' gradient. `delta` is each query's `sum(out * dout)`.

    Both are 0 for a hidden key and for an idle query, whatever they hold. A query is idle if it sees no key or its
    `dout` is zero, and an infinite `log2_sum` marks it.
    """
    idle = log2_sum == INFINITY
    weights = tl.exp2((scores - max_score) * C.exp2_scale - log2_sum)
    weights = tl.where(idle, 0.0, weights)
    dscores = tl.where(weights == 0, 0.0, weights * (dweights - delta))
    return weights, dscores
