"""Layer, RMS, group, instance and batch norm: `(x - mean) / sqrt(variance + epsilon)`, with a gain and a bias."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from sneppx_jax.rewrite.graph import MOVES_AND_CASTS, Node
from sneppx_jax.rewrite.matching import Declined, Match
from sneppx_jax.rewrite.patterns.activations import activation_of
from sneppx_jax.rewrite.patterns.standardize import Norm, on_kernel
from sneppx_jax.rewrite.views import Factors, View, among, size_of, without

DEPTH = 3
"""The most products, one inside another, in `gain * (x * (1 / sqrt(...)))`."""

Power = tuple[View, int]
"""A factor of a product, and 1 if it multiplies or -1 if it divides."""


class Spread(NamedTuple):
    """`sqrt(variance + epsilon)`, where the variance is the mean of `squared ** 2`, perhaps less a squared mean."""

    variance: View
    epsilon: float
    squared: View
    terms: int
    mean: View | None


def match(node: Node) -> Match | None:
    result = View.whole(node)
    return _match(result, result, None)


def match_with_activation(node: Node) -> Match | None:
    """None if the norm would be declined, which `match` then reports."""
    result = View.whole(node)
    activation = activation_of(result)
    with contextlib.suppress(Declined):
        return activation and _match(result, activation.argument, activation.name)
    return None


def _match(result: View, normalized: View, activation: str | None) -> Match | None:
    if not _is_near_a_root(normalized.node, steps=8):
        return None
    for product, bias in normalized.summands():
        if product.op not in ("mul", "div") or without(result.factors, product.factors):
            continue
        for factor, power in _powers(product):
            spread = spread_of(factor, power)
            norm = spread and _norm_of(product, factor, spread)
            found = norm and on_kernel(result, dataclasses.replace(norm, bias=bias, activation=activation))
            if found:
                return found
    return None


def _is_near_a_root(node: Node, steps: int) -> bool:
    """A quick test that spares most sums and products a closer look."""
    if node.op in ("rsqrt", "sqrt", "pow"):
        return node.scalar is None
    passes = "add", "mul", "div", "integer_pow", *MOVES_AND_CASTS
    return steps > 0 and node.op in passes and any(_is_near_a_root(x, steps - 1) for x in node.operands)


def _powers(view: View, power: int = 1, depth: int = DEPTH, whole: int | None = None) -> Iterator[Power]:
    """The factors of a product. The node with the number `whole` is not taken apart."""
    if view.op == "integer_pow" and view.node.params["y"] == -1 and view.node.number != whole:  # `jnp.reciprocal`
        yield view.operands[0], -power
        return
    if view.op not in ("mul", "div") or view.scalar is not None or view.node.number == whole or depth == 0:
        yield view, power
        return
    first, second = view.operands
    yield from _powers(first, power, depth - 1, whole)
    yield from _powers(second, power if view.op == "mul" else -power, depth - 1, whole)


def spread_of(factor: View, power: int) -> Spread | None:
    """The spread, if this factor of a product divides by one."""
    exponent = factor.operands[1].scalar if factor.op == "pow" else {"rsqrt": -0.5, "sqrt": 0.5}.get(factor.op)
    if exponent is None or exponent * power != -0.5:
        return None
    variance = factor.operands[0]
    epsilon = 0.0
    for term, number in variance.pairs("add"):
        if number.scalar is not None and number.scalar >= 0:
            variance, epsilon = term, number.scalar
    unclipped = variance
    for term, number in variance.pairs("max"):
        if number.scalar == 0:
            unclipped = term

    mean_square, mean = unclipped, None
    if unclipped.op == "sub":
        mean_square, squared_mean = unclipped.operands
        mean = _base_of_square(squared_mean)
        if mean is None:
            return None
    squares, count = _terms_of_mean(mean_square) or (None, 0)
    squared = squares and _base_of_square(squares)
    return Spread(variance, epsilon, squared, count, mean) if squared else None


def _base_of_square(view: View) -> View | None:
    if view.op not in ("square", "integer_pow", "pow", "mul"):
        return None
    base, *other = view.operands
    is_square = {
        "square": True,
        "integer_pow": view.node.params.get("y") == 2,
        "pow": other and other[0].scalar == 2,
        "mul": other and other[0].equals(base),
    }
    return base if is_square[view.op] else None


def _terms_of_mean(view: View) -> tuple[View, int] | None:
    """What the view is the mean of, and the number of terms."""
    if view.op != "div":
        return None
    total, divisor = view.operands
    if total.op != "reduce_sum":
        return None
    terms, summed = total.reduced()
    return (terms, size_of(summed)) if divisor.scalar == size_of(summed) else None


def _is_mean_of(view: View, x: View, kept: Factors, count: int) -> bool:
    terms, found_count = _terms_of_mean(view) or (None, 0)
    return terms is not None and found_count == count and terms.equals(x, along=kept)


def _uncentered(view: View, kept: Factors, count: int) -> tuple[View, View | None]:
    """`x` and its mean, if the view is their difference. Otherwise the view and None."""
    if view.op == "sub":
        x, center = view.operands
        if center.scalar == 0:
            return x, None
        if not without(center.factors, kept) and _is_mean_of(center, x, kept, count):
            return x, center
    return view, None


def _norm_of(product: View, root: View, spread: Spread) -> Norm | None:
    """The norm, if the product also has the values that this is the spread of."""
    kept = spread.variance.factors
    powers = list(_powers(product, whole=spread.squared.node.number))
    roots = [factor for factor, _ in powers if factor.equals(root)]
    if len(roots) != 1:
        return None
    squared, inner_mean = _uncentered(spread.squared, kept, spread.terms)
    if spread.mean is not None and (inner_mean or not _is_mean_of(spread.mean, squared, kept, spread.terms)):
        return None

    for numerator, power in powers:
        x, mean = _uncentered(numerator, kept, spread.terms)
        is_centered_alike = (mean is None) == (inner_mean is None and spread.mean is None)
        if power != 1 or not is_centered_alike or not x.equals(squared, along=kept):
            continue
        if among(kept, x.factors) != kept or size_of(x.factors) != size_of(kept) * spread.terms:
            continue
        gains = [(factor, power) for factor, power in powers if factor not in (numerator, *roots)]
        return Norm(x, kept, mean, spread.variance, spread.epsilon, root.node, gains)
    return None
