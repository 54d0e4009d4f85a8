"""The cells that store a product's weights, with errors that persist and a decay over time."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sneppx_jax._core.numerics import in_any_example
from sneppx_jax.photonic.settings import Integer, Number, check_numbers, known_values
from sneppx_kernels.random_numbers import rules as random_numbers

_ERRORS, _EXPONENTS = range(2)
"""The two random properties of a cell."""


class Drift(NamedTuple):
    """A stored weight decays by the factor `(1 + time / t0) ** -nu`, where each cell has its own exponent `nu`.

    The law and the defaults are those of aihwkit's model of phase-change memory, at large conductances. For a
    photonic chip they are an assumption.

    Attributes:
        time: Seconds since the weights were written.
        exponent: The mean of `nu` over the cells.
        exponent_std: Its standard deviation. This spread is what compensation cannot undo.
        t0: Seconds from writing a cell to its first reading.
        compensated: Whether results are divided, digitally, by the mean factor, as reference cells would measure it.
            That amplifies the noise and the rounding errors of the outputs too.
    """

    time: Number
    exponent: Number = 0.049
    exponent_std: Number = 0.008
    t0: Number = 20.0
    compensated: bool | np.ndarray | Array = True


def check_drift(drift: Drift) -> None:
    if not isinstance(drift, Drift):
        raise TypeError(f"drift must be a Drift, such as Drift(time=3600.0); got {drift!r}")
    for name in ("time", "exponent", "exponent_std"):
        check_numbers(0, np.inf, open_low=False, **{f"drift.{name}": getattr(drift, name)})
    check_numbers(0, np.inf, open_low=True, **{"drift.t0": drift.t0})
    if not all(isinstance(value, bool) for value in known_values(drift.compensated)):
        raise TypeError(f"drift.compensated must be True or False, got {drift.compensated!r}")


def _log_age(drift: Drift) -> Array:
    return jnp.log1p(jnp.float32(drift.time) / jnp.float32(drift.t0))


def compensation(drift: Drift) -> Array:
    """What results are multiplied by. A cell's factor is log-normal, so its mean has a closed form."""
    log_age = _log_age(drift)
    log_of_mean = (drift.exponent_std * log_age) ** 2 / 2 - drift.exponent * log_age
    return jnp.where(drift.compensated, jnp.exp(-log_of_mean), 1).astype(jnp.float32)


def unit_key(npu_id: Integer) -> Array:
    """The key of everything that is drawn once for a unit."""
    return jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), jnp.uint32(npu_id))


class Cells(NamedTuple):
    """A block of cells. Its key comes from the unit and the layer, never from a call."""

    key: Array
    error_std: Number | None
    drift: Drift | None

    def block(self, number: Integer) -> Cells:
        """Cells of the same kind, whose errors are independent of these."""
        return self._replace(key=jax.random.fold_in(self.key, jnp.uint32(number)))

    def read_back(self, weights: Float[Array, "_ _"], full_scale: Array, inner_axis: int) -> Float[Array, "_ _"]:
        """What the cells hold, after these weights were written to them. Errors are shares of `full_scale`."""
        if self.error_std is not None:
            error_std = jnp.float32(self.error_std)

            def with_errors(weights: Array) -> Array:
                return weights + error_std * full_scale * self._normals(_ERRORS, weights.shape, inner_axis)

            # The level of a traced device is usually 0, and then nothing is drawn.
            weights = lax.cond(in_any_example(lax.stop_gradient(error_std) != 0), with_errors, lambda w: w, weights)
        if self.drift is not None:
            deviations = self._normals(_EXPONENTS, weights.shape, inner_axis)
            exponents = self.drift.exponent + self.drift.exponent_std * deviations
            weights *= jnp.exp(-exponents * _log_age(self.drift)).astype(jnp.float32)
        return weights

    def _normals(self, kind: int, shape: tuple[int, ...], inner_axis: int) -> Array:
        """A number for each cell, which depends on its place but not on the matrix's size or layout."""
        key = jax.random.fold_in(self.key, kind)
        rows, columns = shape
        return random_numbers.normal_table(key, (rows, columns), transposed=inner_axis == 1, backend=None)
