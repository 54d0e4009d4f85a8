"""Rank layers by what each costs on the chip: put one there at a time, and leave the others digital."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sneppx_jax._core.numerics import subkey
from sneppx_jax.photonic.assignment import Ranges
from sneppx_jax.photonic.batches import compiled_for_each
from sneppx_jax.photonic.placements import layer_names
from sneppx_jax.photonic.replacements import ProductCall
from sneppx_jax.photonic.survey import Survey
from sneppx_jax.rewrite.programs import Program

Selection = dict[str, np.ndarray]
"""For each stack, which of its layers are on the chip."""


@dataclasses.dataclass(frozen=True)
class Ranking:
    """What each layer costs when it alone is on the chip.

    If the function returns one number, such as a loss or an accuracy, a cost is the change in its mean over the
    batches. Otherwise it is the root-mean-square error of the results, relative to the digital ones.

    Attributes:
        costs: By the names of the layers, the largest in magnitude first. Each name is a key for `layers=`.
        together: The cost with all of them on the chip.
        digital: The function's number without the chip, or None if it returns more than one.
    """

    costs: dict[str, float]
    together: float
    digital: float | None

    def __repr__(self) -> str:
        measure = "Relative error" if self.digital is None else f"Change from {self.digital:.5g}"
        lines = [f"{measure} with one layer on the emulated chip; {self.together:+.3g} with all"]
        lines += [f"{cost:>+12.3g}  {name}" for name, cost in self.costs.items()]
        return "\n".join(lines)


def rank(surveys: Sequence[Survey], ranges: Ranges, key: Array | None, whole_stacks: bool) -> Ranking:
    """Which layers are on the chip is an argument of the compiled program, so one serves them all."""

    def run(survey: Survey, program: Program, selection: Selection, key: Array | None) -> Array:
        chips = survey.chips(key)

        def compute(call: ProductCall) -> Array:
            layer = call.placement.layer
            on_chip = functools.partial(call.with_own_chip, call.on_chip, chips[layer], ranges)
            return lax.cond(jnp.asarray(selection[layer])[call.index], on_chip, call.digital)

        return _as_vector(survey.call.result_arrays(survey.run(program, compute, key)))

    nothing, everything, candidates = _selections(surveys, whole_stacks)
    digital_numbers = []
    changes = np.zeros(1 + len(candidates))
    squared_errors = np.zeros_like(changes)
    squared_norm = 0.0
    for number, (_, run_batch) in enumerate(compiled_for_each(surveys, run)):
        batch_key = subkey(key, number)
        digital = run_batch(nothing, batch_key)
        squared_norm += float(_squared_distance(digital, jnp.where(jnp.isinf(digital), digital, 0)))
        if digital.size == 1:
            digital_numbers.append(digital.item())
        for place, selection in enumerate([everything, *candidates.values()]):
            result = run_batch(selection, batch_key)
            squared_errors[place] += float(_squared_distance(result, digital))
            if digital.size == 1:
                changes[place] += result.item() - digital.item()

    is_number = len(digital_numbers) == len(surveys)
    if not is_number and squared_norm == 0:
        raise ValueError("the digital results are all zero on these batches, so there is no relative error to rank by")
    together, *costs = (changes / len(surveys) if is_number else np.sqrt(squared_errors / squared_norm)).tolist()
    ranked = sorted(zip(candidates, costs, strict=True), key=lambda pair: _severity(pair[1]), reverse=True)
    return Ranking(dict(ranked), together, float(np.mean(digital_numbers)) if is_number else None)


def _selections(surveys: Sequence[Survey], whole_stacks: bool) -> tuple[Selection, Selection, dict[str, Selection]]:
    """No layer, every layer, and each candidate alone."""
    everything: Selection = {}
    for survey in surveys:
        for placement in survey.on_chip:
            devices = survey.devices[placement.layer]
            flags = everything.setdefault(placement.layer, np.zeros(len(devices), bool))
            flags[[index for index in placement.indices if devices[index] is not None]] = True
    nothing = {stack: np.zeros_like(flags) for stack, flags in everything.items()}
    if whole_stacks:
        return nothing, everything, {stack: nothing | {stack: flags} for stack, flags in everything.items()}

    candidates = {}
    for stack, flags in everything.items():
        names = layer_names(stack, len(flags))
        for index in np.flatnonzero(flags):
            candidates[names[index]] = nothing | {stack: np.arange(len(flags)) == index}
    return nothing, everything, candidates


def _as_vector(results: Sequence[Array]) -> Array:
    if not results:
        raise ValueError("to rank its layers, fn must return a number or arrays")
    floats = [x for x in results if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.concatenate([jnp.ravel(x).astype(jnp.float32) for x in floats or results])


@jax.jit
def _squared_distance(x: Array, y: Array) -> Array:
    return jnp.sum(jnp.where(x == y, 0, x - y) ** 2)  # Masked logits are infinite in both.


def _severity(cost: float) -> float:
    return math.inf if math.isnan(cost) else abs(cost)
