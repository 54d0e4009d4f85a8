"""Take attention's queries a block at a time, so that no mask, bias or dropout is built for all of its scores at once.

Each such array is read as a *formula*, which gives any block of its rows from smaller arrays and from positions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.extend.random import threefry2x32_p

from sneppx_jax.rewrite import folding
from sneppx_jax.rewrite.diagonals import MOST_STEPS
from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.views import Factor, Factors, Values, View, among, leaves, rearrange, size_of
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.kernel import Kernel

MOST_ELEMENTS = 2**24
"""An array over the scores is built whole up to this size, and beyond it in blocks of about this size."""
FEWEST_QUERIES = 128

_ELEMENTWISE = {
    *folding.ELEMENTWISE, "bitcast_convert_type", "exp", "floor", "integer_pow", "log1p", "logistic", "rem",
    "shift_right_logical", "sign", "square", "tanh", "xor",
}  # fmt: skip

QUERY_AXIS, KEY_AXIS = 2, 3


class Block(NamedTuple):
    """`length` queries from `start` on. Its arrays are [#batch, #heads, #queries, #keys]."""

    axes: Sequence[Factors]
    start: Array
    length: int

    def rows_of(self, x: Array) -> Array:
        return x if x.shape[QUERY_AXIS] == 1 else lax.dynamic_slice_in_dim(x, self.start, self.length, QUERY_AXIS)

    def flat_index(self, factors: Factors) -> tuple[Array, Array]:
        """The high and the low 32 bits of each element's place in an array that has these factors."""
        high = low = jnp.zeros((1, 1, 1, 1), jnp.uint32)
        for place, factor in enumerate(factors):
            stride_high, stride_low = map(np.uint32, divmod(size_of(factors[place + 1 :]), 2**32))
            index = self._index(factor)
            low += index * stride_low
            carry = (low < index * stride_low).astype(jnp.uint32)
            high += index * stride_high + lax.mulhi(index, stride_low) + carry
        return high, low

    def _index(self, factor: Factor) -> Array:
        axis, factors = next((axis, leaves(x)) for axis, x in enumerate(self.axes) if factor in leaves(x))
        if axis == QUERY_AXIS:
            positions = self.start.astype(jnp.uint32) + jnp.arange(self.length, dtype=jnp.uint32)
        else:
            positions = jnp.arange(size_of(factors), dtype=jnp.uint32)
        place = factors.index(factor)
        index = positions // size_of(factors[place + 1 :]) % factors[place].size
        return jnp.expand_dims(index, [other for other in range(4) if other != axis])


class Formula(NamedTuple):
    sources: list[Node]
    rows: Callable[[Values, Block], Array]


def formula_of(view: View, axes: Sequence[Factors]) -> Formula:
    """The view's formula, whose sources are the first nodes that are small or do more than elementwise work."""
    steps = iter(range(MOST_STEPS))

    def solve(view: View) -> Formula:
        node = view.node
        is_quadratic = among(view.factors, axes[QUERY_AXIS]) and among(view.factors, axes[KEY_AXIS])
        if is_quadratic and next(steps, None) is not None:
            if node.op == "iota":
                return Formula([], functools.partial(_iota, view))
            draw = node.operands[0] if node.op == "result" else node  # In JAX 0.12 a draw is a list of streams.
            if _is_counted_draw(draw):
                return Formula([*draw.operands], functools.partial(_random_bits, view, draw.operands[0]))
            if node.op in _ELEMENTWISE and _keeps_width(node):
                operands = [solve(x) for x in view.operands]
                sources = [source for x in operands for source in x.sources]
                return Formula(sources, functools.partial(_elementwise, view, operands))
        return Formula([node], lambda values, block: block.rows_of(view.read(values, *axes, broadcast=False)))

    return solve(view)


def _keeps_width(node: Node) -> bool:
    """A bitcast between types of two widths has an axis more on one side."""
    return node.op != "bitcast_convert_type" or node.type.shape == node.operands[0].type.shape


def _iota(view: View, values: Values, block: Block) -> Array:
    _, index = block.flat_index(leaves(view.layout[view.node.params["dimension"]]))
    return index.astype(view.node.type.dtype).astype(view.dtype)


def _elementwise(view: View, operands: Sequence[Formula], values: Values, block: Block) -> Array:
    node = view.node
    arrays = [
        x.rows(values, block).astype(source.type.dtype) for x, source in zip(operands, node.operands, strict=True)
    ]
    if node.op == "pvary":
        return arrays[0].astype(view.dtype)
    (result,) = sharding.on_shards(lambda *arrays: [node.compute(*arrays)], jnp.broadcast_arrays(*arrays), 0)
    return result.astype(view.dtype)


def _is_counted_draw(node: Node) -> bool:
    """Whether each random word is a hash of the key and of the word's own place, as by JAX's default."""
    if node.op != "random_bits" or node.equation is None or node.params["bit_width"] > 32:
        return False
    is_threefry = str(node.operands[0].type.dtype) == "key<fry>"
    with node.equation.ctx.manager:
        return is_threefry and jax.threefry_partitionable.value and len(node.equation.outvars) == 1


def _random_bits(view: View, key: Node, values: Values, block: Block) -> Array:
    """Under `vmap`, the first axes have a key for each example."""
    examples = leaves(*view.layout[: key.type.ndim])
    axes = [axis if among(axis, examples) else () for axis in block.axes]
    words = [
        block.rows_of(rearrange(x, examples, axes)) for x in jnp.unstack(jax.random.key_data(values[key]), axis=-1)
    ]
    counter = block.flat_index(leaves(*view.layout[key.type.ndim :]))
    first, second = sharding.on_shards(threefry2x32_p.bind, jnp.broadcast_arrays(*words, *counter), 0)
    return (first ^ second).astype(view.dtype)


def block_length(per_query: int, sources: Sequence[Node]) -> int:
    """The queries in a block. Each adds to the whole of a source's gradient, so a large source gets fewer blocks."""
    largest = max((x.type.size for x in sources if jnp.issubdtype(x.type.dtype, jnp.floating)), default=0)
    return max(FEWEST_QUERIES, max(MOST_ELEMENTS, largest // 16) // per_query)


def map_blocks(attend: Callable[[Block], Array], axes: Sequence[Factors], longest: int) -> Array:
    """The outputs of all blocks, as [batch, queries, heads, dim]. A backward pass works out the formulas again."""
    queries = size_of(axes[QUERY_AXIS])
    blocks = math.ceil(queries / longest)
    count = math.ceil(queries / blocks)
    starts = np.minimum(count * np.arange(blocks, dtype=np.int32), queries - count)  # The last may overlap.
    one = jax.checkpoint(lambda start: attend(Block(axes, start, count)), policy=_is_kernel, prevent_cse=False)
    out = lax.collapse(lax.map(one, starts).swapaxes(0, 1), 1, 3)
    whole = count * (blocks - 1)
    return jnp.concatenate([out[:, :whole], out[:, whole - queries :]], axis=1)


def _is_kernel(primitive: core.Primitive, *_: object, **__: object) -> bool:
    return isinstance(primitive, Kernel)
