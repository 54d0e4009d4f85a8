"""The activations that a kernel can apply to its own result, found by comparing a node with their usual spellings."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sneppx_jax.rewrite.graph import Graph, Node
from sneppx_jax.rewrite.programs import RECTIFIERS, Program
from sneppx_jax.rewrite.views import View, without

ROOTS = "mul", "div", *RECTIFIERS

_SPELLINGS: tuple[tuple[str, Callable[[Array], Array]], ...] = (
    ("silu", jax.nn.silu),
    ("silu", lambda x: x / (1 + jnp.exp(-x))),
    ("gelu", jax.nn.gelu),
    ("gelu", lambda x: 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    ("exact_gelu", functools.partial(jax.nn.gelu, approximate=False)),
    ("exact_gelu", lambda x: 0.5 * x * (1 + lax.erf(x / math.sqrt(2)))),
)


class Activation(NamedTuple):
    name: str
    argument: View


def activation_of(view: View) -> Activation | None:
    found = Activation(view.op, view.operands[0]) if view.op in RECTIFIERS else _as_curve(view)
    return found if found and not without(view.factors, found.argument.factors) else None


def _as_curve(view: View) -> Activation | None:
    if not _is_near_a_curve(view.node, steps=4):
        return None
    for name, spelling in _traced():
        if argument := _argument(view, spelling):
            return Activation(name, argument)
    return None


def _is_near_a_curve(node: Node, steps: int) -> bool:
    """A quick test that spares most products a closer look."""
    if node.op in ("logistic", "exp", "tanh", "erf", "erfc"):
        return True
    return steps > 0 and any(_is_near_a_curve(x, steps - 1) for x in node.operands)


@functools.cache
def _traced() -> list[tuple[str, View]]:
    x = jax.ShapeDtypeStruct((), jnp.float32)
    graphs = [(name, Graph(Program.of(jax.make_jaxpr(function)(x)))) for name, function in _SPELLINGS]
    return [(name, View.through(graph.outputs[0], ())) for name, graph in graphs]


def _argument(view: View, spelling: View) -> View | None:
    """The one value that stands where the spelling has its input."""
    uses = _uses(view, spelling)
    return uses[0] if uses and all(x.equals(uses[0]) for x in uses) else None


def _uses(view: View, spelling: View) -> list[View] | None:
    """What stands in each place of the spelling's input. None if the rest differs."""
    if spelling.op == "input":
        return [view]
    if spelling.scalar is not None:
        rounded = float(np.asarray(spelling.scalar, view.dtype))
        return [] if view.scalar is not None and math.isclose(view.scalar, rounded, rel_tol=2e-7) else None
    same_exponent = view.node.params.get("y") == spelling.node.params.get("y")  # That of an `integer_pow`.
    if view.op != spelling.op or not same_exponent:
        return None
    orders: Sequence[Sequence[View]] = view.pairs("add", "mul")
    for operands in orders or [view.operands]:
        parts = list(map(_uses, operands, spelling.operands))
        if None not in parts:
            return [use for part in parts for use in part or ()]
    return None
