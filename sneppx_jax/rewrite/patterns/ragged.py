"""`jax.lax.ragged_dot`, and the two products of its backward pass."""

from jax import Array

from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.matching import Match, apply_transpose, require, require_plain_product
from sneppx_jax.rewrite.views import Values
from sneppx_kernels.grouped_matmul import rules


def match(node: Node) -> Match:
    require_plain_product(node)
    lhs, rhs, group_sizes = node.operands
    numbers = node.params["ragged_dot_dimension_numbers"]
    (lhs_inner, rhs_inner), (batch_axes, _) = numbers.dot_dimension_numbers
    summed_axes = *lhs_inner, *rhs_inner
    group_axes = tuple(numbers.rhs_group_dimensions)
    is_product = rhs.type.ndim == 3 and group_axes == (0,) and summed_axes in ((1, 1), (1, 2))
    is_outer = rhs.type.ndim == 2 and not group_axes and summed_axes == (0, 0)  # The gradient in the weights.
    has_ragged_rows = lhs.type.ndim == 2 and tuple(numbers.lhs_ragged_dimensions) == (0,)
    is_plain = has_ragged_rows and not batch_axes and node.params["group_offset"] is None
    require(is_plain and (is_product or is_outer), "it has batch axes, an offset or an unusual order of axes")
    dtype = max(lhs.type.dtype, rhs.type.dtype, node.type.dtype, key=lambda x: x.itemsize)

    def compute(values: Values) -> list[Array]:
        x = values[lhs].astype(dtype)
        other = values[rhs].astype(dtype)
        ends = rules.group_ends(values[group_sizes], len(x))

        def product(w: Array) -> Array:
            return rules.grouped(x, w, ends, transposed=tuple(rhs_inner) == (2,), backend=None)[0]

        y = product(other) if is_product else apply_transpose(product, node.type.shape, other)
        return [y.astype(node.type.dtype)]

    return Match(node.operands, compute)
