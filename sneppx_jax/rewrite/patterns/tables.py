"""Sines and cosines that are broadcast, as the rope's are over the batch and the heads.

XLA takes them for cheap. It fuses them into each loop that reads them, which then computes one for every element.
"""

from jax import Array

from sneppx_jax.rewrite.graph import MOVES_AND_CASTS, Node
from sneppx_jax.rewrite.matching import Match, require_floats
from sneppx_jax.rewrite.patterns.softmax import FEWEST_ELEMENTS
from sneppx_jax.rewrite.views import Values

STEPS = 5
_PASSED = *MOVES_AND_CASTS, "concatenate", "tile", "mul"


def match(node: Node) -> Match | None:
    if _most_elements_reading(node, STEPS) < max(2 * node.type.size, FEWEST_ELEMENTS):
        return None
    require_floats(node)

    def compute(values: Values) -> list[Array]:
        table = node.compute(values[node.operands[0]])
        # XLA does not repeat a division, so it stores this one by ones. JAX 0.10 drops an `optimization_barrier`.
        return [table / (table == table).astype(table.dtype)]

    return Match(node.operands, compute)


def _most_elements_reading(node: Node, steps: int) -> int:
    """The size of the largest product that has the node's elements as a factor."""
    sizes = [x.type.size for x in node.users if x.op == "mul"]
    sizes += [_most_elements_reading(x, steps - 1) for x in node.users if steps and x.op in _PASSED]
    return max(sizes, default=0)
