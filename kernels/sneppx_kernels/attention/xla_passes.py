"""FlashAttention's forward and backward passes in plain JAX: one loop over the tiles that the band touches.

A GPU waits for the host at each branch, and at each step of a loop whose length is not known. So the tiles are listed
beforehand, and the list is a constant unless the band is traced. All sums are updated in place.
"""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sneppx_kernels.attention import xla_steps as steps
from sneppx_kernels.attention.nonfinite import zeroed
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.attention.xla_steps import Options, Softmax, Visible, product
from sneppx_kernels.runtime.operands import Static

SIDE = 512
"""The most queries in a tile, and as many keys. A tile with fewer queries has more keys."""

Sums = TypeVar("Sums")


class _Tile(NamedTuple):
    x: Operands
    seen: Visible
    first_query: Array | int
    first_key: Array | int

    def queries_of(self, array: Array) -> Array:
        """The tile's part of an array whose third axis has all queries."""
        return lax.dynamic_slice_in_dim(array, self.first_query, len(self.x.q), axis=2)

    def keys_of(self, array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, self.first_key, len(self.x.k))


def _side(length: int, most: int) -> int:
    """The side of the fewest equal blocks that cover a length. Tensor cores want a multiple of 8."""
    blocks = ceil(length / most)
    return min(length, 8 * ceil(length / blocks / 8))


def _over_tiles(x: Operands, options: Options, visit: Callable[[Sums, _Tile], Sums], sums: Sums) -> Sums:
    queries = len(x.q)
    keys = len(x.k)
    if queries * keys <= steps.MOST_SCORES:
        return visit(sums, _Tile(x, steps.visible(x), 0, 0))
    height = _side(queries, SIDE)
    width = _side(keys, SIDE**2 // height)
    corners = np.mgrid[0:queries:height, 0:keys:width].reshape(2, -1).T.astype(np.int32)
    ahead = corners[:, 1] - corners[:, 0]
    low, high = options.known_band or x.band
    touched = (low < ahead + width) & (ahead - height < high)
    if options.known_band:
        listed = jnp.asarray(corners[touched])
        count = len(listed)
        if count == 0:
            return sums
    else:
        listed = jnp.asarray(corners)[jnp.argsort(~touched)]
        count = touched.sum()

    def step(number: Array, sums: Sums) -> Sums:
        top, left = listed[number]
        # A tile that would overhang the end is moved back. What it then shares with its neighbours is hidden.
        first_query = jnp.minimum(top, queries - height)
        first_key = jnp.minimum(left, keys - width)
        tile = steps.some_keys(steps.some_queries(x, first_query, height), first_key, width)
        seen = steps.visible(tile)
        if queries % height:
            seen &= (first_query + jnp.arange(height) >= top)[None, None, :, None]
        if keys % width:
            seen &= (first_key + jnp.arange(width) >= left)[None, None, None, :]
        return visit(sums, _Tile(tile, seen, first_query, first_key))

    return lax.fori_loop(0, count, step, sums)


def forward(x: Operands, **params: Static) -> list[Array]:
    options = Options(**params)
    clean, broken_queries, broken_keys = steps.without_garbage(x, options)

    def visit(softmax: Softmax, tile: _Tile) -> Softmax:
        def put_back(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, tile.first_query, axis=2)

        before = jax.tree.map(tile.queries_of, softmax)
        after = steps.update_softmax(before, tile.x, tile.seen, jax.tree.map(tile.keys_of, broken_keys), options)
        return jax.tree.map(put_back, softmax, after)

    softmax = _over_tiles(clean, options, visit, steps.start_softmax(x))
    return steps.results(softmax, x.q.dtype, broken_queries, options)


class _Terms(NamedTuple):
    """What the backward pass needs of each query, with the axes of `Softmax`."""

    dout: Array
    top: Array
    reciprocal: Array  # Of the sum of weights.
    delta: Array  # The weighted mean of the weights' gradients, less the gradient of the log-sum-exp.
    active: Array  # False for an idle query.


def _terms(out: Array, statistics: Array, dout: Array, dlse: Array | None, kv_heads: int) -> _Terms:
    top, total = statistics[..., None]
    delta = (out.astype(top.dtype) * dout.astype(top.dtype)).sum(-1, keepdims=True)
    has_cotangent = (dout != 0).any(-1, keepdims=True)
    if dlse is not None:
        delta -= dlse[..., None]
        has_cotangent |= dlse[..., None] != 0
    active = has_cotangent & (total != 0)
    terms = jnp.where(active, dout, 0), top, 1 / total, delta, active
    return _Terms(*(steps.by_head(term, kv_heads) for term in terms))


def _tile_gradients(tile: _Tile, terms: _Terms, options: Options) -> Operands:
    x = tile.x
    counts = tile.seen & terms.active
    capped = steps.capped_scores(x, options)
    weights = jnp.where(counts, jnp.exp(steps.with_bias(capped, x) - terms.top) * terms.reciprocal, 0)
    dweights = steps.after_dropout(product("hgtd,shd->hgts", terms.dout, x.v), x, options)
    dscores = jnp.where(counts, weights * (dweights - terms.delta), 0)
    dbias = None
    if options.bias_gradient:
        by_head = lax.collapse(dscores, 0, 2)
        dbias = by_head.sum([axis for axis in (0, 1) if x.bias.shape[axis] == 1], keepdims=True)
    if options.softcap is not None:
        dscores = jnp.where(counts, dscores * (1 - (capped / options.softcap) ** 2), 0)
    if options.padded:  # Padding may hold NaN, and 0 * NaN is NaN.
        x = x._replace(q=zeroed(x.q), k=zeroed(x.k))
    return Operands(
        q=options.scale * steps.by_query(product("hgts,shd->hgtd", dscores, x.k)),
        k=options.scale * product("hgts,hgtd->shd", dscores, steps.by_head(x.q, len(dscores))),
        v=product("hgts,hgtd->shd", steps.after_dropout(weights, x, options), terms.dout),
        bias=dbias,
    )


def _add_at(whole: Array, part: Array, *corner: Array | int) -> Array:
    start = [jnp.asarray(index, jnp.int32) for index in corner]
    return lax.dynamic_update_slice(whole, lax.dynamic_slice(whole, start, part.shape) + part, start)


def backward(
    x: Operands, out: Array, statistics: Array, dout: Array, dlse: Array | None, **params: Static
) -> Sequence[Array]:
    options = Options(**params)
    terms = _terms(out, statistics, dout, dlse, x.k.shape[1])

    def visit(sums: Operands, tile: _Tile) -> Operands:
        part = _tile_gradients(tile, jax.tree.map(tile.queries_of, terms), options)
        if part.bias is not None:
            first_row = tile.first_query if x.bias.shape[1] > 1 else 0
            sums = sums._replace(bias=_add_at(sums.bias, part.bias, 0, first_row, tile.first_key))
        return sums._replace(
            q=_add_at(sums.q, part.q, tile.first_query, 0, 0),
            k=_add_at(sums.k, part.k, tile.first_key, 0, 0),
            v=_add_at(sums.v, part.v, tile.first_key, 0, 0),
        )

    variables = Operands(x.q, x.k, x.v, bias=x.bias if options.bias_gradient else None)
    zeros = jax.tree.map(lambda variable: jnp.zeros_like(variable, statistics.dtype), variables)
    sums = _over_tiles(x, options, visit, zeros)
    return jax.tree.leaves(jax.tree.map(lambda total, variable: total.astype(variable.dtype), sums, variables))
