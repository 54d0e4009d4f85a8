"""Configs that know which of their settings were given, and their settings by dotted name."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

Config = TypeVar("Config", bound="Options")


class Options:
    """The base of a frozen dataclass whose settings a stored run can fill in.

    `dataclasses.replace` gives every setting, so its result takes nothing from a run.
    """

    __slots__ = ("_given",)  # In a slot, it stays out of `vars`.
    _given: frozenset[str]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        options = super().__new__(cls)
        positional = [field.name for field in _fields(cls)[: len(args)]]
        object.__setattr__(options, "_given", frozenset([*positional, *kwargs]))
        return options

    def __reduce__(self) -> tuple[Any, ...]:
        given = {name: getattr(self, name) for name in self._given}
        return functools.partial(type(self), **given), ()


def _fields(options: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(options)


def settings(options: Options) -> dict[str, Any]:
    """Every setting by its dotted name, such as "model.width"."""
    return dict(_walk(options, only_given=False))


def given_settings(options: Options) -> dict[str, Any]:
    """Those that were passed to a constructor."""
    return dict(_walk(options, only_given=True))


def _walk(options: Options, only_given: bool) -> Iterator[tuple[str, Any]]:
    for field in _fields(options):
        if only_given and field.name not in options._given:
            continue
        value = getattr(options, field.name)
        if isinstance(value, Options):
            yield from ((f"{field.name}.{name}", inner) for name, inner in _walk(value, only_given))
        else:
            yield field.name, value


def with_settings(options: Config, changes: Mapping[str, Any]) -> Config:
    """A copy with these dotted settings changed all at once, since two may be valid only together."""
    own: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for name, value in changes.items():
        part, _, rest = name.partition(".")
        if rest:
            nested.setdefault(part, {})[rest] = value
        else:
            own[name] = value
    for part, inner in nested.items():
        own[part] = with_settings(getattr(options, part), inner)
    return dataclasses.replace(options, **own)  # type: ignore[type-var]
