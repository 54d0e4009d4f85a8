"""The L2 attack of Carlini and Wagner (2017): minimise |delta| ** 2 + c * max(confidence - loss, 0), searching for c.

>>> w = jnp.array([3.0, 4.0])
>>> nearest = cw(lambda x: x @ w - 5, jnp.zeros((1, 2)))
>>> print(f"{jnp.linalg.norm(nearest):.2f}")
1.00
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_jax._checks import check_int, check_range, known
from sneppx_jax._numerics import widen
from sneppx_jax.arc._geometry import Bounds, check_examples, displace, per_example, polar
from sneppx_jax.arc._staging import refusing_training_mode, stage
from sneppx_jax.arc.attacks import Examples, with_gradient

LEARNING_RATE = 0.2
BISECTIONS = 14
OVERSHOOT = 1e-3
"""Go this share of the distance past the boundary, so that other arithmetic agrees about the side."""


class _Best(NamedTuple):
    distance: Array  # Infinite until an attack succeeds.
    point: Array

    def or_nearer(self, other: "_Best") -> "_Best":
        return jax.tree.map(functools.partial(jnp.where, other.distance < self.distance), other, self)


def cw(
    loss_fn: Callable[[Examples], Float[Array, "batch *goals"]],
    x: Examples,
    *,
    steps: int = 100,
    searches: int = 6,
    confidence: float = 0.0,
    bounds: Bounds | None = None,
) -> Examples:
    """The nearest points found whose loss exceeds `confidence`. An example for which none is found stays as it is.

    Args:
        loss_fn: Positive where the attack has succeeded, as `margin_loss` is. Given a column for each of several
            goals, as from `class_margins`, every goal is attacked and the nearest success is kept.
        steps: Gradients to take for each value of c.
        searches: Values of c to try. The first comes from the gradient at `x`, so no setting depends on scale.
        bounds: The lowest and highest valid values: numbers, or arrays that broadcast to `x`.
    """
    check_int(1, steps=steps, searches=searches)
    check_range(0, **known(confidence=confidence))
    limits = check_examples(x, bounds)
    with refusing_training_mode():
        shape = jax.eval_shape(lambda x: loss_fn(x), x).shape

    def probe(point: Array, goal: Array) -> tuple[Array, Array]:
        return with_gradient(lambda x: (loss_fn(x)[:, goal] if len(shape) == 2 else loss_fn(x)) - confidence, point)

    goals = jnp.arange(shape[1] if len(shape) == 2 else 1)
    return _cw(stage(probe, x, jax.ShapeDtypeStruct((), goals.dtype)), x, goals, limits, steps, searches)


@functools.partial(jax.jit, static_argnames=("steps", "searches"))
def _cw(probe: Callable, x: Array, goals: Array, bounds: tuple | None, steps: int, searches: int) -> Array:
    x, bounds = jax.lax.stop_gradient((x, bounds))
    nothing = _Best(jnp.full_like(polar(x)[0], jnp.inf), x)

    def attack(best: _Best, goal: Array) -> tuple[_Best, None]:
        def visit(point: Array) -> tuple[_Best, Array]:
            losses, gradient = probe(point, goal)
            distance = jnp.where(per_example(losses > 0, x), polar(widen(point) - x)[0], jnp.inf)
            return _Best(distance, point), gradient

        losses, gradient = probe(x, goal)
        found = _search(visit, x, -per_example(losses, x), polar(gradient)[0], bounds, steps, searches)
        return best.or_nearer(_tighten(visit, x, found, bounds)), None

    return jax.lax.scan(attack, nothing, goals)[0].point


def _search(
    visit: Callable, x: Array, gap: Array, slope: Array, bounds: tuple | None, steps: int, searches: int
) -> _Best:
    """Descend for each c, measured as the distance `reach` at which the two terms would balance on a linear loss."""
    rates = LEARNING_RATE / 2 * (1 + jnp.cos(jnp.pi * jnp.arange(steps, dtype=slope.dtype) / steps))
    slope = jnp.where(slope > 0, slope, 1)
    clean, _ = visit(x)

    def search(carry: tuple, _: None) -> tuple[tuple, None]:
        best, reach, too_low, enough = carry

        def descend(carry: tuple[Array, _Best], rate: Array) -> tuple[tuple[Array, _Best], None]:
            delta, found = carry
            here, gradient = visit(displace(x, delta, bounds))
            pull = jnp.where(here.distance < jnp.inf, 0, jnp.nan_to_num(reach * (gradient / slope), posinf=0, neginf=0))
            delta += rate * (pull - delta)
            if bounds is not None:
                delta = jnp.clip(delta, bounds[0] - x, bounds[1] - x)
            return (delta, found.or_nearer(here)), None

        found = jax.lax.scan(descend, (jnp.zeros_like(widen(x)), clean), rates)[0][1]
        succeeded = found.distance < jnp.inf
        too_low, enough = jnp.where(succeeded, too_low, reach), jnp.where(succeeded, reach, enough)
        between = jnp.where(too_low > 0, jnp.sqrt(too_low) * jnp.sqrt(enough), jnp.minimum(reach / 2, found.distance))
        return (best.or_nearer(found), jnp.where(enough < jnp.inf, between, 10 * reach), too_low, enough), None

    # On the boundary itself the gap is 0, and any step that the dtype can hold will do.
    reach = jnp.maximum(2 * gap / slope, 8 * jnp.finfo(x.dtype).eps * polar(x)[0] + 1e-30)
    start = clean, reach, jnp.zeros_like(reach), jnp.full_like(reach, jnp.inf)
    return jax.lax.scan(search, start, length=searches)[0][0]


def _tighten(visit: Callable, x: Array, found: _Best, bounds: tuple | None) -> _Best:
    """Bisect the line from `x` to each success for the boundary."""

    def along(share: Array) -> _Best:
        return visit(displace(x, share * (widen(found.point) - x), bounds))[0]

    def halve(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (interval[0] + interval[1]) / 2
        succeeded = along(middle).distance < jnp.inf
        return jnp.where(succeeded, interval[0], middle), jnp.where(succeeded, middle, interval[1])

    _, share = jax.lax.fori_loop(0, BISECTIONS, halve, (jnp.zeros_like(found.distance), jnp.ones_like(found.distance)))
    tight = along(share * (1 + OVERSHOOT))
    return jax.tree.map(functools.partial(jnp.where, tight.distance < jnp.inf), tight, found)
