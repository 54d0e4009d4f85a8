"""Which settings a sweep tries, and what each is called.

Args:
    low: The least value.
    high: The greatest value.
    share: A number from 0 to 1.
    more_digits: Significant digits to keep beyond the few that tell the range apart.

>>> expand({"lr": [0.1, 1], "width": [8]})
[{'lr': 0.1, 'width': 8}, {'lr': 1.0, 'width': 8}]
>>> expand({"lr": LogUniform(1e-4, 1e-1)}, samples=2) == expand({"lr": LogUniform(1e-4, 1e-1)}, samples=3)[:2]
True
"""

import difflib
import hashlib
import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

import jax
import numpy as np

from sneppx_jax._core.checks import check_int, check_range

MAX_TRIALS = 10_000
_MAX_DRAWS = 30 * MAX_TRIALS
_MAX_DIGITS = 8
_MAX_NAME = 120

Settings = dict[str, Any]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Uniform:
    """For random search: any number from `low` to `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        check_range(-math.inf, open_low=True, lowest=self.low)
        check_range(self.low, open_low=True, highest=self.high)

    def at(self, share: float, more_digits: int = 0) -> float:
        """The value that this share of the draws lies below."""
        return _rounded(self.low + share * (self.high - self.low), self.low, self.high, more_digits)


@dataclass(frozen=True)
class LogUniform:
    """For random search: a positive number, of which each order of magnitude is as likely."""

    low: float
    high: float

    def __post_init__(self) -> None:
        check_range(0, open_low=True, lowest=self.low)
        check_range(self.low, open_low=True, highest=self.high)

    def at(self, share: float, more_digits: int = 0) -> float:
        """The value that this share of the draws lies below."""
        return _rounded(self.low * (self.high / self.low) ** share, self.low, self.high, more_digits)


Space = Mapping[str, Iterable[Any] | Uniform | LogUniform]
_Axis = list[object] | Uniform | LogUniform
_Row = tuple[object, ...]


def _rounded(value: float, low: float, high: float, more_digits: int) -> float:
    """To the few digits that tell the range apart, so that a result can be typed again exactly."""
    digits = 3 + more_digits + max(0, round(math.log10(max(-low, high) / (high - low))))
    return float(min(max(float(f"{value:.{digits}g}"), low), high))


def plain_value(name: str, value: Any) -> Any:
    """A setting as a number, a text, None or a tuple of them."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        # A float32 stands for its shortest decimal, such as 0.1.
        value = float(str(value)) if value.ndim == 0 and value.dtype.kind == "f" else value.tolist()
    if isinstance(value, tuple | list):
        return tuple(plain_value(name, item) for item in value)
    if not isinstance(value, int | float | str | PurePath | None) or value != value:
        raise TypeError(f"{name} must take numbers, texts, None or tuples of them, got {value!r}; sweep a name for it")
    return str(value) if isinstance(value, PurePath) else value


def _choices(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not np.iterable(values):
        raise TypeError(f"{name} must have a list of values, a Uniform or a LogUniform; got {values!r}")
    choices = [plain_value(name, value) for value in itertools.islice(values, MAX_TRIALS + 1)]
    if not choices:
        raise ValueError(f"the grid is empty: {name} has no values")
    floats = any(isinstance(value, float) for value in choices)
    return [float(value) if floats and type(value) is int else value for value in choices]


def expand(space: Space, samples: int | None = None, search_seed: int = 0) -> list[Settings]:
    """Every combination, or so many different random ones. More samples add to the same first ones."""
    axes = {name: x if isinstance(x, Uniform | LogUniform) else _choices(name, x) for name, x in space.items()}
    check_int(0, search_seed=search_seed)
    rows = _grid(axes) if samples is None else _random_rows(axes, samples, search_seed)
    return [dict(zip(axes, row, strict=True)) for row in rows]


def distinct(values: Iterable[Value]) -> list[Value]:
    """The first of each, in order. Unlike a set, it tells 1 from True."""
    return list({repr(value): value for value in values}.values())


def _grid(axes: dict[str, _Axis]) -> Iterable[_Row]:
    columns = []
    for name, axis in axes.items():
        if not isinstance(axis, list):
            raise ValueError(f"{name} is a range, so samples must say how many settings to draw")
        columns.append(distinct(axis))
    check_trials(math.prod(map(len, columns)))
    return itertools.product(*columns)


def _random_rows(axes: dict[str, _Axis], samples: int, search_seed: int) -> Iterable[_Row]:
    """A draw that repeats an earlier one keeps more digits or, if it has no range, is replaced by the next."""
    check_int(1, samples=samples)
    check_trials(samples)
    lists = [axis for axis in axes.values() if isinstance(axis, list)]
    has_range = len(lists) < len(axes)
    if not has_range:
        samples = min(samples, math.prod(len(distinct(axis)) for axis in lists))
    streams = [np.random.RandomState([search_seed, zlib.crc32(name.encode())]) for name in axes]

    def value_at(axis: _Axis, share: float, more_digits: int) -> object:
        return axis[int(share * len(axis))] if isinstance(axis, list) else axis.at(share, more_digits)

    rows: dict[str, _Row] = {}
    for _ in range(_MAX_DRAWS):
        shares = [stream.random_sample() for stream in streams]
        for more_digits in range(_MAX_DIGITS if has_range else 1):
            row = tuple(value_at(axis, share, more_digits) for axis, share in zip(axes.values(), shares, strict=True))
            if repr(row) not in rows:
                rows[repr(row)] = row
                break
        if len(rows) == samples:
            return rows.values()
    raise ValueError(f"the space is too narrow to give {samples} different settings; draw fewer samples")


def check_trials(count: int) -> None:
    if count > MAX_TRIALS:
        raise ValueError(f"a sweep may have at most {MAX_TRIALS} trials, and this one has at least {count}")


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(str(name), known)
            hint = f"did you mean {similar[0]}?" if similar else f"choose from {', '.join(known) or 'none'}"
            raise ValueError(f"unknown hyperparameter {name!r}; {hint}")


def text(value: Any) -> str:
    return " ".join(map(text, value)) if isinstance(value, tuple) else str(value)


def folder_name(settings: Settings, seed: int) -> str:
    """Such as `lr=0.001,seed=0`. If that could not tell two trials apart on every file system, a digest does."""
    items: list[tuple[str, Any]] = [*sorted(settings.items()), ("seed", seed)]
    name = ",".join(f"{_safe(key)}={_safe(value)}" for key, value in items)
    is_exact = all(_safe(key) == key and _reads_back(value) for key, value in items)
    if is_exact and len(name) <= _MAX_NAME and name[0].isalpha():
        return name
    digest = hashlib.sha256(repr(items).encode()).hexdigest()[:10]
    return f"{name[:_MAX_NAME].lstrip('.-')},{digest}"


def _safe(value: object) -> str:
    return re.sub(r"[^a-z0-9_.+-]", "_", text(value).lower())


def _reads_back(value: object) -> bool:
    """Whether no other value is spelled alike in a folder's name."""
    if isinstance(value, str):
        return _safe(value) == value and value.isalpha() and value not in ("inf", "nan")
    return _safe(value) == repr(value)
