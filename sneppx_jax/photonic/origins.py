"""Where each value of a traced function comes from, and so which part it plays in a product.

A jaxpr does not say which operand holds a layer's weights, nor that one holds attention weights over the other's
tokens. The first decides which operand gets which range, and the second along which axis a range may be shared.
"""

import enum
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core

from sneppx_jax.photonic.names import Given, Role, look_up
from sneppx_jax.photonic.products import PRODUCT_PRIMITIVES, dot_axes, is_matrix
from sneppx_jax.rewrite.dataflow import operand_facts
from sneppx_jax.rewrite.programs import Atom, Path, Program, array_type, bodies, operand_types

_EINSUM_SCOPE = re.compile(r"(?:^|[/(])([\w.]*),([\w.]*)(?:->([\w.]*))?\)*$")
"""`jnp.einsum` runs under a scope that is named after its subscripts, such as "ij,jk->ik"."""


class Side(enum.IntEnum):
    """An operand of a product, as an index into its two."""

    LEFT = 0
    RIGHT = 1


class Mark(enum.Flag):
    """What has gone into a value since the last product or reduction."""

    NONE = 0
    POSITION = enum.auto()  # An iota.
    MASK = enum.auto()  # A comparison of two positions, or a given mask.
    STORED_MATRIX = enum.auto()  # A given matrix that is neither a mask nor features, or a product of weights.
    DIFFERENCE = enum.auto()  # The last operation was a subtraction.
    EXPONENTIAL = enum.auto()
    SOFTMAX = enum.auto()  # The exponential of a difference, or an exponential divided by something.


class Origin(NamedTuple):
    role: Role = Role.UNKNOWN
    marks: Mark = Mark.NONE
    is_literal: bool = False  # Made of numbers in the program, which leave the role of other operands as it is.

    @property
    def may_hold_features(self) -> bool:
        return self.role < Role.WEIGHTS


_LITERAL = Origin(Role.WEIGHTS, is_literal=True)


def operand_origins(program: Program, given: Mapping[int, Given]) -> dict[Path, list[Origin]]:
    """The origins of each equation's operands, by its path."""
    return operand_facts(program, _OriginAnalysis(given))


@dataclass(frozen=True)
class _OriginAnalysis:
    """The rules of a `dataflow.Analysis` whose facts are origins."""

    given: Mapping[int, Given]

    def of_literal(self, literal: core.Literal) -> Origin:
        return _LITERAL

    def of_constant(self, value: Array) -> Origin:
        given = look_up(self.given, value)
        role = Role.UNKNOWN if given is None else given.role
        if role != Role.WEIGHTS and _is_mask(value):
            return Origin(Role.NEUTRAL if role == Role.UNKNOWN else role, Mark.MASK)
        if role != Role.FEATURES and is_matrix(np.shape(value)):
            return Origin(role, Mark.STORED_MATRIX)
        return Origin(role)

    def of_slices(self, scan: core.JaxprEqn, path: Path, scanned: Origin) -> Origin:
        return scanned

    def of_results(self, equation: core.JaxprEqn, path: Path, operands: Sequence[Origin]) -> list[Origin]:
        if operands and all(origin.is_literal for origin in operands):
            return [_LITERAL] * len(equation.outvars)
        role = _lowest_role(operands)
        return [Origin(role, _marks(equation, operands, result)) for result in equation.outvars]

    def join(self, first: Origin, second: Origin) -> Origin:
        if first.is_literal and second.is_literal:
            return _LITERAL
        return Origin(_lowest_role([first, second]), first.marks | second.marks)


def _lowest_role(origins: Sequence[Origin]) -> Role:
    return min((origin.role for origin in origins if not origin.is_literal), default=Role.NEUTRAL)


def _is_mask(value: Array) -> bool:
    """Whether an array is square, and boolean or triangular."""
    shape = np.shape(value)
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
        return False
    if value.dtype == bool:
        return True
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return False
    matrices = np.asarray(value)
    if matrices[..., 0, -1].any() and matrices[..., -1, 0].any():  # Spares most matrices a full reading.
        return False
    has_upper_part = np.triu(matrices, 1).any()
    has_lower_part = np.tril(matrices, -1).any()
    return has_upper_part != has_lower_part


def _marks(equation: core.JaxprEqn, operands: Sequence[Origin], result: core.Var) -> Mark:
    name = equation.primitive.name
    if name == "iota":
        return Mark.POSITION
    if name in PRODUCT_PRIMITIVES and all(origin.role == Role.WEIGHTS for origin in operands):
        return Mark.STORED_MATRIX
    is_reduction = "axes" in equation.params
    if name in PRODUCT_PRIMITIVES or is_reduction or bodies(equation):
        return Mark.NONE

    marks = Mark.NONE
    for atom, origin in zip(equation.invars, operands, strict=True):
        marks |= origin.marks & (Mark.POSITION | Mark.MASK | Mark.STORED_MATRIX)
        # A larger array that a softmax only scales, as a gate does, is no softmax itself.
        if _size(atom) == _size(result):
            marks |= origin.marks & (Mark.EXPONENTIAL | Mark.SOFTMAX)

    if name in ("lt", "le", "gt", "ge"):
        if _compares_positions(operands) and is_matrix(array_type(result).shape):
            marks |= Mark.MASK
    elif name == "sub":
        marks |= Mark.DIFFERENCE
    elif name in ("exp", "exp2"):
        marks |= Mark.SOFTMAX if Mark.DIFFERENCE in operands[0].marks else Mark.EXPONENTIAL
    elif name == "div" and Mark.EXPONENTIAL in operands[0].marks:
        marks |= Mark.SOFTMAX
    return marks


def _compares_positions(operands: Sequence[Origin]) -> bool:
    """Whether a comparison is like `i >= j` or like `i - j >= 0`, for positions i and j."""
    computed = [origin for origin in operands if not origin.is_literal]
    wanted = Mark.POSITION if len(computed) == 2 else Mark.POSITION | Mark.DIFFERENCE
    return all(wanted in origin.marks for origin in computed)


def _size(atom: Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))  # A token has no shape.


def features_side(equation: core.JaxprEqn, operands: Sequence[Origin]) -> Side:
    """A convolution's image, or the operand of a `dot_general` with the lower role, or the one written first."""
    if equation.primitive.name != "dot_general":
        return Side.LEFT
    left, right = (Role.UNKNOWN if origin.role == Role.NEUTRAL else origin.role for origin in operands)
    if left != right:
        return Side.LEFT if left < right else Side.RIGHT
    scope = str(equation.source_info.name_stack).replace(" ", "")
    if "transpose(" in scope:  # In a backward pass, the cotangent is on the left.
        return Side.LEFT
    if scope.rstrip(")").endswith("eqx.nn.Linear"):  # It computes `weight @ x`.
        return Side.RIGHT
    subscripts = _EINSUM_SCOPE.search(scope.replace("...", "."))
    if subscripts and _einsum_swaps(*subscripts.groups()):
        return Side.RIGHT
    return Side.LEFT


def _einsum_swaps(first: str, second: str, result: str | None) -> bool:
    """`jnp.einsum` exchanges its two operands, unless their product as written has the axes of the result."""
    both = first + second
    if result is None:  # It then has the ellipsis and the axes that occur once, in alphabetical order.
        kept = {axis for axis in both if axis == "." or both.count(axis) == 1}
        result = "".join(sorted(kept))
    batch = [axis for axis in result if axis in first and axis in second]
    free = [axis for axis in dict.fromkeys(both) if axis in result and axis not in batch]
    return batch + free != list(result)


class Attention(NamedTuple):
    """A product in which one operand weights the tokens of the other, as softmax(q k) weights the values."""

    weights_side: Side
    value_width: int  # How many of a token's values belong to one example, and so may share a range.


def find_attention(equation: core.JaxprEqn, operands: Sequence[Origin]) -> Attention | None:
    """Recognise a `dot_general` with a softmax or a mask in exactly one operand, and no weights in the other."""
    if equation.primitive.name != "dot_general" or any(operand.size == 0 for operand in operand_types(equation)):
        return None
    softmax_side = _only_side_with(Mark.SOFTMAX, operands)
    weights_side = _only_side_with(Mark.MASK, operands) if softmax_side is None else softmax_side
    if weights_side is None:
        return None
    values_side = 1 - weights_side
    if operands[values_side].role == Role.WEIGHTS:
        return None

    values = operand_types(equation)[values_side]
    axes = dot_axes(equation.params["dimension_numbers"], values_side, values.ndim)
    channel_axes = axes.free
    sums_last_axis = values.ndim - 1 in axes.inner
    if sums_last_axis and operands[weights_side].role == Role.WEIGHTS and softmax_side is not None:
        return None  # As in `x @ softmax(w)`: a layer with constrained weights.
    if sums_last_axis and softmax_side is None:
        if Mark.STORED_MATRIX in operands[weights_side].marks:
            return None  # As in `x @ (w * mask)`: a masked layer, which mixes channels and not tokens.
        channel_axes = [axis for axis in axes.free if axis > 0]  # In `x @ mask`, the first axis is the batch.

    # The last free axis holds a token's channels. Any other may count examples.
    width = values.shape[channel_axes[-1]] if channel_axes else 1
    return Attention(weights_side, width)


def _only_side_with(mark: Mark, operands: Sequence[Origin]) -> Side | None:
    sides = [side for side in Side if mark in operands[side].marks]
    return sides[0] if len(sides) == 1 else None
