"""The Gaussian mechanism: its exact privacy curve (Balle and Wang 2018), a budget, and noise that nobody can replay.

A release with noise multiplier z is mu-GDP for mu = 1 / z, and over rounds the mu ** 2 add (Dong et al. 2022):

    delta(epsilon) = Phi(mu / 2 - epsilon / mu) - exp(epsilon) * Phi(-mu / 2 - epsilon / mu)

Args:
    epsilon: The privacy budget for all rounds together.
    delta: The probability with which that bound may fail.
    rounds: The number of releases.
    shares: How many budgets cover the same data.
    cost: A part of the budget, in the units of `Budget.used`.

>>> print(f"{noise_multiplier(1.0, 1e-5):.4f}")
3.7306
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from scipy.special import log_ndtr

from sneppx_jax._core.checks import check_array, check_int, check_range, known
from sneppx_jax._settings.stages import check_budget
from sneppx_jax.fm.entropy import secret_normal

UNITS = 2**30
"""A whole budget. It is counted in integers, so rounding never buys another round."""

MAX_ROUNDS = 2**15


def noise_multiplier(epsilon: float, delta: float, rounds: int = 1) -> float:
    """The least noise, in sensitivities, for which `rounds` releases are together (epsilon, delta)-private."""
    check_budget(epsilon, delta, rounds)

    def is_private(multiplier: float) -> bool:
        return _log_delta(epsilon, 1 / multiplier) <= math.log(delta)

    return math.sqrt(rounds) * _bisect_least(is_private)


def _log_delta(epsilon: float, mu: float) -> float:
    """The logarithm of the privacy curve, from those of its two terms."""
    log_first = log_ndtr(mu / 2 - epsilon / mu)
    log_second = epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    if log_second < log_first:
        return log_first + math.log(-math.expm1(log_second - log_first))
    return log_first  # Rounding has cancelled the difference, of which the first term is an upper bound.


def _bisect_least(holds: Callable[[float], bool]) -> float:
    """The least positive number for which a monotone condition holds. It is rounded up, so that it does hold."""
    low, high = 1e-12, 1e12
    for _ in range(64):
        middle = math.sqrt(low * high)
        if holds(middle):
            high = middle
        else:
            low = middle
    return high


class Budget(NamedTuple):
    """What may be spent and what has been. It holds its own total, so a checkpoint restores both."""

    mu: Float[Array, ""]
    log_delta: Float[Array, ""]
    cost: Int[Array, ""]  # Of one round, in UNITS.
    used: Int[Array, ""]
    exposed: Bool[Array, ""]  # A sync without privacy has happened.

    @classmethod
    def create(cls, epsilon: float, delta: float, rounds: int = 1, shares: int = 1) -> Self:
        """One of `shares` equal budgets, which are (epsilon, delta)-private all together."""
        check_budget(epsilon, delta, rounds)
        check_int(1, shares=shares)
        check_range(1, MAX_ROUNDS + 1, rounds=rounds)
        mu = (1 - 1e-5) / noise_multiplier(epsilon, delta, shares)  # The margin covers float32.
        return cls(
            mu=jnp.float32(mu),
            log_delta=jnp.float32(math.log(delta)),
            cost=jnp.int32(UNITS // rounds),
            used=jnp.int32(0),
            exposed=jnp.bool(False),
        )

    @property
    def rounds_left(self) -> Int[Array, ""]:
        return (UNITS - self.used) // self.cost

    def multiplier(self, cost: Int[Array, ""]) -> Float[Array, ""]:
        """The noise multiplier that spends exactly `cost`."""
        return jnp.sqrt(UNITS / jnp.float32(cost)) / self.mu

    def epsilon_spent(self) -> float:
        """The epsilon of all syncs so far, at the budget's delta. Call it outside `jit`."""
        if self.exposed:
            return math.inf
        if not self.used:
            return 0.0
        mu_spent = float(self.mu) * math.sqrt(int(self.used) / UNITS)
        log_delta = float(self.log_delta)
        return _bisect_least(lambda epsilon: _log_delta(epsilon, mu_spent) <= log_delta)


def gaussian_mechanism(
    total: Float[Array, "*shape"],
    sensitivity: float | Array,
    multiplier: float | Array,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "*shape"]:
    """`total` plus Gaussian noise with standard deviation `multiplier * sensitivity`.

    Without a `key`, the noise comes from the operating system. It is independent for each call, each step of a loop,
    each lane of a `vmap` and each device of a `shard_map`. With one, it is a function of the key alone.

    Args:
        total: A sum over private data.
        sensitivity: How far one entry can move `total`, in L2 norm.
        multiplier: The noise in sensitivities, as from `noise_multiplier`.
        key: Makes the noise repeatable. Whoever knows it can subtract the noise.
    """
    check_array("total", total, "*batch", jnp.number)
    if jnp.iscomplexobj(total):
        raise TypeError("total must be real, or its imaginary part would get no noise; stack the two parts")
    check_range(0, open_low=True, **known(sensitivity=sensitivity, multiplier=multiplier))
    # Straight to floats, since JAX would wrap NumPy's 64-bit integers to 32 bits.
    total = jnp.asarray(total, jnp.result_type(total, jnp.float32))
    return total + noise_for(total, multiplier * sensitivity, key)


def noise_for(total: Array, std: float | Array, key: PRNGKeyArray | None, number: int | Array = 0) -> Array:
    """Noise that is new for each `number`, even with the same key: equal noise on two sums would cancel."""
    chex.assert_type(total, float)
    if key is None:
        normal = secret_normal(total)
    else:
        normal = jax.random.normal(jax.random.fold_in(key, number), total.shape, total.dtype)
    # A traced level cannot be refused. It gives NaN, since without noise the total would be published as it is.
    is_positive = jnp.asarray(std, total.dtype) > 0
    return jnp.where(is_positive, std, jnp.nan) * normal
