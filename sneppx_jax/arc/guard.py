"""The guard: rows that lie far from clean data, by Mahalanobis distance, are flagged and pulled back.

Args:
    x: Rows, with their features last.
    clean: Rows of data that nobody has attacked.
    false_positive_rate: The share of clean rows that may be flagged.
    mask: False for the rows to leave out.

>>> clean = jax.random.normal(jax.random.key(0), (1000, 3))
>>> guard = Guard.calibrate(clean, false_positive_rate=0.05)
>>> guard.project(jnp.array([[0.0, 1, 0], [0, 9, 0]]))[1].tolist()
[False, True]
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax import ops
from sneppx_jax._core.checks import check_array, check_range, known
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.norms import row_norms
from sneppx_jax._core.numerics import widen
from sneppx_kernels.runtime.dispatch import BackendName

Rows = Float[Array, "*batch dim"]

RIDGE = 1e-4
"""Added to the correlations' diagonal, so that features which repeat each other leave it invertible."""

VARIANCE_FLOOR = 1e-6
"""The variance of a constant feature, as a share of the mean variance."""

MIN_SPREAD, MAX_SPREAD = 1e-12, 1e15
"""The covariance holds squares, so the widest feature must vary by an amount between these."""

MOMENTUM = 0.95
"""The share of the old moments in their moving averages."""

THRESHOLD_STEP, MAX_THRESHOLD_STEP = 0.01, 0.25
"""How far an update moves the logarithm of the threshold: if twice the wanted share is flagged, and at most."""


@brief_repr
class Guard(NamedTuple):
    """Statistics of clean data. They are state, so no gradient reaches them."""

    mean: Float[Array, " dim"]
    covariance: Float[Array, "dim dim"]
    whitener: Float[Array, "dim dim"]  # `(x - mean) @ whitener` has unit covariance.
    threshold: Float[Array, ""]

    @classmethod
    def calibrate(cls, clean: Rows, false_positive_rate: float = 0.01) -> Self:
        """Fit the statistics to a fixed random half of the rows, and the threshold to the other half.

        The threshold is their conformal quantile: a new row from the same source is flagged with a probability of
        at most `false_positive_rate`, and within 2 / rows of it, whatever the distribution.
        """
        *batch, dim = check_array("clean", clean, "*batch dim")
        check_range(0, 1, open_low=True, false_positive_rate=false_positive_rate)
        rows = math.prod(batch)
        held_out_needed = max(math.ceil(1 / false_positive_rate) - 1, 2)
        needed = 2 * held_out_needed
        if rows < needed:
            raise ValueError(f"false_positive_rate={false_positive_rate} needs {needed} clean rows, got {rows}")
        _check_values(clean)
        flagged = max(1, math.floor((rows // 2 + 1) * false_positive_rate))
        order = np.random.RandomState(0).permutation(rows)  # Rows may come sorted, or with their kinds in turn.
        return cls(*_calibrate(clean.reshape(rows, dim), order, flagged))

    @classmethod
    def from_moments(cls, mean: Float[Array, " dim"], covariance: Float[Array, "dim dim"], threshold: Array) -> Self:
        """The guard for data with this mean and covariance.

        Args:
            mean: The mean of each feature.
            covariance: The features' covariance matrix.
            threshold: The Mahalanobis distance above which a row is flagged.
        """
        variances = jnp.diag(covariance)
        floor = VARIANCE_FLOOR * variances.mean() + 1e-30
        inverse_std = jax.lax.rsqrt(jnp.where(variances > 0, variances, floor))
        correlations = inverse_std[:, None] * covariance * inverse_std[None]
        identity = jnp.eye(len(mean), dtype=mean.dtype)
        cholesky = jnp.linalg.cholesky(jnp.where(identity > 0, 1 + RIDGE, correlations))
        inverse_cholesky = jax.scipy.linalg.solve_triangular(cholesky, identity, lower=True)
        whitener = inverse_std[:, None] * inverse_cholesky.T
        return cls(mean, covariance, whitener, jnp.asarray(threshold, mean.dtype))

    def score(self, x: Rows, backend: BackendName | None = None) -> Float[Array, " *batch"]:
        """Each row's Mahalanobis distance; infinite for a row that is not finite."""
        distance, _ = self._distance_and_offset(x, backend)
        return distance

    def project(self, x: Rows, backend: BackendName | None = None) -> tuple[Rows, Bool[Array, " *batch"]]:
        """`x` with the rows beyond the threshold moved straight back to it, and which those were.

        The gradient is the true one, so attacks see through it. A row that is not finite becomes the mean.
        """
        distance, offset = self._distance_and_offset(x, backend)
        mean, threshold = jax.lax.stop_gradient((self.mean, self.threshold))
        flagged = distance > threshold
        shrink = threshold / jnp.where(flagged, distance, 1)
        pulled = jnp.broadcast_to(mean, x.shape) + shrink[..., None] * offset
        return jnp.where(flagged[..., None], pulled.astype(x.dtype), x), flagged

    def update(
        self,
        clean: Rows,
        false_positive_rate: float,
        mask: Bool[Array, " *batch"] | None = None,
        backend: BackendName | None = None,
    ) -> Self:
        """Follow data that drifts, such as a network's activations in training.

        The moments are moving averages. The threshold rises when too many of these unseen rows are flagged and falls
        when too few are, so it settles at the rate for any batch size.
        """
        distance, offset = self._distance_and_offset(clean, backend)
        distance = distance.reshape(-1)
        offset = offset.reshape(-1, len(self.mean))
        in_range = jnp.isfinite(distance) & (jnp.abs(offset) < MAX_SPREAD).all(1)
        usable = in_range if mask is None else in_range & mask.ravel()
        count = jnp.maximum(usable.sum(), 1)
        offset = jnp.where(usable[:, None], offset, 0)

        rate = (1 - MOMENTUM) * usable.any()  # Without a usable row, nothing changes.
        shift = rate * offset.sum(0) / count
        second_moment = ops.linear(offset.T, offset, backend=backend) / count
        covariance = (1 - rate) * self.covariance + rate * second_moment - jnp.outer(shift, shift)

        flagged_share = (usable & (distance > self.threshold)).sum() / count
        excess = flagged_share / false_positive_rate - usable.any()
        threshold = self.threshold * jnp.exp(jnp.minimum(THRESHOLD_STEP * excess, MAX_THRESHOLD_STEP))
        return self.from_moments(self.mean + shift, covariance, threshold)

    def _distance_and_offset(self, x: Rows, backend: BackendName | None) -> tuple[Float[Array, " *batch"], Rows]:
        """Each row's Mahalanobis distance and `x - mean`. For a row that is not finite they are infinity and zeros."""
        check_array("x", x, "*batch dim", dim=len(self.mean))
        mean, whitener = jax.lax.stop_gradient((self.mean, self.whitener))
        offset = x.astype(mean.dtype) - jnp.broadcast_to(mean, x.shape)
        finite = jnp.isfinite(offset).all(-1)
        offset = jnp.where(finite[..., None], offset, 0)
        distance = row_norms(ops.linear(offset, whitener, backend=backend))
        return jnp.where(finite & ~jnp.isnan(distance), distance, jnp.inf), offset


def _check_values(clean: Rows) -> None:
    """Require finite rows whose covariance float32 can hold. Traced rows cannot be checked."""
    if not known(finite=jnp.isfinite(clean).all()).get("finite", True):
        raise ValueError("clean must be finite, but has NaN or infinite values")
    spreads = jnp.ptp(widen(clean).reshape(-1, clean.shape[-1]), 0)
    widest = known(widest=spreads.max()).get("widest", 0)
    if widest and not MIN_SPREAD <= widest <= MAX_SPREAD:
        raise ValueError(f"clean must vary by {MIN_SPREAD:g} to {MAX_SPREAD:g}, but varies by {widest:g}; rescale it")


@functools.partial(jax.jit, static_argnames="flagged")
def _calibrate(clean: Float[Array, "rows dim"], order: Int[Array, " rows"], flagged: int) -> Guard:
    """Fit to every second row in this order, with a threshold that `flagged` of the others reach."""
    chex.assert_shape(order, (len(clean),))
    fitted = widen(clean[order[::2]])
    held_out = clean[order[1::2]]
    mean = fitted[0] + (fitted - fitted[:1]).mean(0)  # Exact for a constant feature.
    offset = fitted - mean[None]
    covariance = jnp.matmul(offset.T, offset, precision="highest") / (len(fitted) - 1)
    guard = Guard.from_moments(mean, covariance, jnp.array(jnp.inf))
    distances = jnp.sort(guard.score(held_out))
    return guard._replace(threshold=distances[-flagged])
