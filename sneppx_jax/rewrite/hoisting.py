"""Multiply all of a recurrent layer's inputs before its `scan`, since one large product beats many of a few rows."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array
from jax.extend import core

from sneppx_jax.rewrite.graph import Graph, Node, Replacements
from sneppx_jax.rewrite.programs import split_scan_operands
from sneppx_kernels.grouped_matmul import rules

MOST_ROWS = 256
MOST_GROWTH = 4
"""The products may take this many times the inputs' memory, as an LSTM's do. A loop may be there to save more."""


class Hoisted(NamedTuple):
    """A product in a scan's body, with the places of its operands among the scan's."""

    node: Node
    inputs: int
    weights: int

    def for_all_steps(self, operands: Sequence[Array]) -> Array:
        return rules.linear(operands[self.inputs], operands[self.weights], backend=None)


def hoistable(scan: core.JaxprEqn, body: Graph, replacements: Replacements) -> list[Hoisted]:
    """The dense layers in the body that multiply a slice of a scanned array by weights that stay the same."""
    constants, _, slices = split_scan_operands(scan, body.inputs)
    found = []
    for node in body.nodes:
        if node.op != "dot_general" or node not in replacements:
            continue
        x, w = node.operands
        is_layer = node.params["dimension_numbers"] == (((x.type.ndim - 1,), (0,)), ((), ())) and w.type.ndim == 2
        is_small = x.type.size <= MOST_ROWS * x.type.shape[-1] and node.type.size <= MOST_GROWTH * x.type.size
        if is_layer and is_small and x in slices and w in constants:
            found.append(Hoisted(node, body.inputs.index(x), body.inputs.index(w)))
    return found
