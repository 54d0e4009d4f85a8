"""What a pattern is, and what it answers."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sneppx_jax.rewrite.graph import Node
from sneppx_jax.rewrite.programs import is_sharded
from sneppx_jax.rewrite.views import FLOATS, Values

TOO_SMALL = "it is so small that XLA is as fast"


class Declined(Exception):
    """A pattern knows the computation, but leaves it alone. The message says why, for the report."""


class Match(NamedTuple):
    """A faster way to compute a node.

    Attributes:
        inputs: The nodes that it reads.
        compute: Gives the node's value, and then that of each byproduct.
        core: For a group of equations, the intermediate whose computation it saves. If anything else still needs
            that, replacing the group would only add work.
        byproducts: Other intermediates that it gives, such as batch norm's statistics.
        detail: For the report.
    """

    inputs: Sequence[Node]
    compute: Callable[[Values], Sequence[Array]]
    core: Node | None = None
    byproducts: Sequence[Node] = ()
    detail: str = ""


class Pattern(NamedTuple):
    """One kind of computation.

    Attributes:
        kind: Its name in a report.
        roots: The primitives that it may end with.
        match: Gives None for a node that is something else, and raises `Declined` for one that it leaves alone.
    """

    kind: str
    roots: Collection[str]
    match: Callable[[Node], Match | None]


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def require_floats(*nodes: Node) -> None:
    for node in nodes:
        require(node.type.dtype in FLOATS, f"the kernels do not take {node.type.dtype}")
        require(node.type.size, "it is empty")


def require_plain_product(node: Node) -> None:
    """A product's operands are floats, and it asks for no algorithm that rounds them."""
    require_floats(node, *node.operands[:2])
    precision = node.params["precision"]
    exact_presets = {
        "float32": lax.DotAlgorithmPreset.F32_F32_F32,
        "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
        "float16": lax.DotAlgorithmPreset.F16_F16_F32,
    }
    is_exact = all(precision == exact_presets[x.type.dtype.name] for x in node.operands[:2])
    require(precision is None or isinstance(precision, tuple) or is_exact, f"it asks for the algorithm {precision}")


def require_same_types(pattern: Pattern, match: Match, group: Sequence[Node]) -> None:
    """Decline a match whose kernel would not keep the types and the roundings of the group."""
    result = group[-1]
    require(not result.type.weak_type, "its result is weakly typed")
    widths = [x.type.dtype.itemsize for x in group if x.is_differentiable]
    outer_widths = [x.type.dtype.itemsize for x in (*match.inputs, result) if x.is_differentiable]
    require(min(widths) >= min(outer_widths), "it rounds an intermediate to a narrower type")
    is_strict = jax.numpy_dtype_promotion.value == "strict"
    require(
        not is_strict or min(widths + outer_widths) >= 4, "its kernel widens 16-bit floats, and promotion is strict"
    )
    if not any(is_sharded(x.type.sharding) for x in (*match.inputs, result)):
        return
    require(pattern.kind == "attention", "it is sharded, and XLA divides it better")
    assert result.equation is not None
    with result.equation.ctx.manager:
        try:
            trial = jax.make_jaxpr(lambda *values: match.compute(dict(zip(match.inputs, values, strict=True))))
            keeps_type = trial(*(x.type for x in match.inputs)).out_avals[0] == result.type
        except Exception:  # JAX has several errors for an operation whose sharding is ambiguous.
            keeps_type = False
    require(keeps_type, "it is sharded along more than its batch")


def apply_transpose(linear: Callable[[Array], Array], input_shape: Sequence[int], y: Array) -> Array:
    """The transpose of a linear function, applied to `y`. For a kernel, that is the kernel of its backward pass."""
    _, transpose = jax.vjp(linear, jnp.zeros_like(y, shape=input_shape))
    (x,) = transpose(y)
    return x
