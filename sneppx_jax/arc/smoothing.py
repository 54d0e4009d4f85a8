"""Certification by randomised smoothing (Cohen et al. 2019).

The smoothed classifier gives the class that a function picks most often under Gaussian noise. If that class has
probability at least p, no change of L2 norm below sigma * ndtri(p) alters it.

>>> sign = lambda x: jnp.concatenate([-x, x], axis=1)
>>> certificate = certify(sign, jnp.array([[0.5], [0.0]]), sigma=0.5, key=jax.random.key(0))
>>> certificate.prediction.tolist(), bool(0.4 < certificate.radius[0] < 0.5)
([1, -1], True)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sneppx_jax._core.checks import check_array, check_int, check_range, known
from sneppx_jax.arc._geometry import check_examples
from sneppx_jax.arc.attacks import Examples
from sneppx_jax.rewrite.staging import stage
from sneppx_kernels.random_numbers.rules import normal

ABSTAIN = -1
MAX_SAMPLES = 10**7


class Certificate(NamedTuple):
    """Each example's smoothed prediction, and the L2 radius within which it holds."""

    prediction: Int[Array, " batch"]  # The smoothed classifier's, or ABSTAIN.
    radius: Float[Array, " batch"]  # 0 where it abstains.

    def accuracy(self, labels: Int[Array, " batch"], radius: ArrayLike = 0.0) -> Float[Array, " *radii"]:
        """The share of examples that are right, and certified at each `radius`.

        Args:
            labels: The right class of each example.
            radius: An L2 radius, or an array of them.
        """
        check_array("labels", labels, "batch", jnp.integer, batch=len(self.radius))
        right = (self.prediction == labels) & (self.prediction != ABSTAIN)

        def accuracy_at(one_radius: Array) -> Array:
            return (right & (self.radius >= one_radius)).mean()

        return jnp.vectorize(accuracy_at)(radius)


def certify(
    logits_fn: Callable[[Examples], Float[Array, "batch classes"]],
    x: Examples,
    *,
    sigma: float,
    key: PRNGKeyArray,
    samples: int = 10_000,
    selection_samples: int = 100,
    alpha: float = 0.001,
    batch_size: int = 4096,
) -> Certificate:
    """The smoothed prediction for each example, and an L2 radius within which it cannot change.

    Args:
        logits_fn: Scores each example by itself. A row with a NaN votes for no class.
        x: The examples, along the first axis.
        sigma: Standard deviation of the noise.
        key: Draws the noise.
        samples: Draws behind the Clopper-Pearson bound on the class's probability.
        selection_samples: Separate draws that choose the class.
        alpha: The probability that an example's certificate is wrong.
        batch_size: About how many noisy examples are held at once; never fewer than `x` has.
    """
    check_examples(x, None)
    check_int(1, samples=samples, selection_samples=selection_samples, batch_size=batch_size)
    check_range(1, MAX_SAMPLES + 1, samples=samples, selection_samples=selection_samples)
    check_range(0, open_low=True, **known(sigma=sigma))
    check_range(0, 1, open_low=True, alpha=alpha)

    def votes(noisy: Array) -> Array:
        logits = logits_fn(noisy)
        _, classes = check_array("logits_fn(x)", logits, "batch classes", batch=len(x))
        if classes < 2:
            raise ValueError(f"logits_fn(x) must have at least two classes, got shape {logits.shape}")
        predictions = jnp.where(jnp.isnan(logits).any(1), ABSTAIN, logits.argmax(1))
        return jax.nn.one_hot(predictions, classes, dtype=jnp.int32)

    draws_at_once = max(1, batch_size // max(len(x), 1))
    radii = _radius_by_votes(samples, alpha)
    return _certify(stage(votes, x), x, sigma, key, radii, selection_samples, samples, draws_at_once)


@functools.lru_cache(maxsize=8)
def _radius_by_votes(samples: int, alpha: float) -> np.ndarray:
    """The radius in sigmas for each number of votes, from float64 and rounded down. It is 0 for too few."""
    majorities = np.arange(samples // 2 + 1, samples + 1)
    least_probabilities = scipy.special.betaincinv(majorities, samples - majorities + 1, alpha)  # Clopper-Pearson
    radii = np.zeros(samples + 1, np.float32)
    radii[majorities] = np.maximum(scipy.special.ndtri(least_probabilities), 0)
    return radii * np.float32(1 - 2**-21)


@functools.partial(jax.jit, static_argnames=("selection_samples", "samples", "draws_at_once"))
def _certify(
    votes: Callable[[Examples], Int[Array, "batch classes"]],
    x: Array,
    sigma: Array,
    key: Array,
    radius_by_votes: Array,
    selection_samples: int,
    samples: int,
    draws_at_once: int,
) -> Certificate:
    chex.assert_shape(radius_by_votes, (samples + 1,))
    x, sigma = jax.lax.stop_gradient((x, sigma))

    def count_votes(key: Array, draws: int) -> Int[Array, "batch classes"]:
        chunk_size = min(draws_at_once, draws)

        def draw(number: Array) -> Array:
            noise = normal(jax.random.fold_in(key, number), x.shape, backend=None)
            noisy = (x + sigma * noise).astype(x.dtype)
            counted = number < draws  # The last chunk may reach past the end.
            return counted * votes(noisy)

        def add_chunk(chunk: Array, counts: Array) -> Array:
            numbers = chunk * chunk_size + jnp.arange(chunk_size)
            return counts + jax.vmap(draw)(numbers).sum(0, dtype=jnp.int32)

        no_votes = jnp.zeros_like(jax.eval_shape(votes, x))
        return jax.lax.fori_loop(0, math.ceil(draws / chunk_size), add_chunk, no_votes)

    selection_key, estimation_key = jax.random.split(key)
    chosen = count_votes(selection_key, selection_samples).argmax(1)
    counts = count_votes(estimation_key, samples)
    votes_for_chosen = jnp.take_along_axis(counts, chosen[:, None], 1)[:, 0]
    radius = sigma * radius_by_votes[votes_for_chosen]
    certified = radius > 0
    return Certificate(jnp.where(certified, chosen, ABSTAIN), jnp.where(certified, radius, 0))
