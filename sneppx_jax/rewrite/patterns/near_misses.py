"""Find what looks like a norm or a softmax and is none that the patterns know, for the report."""

from collections.abc import Collection, Iterator

from sneppx_jax.rewrite.graph import MOVES_AND_CASTS, Node
from sneppx_jax.rewrite.patterns.normalization import spread_of
from sneppx_jax.rewrite.views import View

STEPS = 10
"""The most equations between the parts of a norm or a softmax."""

_ARITHMETIC = *MOVES_AND_CASTS, "add", "mul", "div", "max"
_STATISTICS = *_ARITHMETIC, "sub", "select_n", "stop_gradient", "psum", "psum_invariant"
_SCALING = *_ARITHMETIC, "integer_pow"


def find(node: Node, reported: Collection[Node]) -> tuple[str, Node, str] | None:
    """A kind, the node that ends it, and a reason. None if the node is part of something that is `reported`."""
    if node.op in ("rsqrt", "sqrt"):
        found = _norm(node)
    elif node.op == "exp":
        found = _softmax(node)
    else:
        return None
    return None if found is None or any(x in reported for x in _after(node, _SCALING)) else found


def _norm(root: Node) -> tuple[str, Node, str] | None:
    sums = [x for x in _before(root, _STATISTICS) if x.op == "reduce_sum" and _is_square(x.operands[0])]
    if not sums or root.type.size == 1:
        return None
    size = sums[0].operands[0].type.size
    result = next((x for x in _after(root, _SCALING) if x.op in ("mul", "div") and x.type.size == size), None)
    if result is None:
        return None
    if any(x.op in ("add", "max") for x in _after(root, MOVES_AND_CASTS)):
        reason = "its epsilon lies outside the root"
    elif spread_of(View.whole(root), 1 if root.op == "rsqrt" else -1) is None:
        reason = "what lies under its root is not a plain mean of squares or a biased variance"
    else:
        reason = "it does not divide the values whose spread it takes, centred alike"
    return "norm", result, reason


def _is_square(node: Node) -> bool:
    is_product = node.op == "mul" and node.operands[0].number == node.operands[1].number
    return is_product or node.op in ("square", "integer_pow", "pow")


def _softmax(weights: Node) -> tuple[str, Node, str] | None:
    for quotient in _after(weights, MOVES_AND_CASTS):
        if quotient.op != "div" or quotient.type.size != weights.type.size:
            continue
        sums = [x for x in _before(quotient.operands[1], _STATISTICS) if x.op == "reduce_sum"]
        if any(x.op == "exp" for total in sums for x in _before(total.operands[0], _STATISTICS)):
            return "softmax", quotient, "its divisor is not the plain sum of the same exponentials"
    return None


def _before(node: Node, through: Collection[str]) -> Iterator[Node]:
    """The node, and those that it is computed from by these operations. The nearest come first."""
    level = [node]
    for _ in range(STEPS):
        yield from level
        level = list(dict.fromkeys(x for y in level if y is node or y.op in through for x in y.operands))


def _after(node: Node, through: Collection[str]) -> Iterator[Node]:
    """Likewise, those that are computed from it."""
    level = [node]
    for _ in range(STEPS):
        level = list(dict.fromkeys(x for y in level if y is node or y.op in through for x in y.users))
        yield from level
