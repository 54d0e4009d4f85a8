"""Profiles of the emulated chip."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from sneppx_jax._core.checks import check_int
from sneppx_jax._core.trees import by_name
from sneppx_jax.photonic.cells import Drift, check_drift, unit_key
from sneppx_jax.photonic.settings import Integer, Number, check_integers, check_numbers
from sneppx_jax.photonic.tcos import Tcos, check_response

MAX_BITS = 24
"""Converter codes are held in float32."""

RANGES = "input_range", "weight_range", "output_range"


class PerTile(NamedTuple):
    """A fixed range for each tile of a product, in place of one for all.

    Attributes:
        values: The ranges, along the last axis. Any axes before it belong to a batch of devices.
    """

    values: Float[Array | np.ndarray, "*batch tiles"]


Range = Number | PerTile | None


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Device:
    """One emulated chip. The default is noise-free and has the arithmetic of the vendor's CPU backend.

    Every effect is our assumption. A device is a pytree whose numbers may be traced, and its ranges have gradients.
    Give it arrays, which broadcast, and it is a batch of chips to `jax.vmap` over.

    Attributes:
        npu_id: Which unit this is. It fixes the gain, the weight errors and the drift exponents.
        dac_bits: Both operands of a product are rounded to this many bits over their range, sign included.
        adc_bits: Each product is rounded to this many bits over the product of the ranges, rather than to bfloat16.
        noise_std: Gaussian noise on each product, as a share of the product of the ranges.
        gain_std: The spread of the gain over units, around 1.
        input_range: Features are clipped to this magnitude. By default it is the largest of each row in each tile.
        weight_range: Likewise for weights.
        tcos: The periodic response, if it is not a cosine.
        tile_size: The chip adds up at most this many products. Such tiles have their own ranges, and their sums are
            added digitally. It shapes the program, so it is one Python integer.
        output_bits: Each tile's sum is rounded to this many bits over `output_range`. The products in it are then
            exact, unless `adc_bits` is set too.
        output_range: Each tile's sum is clipped to this multiple of the product of the operands' ranges. By default
            it is the number of products in a tile, which no sum of exact products exceeds.
        weight_noise_std: A Gaussian error on each stored weight, as a share of its range. It is the same for every
            row and call, and needs no key.
        drift: How the stored weights have decayed since they were written.
        layer: Which of the unit's cells hold the weights. Each number has weight errors and drift of its own.

    >>> grid = Device(dac_bits=np.array([[4], [6], [8]]), noise_std=np.array([0.0, 0.01]))
    >>> grid.shape, grid.ravel().dac_bits.tolist()
    ((3, 2), [4, 4, 6, 6, 8, 8])
    """

    npu_id: Integer = 0
    dac_bits: Integer | None = None
    adc_bits: Integer | None = None
    noise_std: Number = 0.0
    gain_std: Number = 0.0
    input_range: Range = None
    weight_range: Range = None
    tcos: Tcos | None = None
    tile_size: int | None = None
    output_bits: Integer | None = None
    output_range: Range = None
    weight_noise_std: Number = 0.0
    drift: Drift | None = None
    layer: Integer = 0

    def __post_init__(self) -> None:
        if self.tcos is not None:
            if not isinstance(self.tcos, Tcos):
                raise TypeError(f"tcos must be a Tcos, such as Tcos.fit(phases, responses); got {self.tcos!r}")
            object.__setattr__(self, "tcos", Tcos(tuple(self.tcos.cosines), tuple(self.tcos.sines), self.tcos.offset))
        self._check_settings()
        shape = self._broadcast_shape()
        if self.tcos is not None:
            check_response(self.tcos)
        if shape:  # Every setting gets that shape, so that `jax.vmap` can map over the device.
            vars(self).update(npu_id=jnp.uint32(self.npu_id), layer=jnp.uint32(self.layer))  # Too large for int32.
            broadcast = functools.partial(_broadcast, shape=shape)
            vars(self).update(jax.tree.map(broadcast, self._settings(), is_leaf=_is_per_tile))

    def _settings(self) -> dict[str, PyTree]:
        """The fields that may be arrays."""
        return {name: getattr(self, name) for name in _SETTINGS}

    def _check_settings(self) -> None:
        check_integers(0, 2**32, npu_id=self.npu_id, layer=self.layer)
        check_numbers(0, noise_std=self.noise_std, weight_noise_std=self.weight_noise_std)
        check_numbers(0, 1, gain_std=self.gain_std)
        for name in ("dac_bits", "adc_bits", "output_bits"):
            if getattr(self, name) is not None:
                check_integers(2, MAX_BITS + 1, **{name: getattr(self, name)})
        for name in RANGES:
            _check_fixed_range(name, getattr(self, name))
        if self.tile_size is not None:
            check_int(1, tile_size=self.tile_size)
        if self.drift is not None:
            check_drift(self.drift)

    def _broadcast_shape(self) -> tuple[int, ...]:
        # A shape is a tuple, so it travels through `by_name` inside a `ShapeDtypeStruct`.
        described = by_name(jax.tree.map(_batch_axes, self._settings(), is_leaf=_is_per_tile))
        shapes = {name: setting.shape for name, setting in described.items() if setting.shape}
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ValueError(f"the arrays of a batch of devices must broadcast together, got {shapes}") from None

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], int | None]:
        return tuple(self._settings().values()), self.tile_size

    @classmethod
    def tree_unflatten(cls, tile_size: int | None, settings: tuple[PyTree, ...]) -> Self:
        device = object.__new__(cls)  # JAX puts anything in the leaves, so they go unchecked.
        vars(device).update(zip(_SETTINGS, settings, strict=True), tile_size=tile_size)
        return device

    def replace(self, **changes: PyTree) -> Self:
        """A copy with other values in some fields.

        Args:
            **changes: The new values, by the names of their fields.
        """
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a batch of devices, or () for a single one."""
        return np.shape(self.npu_id)

    def ravel(self) -> Self:
        """The same devices along one axis, so that one `jax.vmap` maps over a grid. Reshape its results to `shape`."""
        return jax.tree.map(lambda leaf: jnp.reshape(leaf, (-1, *np.shape(leaf)[len(self.shape) :])), self)

    @property
    def gain(self) -> Float[Array, ""]:
        """What this unit multiplies every result by."""
        return unit_gain(jnp.uint32(self.npu_id), self.gain_std)


_SETTINGS = tuple(field.name for field in dataclasses.fields(Device) if field.name != "tile_size")


def _is_per_tile(setting: object) -> bool:
    return isinstance(setting, PerTile)


def _batch_axes(setting: Number | PerTile) -> jax.ShapeDtypeStruct:
    shape = setting.values.shape[:-1] if isinstance(setting, PerTile) else np.shape(setting)
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _broadcast(setting: Number | PerTile, shape: tuple[int, ...]) -> Array | PerTile:
    if isinstance(setting, PerTile):
        return PerTile(jnp.broadcast_to(setting.values, (*shape, setting.values.shape[-1])))
    return jnp.broadcast_to(setting, shape)


def _check_fixed_range(name: str, fixed_range: Range) -> None:
    if isinstance(fixed_range, PerTile):
        if not getattr(fixed_range.values, "ndim", 0):
            raise TypeError(f"{name} must hold an array with a range for each tile, got {fixed_range!r}")
        fixed_range = fixed_range.values
    if fixed_range is not None:
        check_numbers(0, np.inf, open_low=True, **{name: fixed_range})


@jax.jit
@functools.partial(jnp.vectorize, signature="(),()->()")
def unit_gain(npu_id: Array, gain_std: Number) -> Array:
    return (1 + gain_std * jax.random.normal(unit_key(npu_id), dtype=jnp.float32)).astype(jnp.float32)


IDEAL = Device()
"""The vendor's CPU arithmetic, with no noise."""

ASSUMED = Device(dac_bits=10, adc_bits=10, noise_std=0.002, gain_std=0.005)
"""Our assumption about a real chip. The vendor publishes none of these figures."""
