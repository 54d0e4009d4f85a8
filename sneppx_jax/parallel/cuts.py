"""Cut an array into the devices' shares, as its slot declares, and put it together again.

Where several matrices are joined, such as q, k and v, a device gets its rows of each. Shares are whole blocks of
quantised weights, and zeros fill those that the array does not: they add nothing to a result and get no gradient.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sneppx_jax.quant.weights import QuantizedWeights, Weights
from sneppx_jax.zoo.slots import AdapterSlot, Slot, Units
from sneppx_kernels.quant_matmul.layout import GROUP


class Cut(NamedTuple):
    axis: int
    sizes: tuple[int, ...]  # Of the joined parts.
    shares: tuple[int, ...]  # What one device has of each.
    devices: int

    def to_shares(self, whole: Weights) -> Weights:
        """The devices' shares, one after another. Known arrays are cut on the host, which has room for them."""
        if isinstance(whole, QuantizedWeights):
            return self._map_blocks(Cut._to_shares, whole, sum(self.shares))
        return self._to_shares(whole)

    def to_whole(self, shares: Weights) -> Weights:
        """The inverse of `to_shares`, on the host."""
        if isinstance(shares, QuantizedWeights):
            return self._map_blocks(Cut._to_whole, shares, sum(self.sizes))
        return self._to_whole(shares)

    def in_blocks(self) -> "Cut":
        """The same cut of quantised weights, whose arrays have an index for every 32 rows and every 32 columns."""
        if any(size % GROUP for size in self.sizes[:-1]):
            raise ValueError(
                f"quantised matrices of {self.sizes} rows cannot be sharded, since these are not multiples of {GROUP}; "
                "shard the float model"
            )
        sizes = tuple(math.ceil(size / GROUP) for size in self.sizes)
        shares = tuple(math.ceil(share / GROUP) for share in self.shares)
        return self._replace(sizes=sizes, shares=shares)

    def _to_shares(self, whole: Array) -> Array:
        xp: ModuleType = jnp if isinstance(whole, jax.core.Tracer) else np
        by_part = []
        for part, share in zip(self._split(xp, whole, self.sizes), self.shares, strict=True):
            missing = self.devices * share - part.shape[self.axis]
            widths = [(0, missing if axis == self.axis else 0) for axis in range(part.ndim)]
            padded = xp.pad(part, widths) if missing else part
            by_part.append(xp.split(padded, self.devices, self.axis))
        by_device = zip(*by_part, strict=True)
        return xp.concatenate(list(itertools.chain.from_iterable(by_device)), self.axis)

    def _to_whole(self, shares: Array) -> Array:
        pieces = self._split(np, shares, self.shares * self.devices)
        parts = []
        for number, size in enumerate(self.sizes):
            padded = np.concatenate(pieces[number :: len(self.sizes)], self.axis)
            part, _padding = np.split(padded, [size], self.axis)
            parts.append(part)
        return cast(Array, np.concatenate(parts, self.axis))

    def _map_blocks(
        self, function: Callable[["Cut", Array], Array], weights: QuantizedWeights, size: int
    ) -> QuantizedWeights:
        """Sharded weights have the `features` of one share, which is what a device's product needs to know."""
        rows, columns = weights.features
        cuts_rows = self.axis == len(weights.shape) - 2
        blocks = self.in_blocks()
        return dataclasses.replace(
            weights,
            values=function(blocks, weights.values),
            scales=function(blocks, weights.scales),
            features=(size, columns) if cuts_rows else (rows, size),
        )

    def _split(self, xp: ModuleType, x: Array, sizes: Sequence[int]) -> list[Array]:
        return xp.split(xp.asarray(x), np.cumsum(sizes)[:-1], self.axis)


def cuts_of(slots: Mapping[str, Slot], devices: int) -> dict[str, Cut]:
    """By name, for the arrays that are split and for their adapters. The others go whole to each device."""
    cuts = {}
    for name, slot in slots.items():
        if slot.split is None:
            continue
        if slot.split.axis == "rows":
            cuts[name] = _cut(len(slot.stack), slot.sections, slot.split.units, devices)
            for adapter in slot.adapters:
                cuts[adapter.b] = _cut(len(slot.stack), _sections_of(adapter, slot), slot.split.units, devices)
        else:
            cuts[name] = _cut(len(slot.stack) + 1, slot.shape[-1:], slot.split.units, devices)
            cuts |= {adapter.a: cuts[name] for adapter in slot.adapters}
    return cuts


def _sections_of(adapter: AdapterSlot, slot: Slot) -> list[int]:
    ends = itertools.accumulate(slot.sections)
    return [rows for rows, end in zip(slot.sections, ends, strict=True) if 0 < end - adapter.first_row <= adapter.rows]


def _cut(axis: int, sizes: Collection[int], units: Units, devices: int) -> Cut:
    shares = tuple(size // units.number * units.per_device(devices) for size in sizes)
    return Cut(axis, tuple(sizes), shares, devices)
