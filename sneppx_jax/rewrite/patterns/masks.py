"""Take a mask apart: into a band that is known while tracing, such as a causal one, and conditions that are not."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sneppx_jax.rewrite.diagonals import by_diagonal
from sneppx_jax.rewrite.views import Factors, View, size_of


class Condition(NamedTuple):
    """It holds where the view is not zero or, if `truth` is false, where it is."""

    view: View
    truth: bool


class Band(NamedTuple):
    """Query `t` sees keys `t + first` to `t + last`, both included."""

    first: int
    last: int

    @classmethod
    def of(cls, shown: np.ndarray, queries: int) -> "Band | None":
        """From whether each diagonal is shown, if those that are lie side by side."""
        (distances,) = np.nonzero(shown)
        if len(distances) == 0 or distances[-1] - distances[0] >= len(distances):
            return None
        return cls(int(distances[0]) + 1 - queries, int(distances[-1]) + 1 - queries)

    def shows_a_key_to_all(self, queries: int, keys: int) -> bool:
        return self.last >= 0 and self.first <= min(self.last, keys - queries)


class Mask(NamedTuple):
    """A key is visible if it lies in the band and meets every condition."""

    band: Band
    conditions: list[Condition]


def split(conditions: Iterable[Condition], query: Factors, key: Factors, band: Band | None = None) -> Mask:
    """The same mask, with as much of it as possible in the band. `band` is one that it has already."""
    queries = size_of(query)
    first, last = band or (1 - queries, size_of(key) - 1)
    rest = []
    pending = list(conditions)
    while pending:
        condition = pending.pop()
        view, truth = condition
        known = by_diagonal(view, query, key)
        found = None if known is None else Band.of((known != 0) == truth, queries)
        if found is None and view.node.outer is not None:
            # Inside a loop's body only the whole mask can be read, but its band is known from outside.
            outside = split([Condition(View.through(view.node.outer, view.layout), truth)], query, key)
            found = outside.band
            rest += [condition] if outside.conditions else []
        elif found is None:
            parts = _parts(condition, query, key)
            pending += parts
            rest += [] if parts else [condition]
        if found is not None:
            first = max(first, found.first)
            last = min(last, found.last)
    return Mask(Band(first, last), rest)


def _parts(condition: Condition, query: Factors, key: Factors) -> list[Condition]:
    """Simpler conditions that together say the same, or none."""
    view, truth = condition
    if view.op not in ("not", "and", "or", "mul", "convert_element_type", "ne", "eq", "gt", "select_n"):
        return []

    def is_flag(x: View) -> bool:
        """Whether it is always 0 or 1."""
        if x.dtype == bool:
            return True
        if x.op in ("convert_element_type", "mul") and all(map(is_flag, x.operands)):
            return True
        known = by_diagonal(x, query, key)
        return known is not None and bool(np.isin(known.astype(float), (0, 1)).all())

    first, *others = operands = view.operands
    number = others[0].scalar if others else None
    match view.op:
        case "not" if view.dtype == bool:
            return [Condition(first, not truth)]
        case "and" | "or" if view.dtype == bool and truth == (view.op == "and"):
            return [Condition(x, truth) for x in operands]
        case "mul" if truth and any(map(is_flag, operands)):
            return [Condition(x, True) for x in operands]
        case "convert_element_type" if view.dtype == bool or is_flag(first):
            return [Condition(first, truth)]
        case "ne" | "eq" if number == 0 and not jnp.issubdtype(first.dtype, jnp.complexfloating):
            return [Condition(first, truth == (view.op == "ne"))]
        case "gt" | "eq" if number == (0 if view.op == "gt" else 1) and is_flag(first):
            return [Condition(first, truth)]
        case "select_n" if truth and number == 0 and first.dtype == bool:  # As in `tril`.
            return [Condition(first, True), Condition(others[1], True)]
    return []
