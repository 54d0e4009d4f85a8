"""Fit a device to products that were measured on real hardware."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array
from sneppx_jax.photonic.device import IDEAL, Device, unit_gain
from sneppx_jax.photonic.emulation import matmul
from sneppx_kernels.photonic.converters import rounded

Results = Float[np.ndarray, "rows columns"]

_DRAWS = 4
"""How many emulated units the measured errors are compared with."""


def fit_device(
    features: Float[Array | np.ndarray, "rows inner"],
    weights: Float[Array | np.ndarray, "columns inner"],
    measured: Float[Array | np.ndarray, "rows columns"],
    device: Device | Sequence[Device] = IDEAL,
) -> Device:
    """The device whose gain, noise and weight errors explain measurements of `features @ weights.T`.

    An error that is linear in the features is put down to the weights, and the rest to noise. The two levels are
    those at which the emulation has as much of each. The result has the measured gain, by its `npu_id` and
    `gain_std`, and weight errors of the measured size, but not the same ones.

    Args:
        features: More rows than each has elements, or else rows that are repeated.
        weights: Written to the hardware once, shortly before. Drift is not fitted.
        measured: The hardware's results, in the units of the exact product.
        device: What you know of the hardware: its bits, tiles and ranges. Of several candidates, the one whose
            rounding is closest to the measurements is taken.
    """
    rows, inner = check_array("features", features, "rows inner")
    columns, _ = check_array("weights", weights, "columns inner", inner=inner)
    check_array("measured", measured, "rows columns", rows=rows, columns=columns)
    for name, array in {"features": features, "weights": weights, "measured": measured}.items():
        if not np.isfinite(array).all() or not np.any(array):
            raise ValueError(f"{name} must be finite, and not all zeros")
    candidates = list(device) if isinstance(device, Sequence) else [device]
    if not candidates or not all(isinstance(each, Device) and not each.shape for each in candidates):
        raise TypeError(f"device must be one Device or a list of them, got {device!r}")

    data = _Measurements(jnp.float32(features), jnp.float32(weights), jnp.float32(measured))
    chosen = min(candidates, key=data.misfit)
    gain = data.gain(chosen)
    if not 0.5 < gain < 1.5:
        raise ValueError(f"measured is {gain:.3g} times features @ weights.T; give it in the units of that product")
    fitted = _with_errors(_with_gain(_without_errors(chosen), gain), data)
    return fitted.replace(drift=chosen.drift)


class _Measurements:
    """Errors grow with the ranges, so each result is weighed by the inverse of its row's and its column's."""

    def __init__(self, x: Array, w: Array, measured: Array) -> None:
        self.x = x
        self.w = w
        self.measured = np.asarray(rounded(measured), float)
        row_weights = _inverse_ranges(x)
        self.weighting = row_weights * _inverse_ranges(w).T
        vectors, singular_values, _ = np.linalg.svd(np.asarray(x, float) * row_weights, full_matrices=False)
        self.basis = vectors[:, singular_values > 1e-6 * singular_values[0]]  # Of what is linear in the features.
        if self.basis.shape[1] >= np.count_nonzero(row_weights):
            raise ValueError(
                f"{len(x)} rows cannot tell noise from weight errors; measure more than {x.shape[1]}, or each row twice"
            )

    def emulated(self, device: Device) -> Results:
        return np.asarray(matmul(self.x, self.w, device=device), float)

    def gain(self, device: Device) -> float:
        expected = self.emulated(_without_errors(device)) * self.weighting
        return float(np.sum(expected * self.measured * self.weighting) / max(np.sum(expected**2), 1e-300))

    def misfit(self, device: Device) -> float:
        expected = self.gain(device) * self.emulated(_without_errors(device))
        return float(np.sum(((self.measured - expected) * self.weighting) ** 2))

    def variances(self, errors: Results) -> np.ndarray:
        """The variance of what is not linear in the features, and how far that of the linear part exceeds it."""
        errors = errors * self.weighting
        rank = self.basis.shape[1]
        linear = np.sum((self.basis.T @ errors) ** 2)
        rest = (np.sum(errors**2) - linear) / (np.count_nonzero(self.weighting.any(1)) - rank)
        return np.array([rest, linear / rank - rest])


def _inverse_ranges(x: Array) -> np.ndarray:
    ranges = np.abs(np.asarray(x, float)).max(1, keepdims=True)
    return np.divide(1, ranges, out=np.zeros_like(ranges), where=ranges > 0)


def _without_errors(device: Device) -> Device:
    return device.replace(noise_std=0.0, gain_std=0.0, weight_noise_std=0.0, drift=None)


def _with_gain(device: Device, gain: float) -> Device:
    """A gain is drawn for each unit, so take a unit that lies about one standard deviation to that side of 1."""
    draws = np.asarray(unit_gain(jnp.arange(256, dtype=jnp.uint32), 1.0)) - 1
    unit = int(np.argmin(np.abs(draws - np.copysign(1, gain - 1))))
    return device.replace(npu_id=unit, gain_std=abs((gain - 1) / float(draws[unit])))


@jax.jit
def _draw(x: Array, w: Array, device: Device, levels: Array, number: int) -> Array:
    noisy = device.replace(noise_std=levels[0], weight_noise_std=levels[1], layer=number)
    return matmul(x, w, device=noisy, key=jax.random.key(number))


def _with_errors(device: Device, data: _Measurements) -> Device:
    """The method of simulated moments, which needs no formula for how errors pass through the converters."""
    expected = data.emulated(device)
    wanted = data.variances(data.measured - expected)
    levels = np.zeros(2, np.float32)

    def excess(which: int, level: float) -> float:
        levels[which] = level
        draws = [np.asarray(_draw(data.x, data.w, device, levels, number)) for number in range(_DRAWS)]
        return np.mean([data.variances(draw - expected)[which] for draw in draws]) - wanted[which]

    for which in (0, 1, 0, 1):  # Each level has a small effect on the other's variance.
        levels[which] = _root(functools.partial(excess, which))
    noise_std, weight_noise_std = levels.tolist()
    return device.replace(noise_std=noise_std, weight_noise_std=weight_noise_std)


def _root(excess: Callable[[float], float]) -> float:
    """The level at which a rising function is zero."""
    from scipy.optimize import brentq  # Slow to import.

    if excess(0.0) >= 0:
        return 0.0
    if excess(1.0) < 0:
        raise ValueError("the errors of measured are as large as the ranges; check its rows, columns and units")
    return brentq(excess, 0.0, 1.0, xtol=1e-7, rtol=1e-3)
