"""The steps of attention in plain JAX, which the definition and its faster passes share.

Each works on a *tile*: some queries and some keys, as `Operands` of their own. Scores have the axes
[kv_heads, group, queries, keys], where a group is the query heads that share a key head.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sneppx_kernels.attention import dropout
from sneppx_kernels.attention.nonfinite import broken, spoil, zeroed
from sneppx_kernels.attention.operands import Operands

MOST_SCORES = 1024**2
"""A call with no more scores than this in a head is one tile."""

FEW_QUERIES = 8
"""Up to this many, a pass over the keys costs as much as the attention itself."""

QUERY_AXES = {"q": 0, "mask": 1, "q_segments": 0, "bias": 1, "keep": 1, "q_seeds": 1}
KEY_AXES = {"k": 0, "v": 0, "mask": 2, "k_segments": 0, "bias": 2, "keep": 2, "k_seeds": 0}

Scores = Float[Array, "kv_heads group queries keys"]
Visible = Bool[Array, "#kv_heads #group queries keys"]


class Options(NamedTuple):
    """The kernel's parameters, which `rules` explains."""

    scale: float
    padded: bool
    known_band: tuple[int, int] | None
    pattern: object
    softcap: float | None
    dropout_rate: float
    with_lse: bool
    bias_gradient: bool


class Softmax(NamedTuple):
    """For each query, over the keys so far. The axes are [kv_heads, group, queries, 1 or value_dim]."""

    top: Array  # The largest score.
    total: Array  # The sum of the weights.
    values: Array  # The weighted values.


def along(x: Operands, axes: Mapping[str, int], length: int, function: Callable[..., Array]) -> dict[str, Array]:
    """`function(array, axis=axis)` of each operand that is present, and not broadcast along its axis."""
    results = {}
    for name, axis in axes.items():
        array = getattr(x, name)
        if array is not None and array.shape[axis] == length:
            results[name] = function(array, axis=axis)
    return results


def some_queries(x: Operands, start: Array | int, count: int) -> Operands:
    cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=count)
    return x._replace(band=x.band + start, **along(x, QUERY_AXES, len(x.q), cut))


def some_keys(x: Operands, start: Array | int, count: int) -> Operands:
    cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=count)
    return x._replace(band=x.band - start, **along(x, KEY_AXES, len(x.k), cut))


def grouped(array: Array, kv_heads: int) -> Array:
    """Split the first axis, which has all heads or one, into key heads and their groups."""
    groups = min(len(array), kv_heads)
    return array.reshape(groups, len(array) // groups, *array.shape[1:])


def by_head(array: Float[Array, "queries heads n"], kv_heads: int) -> Float[Array, "kv_heads group queries n"]:
    return grouped(array.swapaxes(0, 1), kv_heads)


def by_query(array: Float[Array, "kv_heads group queries n"]) -> Float[Array, "queries heads n"]:
    return lax.collapse(array, 0, 2).swapaxes(0, 1)


def wide_dtype(x: Array) -> jnp.dtype:
    return jnp.promote_types(x.dtype, jnp.float32)


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum with sums in at least float32, and with `a` rounded to the dtype of `b`."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=wide_dtype(b))


def visible(x: Operands) -> Visible:
    keys, kv_heads, _ = x.k.shape
    ahead = jnp.arange(keys)[None] - jnp.arange(len(x.q))[:, None]
    seen = (x.band[0] <= ahead) & (ahead <= x.band[1])
    if x.k_segments is not None:
        seen &= x.q_segments[:, None] == x.k_segments[None]
    seen = seen[None, None]
    if x.mask is not None:
        seen &= grouped(x.mask, kv_heads)
    if x.bias is not None:
        seen &= grouped(x.bias, kv_heads) != -jnp.inf
    return seen


def _without_unseen(x: Operands) -> Operands:
    """Zero the keys and values that no query sees. Only the band and a key mask hide any."""
    queries = len(x.q)
    keys, kv_heads, _ = x.k.shape
    key_pos = jnp.arange(keys)
    seen = ((x.band[0] <= key_pos) & (key_pos - queries < x.band[1]))[:, None, None]
    if x.mask is not None:
        by_key_head = grouped(x.mask, kv_heads).any((1, 2))
        seen &= by_key_head.T[..., None]
    k = _zero_if_differentiated(x.k, seen) if queries <= FEW_QUERIES else jnp.where(seen, x.k, 0)
    return x._replace(k=k, v=jnp.where(seen, x.v, 0))


@jax.custom_jvp
def _zero_if_differentiated(k: Array, seen: Array) -> Array:
    """A hidden key's score is replaced whatever it is, so only the derivatives need the key to be zero."""
    return k


@_zero_if_differentiated.defjvp
def _zero_unseen(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    k, seen = primals
    dk, _ = tangents
    return jnp.where(seen, k, 0), jnp.where(seen, dk, 0)


def without_garbage(x: Operands, options: Options) -> tuple[Operands, Array | None, Array | None]:
    """Zero what padding may hold. Also mark the broken queries, and the broken keys if a query may see one."""
    if not options.padded:
        return x, None, None
    broken_queries = broken(x.q)
    x = x._replace(q=zeroed(x.q))
    if x.k_segments is None and x.bias is None and (x.mask is None or x.mask.shape[1] == 1):
        return _without_unseen(x), broken_queries, None
    # Padded queries may see padded keys, so those are found by what they hold.
    is_broken = broken(x.k) | broken(x.v)
    k = jnp.where(is_broken[..., None], 0, x.k)
    v = jnp.where(is_broken[..., None], 0, x.v)
    return x._replace(k=k, v=v), broken_queries, is_broken


def capped_scores(x: Operands, options: Options) -> Scores:
    scores = options.scale * product("hgtd,shd->hgts", by_head(x.q, x.k.shape[1]), x.k)
    return scores if options.softcap is None else options.softcap * jnp.tanh(scores / options.softcap)


def with_bias(scores: Scores, x: Operands, broken_keys: Array | None = None) -> Scores:
    """A broken key scores the largest float, so a query's largest score tells whether it has seen one."""
    bias = None if x.bias is None else grouped(x.bias, len(scores)).astype(scores.dtype)
    if broken_keys is not None:
        largest = jnp.asarray(jnp.finfo(scores.dtype).max)
        bias = jnp.where(broken_keys.T[:, None, None], largest, 0 if bias is None else bias)
    return scores if bias is None else scores + bias


def after_dropout(weights: Scores, x: Operands, options: Options) -> Scores:
    kv_heads = len(weights)
    if x.keep is not None:
        weights = jnp.where(grouped(x.keep, kv_heads), weights, 0)
    if x.q_seeds is not None:
        q_seeds = grouped(x.q_seeds, kv_heads)[..., None]
        weights = jnp.where(dropout.kept(q_seeds, x.k_seeds[None, None, None], options.dropout_rate), weights, 0)
    return weights


def start_softmax(x: Operands) -> Softmax:
    """The online softmax before any key."""
    queries, heads, _ = x.q.shape
    _, kv_heads, value_dim = x.v.shape
    shape = kv_heads, heads // kv_heads, queries
    zeros = jnp.zeros_like(x.q, wide_dtype(x.q), shape=(*shape, 1))
    return Softmax(zeros + jnp.finfo(zeros.dtype).min, zeros, jnp.broadcast_to(zeros, (*shape, value_dim)))


def update_softmax(
    softmax: Softmax, x: Operands, seen: Visible, broken_keys: Array | None, options: Options
) -> Softmax:
    """Add a tile's keys to the online softmax of its queries."""
    scores = jnp.where(seen, with_bias(capped_scores(x, options), x, broken_keys), -jnp.inf)
    top = lax.stop_gradient(jnp.maximum(softmax.top, scores.max(-1, keepdims=True, initial=-jnp.inf)))
    weights = jnp.exp(scores - top)
    rescale = jnp.exp(softmax.top - top)  # The sums so far are relative to the old maximum.
    return Softmax(
        top=top,
        total=rescale * softmax.total + weights.sum(-1, keepdims=True),
        values=rescale * softmax.values + product("hgts,shd->hgtd", after_dropout(weights, x, options), x.v),
    )


def results(softmax: Softmax, dtype: jnp.dtype, broken_queries: Array | None, options: Options) -> list[Array]:
    """The kernel's results, from the softmax over all keys."""
    top, total, values = map(by_query, softmax)
    sees_none = total == 0
    divisor = jnp.where(sees_none, 1, total)
    out = values / divisor
    lse = top + jnp.log(divisor)
    if broken_queries is not None:
        spoiled = (top[..., 0] == jnp.finfo(top.dtype).max) | broken_queries
        out = jnp.where(sees_none, 0, spoil(out, spoiled))
        lse = spoil(lse, spoiled)
    always = [out.astype(dtype), jnp.stack([top[..., 0], total[..., 0]])]
    return [*always, jnp.where(sees_none, -jnp.inf, lse)[..., 0]] if options.with_lse else always
