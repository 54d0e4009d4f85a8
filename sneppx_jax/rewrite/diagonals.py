"""Find out that a mask depends only on how far a key lies ahead of its query, in time linear in the length.

Such a matrix is kept as one value for each diagonal, from `1 - queries` to `keys - 1`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from sneppx_jax.rewrite.folding import COMPARISONS, ELEMENTWISE, fold
from sneppx_jax.rewrite.views import Factors, View, leaves, size_of

EXACT = 2**24
"""Integers below this are exact in float32 and in int32."""

MOST_STEPS = 200
"""No mask takes more equations. This stops a search through all of a model's earlier layers."""


class Line(NamedTuple):
    """The integer `per_query * query + per_key * key + offset`."""

    per_query: int
    per_key: int
    offset: int

    def plus(self, other: "Line", times: int = 1) -> "Line":
        return Line(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


ZERO = Line(0, 0, 0)

Indices = list[tuple[Factors, Line]]
"""The index that is read along each of some axes."""

Known = Line | np.ndarray | None
"""A line, the values by diagonal, one value for all, or nothing."""


def by_diagonal(view: View, query: Factors, key: Factors) -> np.ndarray | None:
    """The view's value on each diagonal, if it is known while tracing and is the same all along each."""
    solver = _Solver(size_of(query), size_of(key))
    known = solver.solve(view, [(query, Line(1, 0, 0)), (key, Line(0, 1, 0))])
    values = solver.as_diagonals(known, view.dtype)
    return None if values is None else np.broadcast_to(values, solver.distances.shape)


class _Solver:
    def __init__(self, queries: int, keys: int) -> None:
        self.queries = queries
        self.keys = keys
        self.distances = np.arange(1 - queries, keys)
        self.steps_left = MOST_STEPS

    def as_diagonals(self, known: Known, dtype: np.dtype) -> np.ndarray | None:
        if not isinstance(known, Line):
            return known
        if known.per_query != -known.per_key:
            return None
        return (known.per_key * self.distances + known.offset).astype(dtype)

    def solve(self, view: View, indices: Indices) -> Known:
        self.steps_left -= 1
        if self.steps_left < 0:
            return None
        known = self._solve_node(view, indices)
        if not isinstance(known, Line):
            return None if known is None else known.astype(view.dtype)
        largest = abs(known.per_query) * self.queries + abs(known.per_key) * self.keys + abs(known.offset)
        return known if largest < EXACT and view.dtype.name in ("int32", "int64", "float32", "float64") else None

    def _solve_node(self, view: View, indices: Indices) -> Known:
        node = view.node
        if node.scalar is not None:
            return node.scalar
        if node.outer is not None:
            return self.solve(View.through(node.outer, view.layout), indices)
        if node.value is not None:
            return self._of_constant(view, indices)
        if node.op == "iota":
            return _index(view.layout[node.params["dimension"]], indices)
        if node.op in ("slice", "dynamic_slice"):
            return self._of_slice(view, indices)
        if node.op not in ELEMENTWISE:
            return None
        operands = []
        for operand in view.operands:
            known = self.solve(operand, indices)
            if known is None:
                return None
            operands.append(known)
        return self._of_lines(node.op, operands) or self._of_diagonals(view, operands)

    def _of_lines(self, op: str, operands: list[Line | np.ndarray]) -> Line | None:
        if not any(isinstance(x, Line) for x in operands):
            return None
        match op, [_as_line(x) for x in operands]:
            case "convert_element_type", [Line() as x]:
                return x
            case "neg", [Line() as x]:
                return ZERO.plus(x, -1)
            case "add", [Line() as x, Line() as y]:
                return x.plus(y)
            case "sub", [Line() as x, Line() as y]:
                return x.plus(y, -1)
            case "mul", [Line() as x, Line(0, 0, times)] | [Line(0, 0, times), Line() as x]:
                return ZERO.plus(x, times)
        return None

    def _of_diagonals(self, view: View, operands: list[Line | np.ndarray]) -> np.ndarray | None:
        dtypes = [x.type.dtype for x in view.node.operands]
        if view.op in COMPARISONS and all(isinstance(x, Line) for x in operands):
            operands = [self._of_lines("sub", operands) or ZERO, ZERO]
            dtypes = [np.dtype(int)] * 2
        arrays = [self.as_diagonals(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
        known = [x for x in arrays if x is not None]
        return fold(view.op, known, view.node.type) if len(known) == len(arrays) else None

    def _of_slice(self, view: View, indices: Indices) -> Known:
        operand, *start_nodes = view.node.operands
        if view.op == "slice":
            starts = view.node.params["start_indices"]
            strides = view.node.params["strides"] or [1] * len(starts)
        elif all(x.scalar is not None for x in start_nodes):
            room = np.subtract(operand.type.shape, view.node.type.shape)
            starts = np.clip([x.scalar for x in start_nodes], 0, room).tolist()
            strides = [1] * len(starts)
        else:
            return None
        layout = View.whole(operand).layout
        moved = []
        for axis, sliced_axis, start, stride in zip(layout, view.layout, starts, strides, strict=True):
            index = _index(sliced_axis, indices)
            if index is not None:
                moved.append((axis, Line(0, 0, start).plus(index, stride)))
        return self.solve(View.through(operand, layout), moved)

    def _of_constant(self, view: View, indices: Indices) -> Known:
        """A stored range of positions, or a stored matrix that is constant along its diagonals."""
        lines = [_index(axis, indices) for axis in view.layout]
        selection: list[slice | int] = []
        kept = []
        for line in lines:
            match line:
                case Line(0, 0, start):
                    selection.append(start)
                case Line(1, 0, start):
                    selection.append(slice(start, start + self.queries))
                    kept.append("query")
                case Line(0, 1, start):
                    selection.append(slice(start, start + self.keys))
                    kept.append("key")
                case _:
                    return None
        array = np.asarray(view.node.value)[tuple(selection)]
        if len(kept) == 1 and jnp.issubdtype(array.dtype, jnp.integer) and (np.diff(array) == 1).all():
            return Line(int(kept == ["query"]), int(kept == ["key"]), int(array[0]))
        if len(kept) != 2:
            return None
        matrix = array if kept == ["query", "key"] else array.T
        if not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
            return None
        return np.concatenate([matrix[:0:-1, 0], matrix[0]])


def _index(axis: Factors, indices: Indices) -> Line | None:
    if not axis:
        return ZERO
    return next((line for factors, line in indices if leaves(factors) == leaves(axis)), None)


def _as_line(known: Line | np.ndarray) -> Line | None:
    if isinstance(known, Line):
        return known
    return Line(0, 0, int(known)) if known.ndim == 0 and float(known).is_integer() else None
