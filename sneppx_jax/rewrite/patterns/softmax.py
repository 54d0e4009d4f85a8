"""Softmax, log softmax and log-sum-exp, from `jax.nn` or by hand."""

from typing import NamedTuple

from jax import Array

from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.matching import TOO_SMALL, Match, require, require_floats
from sneppx_jax.rewrite.views import Factors, Values, View, among, leaves, size_of, widest, without
from sneppx_kernels.rows import rules as rows

NARROWEST_ROW, FEWEST_ELEMENTS = 16, 2**12
"""Below these, XLA's own code for an operation on rows is as fast."""


class Exponentials(NamedTuple):
    """The exponentials of some logits, which are summed over `axes`."""

    logits: View
    axes: Factors
    core: Node  # The exponentials themselves, or the call that computes them.


def softmax_of(view: View) -> Exponentials | None:
    view = view.opened()
    if view.op == "exp":
        return log_softmax_of(view.operands[0])
    if view.op != "div":
        return None
    weights, total = view.operands
    if weights.op != "exp" or total.op != "reduce_sum":
        return None
    axes = without(weights.factors, total.factors)
    logits = _unshifted(weights.operands[0], axes)
    terms, summed = total.reduced()
    if len(summed) == 1 and _hides_only_zeros(terms, logits, total.factors):
        terms = terms.operands[2]
    if not terms.equals(weights, along=total.factors) or size_of(summed) != size_of(axes):
        return None
    if among(total.factors, weights.factors) != total.factors:
        return None
    return Exponentials(logits, axes, weights.node.call or weights.node)


def log_softmax_of(view: View) -> Exponentials | None:
    if view.op != "sub":
        return None
    logits, normalizer = view.operands
    found = as_logsumexp_of(normalizer, logits)
    return found and found._replace(logits=_unshifted(logits, found.axes))


def as_logsumexp_of(view: View, logits: View) -> Exponentials | None:
    """Whether the view is `log(sum(exp(logits)))`, or `log(sum(exp(logits - top))) + top`."""
    view = view.opened()
    axes = without(logits.factors, view.factors)
    if among(view.factors, logits.factors) != view.factors:
        return None
    for logarithm, top in view.summands():
        total = logarithm.operands[0] if logarithm.op == "log" else None
        if total is not None and total.op == "abs":
            (total,) = total.operands
        if total is None or total.op != "reduce_sum":
            continue
        terms, summed = total.reduced()
        if terms.op != "exp" or size_of(summed) != size_of(axes):
            continue
        (exponent,) = terms.operands
        if top is not None:
            if exponent.op != "sub" or not exponent.operands[1].equals(top):
                continue
            exponent, _ = exponent.operands
        if exponent.equals(logits, along=view.factors):
            return Exponentials(logits, axes, terms.node.call or terms.node)
    return None


def _unshifted(logits: View, axes: Factors) -> View:
    """The logits before a maximum was subtracted from each row, which changes no softmax."""
    while logits.op == "sub":
        unshifted, shift = logits.operands
        if among(shift.factors, axes) or not _is_maximum(shift) or among(axes, unshifted.factors) != axes:
            break
        logits = unshifted
    return logits


def _is_maximum(view: View) -> bool:
    if view.op in ("stop_gradient", "max"):
        return all(x.scalar == -float("inf") or _is_maximum(x) for x in view.operands)
    return view.op == "reduce_max"


def _hides_only_zeros(terms: View, logits: View, rows: Factors) -> bool:
    """Whether the terms are `where(mask, exp(logits), 0)` for the mask that makes logits minus infinity."""
    if terms.op != "select_n" or logits.op != "select_n" or len(terms.operands) != 3:
        return False
    mask, zero, _ = terms.operands
    logits_mask, fill, *_ = logits.operands
    return zero.scalar == 0 and fill.scalar == -float("inf") and mask.equals(logits_mask, along=rows)


def require_long_rows(x: View, axes: Factors) -> None:
    require_floats(x.node)
    require(not without(axes, x.factors), "its rows repeat their elements")
    require(x.factors[-len(leaves(axes)) :] == among(x.factors, axes), "it does not run along the last axes")
    require(size_of(axes) >= NARROWEST_ROW and size_of(x.factors) >= FEWEST_ELEMENTS, TOO_SMALL)


def match(node: Node) -> Match | None:
    result = View.whole(node)
    return _on_kernel(result, softmax_of(result), log=False)


def match_log(node: Node) -> Match | None:
    result = View.whole(node)
    return _on_kernel(result, log_softmax_of(result), log=True)


def _on_kernel(result: View, found: Exponentials | None, log: bool) -> Match | None:
    if found is None:
        return None
    logits = found.logits
    require_long_rows(logits, found.axes)

    def compute(values: Values) -> list[Array]:
        axes = without(logits.factors, found.axes), among(logits.factors, found.axes)
        x = logits.read(values, *axes).astype(widest(logits, result))
        return [result.write(rows.softmax(x, log=log, backend=None), *axes)]

    return Match([logits.node], compute, found.core)
