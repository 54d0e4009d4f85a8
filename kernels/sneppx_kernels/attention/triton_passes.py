"""FlashAttention-2 (Dao 2023) in Triton.

A task keeps one block of queries and visits the blocks of keys, or the reverse. Its loop is compiled twice: for the
inner blocks, which need no masking, and then with `EDGE` set for the rest. The gradient in the queries has a pass of
its own, as has that in the bias, so that no sum is shared between tasks.
"""

import triton
import triton.language as tl

from sneppx_kernels.attention.triton_steps import (
    INFINITY,
    LOG2_E,
    apply_masking,
    block_positions,
    confine_values,
    count_blocks,
    kept_weights,
    load_keys,
    load_options,
    load_rows,
    load_span,
    not_finite,
    product,
    scores_of,
    softcap_backward,
    softmax_backward,
    start_softmax,
    store_rows,
    store_softmax,
    update_softmax,
    zeroed,
)
from sneppx_kernels.runtime.gpu import locate


@triton.jit
def _query_block(task: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A task's head, its block of queries, and their positions.

    Neighbouring tasks take blocks of one head, so they share its keys in cache. The last block goes first,
    because under a causal mask it has the most work.
    """
    blocks = (C.queries + C.height - 1) // C.height
    block = blocks - 1 - task % blocks
    head = task // blocks
    query_pos = block * C.height + tl.arange(0, C.height)
    return head, block, query_pos


@triton.jit
def _score_keys(
    queries: tl.tensor, k: tl.tensor, v: tl.tensor, masking: tl.tuple, head: tl.tensor, query_pos: tl.tensor,
    key_pos: tl.tensor, EDGE: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load a block of keys and values. Then come the queries' scores, before and after the bias and the masks."""
    key_rows = key_pos * C.kv_heads + head // C.group
    present = key_pos < C.keys if EDGE else None
    keys, values = load_keys(k, v, key_rows, present, C)
    capped = scores_of(queries, keys, C)
    scores = apply_masking(capped, masking, head, query_pos[:, None], key_pos[None, :], C) if EDGE else capped
    return keys, values, capped, scores


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    bias: tl.tensor, keep: tl.tensor, q_seeds: tl.tensor, k_seeds: tl.tensor, spans: tl.tensor, out: tl.tensor,
    statistics: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass for one block of queries."""
    pointers = q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, spans, out, statistics
    task, pointers = locate(pointers, PLACES)
    q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, spans, out, statistics = pointers
    masking, dropping = load_options(band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds)
    head, block, query_pos = _query_block(task, C)
    span = load_span(spans, block, C)
    rows = query_pos * C.heads + head
    present = query_pos < C.queries
    queries = load_rows(q, rows, present, C.dim, C.padded_dim)

    softmax = start_softmax(C)
    for EDGE in tl.static_range(tl.constexpr(C.first_loop), 2):
        for i in range(count_blocks(span, EDGE)):
            key_pos = block_positions(span, i, EDGE, C)
            _keys, values, _capped, scores = _score_keys(queries, k, v, masking, head, query_pos, key_pos, EDGE, C)
            if EDGE:
                scores, values = confine_values(scores, values)
            kept = kept_weights(dropping, head, query_pos[:, None], key_pos[None, :], C) if C.drops else None
            softmax = update_softmax(softmax, scores, values, kept, C)

    store_softmax(out, statistics, rows, present, softmax, C)


@triton.jit
def _load_queries(
    q: tl.tensor, dout: tl.tensor, terms: tl.tensor, head: tl.tensor, query_pos: tl.tensor, present: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block of queries, the gradients of their outputs, and their three `blocks.backward_terms`."""
    rows = query_pos * C.heads + head
    first_term = terms + head * C.queries + query_pos
    term_stride = C.heads * C.queries
    queries = load_rows(q, rows, present, C.dim, C.padded_dim)
    douts = load_rows(dout, rows, present, C.value_dim, C.padded_value_dim)
    in_bounds = query_pos < C.queries
    max_score = tl.load(first_term, in_bounds, other=0.0)
    log2_sum = tl.load(first_term + term_stride, in_bounds, other=0.0) * LOG2_E
    delta = tl.load(first_term + term_stride + term_stride, in_bounds, other=0.0)
    return queries, douts, max_score, log2_sum, delta


@triton.jit
def _score_gradients(
    loaded: tl.tuple, k: tl.tensor, v: tl.tensor, masking: tl.tuple, dropping: tl.tuple, head: tl.tensor,
    query_pos: tl.tensor, key_pos: tl.tensor, EDGE: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For what `_load_queries` gave: a block of keys, the scores before the bias, and the gradient in those."""
    queries, douts, max_score, log2_sum, delta = loaded
    keys, values, capped, scores = _score_keys(queries, k, v, masking, head, query_pos, key_pos, EDGE, C)
    kept = kept_weights(dropping, head, query_pos[:, None], key_pos[None, :], C) if C.drops else None
    dweights = product(douts, tl.trans(values), None, C)
    _, dscores = softmax_backward(scores, dweights, kept, max_score[:, None], log2_sum[:, None], delta[:, None], C)
    return keys, capped, dscores


@triton.jit
def attention_dq(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    bias: tl.tensor, keep: tl.tensor, q_seeds: tl.tensor, k_seeds: tl.tensor, spans: tl.tensor, dout: tl.tensor,
    terms: tl.tensor, dq: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient in one block of queries."""
    pointers = q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, spans, dout, terms, dq
    task, pointers = locate(pointers, PLACES)
    q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, spans, dout, terms, dq = pointers
    masking, dropping = load_options(band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds)
    head, block, query_pos = _query_block(task, C)
    span = load_span(spans, block, C)
    present = query_pos < C.queries
    loaded = _load_queries(q, dout, terms, head, query_pos, present, C)

    dqueries = tl.full([C.height, C.padded_dim], 0.0, tl.float32)
    for EDGE in tl.static_range(tl.constexpr(C.first_loop), 2):
        for i in range(count_blocks(span, EDGE)):
            key_pos = block_positions(span, i, EDGE, C)
            keys, capped, dscores = _score_gradients(loaded, k, v, masking, dropping, head, query_pos, key_pos, EDGE, C)
            finite_keys = zeroed(keys, not_finite(keys))  # A hidden key may hold NaN, and 0 * NaN is NaN.
            dqueries = product(softcap_backward(dscores, capped, C), finite_keys, dqueries, C)

    rows = query_pos * C.heads + head
    store_rows(dq, rows, present, C.dim, dqueries * C.scale)


@triton.jit
def attention_dkv(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    bias: tl.tensor, keep: tl.tensor, q_seeds: tl.tensor, k_seeds: tl.tensor, spans: tl.tensor, dout: tl.tensor,
    terms: tl.tensor, dk: tl.tensor, dv: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients in one block of keys and values. Keys are the rows here, so the weights need no transposing."""
    pointers = q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, spans, dout, terms, dk, dv
    task, pointers = locate(pointers, PLACES)
    q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, spans, dout, terms, dk, dv = pointers
    masking, dropping = load_options(band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds)
    blocks = (C.keys + C.height - 1) // C.height
    kv_head = task // blocks
    block = task % blocks
    key_pos = block * C.height + tl.arange(0, C.height)
    span = load_span(spans, block, C)
    rows = key_pos * C.kv_heads + kv_head
    present = key_pos < C.keys
    keys, values = load_keys(k, v, rows, present, C)

    dkeys = tl.zeros(keys.shape, tl.float32)
    dvalues = tl.zeros(values.shape, tl.float32)
    for EDGE in tl.static_range(tl.constexpr(C.first_loop), 2):
        # Each block of queries is visited once for every query head that shares this key head.
        for i in range(count_blocks(span, EDGE) * C.group):
            head = kv_head * C.group + i % C.group
            query_pos = block_positions(span, i // C.group, EDGE, C)
            in_bounds = query_pos < C.queries if EDGE else None
            queries, douts, max_score, log2_sum, delta = _load_queries(q, dout, terms, head, query_pos, in_bounds, C)
            capped = scores_of(keys, queries, C)
            scores = apply_masking(capped, masking, head, query_pos[None, :], key_pos[:, None], C) if EDGE else capped
            kept = kept_weights(dropping, head, query_pos[None, :], key_pos[:, None], C) if C.drops else None
            dweights = product(values, tl.trans(douts), None, C)
            weights, dscores = softmax_backward(
                scores, dweights, kept, max_score[None, :], log2_sum[None, :], delta[None, :], C
            )
            idle = (log2_sum == INFINITY)[:, None]  # Such a query may be padding that holds NaN.
            dvalues = product(weights, zeroed(douts, idle), dvalues, C)
            dkeys = product(softcap_backward(dscores, capped, C), zeroed(queries, idle), dkeys, C)

    store_rows(dk, rows, present, C.dim, dkeys * C.scale)
    store_rows(dv, rows, present, C.value_dim, dvalues)


@triton.jit
def attention_dbias(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    bias: tl.tensor, keep: tl.tensor, q_seeds: tl.tensor, k_seeds: tl.tensor, dout: tl.tensor, terms: tl.tensor,
    dbias: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient in one block of the bias, summed over the heads and the queries that share it."""
    pointers = q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, dout, terms, dbias
    task, pointers = locate(pointers, PLACES)
    q, k, v, band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds, dout, terms, dbias = pointers
    masking, dropping = load_options(band, mask, q_ids, k_ids, bias, keep, q_seeds, k_seeds)
    key_blocks: tl.constexpr = (C.keys + C.width - 1) // C.width
    query_blocks: tl.constexpr = (C.queries + C.height - 1) // C.height
    summed_heads: tl.constexpr = C.heads if C.bias_head_stride == 0 else 1
    summed_blocks: tl.constexpr = query_blocks if C.bias_query_stride == 0 else 1
    bias_blocks: tl.constexpr = query_blocks // summed_blocks
    key_pos = task % key_blocks * C.width + tl.arange(0, C.width)
    first_block = task // key_blocks % bias_blocks
    first_head = task // key_blocks // bias_blocks

    total = tl.full([C.height, C.width], 0.0, tl.float32)
    for i in range(summed_heads * summed_blocks):
        head = first_head + i // summed_blocks
        query_pos = (first_block + i % summed_blocks) * C.height + tl.arange(0, C.height)
        loaded = _load_queries(q, dout, terms, head, query_pos, query_pos < C.queries, C)
        _keys, _capped, dscores = _score_gradients(loaded, k, v, masking, dropping, head, query_pos, key_pos, True, C)
        total += dscores

    columns = dbias + first_head.to(tl.int64) * C.bias_head_stride + key_pos
    if C.bias_query_stride == 0:
        tl.store(columns, tl.sum(total, 0), key_pos < C.keys)
    else:
        rows = (first_block * C.height + tl.arange(0, C.height))[:, None]
        present = (rows < C.queries) & (key_pos[None, :] < C.keys)
        tl.store(columns[None, :] + rows.to(tl.int64) * C.bias_query_stride, total, present)
