"""The definition of attention: an online softmax over blocks, which skips those that no query sees."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from sneppx_kernels.attention.nonfinite import broken, spoil, zeroed
from sneppx_kernels.runtime.batch import over_batch

BLOCK = 512
"""Queries and keys in a block, once their product passes (2 * BLOCK) ** 2. Below that there is one block."""

FEW_QUERIES = 8
"""Up to this many, a look for NaN in the keys and values would cost more than the attention itself."""


class Softmax(NamedTuple):
    """For each query, over the keys so far."""

    top: Array  # The largest score.
    total: Array  # The sum of the weights.
    values: Array  # The weighted values.
    spoiled: Array  # Whether it has seen a broken key or value.


class Keys(NamedTuple):
    k: Float[Array, "keys kv_heads dim"]
    v: Float[Array, "keys kv_heads value_dim"]
    broken: Bool[Array, "keys kv_heads"]


def _blocks(x: Array, size: int, axis: int = 0) -> Array:
    """Cut an axis into blocks, padding the last, and put the block number first."""
    count = -(-x.shape[axis] // size)
    x = jnp.pad(x, [(0, count * size - n if i == axis else 0) for i, n in enumerate(x.shape)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)


def forward(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads value_dim"],
    band: Int[Array, " 2"],
    mask: Bool[Array, "_ _ _"],
    q_segments: Int[Array, " _"],
    k_segments: Int[Array, " _"],
    *,
    scale: float,
    pattern: object = None,
    guarded: bool = True,
) -> tuple[Float[Array, "queries heads value_dim"], Float[Array, "2 queries heads"]]:
    """Unless it is `guarded`, a hidden value that is not finite may spoil the result."""
    (queries, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    wide = jnp.promote_types(q.dtype, jnp.float32)
    whole = queries * keys <= (2 * BLOCK) ** 2
    height, width = (queries, keys) if whole else (min(queries, BLOCK), min(keys, BLOCK))

    def visible(t: Array, s: Array) -> Bool[Array, "#kv_heads #group height width"]:
        ahead = s[None] - t[:, None]
        seen = (band[0] <= ahead) & (ahead <= band[1]) & (s < keys)[None]
        if k_segments.size:
            seen &= q_segments.at[t].get(mode="clip")[:, None] == k_segments.at[s].get(mode="clip")[None]
        if not mask.size:
            return seen[None, None]
        shown = mask if whole else mask.at[:, t[:, None], s[None]].get(mode="clip")
        return seen[None, None] & shown.reshape(min(len(mask), kv_heads), -1, *shown.shape[1:])

    def attend(state: Softmax, q: Array, block: Keys, seen: Array) -> Softmax:
        products = jnp.einsum("hgtd,shd->hgts", q, block.k, preferred_element_type=wide)
        scores = jnp.where(seen, scale * products, -jnp.inf)
        top = lax.stop_gradient(jnp.maximum(state.top, scores.max(-1, keepdims=True, initial=-jnp.inf)))
        weights = jnp.exp(scores - top)
        fade = jnp.exp(state.top - top)
        return Softmax(
            top=top,
            total=fade * state.total + weights.sum(-1, keepdims=True),
            values=fade * state.values + jnp.einsum("hgts,shd->hgtd", weights, block.v.astype(wide)),
            spoiled=state.spoiled | (seen & block.broken.T[:, None, None]).any(-1, keepdims=True),
        )

    all_keys = (
        Keys(zeroed(k), zeroed(v), broken(k) | broken(v)) if guarded else Keys(k, v, jnp.zeros(k.shape[:2], bool))
    )

    def query_block(q: Array, t: Array) -> Softmax:
        zeros = jnp.zeros_like(q, wide, shape=(*q.shape[:-1], 1))
        state = Softmax(
            top=zeros + jnp.finfo(wide).min,
            total=zeros,
            values=jnp.broadcast_to(zeros, (*q.shape[:-1], value_dim)),
            spoiled=zeros.astype(bool),
        )
        if whole:
            return attend(state, q, all_keys, visible(t, jnp.arange(keys)))

        @jax.checkpoint
        def key_block(state: Softmax, placed: tuple[Keys, Array]) -> tuple[Softmax, None]:
            block, s = placed
            seen = visible(t, s)
            return lax.cond(seen.any(), attend, lambda state, *_: state, state, q, block, seen), None

        blocks = Keys(*(_blocks(x, width) for x in all_keys))
        positions = jnp.arange(keys + -keys % width).reshape(-1, width)
        return lax.scan(key_block, state, (blocks, positions))[0]

    def by_query(x: Array) -> Array:
        if not whole:
            x = jnp.moveaxis(x, 0, 2).reshape(kv_heads, heads // kv_heads, -1, x.shape[-1])[:, :, :queries]
        return x.reshape(heads, queries, x.shape[-1]).swapaxes(0, 1)

    grouped = zeroed(q).swapaxes(0, 1).reshape(kv_heads, heads // kv_heads, queries, dim)
    if whole:
        state = query_block(grouped, jnp.arange(queries))
    else:
        blocks = _blocks(grouped, height, axis=2), jnp.arange(queries + -queries % height).reshape(-1, height)
        state = lax.map(jax.checkpoint(lambda block: query_block(*block)), blocks)
    top, total, values, spoiled = map(by_query, state)
    sees_none = total == 0
    out = spoil(values / jnp.where(sees_none, 1, total), spoiled[..., 0] | broken(q))
    return jnp.where(sees_none, 0, out).astype(q.dtype), jnp.stack([top[..., 0], total[..., 0]])


def decode(*operands: Array, scale: float, pattern: object, batch: tuple[int, ...]) -> Sequence[Array] | None:
    """`forward` for a few queries, which pays for the guard only if the result without it is not finite."""
    if operands[0].shape[-3] > FEW_QUERIES:
        return None

    def run(guarded: bool) -> Sequence[Array]:
        return over_batch(functools.partial(forward, scale=scale, guarded=guarded), batch, *operands)

    out, statistics = run(guarded=False)
    return lax.cond(jnp.isfinite(out).all(), lambda: (out, statistics), lambda: run(guarded=True))
