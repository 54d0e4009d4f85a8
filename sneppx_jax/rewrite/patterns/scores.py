"""What happens to attention's scores between the product of queries and keys and the softmax, and after it."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from sneppx_jax.rewrite.graph import Node, between
from sneppx_jax.rewrite.matching import Declined, require
from sneppx_jax.rewrite.patterns.masks import Condition
from sneppx_jax.rewrite.patterns.softmax import Exponentials, softmax_of
from sneppx_jax.rewrite.views import Factors, View, among, leaves, without

MOST_STEPS = 10
_ARITHMETIC = "add", "sub", "mul", "div", "max", "min", "pow", "integer_pow", "select_n", "stop_gradient"


class Bias(NamedTuple):
    """`scores + times * view`"""

    view: View
    times: float


class Fill(NamedTuple):
    """`where(shown, scores, value)`"""

    shown: Condition
    value: float


@dataclasses.dataclass(frozen=True)
class Scores:
    """`scale * product`, times each temperature to its power, then the softcap, then the edits in their order."""

    product: View
    scale: float
    temperatures: tuple[tuple[View, int], ...] = ()  # Factors that are the same for every key.
    softcap: float | None = None
    edits: tuple[Bias | Fill, ...] = ()


class Weights(NamedTuple):
    """`gain * softmax`, where every condition in `keep` holds, and else zero."""

    softmax: Exponentials
    gain: float
    keep: tuple[Condition, ...]


def weights_of(view: View, steps: int = 4) -> Weights | None:
    """A softmax, perhaps with dropout."""
    view = view.opened()
    softmax = softmax_of(view)
    if softmax is not None:
        return Weights(softmax, 1.0, ())
    if steps == 0 or view.op not in _ARITHMETIC:
        return None
    operands = view.operands
    for place, operand in enumerate(operands):
        inner = None if without(view.factors, operand.factors) else weights_of(operand, steps - 1)
        if inner is None:
            continue
        others = operands[:place] + operands[place + 1 :]
        if view.op == "select_n" and others[0].dtype == bool and others[1].scalar == 0:
            return inner._replace(keep=(*inner.keep, Condition(others[0], place == 2)))
        if view.op == "div" and place == 0 and others[0].scalar:
            return inner._replace(gain=inner.gain / others[0].scalar)
        gain_and_keep = _as_gain_and_keep(others[0]) if view.op == "mul" else None
        if gain_and_keep is None:
            raise Declined(f"its weights go through `{view.op}` after the softmax")
        gain, keep = gain_and_keep
        return Weights(inner.softmax, inner.gain * gain, inner.keep + keep)
    return None


def _as_gain_and_keep(view: View) -> tuple[float, tuple[Condition, ...]] | None:
    """A number, or a number times a boolean mask."""
    if view.scalar is not None:
        return view.scalar, ()
    if view.op == "convert_element_type" and view.operands[0].dtype == bool:
        return 1.0, (Condition(view.operands[0], True),)
    if view.op in ("mul", "div") and view.operands[1].scalar:
        operand, number = view.operands
        inner = _as_gain_and_keep(operand)
        return inner and (inner[0] * _multiplier(number, view.op), inner[1])
    return None


def _multiplier(number: View, op: str) -> float:
    """What a "mul" or a "div" by this known number multiplies by."""
    assert number.scalar
    return number.scalar if op == "mul" else 1 / number.scalar


def scores_of(view: View, key: Factors, times: float = 1.0, steps: int = MOST_STEPS) -> Scores:
    """The form of `times * view`."""
    require(steps and among(key, view.factors) == leaves(key), "its scores are not a product of queries and keys")
    if view.op == "dot_general":
        return Scores(view, times)
    if view.op == "tanh" and times > 0:
        inner = scores_of(view.operands[0], key, times, steps - 1)
        require(not inner.edits and inner.softcap is None, "its softcap comes after a mask or a bias")
        return dataclasses.replace(inner, softcap=times)
    require(view.op in ("add", "sub", "mul", "div", "select_n"), f"its scores go through `{view.op}`")

    # Any operand may be the scores. If none is, the reason is that of the first that looks like them.
    operands = view.operands
    places = {"sub": [0], "div": [0], "select_n": [1, 2]}.get(view.op, [0, 1])
    places.sort(key=lambda place: -len(operands[place].factors))
    reasons = []
    for place in places:
        try:
            return _step(view.op, operands, place, key, times, steps - 1)
        except Declined as declined:
            reasons.append(declined)
    raise reasons[0]


def _step(op: str, operands: list[View], place: int, key: Factors, times: float, steps: int) -> Scores:
    """The form of an operation whose operand in this place is the scores."""
    *_, other = operands[:place] + operands[place + 1 :]
    if op in ("mul", "div") and other.scalar and math.isfinite(other.scalar):
        return scores_of(operands[place], key, times * _multiplier(other, op), steps)
    inner = scores_of(operands[place], key, times, steps)
    if op in ("mul", "div"):
        is_temperature = not (inner.edits or inner.softcap or among(other.factors, key))
        require(is_temperature, "its scores are multiplied by an array")
        return dataclasses.replace(inner, temperatures=(*inner.temperatures, (other, 1 if op == "mul" else -1)))
    edit: Bias | Fill
    if op == "select_n":
        require(operands[0].dtype == bool and other.scalar is not None, "its mask does not put in one known number")
        edit = Fill(Condition(operands[0], place == 2), _rounded(times * (other.scalar or 0.0)))
    elif other.scalar == 0:
        return inner
    else:
        edit = Bias(other, times if op == "add" else -times)
    return dataclasses.replace(inner, edits=(*inner.edits, edit))


def unscaled(q: View, product: Node) -> tuple[View, float]:
    """The queries before a constant factor, as Flax and Equinox apply one, and that factor."""
    if q.op not in ("mul", "div") or q.dtype != q.node.type.dtype:
        return q, 1.0
    earlier, number = q.operands
    is_private = all(len(x.users) == 1 for x in (q.node, *between([q.node], product)[:-1]))
    if is_private and earlier.scalar is None and number.scalar and math.isfinite(number.scalar):
        return earlier, _multiplier(number, q.op)
    return q, 1.0


def _rounded(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))
