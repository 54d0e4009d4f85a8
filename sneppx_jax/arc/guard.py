"""The guard: rows that lie far from clean data, by Mahalanobis distance, are flagged and pulled back.

>>> clean = jax.random.normal(jax.random.key(0), (1000, 3))
>>> guard = Guard.calibrate(clean, false_positive_rate=0.05)
>>> guard.project(jnp.array([[0.0, 1, 0], [0, 9, 0]]))[1].tolist()
[False, True]
"""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax import ops
from sneppx_jax._checks import check_array, check_range, known
from sneppx_jax._norms import row_norms
from sneppx_jax._numerics import widen
from sneppx_kernels.runtime.dispatch import BackendName

Rows = Float[Array, "*batch dim"]

RIDGE = 1e-4
"""Added to the correlations' diagonal, so that features which repeat each other leave it invertible."""

VARIANCE_FLOOR = 1e-6
"""The variance of a constant feature, as a share of the mean variance."""

MIN_SPREAD, MAX_SPREAD = 1e-12, 1e15
"""The covariance holds squares, so the widest feature must vary by an amount between these."""

MOMENTUM = 0.95
THRESHOLD_STEP = 0.01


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
        rows, needed = math.prod(batch), 2 * max(math.ceil(1 / false_positive_rate) - 1, 2)
        if rows < needed:
            raise ValueError(f"false_positive_rate={false_positive_rate} needs {needed} clean rows, got {rows}")
        if not known(finite=jnp.isfinite(clean).all()).get("finite", True):
            raise ValueError("clean must be finite, but has NaN or infinite values")
        spread = jnp.ptp(widen(clean).reshape(rows, dim), 0)
        widest = known(widest=spread.max()).get("widest", 0)
        if widest and not MIN_SPREAD <= widest <= MAX_SPREAD:
            raise ValueError(
                f"clean must vary by {MIN_SPREAD:g} to {MAX_SPREAD:g}, but varies by {widest:g}; rescale it"
            )
        flagged = max(1, math.floor((rows // 2 + 1) * false_positive_rate))
        order = np.random.RandomState(0).permutation(rows)  # Rows may come sorted, or with their kinds in turn.
        return cls(*_calibrate(clean.reshape(rows, dim), order, flagged))

    @classmethod
    def from_moments(cls, mean: Float[Array, " dim"], covariance: Float[Array, "dim dim"], threshold: Array) -> Self:
        variances, eye = jnp.diag(covariance), jnp.eye(len(mean), dtype=mean.dtype)
        scale = jax.lax.rsqrt(jnp.where(variances > 0, variances, VARIANCE_FLOOR * variances.mean() + 1e-30))
        factor = jnp.linalg.cholesky(jnp.where(eye > 0, 1 + RIDGE, scale[:, None] * covariance * scale[None]))
        whitener = scale[:, None] * jax.scipy.linalg.solve_triangular(factor, eye, lower=True).T
        return cls(mean, covariance, whitener, jnp.asarray(threshold, mean.dtype))

    def score(self, x: Rows, backend: BackendName | None = None) -> Float[Array, " *batch"]:
        """Each row's Mahalanobis distance; infinite for a row that is not finite."""
        return self._measure(x, backend)[0]

    def project(self, x: Rows, backend: BackendName | None = None) -> tuple[Rows, Bool[Array, " *batch"]]:
        """`x` with the rows beyond the threshold moved straight back to it, and which those were.

        The gradient is the true one, so attacks see through it. A row that is not finite becomes the mean.
        """
        distance, offset = self._measure(x, backend)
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
        distance, offset = (x.reshape(-1, *x.shape[clean.ndim - 1 :]) for x in self._measure(clean, backend))
        in_range = jnp.isfinite(distance) & (jnp.abs(offset) < MAX_SPREAD).all(1)
        real = in_range & (True if mask is None else mask.ravel())
        count, offset = jnp.maximum(real.sum(), 1), jnp.where(real[:, None], offset, 0)
        rate = (1 - MOMENTUM) * real.any()
        shift = rate * offset.sum(0) / count
        products = ops.linear(offset.T, offset, backend=backend) / count
        spread = (1 - rate) * self.covariance + rate * products - jnp.outer(shift, shift)
        excess = (real & (distance > self.threshold)).sum() / count / false_positive_rate - real.any()
        threshold = self.threshold * jnp.exp(jnp.minimum(THRESHOLD_STEP * excess, 0.25))
        return self.from_moments(self.mean + shift, spread, threshold)

    def _measure(self, x: Rows, backend: BackendName | None) -> tuple[Array, Array]:
        check_array("x", x, "*batch dim", dim=len(self.mean))
        mean, whitener = jax.lax.stop_gradient((self.mean, self.whitener))
        offset = x.astype(mean.dtype) - jnp.broadcast_to(mean, x.shape)
        finite = jnp.isfinite(offset).all(-1)
        offset = jnp.where(finite[..., None], offset, 0)
        distance = row_norms(ops.linear(offset, whitener, backend=backend))
        return jnp.where(finite & ~jnp.isnan(distance), distance, jnp.inf), offset


@functools.partial(jax.jit, static_argnames="flagged")
def _calibrate(clean: Float[Array, "rows dim"], order: Int[Array, " rows"], flagged: int) -> Guard:
    fitted, held_out = widen(clean[order[::2]]), clean[order[1::2]]
    mean = fitted[0] + (fitted - fitted[:1]).mean(0)  # Exact for a constant feature.
    offset = fitted - mean[None]
    covariance = jnp.matmul(offset.T, offset, precision="highest") / (len(fitted) - 1)
    guard = Guard.from_moments(mean, covariance, jnp.array(jnp.inf))
    return guard._replace(threshold=jnp.sort(guard.score(held_out))[-flagged])
