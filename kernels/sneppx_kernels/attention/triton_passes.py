"""FlashAttention-2 (Dao 2023) in Triton.

A task keeps one block and visits the blocks of the other side: first those that need no masking, then the
edges. The gradient in the queries has a pass of its own, so that no sum is shared between tasks.
"""

import triton
import triton.language as tl

from sneppx_kernels.attention.triton_steps import (
    INFINITY,
    LOG2_E,
    attend,
    confine_values,
    load_keys,
    load_rows,
    load_span,
    not_finite,
    product,
    scores_of,
    start_softmax,
    store_rows,
    store_softmax,
    visible,
    visit,
    visits,
    weigh,
    zeroed,
)
from sneppx_kernels.runtime.gpu import locate


@triton.jit
def _query_block(task: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A head's blocks run side by side to share its keys in cache, the last first because it sees the most."""
    blocks = (C.queries + C.height - 1) // C.height
    block = blocks - 1 - task % blocks
    return task // blocks, block, block * C.height + tl.arange(0, C.height)


@triton.jit
def _score_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, options: tl.tuple, head: tl.tensor, t: tl.tensor, s: tl.tensor,
    EDGE: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    keys, values = load_keys(k, v, s * C.kv_heads + head // C.group, s < C.keys if EDGE else None, C)
    return keys, values, scores_of(q, keys, visible(options, head, t[:, None], s[None, :], C) if EDGE else None, C)


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    spans: tl.tensor, out: tl.tensor, statistics: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    task, pointers = locate((q, k, v, band, mask, q_ids, k_ids, spans, out, statistics), PLACES)
    q, k, v, band, mask, q_ids, k_ids, spans, out, statistics = pointers
    head, block, t = _query_block(task, C)
    options = tl.load(band), tl.load(band + 1), mask, q_ids, k_ids
    span = load_span(spans, block, C)
    rows = t * C.heads + head
    present = t < C.queries
    queries = load_rows(q, rows, present, C.dim, C.padded_dim)

    softmax = start_softmax(C)
    for EDGE in tl.static_range(tl.constexpr(C.first_part), 2):
        for i in range(visits(span, EDGE)):
            _, values, scores = _score_keys(queries, k, v, options, head, t, visit(span, i, EDGE, C), EDGE, C)
            if EDGE:
                scores, values = confine_values(scores, values)
            softmax = attend(softmax, scores, values, C)

    store_softmax(out, statistics, rows, present, softmax, C)


@triton.jit
def _load_queries(sources: tl.tuple, head: tl.tensor, t: tl.tensor, present: tl.tensor, C: tl.constexpr) -> tl.tuple:
    q, dout, terms = sources
    rows = t * C.heads + head
    terms = terms + head * C.queries + t
    plane = C.heads * C.queries
    return (
        load_rows(q, rows, present, C.dim, C.padded_dim),
        load_rows(dout, rows, present, C.value_dim, C.padded_value_dim),
        tl.load(terms, t < C.queries, other=0.0),
        tl.load(terms + plane, t < C.queries, other=0.0) * LOG2_E,
        tl.load(terms + plane + plane, t < C.queries, other=0.0),
    )


@triton.jit
def attention_dq(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    spans: tl.tensor, dout: tl.tensor, terms: tl.tensor, dq: tl.tensor,
    PLACES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    task, pointers = locate((q, k, v, band, mask, q_ids, k_ids, spans, dout, terms, dq), PLACES)
    q, k, v, band, mask, q_ids, k_ids, spans, dout, terms, dq = pointers
    head, block, t = _query_block(task, C)
    options = tl.load(band), tl.load(band + 1), mask, q_ids, k_ids
    span = load_span(spans, block, C)
    queries, douts, top, log_sum, mean = _load_queries((q, dout, terms), head, t, t < C.queries, C)

    dqueries = tl.full([C.height, C.padded_dim], 0.0, tl.float32)
    for EDGE in tl.static_range(tl.constexpr(C.first_part), 2):
        for i in range(visits(span, EDGE)):
            keys, values, scores = _score_keys(queries, k, v, options, head, t, visit(span, i, EDGE, C), EDGE, C)
            dweights = product(douts, tl.trans(values), None, C)
            _, dscores = weigh(scores, dweights, top[:, None], log_sum[:, None], mean[:, None], C)
            dqueries = product(dscores, zeroed(keys, not_finite(keys)), dqueries, C)

    store_rows(dq, t * C.heads + head, t < C.queries, C.dim, dqueries * C.scale)


@triton.jit
def attention_dkv(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, band: tl.tensor, mask: tl.tensor, q_ids: tl.tensor, k_ids: tl.tensor,
    spans: tl.tensor, dout: tl.tensor, terms: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    PLACES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Keys are the rows here, so that the weights need no transposing."""
    task, pointers = locate((q, k, v, band, mask, q_ids, k_ids, spans, dout, terms, dk, dv), PLACES)
    q, k, v, band, mask, q_ids, k_ids, spans, dout, terms, dk, dv = pointers
    blocks = (C.keys + C.height - 1) // C.height
    kv_head = task // blocks
    block = task % blocks
    s = block * C.height + tl.arange(0, C.height)
    options = tl.load(band), tl.load(band + 1), mask, q_ids, k_ids
    span = load_span(spans, block, C)
    rows = s * C.kv_heads + kv_head
    present = s < C.keys
    keys, values = load_keys(k, v, rows, present, C)

    sources = q, dout, terms
    dkeys = tl.zeros(keys.shape, tl.float32)
    dvalues = tl.zeros(values.shape, tl.float32)
    for EDGE in tl.static_range(tl.constexpr(C.first_part), 2):
        for i in range(visits(span, EDGE) * C.group):
            head = kv_head * C.group + i % C.group
            t = visit(span, i // C.group, EDGE, C)
            queries, douts, top, log_sum, mean = _load_queries(sources, head, t, t < C.queries if EDGE else None, C)
            scores = scores_of(keys, queries, visible(options, head, t[None, :], s[:, None], C) if EDGE else None, C)
            dweights = product(values, tl.trans(douts), None, C)
            weights, dscores = weigh(scores, dweights, top[None, :], log_sum[None, :], mean[None, :], C)
            idle = (log_sum == INFINITY)[:, None]
            dvalues = product(weights, zeroed(douts, idle), dvalues, C)
            dkeys = product(dscores, zeroed(queries, idle), dkeys, C)

    store_rows(dk, rows, present, C.dim, dkeys * C.scale)
    store_rows(dv, rows, present, C.value_dim, dvalues)
