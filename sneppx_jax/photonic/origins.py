"""Where each value of a traced function comes from, and so which part it plays in a product.

A jaxpr does not say which operand holds the weights, nor that one holds attention's shares of the other's tokens.
The first decides which operand gets which range, and the second along which axis a range may be shared.
"""

import enum
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from sneppx_jax.photonic.products import AS_MATRICES
from sneppx_jax.photonic.scopes import module_bases
from sneppx_jax.photonic.survey import bodies
from sneppx_kernels.runtime.kernel import Kernel

LEFT, RIGHT = 0, 1

_FEATURE_NAME = re.compile(r"xs?\d*|inputs?|features|images?|tokens|batch", re.IGNORECASE)
_WEIGHT_NAME = re.compile(r"w[qkvo]?\d*|weights?|kernel|params", re.IGNORECASE)
_EINSUM = re.compile(r"(?:^|[/(])([\w.]*),([\w.]*)(?:->([\w.]*))?\)*$")
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}


class Role(enum.IntEnum):
    """A computed value has the lowest role among its operands."""

    FEATURES = 0
    UNKNOWN = 1
    WEIGHTS = 2


class Mark(enum.Flag):
    """What has gone into a value since the last product or reduction."""

    NONE = 0
    POSITION = enum.auto()  # An iota.
    MASK = enum.auto()  # A comparison of two positions, or a given mask.
    DIFFERENCE = enum.auto()  # The last operation was a subtraction.
    EXPONENTIAL = enum.auto()
    SOFTMAX = enum.auto()  # The exponential of a difference, or an exponential divided by something.


class Origin(NamedTuple):
    role: Role = Role.UNKNOWN
    marks: Mark = Mark.NONE


LITERAL = Origin(Role.WEIGHTS)
"""A number leaves the role of what it is combined with as it is."""


def declared_roles(arguments: dict[str, Any]) -> dict[int, Role]:
    """The role of each array that a module holds or whose name gives it one, by the array's `id`."""
    holders = (*module_bases(), nnx.Variable)
    roles: dict[int, Role] = {}
    for path, node in jax.tree.leaves_with_path(arguments, is_leaf=lambda node: isinstance(node, holders)):
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        if isinstance(node, holders) or any(map(_WEIGHT_NAME.fullmatch, names)):
            roles |= {id(leaf): Role.WEIGHTS for leaf in jax.tree.leaves(node)}
        elif any(map(_FEATURE_NAME.fullmatch, names)):
            roles[id(node)] = Role.FEATURES
    return roles


def _of_constant(value: Any, role: Role) -> Origin:
    return Origin(role, Mark.MASK if role != Role.WEIGHTS and _is_mask(value) else Mark.NONE)


def _is_mask(value: Any) -> bool:
    """Whether an array is square, and boolean or triangular."""
    shape = np.shape(value)
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
        return False
    if value.dtype == bool:
        return True
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return False
    matrices = np.asarray(value)
    has_empty_corner = not (matrices[..., 0, -1].any() and matrices[..., -1, 0].any())
    return has_empty_corner and np.triu(matrices, 1).any() != np.tril(matrices, -1).any()


def follow(
    body: Any, arguments: Sequence[Origin], roles: Mapping[int, Role]
) -> tuple[list[tuple[Origin, ...]], list[Origin]]:
    """The origins of the operands of each equation in an open or closed jaxpr, and those of its results."""
    jaxpr = getattr(body, "jaxpr", body)
    constants = [_of_constant(value, roles.get(id(value), Role.UNKNOWN)) for value in getattr(body, "consts", ())]
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(atoms: Sequence[Any]) -> tuple[Origin, ...]:
        return tuple(LITERAL if isinstance(atom, core.Literal) else known[atom] for atom in atoms)

    operands = []
    for equation in jaxpr.eqns:
        operands.append(read(equation.invars))
        known.update(zip(equation.outvars, _results(equation, operands[-1]), strict=True))
    return operands, list(read(jaxpr.outvars))


def common_role(origins: Sequence[Origin]) -> Role:
    return min((origin.role for origin in origins if origin is not LITERAL), default=Role.UNKNOWN)


def _results(equation: core.JaxprEqn, operands: Sequence[Origin]) -> list[Origin]:
    if equation.primitive.name in _CALLS or isinstance(equation.primitive, Kernel):
        (body,) = bodies(equation)
        return follow(body, operands, {})[1]
    if operands and all(origin is LITERAL for origin in operands):
        return [LITERAL] * len(equation.outvars)
    return [Origin(common_role(operands), _marks(equation, operands, result)) for result in equation.outvars]


def _marks(equation: core.JaxprEqn, operands: Sequence[Origin], result: Any) -> Mark:
    name = equation.primitive.name
    if name == "iota":
        return Mark.POSITION
    if name in AS_MATRICES or "axes" in equation.params or bodies(equation):  # A product, reduction or loop.
        return Mark.NONE
    marks = Mark.NONE
    for atom, origin in zip(equation.invars, operands, strict=True):
        marks |= origin.marks & (Mark.POSITION | Mark.MASK)
        if _size(atom) == _size(result):  # What a softmax merely scales is no share itself.
            marks |= origin.marks & (Mark.EXPONENTIAL | Mark.SOFTMAX)
    if name in ("lt", "le", "gt", "ge") and _compares_positions(operands, result):
        marks |= Mark.MASK
    if name == "sub":
        marks |= Mark.DIFFERENCE
    if name == "exp":
        marks |= Mark.SOFTMAX if Mark.DIFFERENCE in operands[0].marks else Mark.EXPONENTIAL
    if name == "div" and Mark.EXPONENTIAL in operands[0].marks:
        marks |= Mark.SOFTMAX
    return marks


def _compares_positions(operands: Sequence[Origin], result: Any) -> bool:
    is_matrix = sum(size > 1 for size in result.aval.shape) >= 2
    return is_matrix and all(Mark.POSITION in origin.marks for origin in operands)


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def features_side(equation: core.JaxprEqn, operands: Sequence[Origin]) -> int:
    """The operand of a `dot_general` with the lower role, or else the one that was written first."""
    scope = str(equation.source_info.name_stack).replace(" ", "")
    left, right = (origin.role for origin in operands)
    if left != right:
        return LEFT if left < right else RIGHT
    if "transpose(" in scope:  # In a backward pass, the cotangent is on the left.
        return LEFT
    if scope.rstrip(")").endswith("eqx.nn.Linear"):  # It computes `weight @ x`.
        return RIGHT
    einsum = _EINSUM.search(scope.replace("...", "."))
    return RIGHT if einsum and _einsum_swaps(*einsum.groups()) else LEFT


def _einsum_swaps(first: str, second: str, result: str | None) -> bool:
    """`jnp.einsum` exchanges its two operands, unless their product as written has the axes of the result."""
    both = first + second
    if result is None:
        result = "".join(sorted(axis for axis in set(both) if axis == "." or both.count(axis) == 1))
    batch = [axis for axis in result if axis in first and axis in second]
    free = [axis for axis in dict.fromkeys(both) if axis in result and axis not in batch]
    return batch + free != list(result)


def shares_side(equation: core.JaxprEqn, operands: Sequence[Origin]) -> int | None:
    """The operand of a `dot_general` that holds shares of the other's tokens, as softmax(q k) does for the values."""
    if not all(map(_size, equation.invars)):
        return None
    for mark in (Mark.SOFTMAX, Mark.MASK):
        sides = [side for side in (LEFT, RIGHT) if mark in operands[side].marks]
        if len(sides) == 1:
            other = 1 - sides[0]
            inner_axes = equation.params["dimension_numbers"][0][other]
            # A masked matrix that meets the last axis is a layer's weights, and mixes channels.
            mixes_channels = mark == Mark.MASK and equation.invars[other].aval.ndim - 1 in inner_axes  # type: ignore[attr-defined]
            return None if mixes_channels or operands[other].role == Role.WEIGHTS else sides[0]
    return None
