"""Which stored array the weights of a product come from, and so which layer it belongs to.

A layer is known by its weights and not by its place in the program. So one product in a scan over stacked weights is
many layers, and a layer that is called twice, or in each step of a loop, is one.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core

from sneppx_jax.photonic.names import Given, Role, look_up
from sneppx_jax.photonic.origins import Origin, features_side
from sneppx_jax.photonic.products import PRODUCT_PRIMITIVES, is_matrix
from sneppx_jax.rewrite.dataflow import operand_facts
from sneppx_jax.rewrite.evaluation import Iteration, Operand
from sneppx_jax.rewrite.programs import Path, Program, operand_types


class Pick(NamedTuple):
    """One of the `blocks` along an axis of stacked weights, each `size` long."""

    start: int | Iteration | Operand
    blocks: int
    size: int = 1


class Source(NamedTuple):
    """A stored array, and the way from it to one layer's weights."""

    name: str
    precedence: tuple[Role, int]  # Of two arrays that are combined, such as weights and their scales, the higher stays.
    picks: tuple[Pick, ...] = ()
    experts: Operand | None = None  # Where a batch of matrices is gathered, the number of each.
    made_by: frozenset[Path] = frozenset()  # The products of weights that have gone into it, as in `w + a @ b`.


class Activations(NamedTuple):
    """A value that depends on the features."""

    latest: Path = ()  # The last product that went into it.
    after: Source | None = None  # The weights of the last product that had any.


Fact = Source | Activations | None
"""None is for a value that leaves the source of other operands as it is, such as a literal."""

_SLICES = "slice", "split", "unstack", "dynamic_slice"


def operand_sources(
    program: Program, given: Mapping[int, Given], origins: Mapping[Path, Sequence[Origin]]
) -> dict[Path, list[Fact]]:
    """The sources of each equation's operands, by its path."""
    return operand_facts(program, _SourceAnalysis(given, origins))


class _SourceAnalysis:
    """The rules of a `dataflow.Analysis` whose facts are sources."""

    def __init__(self, given: Mapping[int, Given], origins: Mapping[Path, Sequence[Origin]]) -> None:
        self.given = given
        self.origins = origins
        self.unnamed: dict[int, Given] = {}

    def of_literal(self, literal: core.Literal) -> Fact:
        return None

    def of_constant(self, value: Array) -> Fact:
        numbered = Given(f"constant{len(self.unnamed)}", Role.UNKNOWN)
        name, role = look_up(self.given, value) or self.unnamed.setdefault(id(value), numbered)
        if role == Role.FEATURES:
            return Activations()
        return Source(name, (role, _known_size(value))) if np.ndim(value) else None

    def of_slices(self, scan: core.JaxprEqn, path: Path, scanned: Fact) -> Fact:
        if not isinstance(scanned, Source):
            return scanned
        return _picked(scanned, Pick(Iteration(path), scan.params["length"]))

    def of_results(self, equation: core.JaxprEqn, path: Path, operands: Sequence[Fact]) -> Sequence[Fact]:
        name = equation.primitive.name
        if name in PRODUCT_PRIMITIVES:
            return [self._of_product(equation, path, operands)]
        if name in _SLICES and isinstance(operands[0], Source):
            return _parts(operands[0], equation, path)
        if name == "gather" and isinstance(operands[0], Source) and _gathers_matrices(equation):
            return [_gathered(operands[0], equation, path)]
        if name == "select_n":
            _condition, *operands = operands
        return [_combined(operands)] * len(equation.outvars)

    def join(self, first: Fact, second: Fact) -> Fact:
        if first == second:
            return first
        return _combined([first, second]) if _are_one_layer(first, second) else Activations()

    def _of_product(self, equation: core.JaxprEqn, path: Path, operands: Sequence[Fact]) -> Fact:
        origins = self.origins[path]
        combined = _combined(operands)
        if isinstance(combined, Source) and not any(origin.may_hold_features for origin in origins):
            return combined._replace(made_by=combined.made_by | {path})
        weights = operands[1 - features_side(equation, origins)]
        return Activations(path, weights if isinstance(weights, Source) else preceding_layer(operands))


def _known_size(value: Array) -> int:
    """The number of elements, without the axes that are symbolic under `jax.export`."""
    return math.prod(size for size in np.shape(value) if not jax.export.is_symbolic_dim(size))


def preceding_layer(operands: Sequence[Fact]) -> Source | None:
    """The weights of the last layer that has gone into any of these values."""
    combined = _combined(operands)
    return combined.after if isinstance(combined, Activations) else None


def _combined(operands: Sequence[Fact]) -> Fact:
    activations = [fact for fact in operands if isinstance(fact, Activations)]
    if activations:
        return max(activations, key=lambda fact: fact.latest)
    sources = [fact for fact in operands if isinstance(fact, Source)]
    if not sources:
        return None
    made_by = frozenset(path for source in sources for path in source.made_by)
    return max(sources, key=lambda source: source.precedence)._replace(made_by=made_by)


def _are_one_layer(first: Fact, second: Fact) -> bool:
    """Whether two outcomes of a loop or branch come from the same weights, or one of them from literals alone."""
    match first, second:
        case Source() as one, Source() as other:
            return (one.name, one.picks, one.experts) == (other.name, other.picks, other.experts)
        case (Source() as only, None) | (None, Source() as only):
            return not only.picks and only.experts is None
    return False


def _picked(source: Source, pick: Pick) -> Source:
    return source._replace(picks=(*source.picks, pick)) if pick.blocks > 1 else source


def _parts(source: Source, equation: core.JaxprEqn, path: Path) -> list[Source]:
    """The sources of the results of one of `_SLICES`."""
    params = equation.params
    shape = operand_types(equation)[0].shape
    match equation.primitive.name:
        case "unstack":
            count = shape[params["axis"]]
            return [_picked(source, Pick(number, count)) for number in range(count)]
        case "split":
            axis = params["axis"]
            bounds = itertools.accumulate(map(int, params["sizes"]), initial=0)
            return [_sliced(source, axis, start, stop, shape[axis]) for start, stop in itertools.pairwise(bounds)]
        case "slice":
            for axis, (start, stop) in enumerate(zip(params["start_indices"], params["limit_indices"], strict=True)):
                source = _sliced(source, axis, start, stop, shape[axis])
        case "dynamic_slice":
            for axis, size in enumerate(params["slice_sizes"]):
                if size > 0:
                    source = _picked(source, Pick(Operand(path, 1 + axis), math.ceil(shape[axis] / size), size))
    return [source]


def _sliced(source: Source, axis: int, start: int, stop: int, length: int) -> Source:
    """A slice of length 1 is one layer of a stack. A longer one is a layer of its own, such as "w[:, 64:]"."""
    if stop - start == 1:
        return _picked(source, Pick(start, length))
    if start == 0:
        return source
    return source._replace(name=f"{source.name}[{':, ' * axis}{start}:]")


def _gathers_matrices(gather: core.JaxprEqn) -> bool:
    """Whether it takes whole matrices by their numbers along one axis, as `w[numbers]` does."""
    axes = gather.params["dimension_numbers"].start_index_map
    sizes = gather.params["slice_sizes"]
    return len(axes) == 1 and sizes[axes[0]] == 1 and is_matrix(sizes)


def _gathered(source: Source, gather: core.JaxprEqn, path: Path) -> Source:
    stack, numbers = operand_types(gather)
    if numbers.size != 1:
        return source._replace(experts=Operand(path, 1))
    (axis,) = gather.params["dimension_numbers"].start_index_map
    return _picked(source, Pick(Operand(path, 1), stack.shape[axis]))
