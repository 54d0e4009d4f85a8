"""The argument checks that need no JAX. Code that imports JAX anyway finds them in `checks`, with those of arrays."""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real


def check_int(minimum: int, **values: object) -> None:
    """Require each value to be an integer of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if int(value) < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_range(low: float, high: float = math.inf, *, open_low: bool = False, **values: object) -> None:
    """Require each value to be a number in [low, high), or in (low, high) with `open_low`."""
    for name, value in values.items():
        if not low <= _number(name, value) < high or (open_low and value == low):
            bracket = "(" if open_low else "["
            raise ValueError(f"{name} must be in {bracket}{low}, {high}), got {value}")


def check_share(*, open_low: bool = False, **values: object) -> None:
    """Require each value to be a number in [0, 1], or in (0, 1] with `open_low`."""
    for name, value in values.items():
        if not 0 <= _number(name, value) <= 1 or (open_low and value == 0):
            bracket = "(" if open_low else "["
            raise ValueError(f"{name} must be in {bracket}0, 1], got {value}")


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def check_choice(choices: Collection[object], **values: object) -> None:
    """Require each value to be one of `choices`."""
    for name, value in values.items():
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_takes(name: str, function: Callable[..., object], parameters: Sequence[str]) -> None:
    """Require a function that takes these positional arguments. Python's own error would name only a `<lambda>`."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:
        return  # A compiled function may have no signature.
    except TypeError as error:
        raise TypeError(f"{name} is called as {name}({', '.join(parameters)}), but: {error}") from None
