"""The definition of attention: an online softmax over blocks, which skips those that no query sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from sneppx_kernels.attention import dropout
from sneppx_kernels.attention.nonfinite import broken, spoil, zeroed
from sneppx_kernels.attention.operands import Operands

BLOCK = 512
"""Queries and keys in a block, once their product passes (2 * BLOCK) ** 2. Below that there is one block."""

FEW_QUERIES = 8
"""Up to this many, a pass over the keys costs as much as the attention itself."""


class Softmax(NamedTuple):
    """For each query, over the keys so far."""

    top: Array  # The largest score.
    total: Array  # The sum of the weights.
    values: Array  # The weighted values.


class Keys(NamedTuple):
    k: Float[Array, "keys kv_heads dim"]
    v: Float[Array, "keys kv_heads value_dim"]
    offsets: Float[Array, "keys kv_heads"] | None  # Added to the scores.


def _blocks(x: Array, size: int, axis: int = 0) -> Array:
    """Cut an axis into blocks, padding the last, and put the block number first."""
    count = -(-x.shape[axis] // size)
    x = jnp.pad(x, [(0, count * size - n if i == axis else 0) for i, n in enumerate(x.shape)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)


def _visible(x: Operands, t: Array, s: Array, whole: bool) -> Bool[Array, "#kv_heads #group height width"]:
    """Whether queries `t` see keys `s`. With `whole`, these are all of both."""
    keys, kv_heads, _ = x.k.shape
    ahead = s[None] - t[:, None]
    seen = (x.band[0] <= ahead) & (ahead <= x.band[1]) & (s < keys)[None]
    if x.k_segments is not None:
        seen &= x.q_segments.at[t].get(mode="clip")[:, None] == x.k_segments.at[s].get(mode="clip")[None]
    if x.mask is None:
        return seen[None, None]
    return seen[None, None] & _pairs(x.mask, t, s, kv_heads, whole)


def _pairs(array: Array, t: Array, s: Array, kv_heads: int, whole: bool) -> Array:
    """The part of a mask or a bias for queries `t` and keys `s`, with its heads in groups."""
    part = array if whole else array.at[:, t[:, None], s[None]].get(mode="clip")
    return part.reshape(min(len(array), kv_heads), -1, *part.shape[1:])


def _without_unseen(x: Operands) -> Keys:
    """The keys and values, with zeros for those that no query sees. Only the band and a key mask hide any."""
    queries = len(x.q)
    keys, kv_heads, _ = x.k.shape
    s = jnp.arange(keys)
    seen = ((x.band[0] <= s) & (s - queries < x.band[1]))[:, None, None]
    if x.mask is not None:
        by_key_head = x.mask.reshape(min(len(x.mask), kv_heads), -1, keys).any(1)
        seen &= by_key_head.T[..., None]
    k = _zero_if_differentiated(x.k, seen) if queries <= FEW_QUERIES else jnp.where(seen, x.k, 0)
    return Keys(k, jnp.where(seen, x.v, 0), None)


@jax.custom_jvp
def _zero_if_differentiated(k: Array, seen: Array) -> Array:
    """A hidden key's score is replaced whatever it is, so only the derivatives need the key to be zero."""
    return k


@_zero_if_differentiated.defjvp
def _zero_unseen(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    k, seen = primals
    dk, _ = tangents
    return jnp.where(seen, k, 0), jnp.where(seen, dk, 0)


def _with_broken_marked(x: Operands, mark: Array) -> Keys:
    """The keys and values, with zeros for the broken ones. Those score `mark`, the largest float.

    A query's largest score then tells whether it has seen one.
    """
    is_broken = broken(x.k) | broken(x.v)
    k = jnp.where(is_broken[..., None], 0, x.k)
    v = jnp.where(is_broken[..., None], 0, x.v)
    return Keys(k, v, jnp.where(is_broken, mark, 0))


def forward(
    x: Operands, *, scale: float, padded: bool, softcap: float | None, dropout_rate: float, with_lse: bool, **_: object
) -> list[Array]:
    queries, heads, dim = x.q.shape
    keys, kv_heads, value_dim = x.v.shape
    group = heads // kv_heads
    wide = jnp.promote_types(x.q.dtype, jnp.float32)
    whole = queries * keys <= (2 * BLOCK) ** 2
    height = min(queries, BLOCK)
    width = min(keys, BLOCK)
    mark = jnp.asarray(jnp.finfo(wide).max, wide)
    if not padded:
        all_keys = Keys(x.k, x.v, None)
    elif x.k_segments is None and x.bias is None and (x.mask is None or x.mask.shape[1] == 1):
        all_keys = _without_unseen(x)
    else:  # Padded queries may see padded keys, so those are found by what they hold.
        all_keys = _with_broken_marked(x, mark)

    def attend(state: Softmax, q: Array, block: Keys, seen: Array, t: Array, s: Array) -> Softmax:
        scores = scale * jnp.einsum("hgtd,shd->hgts", q, block.k, preferred_element_type=wide)
        if softcap is not None:
            scores = softcap * jnp.tanh(scores / softcap)
        offsets = None if block.offsets is None else block.offsets.T[:, None, None]
        if x.bias is not None:
            bias = _pairs(x.bias, t, s, kv_heads, whole).astype(wide)
            seen &= bias != -jnp.inf
            offsets = jnp.where(offsets == 0, bias, offsets)
        if offsets is not None:
            scores += offsets
        scores = jnp.where(seen, scores, -jnp.inf)
        top = lax.stop_gradient(jnp.maximum(state.top, scores.max(-1, keepdims=True, initial=-jnp.inf)))
        weights = jnp.exp(scores - top)
        fade = jnp.exp(state.top - top)
        total = fade * state.total + weights.sum(-1, keepdims=True)
        if x.keep is not None:
            weights = jnp.where(_pairs(x.keep, t, s, kv_heads, whole), weights, 0)
        if x.q_seeds is not None:
            q_seeds = x.q_seeds.at[:, t].get(mode="clip").reshape(kv_heads, group, len(t), 1)
            k_seeds = x.k_seeds.at[s].get(mode="clip")[None, None, None]
            weights = jnp.where(dropout.kept(q_seeds, k_seeds, dropout_rate), weights, 0)
        return Softmax(
            top=top,
            total=total,
            values=fade * state.values + jnp.einsum("hgts,shd->hgtd", weights, block.v.astype(wide)),
        )

    def query_block(q: Array, t: Array) -> Softmax:
        zeros = jnp.zeros_like(q, wide, shape=(*q.shape[:-1], 1))
        state = Softmax(
            top=zeros + jnp.finfo(wide).min,
            total=zeros,
            values=jnp.broadcast_to(zeros, (*q.shape[:-1], value_dim)),
        )
        if whole:
            return attend(state, q, all_keys, _visible(x, t, jnp.arange(keys), whole), t, jnp.arange(keys))

        @jax.checkpoint
        def key_block(state: Softmax, placed: tuple[Keys, Array]) -> tuple[Softmax, None]:
            block, s = placed
            seen = _visible(x, t, s, whole)
            return lax.cond(seen.any(), attend, lambda state, *_: state, state, q, block, seen, t, s), None

        blocks = jax.tree.map(lambda array: _blocks(array, width), all_keys)
        return lax.scan(key_block, state, (blocks, _positions(keys, width)))[0]

    def by_query(array: Array) -> Array:
        channels = array.shape[-1]
        if not whole:
            array = jnp.moveaxis(array, 0, 2).reshape(kv_heads, group, -1, channels)[:, :, :queries]
        return array.reshape(heads, queries, channels).swapaxes(0, 1)

    q = zeroed(x.q) if padded else x.q
    grouped = q.swapaxes(0, 1).reshape(kv_heads, group, queries, dim)
    if whole:
        state = query_block(grouped, jnp.arange(queries))
    else:
        blocks = _blocks(grouped, height, axis=2), _positions(queries, height)
        state = lax.map(jax.checkpoint(lambda block: query_block(*block)), blocks)
    top, total, values = map(by_query, state)
    sees_none = total == 0
    out = values / jnp.where(sees_none, 1, total)
    lse = top + jnp.log(jnp.where(sees_none, 1, total))
    if padded:
        spoiled = (top[..., 0] == mark) | broken(x.q)
        out = jnp.where(sees_none, 0, spoil(out, spoiled))
        lse = spoil(lse, spoiled)
    results = [out.astype(x.q.dtype), jnp.stack([top[..., 0], total[..., 0]])]
    return [*results, jnp.where(sees_none, -jnp.inf, lse)[..., 0]] if with_lse else results


def _positions(count: int, size: int) -> Int[Array, "blocks size"]:
    return jnp.arange(count + -count % size).reshape(-1, size)
