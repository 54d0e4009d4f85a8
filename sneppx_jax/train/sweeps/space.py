"""Which settings a sweep tries, and what each is called.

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
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from sneppx_jax._checks import check_int, check_range

MAX_TRIALS = 10_000

Settings = dict[str, Any]


@dataclass(frozen=True)
class Uniform:
    """For random search: any number from `low` to `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        check_range(-math.inf, open_low=True, lowest=self.low)
        check_range(self.low, open_low=True, highest=self.high)

    def at(self, share: float) -> float:
        return _rounded(self.low + share * (self.high - self.low), self.low, self.high)


@dataclass(frozen=True)
class LogUniform:
    """For random search: a positive number, of which each order of magnitude is as likely."""

    low: float
    high: float

    def __post_init__(self) -> None:
        check_range(0, open_low=True, lowest=self.low)
        check_range(self.low, open_low=True, highest=self.high)

    def at(self, share: float) -> float:
        return _rounded(self.low * (self.high / self.low) ** share, self.low, self.high)


Space = Mapping[str, Iterable[Any] | Uniform | LogUniform]


def _rounded(value: float, low: float, high: float) -> float:
    """To the few digits that tell the range apart, so that a result can be typed again exactly."""
    digits = 3 + max(0, round(math.log10(max(-low, high) / (high - low))))
    return float(min(max(float(f"{value:.{digits}g}"), low), high))


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        # A float32 stands for its shortest decimal, such as 0.1.
        value = float(str(value)) if value.ndim == 0 and value.dtype.kind == "f" else value.tolist()
    if isinstance(value, tuple | list):
        return tuple(_plain(name, item) for item in value)
    if not isinstance(value, int | float | str | PurePath | None) or value != value:
        raise TypeError(f"{name} must take numbers, texts, None or tuples of them, got {value!r}; sweep a name for it")
    return str(value) if isinstance(value, PurePath) else value


def _choices(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not np.iterable(values):
        raise TypeError(f"{name} must have a list of values, a Uniform or a LogUniform; got {values!r}")
    choices = [_plain(name, value) for value in itertools.islice(values, MAX_TRIALS + 1)]
    if not choices:
        raise ValueError(f"the grid is empty: {name} has no values")
    floats = any(isinstance(value, float) for value in choices)
    return [float(value) if floats and type(value) is int else value for value in choices]


def expand(space: Space, samples: int | None = None, search_seed: int = 0) -> list[Settings]:
    """Every combination, or so many random ones. More samples add to the same first ones. Repeats count once."""
    axes = {name: x if isinstance(x, Uniform | LogUniform) else _choices(name, x) for name, x in space.items()}
    check_int(0, search_seed=search_seed)
    columns: list[Sequence[Any]] = []
    if samples is None:
        for name, axis in axes.items():
            if not isinstance(axis, list):
                raise ValueError(f"{name} is a range, so samples must say how many settings to draw")
            columns.append(axis)
        check_trials(math.prod(map(len, columns)))
        rows: Iterable[tuple[Any, ...]] = itertools.product(*columns)
    else:
        check_int(1, samples=samples)
        check_trials(samples)
        for name, axis in axes.items():
            shares = np.random.RandomState([search_seed, zlib.crc32(name.encode())]).random_sample(samples).tolist()
            columns.append([axis[int(x * len(axis))] if isinstance(axis, list) else axis.at(x) for x in shares])
        rows = zip(*columns, strict=True) if columns else [()]
    return list({repr(row): dict(zip(axes, row, strict=True)) for row in rows}.values())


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
    words = [[re.sub(r"[^a-z0-9_.+-]", "_", text(x).lower()) for x in item] for item in items]
    name = ",".join(map("=".join, words))
    exact = all(
        word == [key, repr(x)] or (word == [key, x] and x.isalpha() and x not in ("inf", "nan"))
        for word, (key, x) in zip(words, items, strict=True)
    )
    if exact and len(name) <= 120 and name[0].isalpha():
        return name
    return f"{name[:120].lstrip('.-')},{hashlib.sha256(repr(items).encode()).hexdigest()[:10]}"
