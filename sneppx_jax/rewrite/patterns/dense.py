"""Matrix products, in any order of axes: dense layers, and the two products of their backward pass."""

import functools

import jax
from jax import Array

from sneppx_jax.rewrite import hoisting
from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.matching import TOO_SMALL, Declined, Match, apply_transpose, require, require_plain_product
from sneppx_jax.rewrite.patterns.activations import activation_of
from sneppx_jax.rewrite.views import Values, View, among, leaves, size_of, without
from sneppx_kernels.grouped_matmul import rules

FEWEST_PRODUCTS = 2**18
"""Multiplications below which a product stays with XLA, which is as fast and can fuse it."""


def match(node: Node) -> Match:
    result = View.whole(node)
    product = _Product(result, result)
    return Match([product.x.node, product.w.node], product.compute)


def match_layer(node: Node) -> Match | None:
    """A product with its bias, its activation or both. None if `match` would decline it, and so report it."""
    result = View.whole(node)
    activation = None if node.op == "add" else activation_of(result)
    if activation is None and node.op != "add":
        return None
    name, argument = activation or (None, result)
    for view, bias in argument.summands():
        if view.op != "dot_general" or without(result.factors, view.factors):
            continue
        try:
            product = _Product(view, result)
        except Declined:
            continue
        if product.can_add(bias) and view.dtype == view.node.type.dtype == result.dtype:
            inputs = [x.node for x in (product.x, product.w, bias) if x]
            compute = functools.partial(product.compute, bias=bias, activation=name)
            return Match(inputs, compute, view.node, detail=", ".join(filter(None, ["bias" if bias else None, name])))
    return None


class _Product:
    """A `dot_general` as a product of matrices, written in the order in which `result` is stored."""

    def __init__(self, product: View, result: View) -> None:
        node = product.node
        require_plain_product(node)
        require(all(x.type.dtype == node.type.dtype for x in node.operands), "it mixes dtypes")
        x, w, summed = product.multiplied()
        self.batch = batch = among(among(x.factors, result.factors), w.factors)
        last = without(result.stored, batch)[-1:]
        if among(last, x.factors):
            x, w = w, x
        self.x, self.w, self.result = x, w, result
        self.rows = rows = without(x.stored, batch, summed)
        self.columns = without(w.stored, batch, summed)
        larger = max(x, w, key=lambda view: size_of(view.factors))
        self.inner = inner = leaves(among(larger.stored, summed), without(summed, larger.factors))
        require(size_of(rows + inner + self.columns) >= FEWEST_PRODUCTS, TOO_SMALL)
        require(inner and x.scalar is None and w.scalar is None, "it is elementwise work or a sum, which XLA can fuse")

        # Each operand is read where it lies, if a kernel can do that.
        self.w_is_transposed = bool(among(w.stored[-1:], inner))
        self.x_is_transposed = bool(among(x.stored[-1:], rows)) and not self.w_is_transposed

    def can_add(self, bias: View | None) -> bool:
        """Whether the kernel takes this bias, and gains by it. A product of few rows may yet leave its loop."""
        is_layer = not self.batch and not self.x_is_transposed and size_of(self.rows) > hoisting.MOST_ROWS
        return is_layer and not (bias and without(bias.factors, self.columns))

    def compute(self, values: Values, bias: View | None = None, activation: str | None = None) -> list[Array]:
        batch, rows, inner, columns = self.batch, self.rows, self.inner, self.columns
        dtype = self.result.dtype
        x = self.x.read(values, batch, *((inner, rows) if self.x_is_transposed else (rows, inner))).astype(dtype)
        w = self.w.read(values, batch, *((columns, inner) if self.w_is_transposed else (inner, columns))).astype(dtype)
        layer = functools.partial(
            _linear,
            bias=bias and bias.read(values, columns).astype(dtype),
            transposed=self.w_is_transposed,
            activation=activation,
        )
        product = _outer if self.x_is_transposed else layer
        y = jax.vmap(product)(x, w) if batch else product(x.squeeze(0), w.squeeze(0))
        return [self.result.write(y, batch, rows, columns)]


# Jitted, so that layers of one shape are traced and differentiated once.
_linear = jax.jit(functools.partial(rules.linear, backend=None), static_argnames=("transposed", "activation"))


@jax.jit
def _outer(x: Array, y: Array) -> Array:
    """`x.T @ y`, which is the gradient in a layer's weights."""
    return apply_transpose(functools.partial(_linear, x), (x.shape[1], y.shape[1]), y)
