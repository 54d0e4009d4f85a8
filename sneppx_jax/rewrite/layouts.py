"""Follow the order in which the kernels store their results, so that no array is transposed between two of them.

A convolution's kernel puts the channels last. In a model that has them first, the elementwise work after it is done in
the kernel's order too, and XLA cancels the transposes in between.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sneppx_jax.rewrite.graph import MOVES, Node
from sneppx_jax.rewrite.programs import channels_last, is_sharded
from sneppx_jax.rewrite.views import FLOATS, View, leaves, without

_ELEMENTWISE = {
    "abs", "add", "add_any", "convert_element_type", "div", "erf", "erfc", "exp", "ge", "gt", "integer_pow", "le",
    "logistic", "lt", "max", "min", "mul", "neg", "relu", "relu6", "select_n", "square", "sub", "tanh",
}  # fmt: skip


def assign_orders(nodes: Sequence[Node]) -> None:
    """Set the `order` of convolutions that do not have their channels last, and of what is computed from them."""
    follows_one = set()
    for node in nodes:
        order: Sequence[int] = ()
        if node.op == "conv_general_dilated" and node.type.ndim in (3, 4) and node.type.dtype in FLOATS:
            order = channels_last(node.params["dimension_numbers"].out_spec)
        elif any(x in follows_one for x in node.operands):
            order = _inherited_order(node)
            if node.op in MOVES:
                follows_one.add(node)
        long_axes = [axis for axis in order if node.type.shape[axis] > 1]
        if long_axes != sorted(long_axes) and not is_sharded(node.type.sharding):
            node.order = tuple(order)
            follows_one.add(node)


def _inherited_order(node: Node) -> Sequence[int]:
    if node.op == "concatenate":
        results = [View.whole(x) for x in node.operands]
        pairs = [(x, View.through(x.node, x.layout)) for x in results]
    elif node.op in _ELEMENTWISE:
        result = View.whole(node)
        pairs = [(result, operand) for operand in result.operands]
    else:
        return ()
    for result, operand in pairs:
        if operand.node.order and not without(result.factors, operand.factors):
            stored = operand.stored
            places = [stored.index(leaves(axis)[0]) if axis else -1 for axis in result.layout]
            return np.argsort(places, kind="stable").tolist()
    return ()


def in_stored_order(node: Node, *operands: Array) -> Array:
    """The value of an elementwise node or a concatenation, computed in its `order`."""
    moved = [jnp.transpose(x, node.order) if jnp.ndim(x) else x for x in operands]
    if node.op == "concatenate":
        result = lax.concatenate(moved, node.order.index(node.params["dimension"]))
    else:
        result = node.compute(*moved)
    return result.transpose(np.argsort(node.order))
