"""Each layer's own device and ranges, from the `layers` and `ranges` that `offload` is given."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from sneppx_jax._core.checks import check_array, check_choice
from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.device import RANGES, Device, PerTile
from sneppx_jax.photonic.placements import layer_names
from sneppx_jax.photonic.settings import check_numbers

Layers = Mapping[str, Device | Mapping[str, PyTree] | None]
"""By the names of layers: a whole device, the fields in which theirs differs, or None to stay digital."""

Ranges = Mapping[str, Mapping[str, Float[Array | np.ndarray, "layers #tiles"]]]
"""By the name of a layer or stack, and then by that of a device's field: a range for each layer, or for each tile."""


def check_layers(layers: Layers) -> None:
    _check_keys("layers", layers)
    fields = [field.name for field in dataclasses.fields(Device)]
    for name, choice in layers.items():
        if not isinstance(choice, Device | Mapping | None):
            raise TypeError(f"layers[{name!r}] must be a Device, a dict of its fields or None, got {choice!r}")
        for field in choice if isinstance(choice, Mapping) else ():
            check_choice(fields, **{f"each key of layers[{name!r}]": field})


def check_ranges(ranges: Ranges) -> None:
    _check_keys("ranges", ranges)
    for name, own in ranges.items():
        _check_keys(f"ranges[{name!r}]", own)
        for field, values in own.items():
            check_choice(RANGES, **{f"each key of ranges[{name!r}]": field})
            check_array(f"ranges[{name!r}][{field!r}]", values, "layers tiles")
            check_numbers(0, np.inf, open_low=True, **{f"ranges[{name!r}][{field!r}]": values})


def _check_keys(name: str, by_name: object) -> None:
    if not isinstance(by_name, Mapping) or not all(isinstance(key, str) for key in by_name):
        raise TypeError(f"{name} must be a dict whose keys are names, got {by_name!r}")


def check_ranges_fit(ranges: Ranges, stack_sizes: Mapping[str, int]) -> None:
    for name, own in ranges.items():
        if name not in stack_sizes:
            raise _unknown_layer("ranges", name, stack_sizes)
        for field, values in own.items():
            check_array(f"ranges[{name!r}][{field!r}]", values, "layers tiles", layers=stack_sizes[name])


def _unknown_layer(argument: str, name: str, known: Collection[str]) -> ValueError:
    closest = ", ".join(map(repr, difflib.get_close_matches(name, known, cutoff=0))) or "none"
    return ValueError(f"{argument} has {name!r}, which names no layer (the closest: {closest}); `report` lists them")


def assign(device: Device, layers: Layers, stack_sizes: Mapping[str, int]) -> dict[str, list[Device | None]]:
    """The device of each layer of each stack. Layers to which the same entries apply get the same object."""

    @functools.cache
    def device_after(keys: tuple[str, ...]) -> Device | None:
        if not keys:
            return device
        choice = layers[keys[-1]]
        return (device_after(keys[:-1]) or device).replace(**choice) if isinstance(choice, Mapping) else choice

    # JAX sorts the keys of a dict, so their order cannot decide which entry wins.
    patterns = {key: _pattern(key) for key in sorted(layers, key=_precedence)}
    used: set[str] = set()
    devices: dict[str, list[Device | None]] = {stack: [] for stack in stack_sizes}
    for stack, size in stack_sizes.items():
        for name in layer_names(stack, size):
            keys = [key for key, pattern in patterns.items() if pattern.fullmatch(stack) or pattern.fullmatch(name)]
            devices[stack].append(device_after(tuple(keys)))
            used.update(keys)
    for key in layers:
        if key not in used:
            names = [name for stack, size in stack_sizes.items() for name in layer_names(stack, size)]
            raise _unknown_layer("layers", key, dict.fromkeys([*stack_sizes, *names]))
    return devices


def _pattern(key: str) -> re.Pattern[str]:
    """Only `*` is special, since names have brackets."""
    return re.compile(".*".join(map(re.escape, key.split("*"))))


def _precedence(key: str) -> tuple[bool, bool, int, str]:
    """A layer of a stack goes before the stack, a name before a pattern, and a longer pattern before a shorter."""
    return key.endswith("]"), "*" not in key, len(key), key


def with_ranges(chip: Chip, ranges: Ranges, stack: str, index: int | Array) -> Chip:
    """The chip with the ranges of one layer."""
    for field, values in ranges.get(stack, {}).items():
        own = jnp.abs(jnp.asarray(values, jnp.float32)[index])  # A step of training may take a range past zero.
        changed: dict[str, PyTree] = {field: own[0] if len(own) == 1 else PerTile(own)}
        chip = chip._replace(**changed)
    return chip
