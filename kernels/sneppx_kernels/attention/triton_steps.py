"""The steps that the Triton attention kernels share. `C` is always a `Call`.

The online softmax of a block of queries is the tuple `(running_max, running_sum, accumulator)`: for each query, the
largest score so far, the sum of its weights, and the sum of its weighted values.
Where a step takes the positions of queries and of keys, one is a row and the other a column.
"""

from dataclasses import dataclass
from math import e, inf, log2
from typing import NamedTuple

import triton
import triton.language as tl
from jax import Array

from sneppx_kernels.attention import blocks, dropout
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime.gpu import power_of_two

LOWEST = tl.constexpr(blocks.LOWEST)
LOG2_E = tl.constexpr(log2(e))
INFINITY = tl.constexpr(inf)
FIRST_FACTOR = tl.constexpr(dropout.FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(dropout.SECOND_FACTOR)
SHIFT = tl.constexpr(dropout.SHIFT)


class Settings(NamedTuple):
    """The parameters of a call that change its arithmetic."""

    scale: float
    softcap: float | None = None
    dropout_rate: float = 0.0

    def unit(self, x: Operands) -> float:
        """What a score of 1 stands for in the kernels and in their statistics.

        Scores are multiplied only by the sign of the scale. Its magnitude is applied after the running maximum has been
        subtracted, so that the largest weight is exactly 1. Were it applied before, the GPU would fuse the
        multiplication into the subtraction, and the largest score would differ from the maximum by a rounding error.
        A softcap or a bias needs the true scores, and comes between those two operations.
        """
        if self.softcap is not None or x.bias is not None:
            return 1.0
        return abs(self.scale) or 1.0


def _strides(pairs: Array | None) -> tuple[int, int]:
    """Those of the heads and the queries of a mask or a bias, which are 0 where it is broadcast."""
    heads, queries, keys = (1, 1, 1) if pairs is None else pairs.shape[-3:]
    return queries * keys * (heads > 1), keys * (queries > 1)


@dataclass(frozen=True)
class Call:
    """What a kernel is compiled for."""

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
    score_factor: float  # The scale, in the unit of `Settings.unit`.
    exp2_scale: float  # A weight is 2 ** (exp2_scale * (score - running maximum)).
    softcap: float  # Or 0 for none.
    precision: str
    segmented: bool
    masked: bool
    mask_head_stride: int
    mask_query_stride: int
    biased: bool
    bias_head_stride: int
    bias_query_stride: int
    has_keep: bool
    keep_head_stride: int
    keep_query_stride: int
    has_seeds: bool
    dropout_threshold: int
    height: int  # Of the block that a task keeps.
    width: int  # Of the blocks that it visits.

    @property
    def edges_only(self) -> bool:
        """Whether every block needs masking, since a mask, a bias or segments may hide a key anywhere."""
        return self.masked or self.biased or self.segmented

    @property
    def drops(self) -> bool:
        return self.has_keep or self.has_seeds

    @property
    def first_loop(self) -> int:
        """Where a kernel's loop over `EDGE` starts: 0 visits the inner blocks, and 1 the edge blocks."""
        return int(self.edges_only)

    @classmethod
    def of(cls, x: Operands, settings: Settings, height: int, width: int, tensor_cores: bool) -> "Call":
        queries, heads, dim = x.q.shape[-3:]
        keys, kv_heads, value_dim = x.v.shape[-3:]
        mask_head_stride, mask_query_stride = _strides(x.mask)
        bias_head_stride, bias_query_stride = _strides(x.bias)
        keep_head_stride, keep_query_stride = _strides(x.keep)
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
            scale=settings.scale,
            score_factor=settings.scale / settings.unit(x),
            exp2_scale=settings.unit(x) * log2(e),
            softcap=settings.softcap or 0.0,
            # Triton's default rounds float32 factors to 11 bits. Three such products keep nearly all 24.
            precision="tf32x3" if tensor_cores and x.q.dtype.itemsize == 4 else "ieee",
            segmented=x.k_segments is not None,
            masked=x.mask is not None,
            mask_head_stride=mask_head_stride,
            mask_query_stride=mask_query_stride,
            biased=x.bias is not None,
            bias_head_stride=bias_head_stride,
            bias_query_stride=bias_query_stride,
            has_keep=x.keep is not None,
            keep_head_stride=keep_head_stride,
            keep_query_stride=keep_query_stride,
            has_seeds=x.q_seeds is not None,
            dropout_threshold=dropout.threshold(settings.dropout_rate),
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
def load_options(
    band: tl.tensor, mask: tl.tensor, q_segments: tl.tensor, k_segments: tl.tensor, bias: tl.tensor, keep: tl.tensor,
    q_seeds: tl.tensor, k_seeds: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """What `apply_masking` needs, and what `kept_weights` needs.

    The band is the range of `key_pos - query_pos` that causality and the sliding window allow.
    """
    masking = tl.load(band), tl.load(band + 1), mask, q_segments, k_segments, bias
    dropping = keep, q_seeds, k_seeds
    return masking, dropping


@triton.jit
def _load_pairs(
    x: tl.tensor, head: tl.tensor, query_pos: tl.tensor, key_pos: tl.tensor, HEAD_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of a mask or a bias."""
    offsets = head.to(tl.int64) * HEAD_STRIDE + query_pos.to(tl.int64) * QUERY_STRIDE + key_pos
    return tl.load(x + offsets, (query_pos < C.queries) & (key_pos < C.keys), other=0.0)


@triton.jit
def apply_masking(
    scores: tl.tensor, masking: tl.tuple, head: tl.tensor, query_pos: tl.tensor, key_pos: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Add the bias, and put -inf where a query does not see a key."""
    band_low, band_high, mask, q_segments, k_segments, bias = masking
    in_band = (key_pos >= band_low + query_pos) & (key_pos <= band_high + query_pos)
    seen = in_band & (query_pos < C.queries) & (key_pos < C.keys)
    if C.segmented:
        query_segment = tl.load(q_segments + query_pos, query_pos < C.queries, other=0)
        key_segment = tl.load(k_segments + key_pos, key_pos < C.keys, other=0)
        seen &= query_segment == key_segment
    if C.masked:
        seen &= _load_pairs(mask, head, query_pos, key_pos, C.mask_head_stride, C.mask_query_stride, C) != 0
    if C.biased:
        offsets = _load_pairs(bias, head, query_pos, key_pos, C.bias_head_stride, C.bias_query_stride, C).to(tl.float32)
        seen &= offsets != -INFINITY
        scores += offsets
    return hide(scores, seen)


@triton.jit
def kept_weights(
    dropping: tl.tuple, head: tl.tensor, query_pos: tl.tensor, key_pos: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The given mask, or else `dropout.kept`."""
    keep, q_seeds, k_seeds = dropping
    if C.has_keep:
        kept = _load_pairs(keep, head, query_pos, key_pos, C.keep_head_stride, C.keep_query_stride, C) != 0
    else:
        q_seed = tl.load(q_seeds + head * C.queries + query_pos, query_pos < C.queries, other=0)
        k_seed = tl.load(k_seeds + key_pos, key_pos < C.keys, other=0)
        bits = (q_seed ^ k_seed) * FIRST_FACTOR
        bits ^= (bits.to(tl.uint32) >> SHIFT).to(tl.int32)
        kept = bits * SECOND_FACTOR >= C.dropout_threshold
    return kept


@triton.jit
def after_dropout(weights: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """`kept` is None without dropout."""
    if kept is not None:
        weights = tl.where(kept, weights, 0.0)
    return weights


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
def _tanh(x: tl.tensor) -> tl.tensor:
    """Triton's language has none. Near zero the exact formula would cancel, so the Taylor series stands in."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def scores_of(a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The scores between the rows of two blocks, before the bias and the masks."""
    scores = product(a, tl.trans(b), None, C) * C.score_factor
    if C.softcap > 0:
        scores = C.softcap * _tanh(scores / C.softcap)
    return scores


@triton.jit
def softcap_backward(dscores: tl.tensor, capped: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The gradient in the scores before the softcap. A hidden score may be NaN."""
    if C.softcap > 0:
        tanh = capped / C.softcap
        dscores = tl.where(dscores == 0, 0.0, dscores * (1 - tanh * tanh))
    return dscores


@triton.jit
def hide(scores: tl.tensor, seen: tl.tensor) -> tl.tensor:
    return tl.where(seen, scores, float("-inf"))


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
def update_softmax(
    softmax: tl.tuple, scores: tl.tensor, values: tl.tensor, kept: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Add a block of keys to the online softmax."""
    running_max, running_sum, accumulator = softmax
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    weights = tl.exp2((scores - new_max[:, None]) * C.exp2_scale)
    # The sums so far are relative to the old maximum.
    rescale = tl.exp2((running_max - new_max) * C.exp2_scale)
    running_sum = rescale * running_sum + tl.sum(weights, 1)
    accumulator = product(after_dropout(weights, kept), values, rescale[:, None] * accumulator, C)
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
    scores: tl.tensor, dweights: tl.tensor, kept: tl.tensor, max_score: tl.tensor, log2_sum: tl.tensor,
    delta: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The recomputed weights after dropout, and the scores' gradient. The terms are `blocks.backward_terms`.

    Both are 0 for a hidden key and for an idle query, whatever they hold. A query is idle if it sees no key or its
    cotangents are zero, and an infinite `log2_sum` marks it.
    """
    idle = log2_sum == INFINITY
    weights = tl.exp2((scores - max_score) * C.exp2_scale - log2_sum)
    weights = tl.where(idle, 0.0, weights)
    dscores = tl.where(weights == 0, 0.0, weights * (after_dropout(dweights, kept) - delta))
    return after_dropout(weights, kept), dscores
