"""The numbers that describe a device. Each may be an array, for a batch of devices, and may be traced."""

import jax
import numpy as np
from jaxtyping import Array

from sneppx_jax._core.checks import check_int, check_range

Integer = int | np.ndarray | Array
Number = float | np.ndarray | Array


def known_values(setting: Number) -> list[object]:
    """What there is to check in a setting: nothing if it is traced."""
    if isinstance(setting, jax.core.Tracer):
        return []
    if isinstance(setting, np.ndarray | np.generic | jax.Array):
        return np.ravel(setting).tolist()
    return [setting]


def check_integers(low: int, high: int, **settings: Integer) -> None:
    """Require whole numbers in [low, high)."""
    for name, setting in settings.items():
        for value in known_values(setting):
            check_int(low, **{name: value})
            check_range(low, high, open_low=False, **{name: value})


def check_numbers(low: float, high: float = np.inf, *, open_low: bool = False, **settings: Number) -> None:
    """Require numbers in [low, high), or in (low, high) with `open_low`."""
    for name, setting in settings.items():
        for value in known_values(setting):
            check_range(low, high, open_low=open_low, **{name: value})


def none_if_zero(level: Number) -> Number | None:
    """None for the level of an effect that is known to be absent."""
    is_zero = not isinstance(level, jax.core.Tracer) and level == 0
    return None if is_zero else level
