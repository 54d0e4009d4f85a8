"""What the attacks of `evaluate` share: a batch to attack, and how near a point comes to fooling the classifier.

A classifier is called as `logits_fn(x, key)` once for each draw of its noise. A deterministic one has a single draw.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from sneppx_jax._core.numerics import widen
from sneppx_jax.arc._geometry import Box, select
from sneppx_jax.arc.attacks import Examples, margin_loss

Logits = Float[Array, "batch classes"]
Classifier = Callable[[Examples, PRNGKeyArray], Logits]

HUGE = 1e15
"""Stands for an infinite logit or margin. Its square is still finite."""

SURE_DEVIATIONS = 3
"""A randomised classifier is surely fooled when its mean margin is this many standard deviations above 0."""


class Batch(NamedTuple):
    """Examples to attack, and how far they may move."""

    x: Examples
    labels: Int[Array, " batch"]
    eps: Float[Array, ""]
    box: Box | None


class Score(NamedTuple):
    """How a classifier does on each example, over the draws of its noise."""

    margin: Float[Array, " batch"]  # The mean of `margin_loss`.
    spread: Float[Array, " batch"]  # Its standard deviation.
    rounding: Float[Array, " batch"]  # How far other arithmetic might move it.
    accuracy: Float[Array, " batch"]  # The share of draws that give the label.
    has_nan: Bool[Array, " batch"]  # A draw with a NaN logit counts as wrong.

    @property
    def surely_wrong(self) -> Bool[Array, " batch"]:
        return self.margin > SURE_DEVIATIONS * self.spread + self.rounding


def finite_logits(logits: Logits) -> Logits:
    """Logits in at least float32, without the infinities that a mask or a logarithm gives."""
    return jnp.clip(widen(logits), -HUGE, HUGE)


def score_logits(logits: Float[Array, "draws batch classes"], labels: Int[Array, " batch"]) -> Score:
    relative_rounding = max(1e-4, 4 * float(jnp.finfo(logits.dtype).eps))
    logits = finite_logits(logits)
    has_nan = jnp.isnan(logits).any(2)
    margins = jnp.where(has_nan, HUGE, jax.vmap(margin_loss, (0, None))(logits, labels))
    largest = jnp.where(has_nan, 0, logits.max(2))
    right = (logits.argmax(2) == labels[None]) & ~has_nan
    return Score(
        margin=margins.mean(0),
        spread=margins.std(0),
        rounding=relative_rounding * jnp.abs(largest).mean(0),
        accuracy=right.mean(0),
        has_nan=has_nan.any(0),
    )


def draw_logits(classifier: Classifier, x: Examples, keys: Key[Array, " draws"]) -> Float[Array, "draws batch classes"]:
    return jax.lax.map(lambda key: classifier(x, key), keys)


class Worst(NamedTuple):
    """For each example, the point of highest margin so far. It stays once the classifier is surely wrong there."""

    point: Examples
    margin: Float[Array, " batch"]
    done: Bool[Array, " batch"]

    @classmethod
    def before_any_visit(cls, batch: Batch) -> Self:
        size = len(batch.x)
        return cls(batch.x, jnp.full(size, -jnp.inf, batch.eps.dtype), jnp.zeros(size, bool))

    def visit(self, point: Examples, score: Score) -> "Worst":
        margin = score.margin.astype(self.margin.dtype)
        is_worse = (margin > self.margin) & ~self.done
        return select(is_worse, Worst(point, margin, score.surely_wrong), self)
