"""Attention, over floats and over an INT8 cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sneppx_jax as sx
from tests.kernels.cases.case import HUGE, Case, random_mask


def visible_keys(batch, heads, queries, keys, causal=False, window=None, q_offset=None, mask=None, segment_ids=None):
    offset = np.reshape(keys - queries if q_offset is None else q_offset, (-1, 1, 1, 1)).astype(np.int64)
    distance = offset + np.arange(queries)[:, None] - np.arange(keys)
    seen = np.ones((batch, heads, queries, keys), bool)
    if causal:
        seen &= distance >= 0
    if window:
        seen &= abs(distance) < window
    if mask is not None:
        seen &= mask
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        seen &= of_queries[:, None, :, None] == of_keys[:, None, None, :]
    return seen


def dense_attention(q, k, v, *, scale=None, **options):
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    seen = visible_keys(batch, heads, queries, keys, **options)
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * (max(dim, 1) ** -0.5 if scale is None else scale)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.where(seen, scores, -1e30)) * seen, v)


def attention(name, queries, keys, heads=2, kv_heads=2, dim=16, value_dim=None, batch=2, **options):
    value_dim = dim if value_dim is None else value_dim
    shapes = (batch, queries, heads, dim), (batch, keys, kv_heads, dim), (batch, keys, kv_heads, value_dim)
    functions = (functools.partial(f, **options) for f in (sx.ops.attention, dense_attention))
    return Case(f"attention-{name}", *functions, shapes)


def cached(name, new, capacity, length, heads=4, kv_heads=2, dim=40, window=None):
    """Attention over an INT8 cache, whose scales are NaN for the tokens that no query sees."""
    rng, shape = np.random.default_rng(7), (2, 2, capacity, kv_heads)
    integers = rng.integers(-127, 128, (*shape, dim), np.int8)
    scales = rng.uniform(0.005, 0.02, (*shape, -(-dim // 32))).astype(np.float32)
    old = (integers * np.float64(scales).repeat(32, -1)[..., :dim])[:, :, :length]
    scales[:, :, length:] = np.nan
    scales[:, :, : max(0, length + 1 - window) if window else 0] = np.nan

    def reference(q, k, v):
        k, v = (jnp.concatenate([before, x], axis=1) for before, x in zip(old, (k, v), strict=True))
        return dense_attention(q, k, v, causal=True, window=window)

    def function(q, k, v, backend=None):
        options = {"cache_len": np.int32(length), "window": window, "backend": backend}
        return sx.quant.attention_int8_hybrid(q, k, v, *integers, *scales, **options)

    shapes = (2, new, heads, dim), (2, new, kv_heads, dim), (2, new, kv_heads, dim)
    return Case(f"cached-{name}", function, reference, shapes)


def random_segments(batch, length, count):
    return np.sort(np.random.default_rng(2).integers(count, size=(batch, length), dtype=np.int32))


_EVERY_OPTION = {
    "causal": True,
    "window": 90,
    "mask": random_mask(2, 4, 150, 150),
    "segment_ids": random_segments(2, 150, 3),
}
_SMALL_SEGMENTS = np.zeros((2, 5), np.int32), np.eye(2, 6, 3, np.int32)

SMALL = [
    attention(
        "small",
        5,
        6,
        heads=2,
        kv_heads=1,
        dim=3,
        causal=True,
        mask=random_mask(2, 1, 5, 6),
        segment_ids=_SMALL_SEGMENTS,
    ),
    cached("small", 2, 5, 3, heads=2, kv_heads=1, dim=3),
]

TYPICAL = [
    attention("every-option", 150, 150, heads=4, dim=40, value_dim=24, **_EVERY_OPTION),
    attention("decode", 1, 200, heads=6, kv_heads=3, dim=72, causal=True, mask=random_mask(2, 1, 1, 200)),
    cached("ragged", 2, 200, 177, window=150),
]

EDGES = [
    attention("one-token", 1, 1, causal=True),
    attention("full", 65, 129, dim=1, value_dim=17, scale=0.7),
    attention("one-key-head", 700, 700, heads=3, kv_heads=1, dim=8, batch=1, causal=True),
    attention("wide-heads", 20, 20, dim=200, value_dim=136, causal=True),
    attention("more-queries", 140, 30, causal=True),
    attention("two-sided-window", 200, 180, window=7),
    attention("window-of-one", 70, 70, causal=True, window=1),
    attention("offsets", 10, 300, causal=True, window=64, q_offset=np.array([-4, 295], np.int32)),
    attention("extreme-offsets", 9, 9, causal=True, q_offset=np.array([-HUGE - 1, HUGE], np.int32)),
    attention("extreme-window", 9, 9, window=2**30, q_offset=np.array([2**30 + 3, -HUGE], np.int32)),
    attention("unsigned-offset", 9, 20, causal=True, window=5, q_offset=np.uint8(2)),
    attention("key-mask", 70, 300, mask=np.arange(300) < 100),
    attention("query-mask", 70, 30, mask=random_mask(2, 1, 70, 1)),
    attention("head-mask", 9, 9, heads=4, mask=random_mask(4, 1, 9)),
    attention("sparse-mask", 80, 80, mask=random_mask(80, 80, share=0.01)),
    attention(
        "unsorted-segments", 70, 90, segment_ids=(random_segments(2, 70, 5)[:, ::-1] - 2, random_segments(2, 90, 9) % 3)
    ),
    attention(
        "decode-options", 2, 150, heads=4, window=70, segment_ids=(random_segments(2, 2, 2), random_segments(2, 150, 2))
    ),
    attention("blockwise", 1100, 1300, 2, 1, 4, batch=1, causal=True, window=600, mask=random_mask(1100, 1300)),
    attention("blockwise-segments", 1200, 1200, 1, 1, 4, segment_ids=random_segments(2, 1200, 4)),
    attention("blockwise-offsets", 601, 1803, 1, 1, 4, causal=True, window=700, q_offset=np.int32([-300, 1100])),
    attention("no-queries", 0, 5),
    attention("no-keys", 5, 0, causal=True),
    attention("no-keys-masked", 5, 0, mask=random_mask(5, 0)),
    attention(
        "no-queries-masked",
        0,
        5,
        mask=random_mask(0, 5),
        segment_ids=(random_segments(2, 0, 2), random_segments(2, 5, 2)),
    ),
    attention("no-batch", 5, 5, batch=0),
    attention("no-channels", 5, 5, dim=0, value_dim=3),
    attention("no-values", 5, 5, value_dim=0),
    cached("empty", 1, 9, 0),
    cached("full", 1, 70, 70, dim=64),
    cached("many-tokens", 19, 40, 33, window=9),
]
