"""The definition of attention, which JAX can differentiate to any order: one block of queries at a time.

Values and first gradients come from `xla_passes`, which does less work.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from sneppx_kernels.attention import xla_steps as steps
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.attention.xla_steps import Options
from sneppx_kernels.runtime.operands import Static

HEIGHT = 128
"""The queries in a block."""


def _in_blocks(array: Array, axis: int) -> Array:
    """Cut an axis into blocks, padding the last, and put the block number first."""
    count = -(-array.shape[axis] // HEIGHT)
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, count * HEIGHT - array.shape[axis]
    shape = *array.shape[:axis], count, HEIGHT, *array.shape[axis + 1 :]
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)


def _attend(x: Operands, broken_queries: Array | None, broken_keys: Array | None, options: Options) -> list[Array]:
    softmax = steps.update_softmax(steps.start_softmax(x), x, steps.visible(x), broken_keys, options)
    return steps.results(softmax, x.q.dtype, broken_queries, options)


def _attend_by_blocks(
    x: Operands, broken_queries: Array | None, broken_keys: Array | None, options: Options
) -> list[Array]:
    queries = len(x.q)
    keys = len(x.k)
    low, high = options.known_band or (-queries, keys)
    width = min(max(high - low, 0) + HEIGHT, keys)  # The most keys that a block sees.

    @jax.checkpoint
    def one_block(own_operands: dict[str, Array], broken_in_block: Array | None) -> list[Array]:
        block = x._replace(**own_operands)
        if width == keys:
            return _attend(block, broken_in_block, broken_keys, options)
        start = jnp.clip(block.band[0], 0, keys - width)
        broken_in_band = None if broken_keys is None else lax.dynamic_slice_in_dim(broken_keys, start, width)
        return _attend(steps.some_keys(block, start, width), broken_in_block, broken_in_band, options)

    blocks = steps.along(x, steps.QUERY_AXES, queries, _in_blocks)
    blocks["band"] = x.band[None] + jnp.arange(0, queries, HEIGHT, jnp.int32)[:, None]
    broken_by_block = None if broken_queries is None else _in_blocks(broken_queries, 0)
    out, statistics, *lse = lax.map(lambda block: one_block(*block), (blocks, broken_by_block))

    def joined(result: Array, axis: int = 0) -> Array:
        whole_blocks = lax.collapse(jnp.moveaxis(result, 0, axis), axis, axis + 2)
        return lax.slice_in_dim(whole_blocks, 0, queries, axis=axis)

    return [joined(out), joined(statistics, axis=1), *map(joined, lse)]


def forward(x: Operands, **params: Static) -> list[Array]:
    options = Options(**params)
    clean, broken_queries, broken_keys = steps.without_garbage(x, options)
    attend = _attend if len(x.q) <= HEIGHT or len(x.q) * len(x.k) <= steps.MOST_SCORES else _attend_by_blocks
    return attend(clean, broken_queries, broken_keys, options)
