"""Run attacks on the examples that still stand, and keep each example's worst point.

The records are NumPy arrays. Examples go to the device in batches of one size, so each loop compiles once.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax.arc import _apgd, _square
from sneppx_jax.arc._geometry import Box, Norm
from sneppx_jax.arc._scores import SURE_DEVIATIONS, Batch, Classifier, Score, draw_logits, finite_logits, score_logits
from sneppx_jax.arc.attacks import Examples
from sneppx_jax.rewrite.staging import stage

Rows = Int[np.ndarray, " rows"]
"""Indices of examples."""

Points = Float[np.ndarray, "rows *features"]


class Problem(NamedTuple):
    """What a `Batch` holds, for all the examples and on the host."""

    x: Points
    labels: Int[np.ndarray, " examples"]
    eps: Float[np.ndarray, ""]
    box: Box | None


class Search:
    """The worst point so far for each example, and the classifier's `Score` there.

    Args:
        draws: Of the classifier's noise, for each point.
    """

    def __init__(
        self, classifier: Classifier, problem: Problem, key: PRNGKeyArray, *, norm: Norm, draws: int, batch_size: int
    ) -> None:
        self.problem = problem
        self.draws = draws
        self.batch_size = batch_size
        self._norm = norm
        self._rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))
        self._held_out_seed = self._rng.integers(2**31)

        self._classifier = stage(classifier, problem.x[:batch_size], self._new_key())
        self.differentiate(classifier)

        self.points = np.array(problem.x)
        self.score, self.clean_logits = self.judge(self.points, problem.labels, self._rng)
        self.clean_margin = self.score.margin.copy()

    def differentiate(self, classifier: Classifier) -> None:
        """From now on APGD follows this function's gradients. `had_gradient` records where there were any."""
        x, labels, _, _ = self._batch(np.arange(self.batch_size))
        goal = _apgd.Goal(jnp.int32(0), labels, targets=labels)  # Staging reads only the shapes and dtypes.
        self._slope_fn = stage(functools.partial(_apgd.slope_and_logits, classifier), x, goal, self._new_key())
        self.had_gradient = np.zeros(len(self.problem.x), bool)

    @property
    def fallen(self) -> Bool[np.ndarray, " examples"]:
        """Whether the classifier is wrong at each worst point, whatever its noise."""
        beyond_noise = self.score.margin >= SURE_DEVIATIONS * self.score.spread
        return np.asarray((self.score.accuracy == 0) & beyond_noise)

    def standing(self) -> Rows:
        """The examples that have not fallen. Those that kept the least of their clean margin come first."""
        rows = np.flatnonzero(~self.fallen)
        shortfall = -self.score.margin[rows] / np.maximum(np.abs(self.clean_margin[rows]), 1e-20)
        return rows[np.argsort(shortfall, kind="stable")]

    def held_out_accuracy(self) -> Float[np.ndarray, " examples"]:
        """At each worst point, from draws that had no part in choosing it. Every call has the same draws."""
        score, _ = self.judge(self.points, self.problem.labels, np.random.default_rng(self._held_out_seed))
        return np.asarray(score.accuracy, np.float64)

    def judge(
        self, points: Points, labels: Int[np.ndarray, " rows"], rng: np.random.Generator
    ) -> tuple[Score, Float[np.ndarray, "rows classes"]]:
        """The score at each point, and the mean logits."""
        results = [
            jax.device_get(_judge(self._classifier, points[batch], labels[batch], _key_from(rng), self.draws))
            for batch in self._batches(np.arange(len(points)))
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(points)], *results)

    def run_apgd(
        self, rows: Rows, loss: _apgd.Loss, schedule: _apgd.Schedule, targets: Int[np.ndarray, " examples"]
    ) -> None:
        def attack(rows: Rows) -> Examples:
            batch = self._batch(rows)
            goal = _apgd.Goal(jnp.int32(loss), batch.labels, jnp.asarray(targets[rows]))
            points, had_gradient = _apgd.apgd(
                self._slope_fn, batch, goal, schedule, self._new_key(), norm=self._norm, draws=self.draws
            )
            self.had_gradient[rows] |= np.asarray(had_gradient)
            return points

        self._run(attack, rows)

    def run_square(self, rows: Rows, queries: int, most_queries: int) -> None:
        def attack(rows: Rows) -> Examples:
            plan = _square.plan(self.points.shape[1:], self._norm, queries, most_queries, self._rng)
            keys = jax.random.split(self._new_key(), self.draws)
            return _square.square(self._classifier, self._batch(rows), plan, keys, norm=self._norm)

        self._run(attack, rows)

    def _run(self, attack: Callable[[Rows], Examples], rows: Rows) -> None:
        """Attack those of `rows` that stand. Keep each point that is worse when it is scored outside the attack."""
        rows = rows[~self.fallen[rows]]
        if not len(rows):
            return
        points = np.concatenate([np.asarray(attack(batch)) for batch in self._batches(rows)])[: len(rows)]
        found, _ = self.judge(points, self.problem.labels[rows], self._rng)
        is_worse = (found.margin > self.score.margin[rows]) | (found.accuracy == 0)
        self.points[rows[is_worse]] = points[is_worse]
        for record, values in zip(self.score, found, strict=True):
            record[rows[is_worse]] = values[is_worse]

    def _batches(self, rows: Rows) -> Iterator[Rows]:
        """The last batch repeats its rows until it is full."""
        for start in range(0, len(rows), self.batch_size):
            yield np.resize(rows[start : start + self.batch_size], self.batch_size)

    def _batch(self, rows: Rows) -> Batch:
        x, labels, eps, box = self.problem
        if box is not None:
            box = Box(*(bound if len(bound) == 1 else bound[rows] for bound in box))
        return Batch(*jax.device_put((x[rows], labels[rows], eps, box)))

    def _new_key(self) -> PRNGKeyArray:
        return _key_from(self._rng)


def _key_from(rng: np.random.Generator) -> PRNGKeyArray:
    return jax.random.key(rng.integers(2**31))


@functools.partial(jax.jit, static_argnames="draws")
def _judge(classifier: Classifier, x: Examples, labels: Array, key: PRNGKeyArray, draws: int) -> tuple[Score, Array]:
    logits = draw_logits(classifier, x, jax.random.split(key, draws))
    return score_logits(logits, labels), finite_logits(logits).mean(0)
