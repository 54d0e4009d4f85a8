"""The chip's periodic response."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from sneppx_jax._core.checks import check_int
from sneppx_jax.photonic.settings import Number, check_numbers

MAX_MEASURED = 1.05
"""Measurements of a response that lies in [-1, 1] may be off by this much."""

MAX_SERIES = 1.3
"""The Fourier series of such a response may overshoot, up to 4 / pi for a square wave."""


class Tcos(NamedTuple):
    """The chip's periodic response as a Fourier series, clipped to [-1, 1].

    Attributes:
        cosines: Entry k - 1 is the amplitude of `cos(k u)`.
        sines: Likewise for `sin(k u)`.
        offset: The constant term.

    >>> Tcos(cosines=(0.75, 0.0, 0.25))(0.0).item()
    1.0
    """

    cosines: Sequence[Number] = (1.0,)
    sines: Sequence[Number] = ()
    offset: Number = 0.0

    def __call__(self, phases: ArrayLike) -> Array:
        """The response at each phase.

        Args:
            phases: In radians.
        """
        phases = jnp.asarray(phases)
        series = jnp.zeros_like(phases) + self.offset
        for wave, amplitudes in ((jnp.cos, self.cosines), (jnp.sin, self.sines)):
            for k, amplitude in enumerate(amplitudes, 1):
                series += amplitude * wave(k * phases)
        return jnp.clip(series, -1, 1)

    @classmethod
    def fit(cls, phases: ArrayLike, responses: ArrayLike, harmonics: int = 5) -> Self:
        """The least-squares fit to measurements of tcos.

        Args:
            phases: Where it was measured, in radians.
            responses: What was measured, in [-1, 1].
            harmonics: The number of cosines to fit, and of sines.
        """
        check_int(1, harmonics=harmonics)
        phases = np.asarray(phases, np.float64)
        responses = np.asarray(responses, np.float64)
        if phases.ndim != 1 or phases.shape != responses.shape:
            raise ValueError(
                f"phases and responses must be vectors of one length, got {phases.shape} and {responses.shape}"
            )
        if not (np.isfinite(phases).all() and np.isfinite(responses).all()):
            raise ValueError("phases and responses must be finite")
        angles = np.outer(phases, np.arange(1, harmonics + 1))
        design = np.column_stack([np.cos(angles), np.sin(angles), np.ones_like(phases)])
        solution, _, rank, _ = np.linalg.lstsq(design, responses, rcond=1e-4)
        if rank < len(solution):
            raise ValueError(f"{harmonics} harmonics need {len(solution)} or more phases spread over a whole period")
        _check_fit(phases, responses, design @ solution)
        *amplitudes, offset = solution.tolist()
        return cls(cosines=tuple(amplitudes[:harmonics]), sines=tuple(amplitudes[harmonics:]), offset=offset)


def _check_fit(phases: np.ndarray, responses: np.ndarray, fitted: np.ndarray) -> None:
    largest_measured = np.abs(responses).max()
    largest_fitted = np.abs(fitted).max()
    # Noise may carry the measurements beyond 1, and overshoot the fit. If both lie beyond it, the response does.
    both_too_large = largest_measured > MAX_MEASURED and largest_fitted > MAX_MEASURED
    if both_too_large or largest_measured > MAX_SERIES:
        span = f"[{responses.min():g}, {responses.max():g}]"
        raise ValueError(f"responses must lie in [-1, 1], but span {span}; rescale them")
    # Evenly spaced degrees can alias to a harmonic that explains much of the variance, so they must fit closely.
    may_be_degrees = np.ptp(phases) >= 180
    tolerated_share = 0.05 if may_be_degrees else 0.5
    if np.var(responses - fitted) > tolerated_share * np.var(responses) + 1e-12:
        raise ValueError(
            "the fit misses too much of the responses' variance; give phases in radians, or more harmonics"
        )


def check_response(tcos: Tcos) -> None:
    """Refuse a series that is not finite, or that clipping would distort."""
    coefficients = jax.tree.leaves(tcos)
    for coefficient in coefficients:
        check_numbers(-np.inf, open_low=True, tcos=coefficient)
    if any(isinstance(coefficient, jax.core.Tracer) for coefficient in coefficients):
        return
    phases = np.linspace(0, 2 * np.pi, 256)
    series = np.multiply.outer(np.asarray(tcos.offset), np.ones_like(phases))
    for wave, amplitudes in ((np.cos, tcos.cosines), (np.sin, tcos.sines)):
        for k, amplitude in enumerate(amplitudes, 1):
            series = series + np.multiply.outer(np.asarray(amplitude), wave(k * phases))
    if np.abs(series).max() > MAX_SERIES:
        raise ValueError(f"tcos must lie in [-1, 1], but spans [{series.min():.3g}, {series.max():.3g}]; rescale it")
