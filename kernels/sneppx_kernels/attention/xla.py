"""The definition of attention: an online softmax over blocks, which skips those that no query sees."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

BLOCK = 512
"""Queries and keys in a block, once their product passes (2 * BLOCK) ** 2. Below that there is one block."""

Softmax = tuple[Array, Array, Array]  # For each query: the largest score, the sum, and the weighted values.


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
) -> tuple[Float[Array, "queries heads value_dim"], Float[Array, "2 queries heads"]]:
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

    def attend(state: Softmax, q: Array, k: Array, v: Array, seen: Array) -> Softmax:
        top, total, values = state
        scores = jnp.where(seen, scale * jnp.einsum("hgtd,shd->hgts", q, k, preferred_element_type=wide), -jnp.inf)
        new_top = lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True, initial=-jnp.inf)))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        mixed = jnp.einsum("hgts,shd->hgtd", weights, v.astype(wide))
        return new_top, fade * total + weights.sum(-1, keepdims=True), fade * values + mixed

    def query_block(q: Array, t: Array) -> Softmax:
        zeros = jnp.zeros_like(q, wide, shape=(*q.shape[:-1], 1))
        state = zeros + jnp.finfo(wide).min, zeros, jnp.broadcast_to(zeros, (*q.shape[:-1], value_dim))
        if whole:
            return attend(state, q, k, v, visible(t, jnp.arange(keys)))

        @jax.checkpoint
        def key_block(state: Softmax, block: tuple[Array, Array, Array]) -> tuple[Softmax, None]:
            seen = visible(t, block[2])
            return lax.cond(seen.any(), attend, lambda state, *_: state, state, q, *block[:2], seen), None

        positions = jnp.arange(keys + -keys % width).reshape(-1, width)
        return lax.scan(key_block, state, (_blocks(k, width), _blocks(v, width), positions))[0]

    def by_query(x: Array) -> Array:
        if not whole:
            x = jnp.moveaxis(x, 0, 2).reshape(kv_heads, heads // kv_heads, -1, x.shape[-1])[:, :, :queries]
        return x.reshape(heads, queries, x.shape[-1]).swapaxes(0, 1)

    grouped = q.swapaxes(0, 1).reshape(kv_heads, heads // kv_heads, queries, dim)
    if whole:
        state = query_block(grouped, jnp.arange(queries))
    else:
        blocks = _blocks(grouped, height, axis=2), jnp.arange(queries + -queries % height).reshape(-1, height)
        state = lax.map(jax.checkpoint(lambda block: query_block(*block)), blocks)
    top, total, values = map(by_query, state)
    out = values / jnp.where(total == 0, 1, total)
    return out.astype(q.dtype), jnp.stack([top[..., 0], total[..., 0]])
