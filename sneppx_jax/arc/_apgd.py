"""Auto-PGD and its losses (Croce and Hein 2020): PGD with momentum, which halves its step whenever progress stalls."""

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax._core.numerics import widen
from sneppx_jax.arc._geometry import BALLS, Norm, per_example, select
from sneppx_jax.arc._scores import Batch, Classifier, Logits, Score, Worst, finite_logits, score_logits
from sneppx_jax.arc.attacks import Examples, class_margins

MOMENTUM = 0.25
RISING_SHARE = 0.75
"""The step is halved unless this share of the steps since the last checkpoint raised the loss."""

CHECKPOINT_PERCENTS = 22, 41, 57, 70, 80, 87, 93, 99
"""The paper's: each interval is 3% of the steps shorter than the one before, down to 6%."""


class Loss(enum.IntEnum):
    CROSS_ENTROPY = 0
    DLR = 1  # The difference of logits ratio.
    TARGETED_DLR = 2


class Goal(NamedTuple):
    """What to raise. It is data, so that one compiled loop serves every loss."""

    loss: Int[Array, ""]
    labels: Int[Array, " batch"]
    targets: Int[Array, " batch"]  # A column of `class_margins`, for the targeted loss.


class Slope(NamedTuple):
    loss: Float[Array, " batch"]
    gradient: Examples


SlopeFn = Callable[[Examples, Goal, PRNGKeyArray], tuple[Slope, Logits]]


def goal_loss(logits: Logits, goal: Goal) -> Float[Array, " batch"]:
    """The loss that `goal` names. With too few classes for its denominator, a DLR loss is the bare difference."""
    logits = finite_logits(logits)
    classes = logits.shape[1]
    margins = class_margins(logits, goal.labels)
    top, _ = jax.lax.top_k(logits, min(classes, 4))

    # Cross entropy is the softplus of this, so both rise along the same direction. This one never underflows.
    cross_entropy = jax.nn.logsumexp(margins, 1)

    dlr = margins.max(1)
    if classes >= 3:
        dlr /= top[:, 0] - top[:, 2] + 1e-12

    is_target = jnp.arange(classes - 1)[None] == goal.targets[:, None]
    targeted_dlr = jnp.where(is_target, margins, 0).sum(1)
    if classes >= 4:
        targeted_dlr /= top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12
    return jax.lax.select_n(goal.loss, cross_entropy, dlr, targeted_dlr)


def slope_and_logits(classifier: Classifier, x: Examples, goal: Goal, key: PRNGKeyArray) -> tuple[Slope, Logits]:
    """For one draw of the classifier's noise."""

    def losses_and_logits(x: Examples) -> tuple[Array, Logits]:
        logits = classifier(x, key)
        return goal_loss(logits, goal), logits

    losses, pullback, logits = jax.vjp(losses_and_logits, x, has_aux=True)
    (gradient,) = pullback(jnp.ones_like(losses))
    return Slope(losses, widen(gradient)), logits


class Schedule(NamedTuple):
    """Its arrays are as long as the longest run, so that a shorter one is not compiled again."""

    steps: int
    intervals: Int[np.ndarray, " capacity"]  # At a checkpoint, the steps since the one before. Elsewhere 0.


def schedule(steps: int, most_steps: int) -> Schedule:
    checkpoints = np.unique([math.ceil(percent * steps / 100) for percent in CHECKPOINT_PERCENTS])
    intervals = np.zeros(most_steps + 1, np.int32)
    intervals[checkpoints] = np.diff(checkpoints, prepend=0)
    return Schedule(steps, intervals)


class _Pace(NamedTuple):
    """Each example's step size, and the record that decides when to halve it."""

    step_size: Float[Array, " batch"]
    last_loss: Float[Array, " batch"]
    rises: Int[Array, " batch"]  # Since the last checkpoint.
    best_at_checkpoint: Float[Array, " batch"]
    halved_at_checkpoint: Bool[Array, " batch"]

    def update(self, loss: Array, best_loss: Array, interval: Array) -> tuple["_Pace", Bool[Array, " batch"]]:
        """The pace after a step, and which examples go back to their best point with half the step."""
        rises = self.rises + (loss > self.last_loss)
        oscillates = rises < RISING_SHARE * interval
        stalls = ~self.halved_at_checkpoint & (best_loss <= self.best_at_checkpoint)
        at_checkpoint = interval > 0
        halve = at_checkpoint & (oscillates | stalls)
        pace = _Pace(
            step_size=jnp.where(halve, self.step_size / 2, self.step_size),
            last_loss=jnp.where(halve, best_loss, loss),
            rises=jnp.where(at_checkpoint, 0, rises),
            best_at_checkpoint=jnp.where(at_checkpoint, best_loss, self.best_at_checkpoint),
            halved_at_checkpoint=jnp.where(at_checkpoint, halve, self.halved_at_checkpoint),
        )
        return pace, halve


class _Iterate(NamedTuple):
    point: Examples
    slope: Slope


class _State(NamedTuple):
    step: Int[Array, ""]
    point: Examples
    previous: Examples
    best: _Iterate  # By the loss.
    worst: Worst  # By the margin.
    pace: _Pace
    had_gradient: Bool[Array, " batch"]


@functools.partial(jax.jit, static_argnames=("norm", "draws"))
def apgd(
    slope_fn: SlopeFn, batch: Batch, goal: Goal, schedule: Schedule, key: PRNGKeyArray, *, norm: Norm, draws: int
) -> tuple[Examples, Bool[Array, " batch"]]:
    """The points of highest margin on a run from a random start, and which examples had a gradient to follow."""
    ball = BALLS[norm](batch.x, batch.eps, batch.box)
    start_key, noise_key = jax.random.split(key)
    lowest = jnp.full(len(batch.x), -jnp.inf, batch.eps.dtype)
    no_slope = Slope(jnp.zeros_like(lowest), jnp.zeros_like(widen(batch.x)))

    def measure(point: Examples, step: Array) -> tuple[Slope, Score]:
        """The slope, summed over fresh draws: expectation over transformation (Athalye et al. 2018)."""

        def add_draw(total: Slope, key: PRNGKeyArray) -> tuple[Slope, Logits]:
            slope, logits = slope_fn(point, goal, key)
            return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, slope), logits

        keys = jax.random.split(jax.random.fold_in(noise_key, step), draws)
        slope, logits = jax.lax.scan(add_draw, no_slope, keys)
        return slope, score_logits(logits, batch.labels)

    def advance(state: _State) -> _State:
        slope, score = measure(state.point, state.step)
        worst = state.worst.visit(state.point, score)
        here = _Iterate(state.point, slope)
        best = select(slope.loss > state.best.slope.loss, here, state.best)

        pace, halved = state.pace.update(slope.loss, best.slope.loss, schedule.intervals[state.step])
        here = select(halved, best, here)
        ascended = ball.ascend(here.point, here.slope.gradient, per_example(pace.step_size, batch.x))

        point = widen(here.point)
        starts_afresh = halved | (state.step == 0)
        momentum = per_example(jnp.where(starts_afresh, 0, MOMENTUM), batch.x)
        delta = (1 - momentum) * (ascended - point) + momentum * (point - state.previous)
        had_gradient = state.had_gradient | (jnp.abs(slope.gradient) > 0).reshape(len(point), -1).any(1)
        return _State(state.step + 1, ball.move(here.point, delta), here.point, best, worst, pace, had_gradient)

    def goes_on(state: _State) -> Array:
        can_move = state.had_gradient | (state.step == 0)
        return (state.step <= schedule.steps) & (can_move & ~state.worst.done).any()

    start = ball.sample(start_key)
    no_example = jnp.zeros_like(lowest, bool)
    pace = _Pace(
        step_size=jnp.full_like(lowest, 2 * batch.eps),
        last_loss=-lowest,  # The start is no rise.
        rises=jnp.zeros_like(lowest, jnp.int32),
        best_at_checkpoint=lowest,
        halved_at_checkpoint=no_example,
    )
    no_best = _Iterate(start, no_slope._replace(loss=lowest))
    state = _State(jnp.int32(0), start, start, no_best, Worst.before_any_visit(batch), pace, no_example)
    state = jax.lax.while_loop(goes_on, advance, state)
    return state.worst.point, state.had_gradient
