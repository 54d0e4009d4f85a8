"""The L2 attack of Carlini and Wagner (2017): minimise |delta| ** 2 + c * max(confidence - loss, 0), searching for c.

>>> w = jnp.array([3.0, 4.0])
>>> nearest, distances = cw(lambda x: x @ w - 5, jnp.zeros((1, 2)), return_distances=True)
>>> print(f"{distances[0]:.2f}")
1.00
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_int, check_range, known
from sneppx_jax._core.numerics import widen
from sneppx_jax.arc._geometry import Bounds, Box, check_examples, displace, per_example, polar, select
from sneppx_jax.arc.attacks import Examples, with_gradient
from sneppx_jax.rewrite.staging import refusing_training_mode, stage

LEARNING_RATE = 0.2
BISECTIONS = 14
OVERSHOOT = 1e-3
"""Go this share of the distance past the boundary, so that other arithmetic agrees about the side."""


class _Candidate(NamedTuple):
    """A point for each example, and its distance from that example. The distance is infinite where the attack fails."""

    distance: Array
    point: Array

    @property
    def succeeded(self) -> Array:
        return self.distance < jnp.inf

    def or_nearer(self, other: "_Candidate") -> "_Candidate":
        return select((other.distance < self.distance).ravel(), other, self)


_Visit = Callable[[Array], tuple[_Candidate, Array]]
"""Gives a point as a candidate, and the gradient of the loss there."""


class _Search(NamedTuple):
    """The state of the search for c. Each c is held as its reach: where both terms would balance on a linear loss."""

    best: _Candidate
    reach: Array  # The next to try.
    too_low: Array  # The last that failed, or 0.
    enough: Array  # The last that succeeded, or infinity.


GoalsFn = Callable[[Examples], Float[Array, "batch *goals"]]


@overload
def cw(
    loss_fn: GoalsFn,
    x: Examples,
    *,
    steps: int = ...,
    searches: int = ...,
    confidence: float = ...,
    bounds: Bounds | None = ...,
    return_distances: Literal[False] = ...,
) -> Examples: ...


@overload
def cw(
    loss_fn: GoalsFn,
    x: Examples,
    *,
    steps: int = ...,
    searches: int = ...,
    confidence: float = ...,
    bounds: Bounds | None = ...,
    return_distances: Literal[True],
) -> tuple[Examples, Float[Array, " batch"]]: ...


def cw(
    loss_fn: GoalsFn,
    x: Examples,
    *,
    steps: int = 100,
    searches: int = 6,
    confidence: float = 0.0,
    bounds: Bounds | None = None,
    return_distances: bool = False,
) -> Examples | tuple[Examples, Float[Array, " batch"]]:
    """The nearest points found whose loss exceeds `confidence`. An example for which none is found stays as it is.

    Args:
        loss_fn: Positive where the attack has succeeded, as `margin_loss` is. Given a column for each of several
            goals, as from `class_margins`, every goal is attacked and the nearest success is kept.
        x: The clean examples, along the first axis.
        steps: Gradients to take for each value of c.
        searches: Values of c to try. The first comes from the gradient at `x`, so no setting depends on scale.
        confidence: The margin by which an attack must succeed.
        bounds: The lowest and highest valid values: numbers, or arrays that broadcast to `x`.
        return_distances: Also return each point's L2 distance from its example, which is infinite where none is found.
    """
    check_int(1, steps=steps, searches=searches)
    check_range(0, **known(confidence=confidence))
    box = check_examples(x, bounds)
    with refusing_training_mode():
        # JAX caches traces by the function object, so it gets a new one.
        loss_shape = jax.eval_shape(lambda x: loss_fn(x), x).shape
    has_goals = len(loss_shape) == 2

    def loss_and_gradient(point: Array, goal: Array) -> tuple[Array, Array]:
        def excess_loss(point: Array) -> Array:
            losses = loss_fn(point)
            return (losses[:, goal] if has_goals else losses) - confidence

        return with_gradient(excess_loss, point)

    goals = jnp.arange(loss_shape[1] if has_goals else 1)
    staged = stage(loss_and_gradient, x, jax.ShapeDtypeStruct((), goals.dtype))
    best = _cw(staged, x, goals, box, steps, searches)
    return (best.point, best.distance.ravel()) if return_distances else best.point


@functools.partial(jax.jit, static_argnames=("steps", "searches"))
def _cw(
    loss_and_gradient: Callable[[Array, Array], tuple[Array, Array]],
    x: Array,
    goals: Array,
    box: Box | None,
    steps: int,
    searches: int,
) -> _Candidate:
    x, box = jax.lax.stop_gradient((x, box))

    def attack(best: _Candidate, goal: Array) -> tuple[_Candidate, None]:
        def visit(point: Array) -> tuple[_Candidate, Array]:
            losses, gradient = loss_and_gradient(point, goal)
            succeeded = per_example(losses > 0, x)
            distance = polar(widen(point) - x).length
            return _Candidate(jnp.where(succeeded, distance, jnp.inf), point), gradient

        losses, gradient = loss_and_gradient(x, goal)
        gap = -per_example(losses, x)
        slope = polar(gradient).length
        found = _search(visit, x, gap, slope, box, steps, searches)
        return best.or_nearer(_tighten(visit, x, found, box)), None

    failure = _Candidate(jnp.full_like(polar(x).length, jnp.inf), x)
    best, _ = jax.lax.scan(attack, failure, goals)
    return best


def _search(
    visit: _Visit, x: Array, gap: Array, slope: Array, box: Box | None, steps: int, searches: int
) -> _Candidate:
    """The nearest success over several values of c. At `x`, the loss has this slope and is `gap` short of success."""
    rates = LEARNING_RATE / 2 * (1 + jnp.cos(jnp.pi * jnp.arange(steps, dtype=slope.dtype) / steps))
    slope = jnp.where(slope > 0, slope, 1)
    clean, _ = visit(x)

    def descend(reach: Array) -> _Candidate:
        """Gradient descent for one value of c."""

        def step(carry: tuple[Array, _Candidate], rate: Array) -> tuple[tuple[Array, _Candidate], None]:
            delta, found = carry
            here, gradient = visit(displace(x, delta, box))
            pull = jnp.nan_to_num(reach * (gradient / slope), posinf=0, neginf=0)
            pull = jnp.where(here.succeeded, 0, pull)  # After a success, only the distance is left to minimise.
            delta += rate * (pull - delta)
            if box is not None:
                delta = jnp.clip(delta, box.low - x, box.high - x)
            return (delta, found.or_nearer(here)), None

        (_, found), _ = jax.lax.scan(step, (jnp.zeros_like(widen(x)), clean), rates)
        return found

    def try_next(search: _Search, _: None) -> tuple[_Search, None]:
        found = descend(search.reach)
        too_low = jnp.where(found.succeeded, search.too_low, search.reach)
        enough = jnp.where(found.succeeded, search.reach, search.enough)

        # Grow until one value succeeds, shrink until one fails, and then take the geometric mean of the two.
        larger = 10 * search.reach
        smaller = jnp.minimum(search.reach / 2, found.distance)
        between = jnp.sqrt(too_low) * jnp.sqrt(enough)
        reach = jnp.where(enough < jnp.inf, jnp.where(too_low > 0, between, smaller), larger)
        return _Search(search.best.or_nearer(found), reach, too_low, enough), None

    # On the boundary itself the gap is 0, and any step that the dtype can hold will do.
    smallest_step = 8 * jnp.finfo(x.dtype).eps * polar(x).length + 1e-30
    reach = jnp.maximum(2 * gap / slope, smallest_step)
    start = _Search(clean, reach, too_low=jnp.zeros_like(reach), enough=jnp.full_like(reach, jnp.inf))
    search, _ = jax.lax.scan(try_next, start, length=searches)
    return search.best


def _tighten(visit: _Visit, x: Array, found: _Candidate, box: Box | None) -> _Candidate:
    """Bisect the line from `x` to each success for the boundary."""

    def candidate_at(fraction: Array) -> _Candidate:
        delta = fraction * (widen(found.point) - x)
        candidate, _ = visit(displace(x, delta, box))
        return candidate

    def halve(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        failing, succeeding = interval
        middle = (failing + succeeding) / 2
        succeeded = candidate_at(middle).succeeded
        return jnp.where(succeeded, failing, middle), jnp.where(succeeded, middle, succeeding)

    whole_line = jnp.zeros_like(found.distance), jnp.ones_like(found.distance)
    _, fraction = jax.lax.fori_loop(0, BISECTIONS, halve, whole_line)
    tight = candidate_at(fraction * (1 + OVERSHOOT))
    return select(tight.succeeded.ravel(), tight, found)
