"""A few queries against many keys, which are split so that the whole card reads them.

The method is Flash-Decoding (Dao et al. 2023). The query heads that share a key head are the rows of one block,
so the keys are read once.
"""

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float

from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.attention.triton_steps import (
    Call,
    Settings,
    apply_masking,
    confine_values,
    hide,
    kept_weights,
    load_keys,
    load_options,
    load_rows,
    scores_of,
    start_softmax,
    store_softmax,
    update_softmax,
)
from sneppx_kernels.runtime import gpu
from sneppx_kernels.runtime.gpu import locate


class Plan(NamedTuple):
    block_bytes: int  # In a block of keys.
    stages: int  # Of the pipeline that loads them.
    tasks: int  # Enough to fill the card.


PLANS = {75: Plan(4 << 10, 1, 320), 80: Plan(16 << 10, 2, 864), 90: Plan(16 << 10, 3, 1056)}
"""By family of cards."""

ROWS = 16
"""The rows in a block of queries. Each is one head of one token."""

MIN_BLOCKS = 4
"""The fewest blocks of keys that are worth a split of their own."""


@triton.jit
def start_split(q: tl.tensor, task: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr) -> tl.tuple:
    """A task's key head and split, then for each of its rows the position, the head and the query."""
    # Key heads lie side by side in memory, so neighbouring tasks take them.
    kv_head = task % C.kv_heads
    split = task // C.kv_heads % SPLITS
    block = task // (C.kv_heads * SPLITS)
    row = block * C.height + tl.arange(0, C.height)
    query_pos = row // C.group
    head = kv_head * C.group + row % C.group
    queries = load_rows(q, query_pos * C.heads + head, query_pos < C.queries, C.dim, C.padded_dim)
    return kv_head, split, query_pos, head, queries


@triton.jit
def split_range(begin: tl.tensor, end: tl.tensor, split: tl.tensor, C: tl.constexpr, SPLITS: tl.constexpr) -> tl.tuple:
    """Where one split's share of the keys from `begin` to `end` begins and ends. A share is whole blocks."""
    keys = tl.maximum(end - begin, 0)
    share = tl.cdiv(keys, SPLITS * C.width) * C.width
    split_begin = begin + split * share
    split_end = tl.minimum(begin + (split + 1) * share, end)
    return split_begin, split_end


@triton.jit
def store_split(
    out: tl.tensor, statistics: tl.tensor, split: tl.tensor, query_pos: tl.tensor, head: tl.tensor,
    softmax: tl.tuple, C: tl.constexpr,
) -> None:  # fmt: skip
    """Store one split's softmax, after those of the splits before it."""
    rows_before = split * C.queries * C.heads
    split_out = out + rows_before * C.value_dim
    split_statistics = statistics + 2 * rows_before
    rows = query_pos * C.heads + head
    store_softmax(split_out, split_statistics, rows, query_pos < C.queries, softmax, C)


@triton.jit
def attention_decode(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    bias: tl.tensor, keep: tl.tensor, q_seeds: tl.tensor, k_seeds: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    PLACES: tl.constexpr, C: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    pointers = q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, out, statistics
    task, pointers = locate(pointers, PLACES)
    q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, out, statistics = pointers
    masking, dropping = load_options(band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds)
    kv_head, split, query_pos, head, queries = start_split(q, task, C, SPLITS)
    # The keys that any query can see.
    band_begin = tl.maximum(tl.load(band), 0)
    band_end = tl.minimum(tl.load(band + 1) + C.queries, C.keys)
    begin, end = split_range(band_begin, band_end, split, C, SPLITS)

    softmax = start_softmax(C)
    for start in range(begin, end, C.width):
        key_pos = start + tl.arange(0, C.width)
        key_rows = key_pos * C.kv_heads + kv_head
        in_split = key_pos < end
        keys, values = load_keys(k, v, key_rows, in_split, C)
        capped = scores_of(queries, keys, C)
        scores = apply_masking(capped, masking, head[:, None], query_pos[:, None], key_pos[None, :], C)
        scores, values = confine_values(hide(scores, in_split[None, :]), values)
        kept = kept_weights(dropping, head[:, None], query_pos[:, None], key_pos[None, :], C) if C.drops else None
        softmax = update_softmax(softmax, scores, values, kept, C)

    store_split(out, statistics, split, query_pos, head, softmax, C)


def split_keys(
    kernel: triton.JITFunction,
    x: Operands,
    operands: Sequence[Array | None],
    settings: Settings,
    batch: tuple[int, ...],
    **constants: int,
) -> tuple[Float[Array, "*batch queries heads value_dim"], Float[Array, "*batch 2 queries heads"]]:
    """Run a kernel on `operands` for each split of the keys of `x`, and merge the splits' softmaxes."""
    queries, heads, dim = x.q.shape[-3:]
    keys, kv_heads, value_dim = x.v.shape[-3:]
    plan = PLANS[gpu.family()]
    key_bytes = gpu.power_of_two(max(dim, value_dim)) * max(x.q.dtype.itemsize, x.k.dtype.itemsize)
    width = gpu.power_of_two(plan.block_bytes // key_bytes, 16, 64)
    query_blocks = kv_heads * ceil(queries * heads / kv_heads / ROWS)
    splits_to_fill_card = plan.tasks // (prod(batch) * query_blocks)
    most_splits = keys // (MIN_BLOCKS * width)
    splits = max(1, min(splits_to_fill_card, most_splits))
    split_outs, statistics = gpu.launch(
        kernel,
        batch=batch,
        tasks=query_blocks * splits,
        operands=operands,
        results=[
            ShapeDtypeStruct((splits, queries, heads, value_dim), jnp.float32),
            ShapeDtypeStruct((splits, 2, queries, heads), jnp.float32),
        ],
        stages=plan.stages,
        C=Call.of(x, settings, ROWS, width, tensor_cores=gpu.family() >= 80),
        SPLITS=splits,
        **constants,
    )

    # Each split's output counts by its sum of weights, rescaled to the largest score of all splits.
    split_maxima, split_sums = jnp.unstack(statistics, axis=-3)
    max_score = split_maxima.max(-3)
    rescale = jnp.exp(settings.unit(x) * (split_maxima - max_score[..., None, :, :]))
    weights = split_sums * rescale
    total = weights.sum(-3)
    accumulator = (weights[..., None] * split_outs).sum(-4)
    out = accumulator / jnp.where(total == 0, 1, total)[..., None]
    return out.astype(x.q.dtype), jnp.stack([max_score, total], axis=-3)
