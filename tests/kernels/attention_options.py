"""Conformance cases for attention's bias, softcap, sinks, dropout and log-sum-exp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sneppx_jax as sx
from sneppx_kernels.attention import dropout, rules
from tests.kernels.cases.attention import random_segments, visible_keys
from tests.kernels.cases.case import Case, random_mask

SEED = 11


def dropout_mask(batch, heads, queries, keys, rate):
    """The hash of `attention/dropout.py`, in unsigned numbers."""
    q_seeds, k_seeds = (x.view(np.uint32) for x in dropout.seeds(jax.random.key(SEED), batch, queries, heads, keys))
    bits = (q_seeds[..., None] ^ k_seeds[:, None, None]) * np.uint32(0x21F0AAAD)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x735A2D97)
    return bits + np.uint32(2**31) >= np.uint32(rate * 2**32)


def dense(q, k, v, *, bias=None, sinks=None, softcap=None, dropout_rate=0, keep=None, return_lse=False, **options):
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    scale = options.pop("scale", max(dim, 1) ** -0.5)
    seen = visible_keys(batch, heads, queries, keys, **options)
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    scores = scale * jnp.einsum("bthd,bshd->bhts", q, k)
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    if bias is not None:
        scores, seen = scores + bias, seen & (bias != -np.inf)
    sink = jnp.broadcast_to(-1e300 if sinks is None else sinks[:, None, None], (batch, heads, queries, 1))
    scores = jnp.concatenate([jnp.where(seen, scores, -1e300), sink], axis=-1)
    weights = jax.nn.softmax(scores)[..., :keys] * seen
    if dropout_rate:
        keep = dropout_mask(batch, heads, queries, keys, dropout_rate) if keep is None else keep
        weights = weights * keep / (1 - dropout_rate)
    out, lse = jnp.einsum("bhts,bshd->bthd", weights, v), jax.nn.logsumexp(scores, -1).swapaxes(1, 2)
    return (out, jnp.where(lse < -1e299, -np.inf, lse)) if return_lse else out


def ours(q, k, v, **options):
    if "keep" in options:
        return rules.attention(q, k, v, scale=q.shape[-1] ** -0.5, **options)
    return sx.ops.attention(q, k, v, key=jax.random.key(SEED), **options)


def case(name, queries, keys, heads=4, kv_heads=2, dim=12, batch=2, learned=None, hidden=None, **options):
    """`learned` has the shapes of the options that are differentiated. The bias is -inf where `hidden` says."""
    learned = learned or {}

    def call(attend, q, k, v, *arrays, **backend):
        given = options | dict(zip(learned, arrays, strict=True))
        if hidden is not None:
            given["bias"] = jnp.where(hidden, -np.inf, given["bias"])
        if not options.get("return_lse"):
            return attend(q, k, v, **given, **backend)
        out, lse = attend(q, k, v, **given, **backend)
        # In the first token the loss reads only the log-sum-exp.
        out = jnp.where(np.arange(queries)[None, :, None, None] == 0, 0, out)
        return jnp.concatenate([out, jnp.where(lse == -np.inf, -1, lse / 4)[..., None].astype(out.dtype)], axis=-1)

    shapes = (
        (batch, queries, heads, dim),
        (batch, keys, kv_heads, dim),
        (batch, keys, kv_heads, dim or 3),
        *learned.values(),
    )
    functions = functools.partial(call, ours), functools.partial(call, dense)
    return Case(f"attention-{name}", *functions, shapes, (1.0,) * len(shapes))


_EVERY = {"causal": True, "softcap": 1.5, "dropout_rate": 0.25, "return_lse": True}
_NO_ROWS = ~random_mask(2, 1, 70, 90) | (np.arange(70) % 9 == 4)[:, None]
_LOWEST_ROWS = np.where(_NO_ROWS, np.finfo(np.float32).min, np.float32(0))

SMALL = case("small-options", 3, 4, 2, 1, 2, learned={"bias": (2, 3, 4), "sinks": (2,)}, **_EVERY)

TYPICAL = [
    case("all-options", 150, 170, learned={"bias": (4, 150, 170), "sinks": (4,)}, window=90, **_EVERY),
    case("decode-all-options", 1, 200, learned={"bias": (2, 4, 1, 200), "sinks": (4,)}, **_EVERY),
]

EDGES = [
    case("key-bias", 70, 150, learned={"bias": (2, 1, 1, 150)}, hidden=~random_mask(2, 1, 1, 150)),
    case("head-bias", 70, 70, learned={"bias": (4, 1, 70)}, causal=True, scale=-0.3),
    case("hiding-bias", 70, 90, learned={"bias": (2, 1, 70, 90)}, hidden=_NO_ROWS, return_lse=True),
    case("query-bias", 20, 9, learned={"bias": (20, 1), "sinks": (1,)}, hidden=~random_mask(20, 1), return_lse=True),
    case("lowest-bias", 70, 90, bias=_LOWEST_ROWS, scale=0.0),
    case("softcap", 70, 70, softcap=0.7, causal=True, scale=-0.5),
    case("sinks-of-blind-queries", 30, 20, learned={"sinks": (4,)}, causal=True),
    case("lse", 70, 70, return_lse=True, scale=-0.3, segment_ids=random_segments(2, 70, 3)),
    case("dropout", 70, 150, dropout_rate=0.6),
    case("shared-keep", 70, 90, dropout_rate=0.3, keep=random_mask(1, 1, 70, 90), causal=True),
    case("keep", 2, 90, dropout_rate=0.3, keep=random_mask(2, 4, 2, 90)),
    case("blockwise-options", 1100, 1030, 2, 1, 4, 1, {"bias": (1100, 1030)}, window=600, **_EVERY),
    case("no-keys-options", 5, 0, learned={"bias": (5, 0), "sinks": (4,)}, **_EVERY),
    case("no-queries-options", 0, 5, learned={"bias": (1, 5)}, **_EVERY),
    case("no-channels-options", 12, 5, dim=0, learned={"bias": (12, 5)}, **_EVERY),
]

PADDING = np.arange(53, 70)
_IS_REAL = np.arange(70) < 53
GARBAGE_CASES = [
    case("key-bias", 70, 70, batch=1, bias=np.where(_IS_REAL, 0.5, -np.inf), softcap=2.0, dropout_rate=0.2),
    case("sinks", 70, 70, batch=1, mask=_IS_REAL, sinks=np.float32([0, 1, -np.inf, 2]), softcap=2.0),
]
