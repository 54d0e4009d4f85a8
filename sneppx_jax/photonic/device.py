"""Profiles of the emulated chip."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax._core.trees import by_name

Integer = int | np.ndarray | Array
Number = float | np.ndarray | Array
"""A setting of one device, or an array with that of each device in a batch. It may be traced."""

MAX_BITS = 24
"""Converter codes are held in float32."""

MAX_MEASURED = 1.05
"""Measurements of a response that lies in [-1, 1] may be off by this much."""

MAX_SERIES = 1.3
"""The Fourier series of such a response may overshoot, up to 4 / pi for a square wave."""


class Tcos(NamedTuple):
    """The chip's periodic response as a Fourier series, clipped to [-1, 1]. Entry k - 1 belongs to `cos(k u)`.

    >>> Tcos(cosines=(0.75, 0.0, 0.25))(0.0).item()
    1.0
    """

    cosines: Sequence[Number] = (1.0,)
    sines: Sequence[Number] = ()
    offset: Number = 0.0

    def __call__(self, phases: ArrayLike) -> Array:
        phases = jnp.asarray(phases)
        series = jnp.zeros_like(phases) + self.offset
        for wave, amplitudes in ((jnp.cos, self.cosines), (jnp.sin, self.sines)):
            for k, amplitude in enumerate(amplitudes, 1):
                series += amplitude * wave(k * phases)
        return jnp.clip(series, -1, 1)

    @classmethod
    def fit(cls, phases: ArrayLike, responses: ArrayLike, harmonics: int = 5) -> Self:
        """The least-squares fit to measurements of tcos, with phases in radians and responses in [-1, 1]."""
        check_int(1, harmonics=harmonics)
        phases = np.asarray(phases, np.float64)
        responses = np.asarray(responses, np.float64)
        if phases.ndim != 1 or phases.shape != responses.shape:
            raise ValueError(
                f"phases and responses must be vectors of one length, got {phases.shape} and {responses.shape}"
            )
        if not (np.isfinite(phases).all() and np.isfinite(responses).all()):
            raise ValueError("phases and responses must be finite")
        angles = np.outer(phases, np.arange(1, harmonics + 1))
        design = np.column_stack([np.cos(angles), np.sin(angles), np.ones_like(phases)])
        solution, _, rank, _ = np.linalg.lstsq(design, responses, rcond=1e-4)
        if rank < len(solution):
            raise ValueError(f"{harmonics} harmonics need {len(solution)} or more phases spread over a whole period")
        _check_fit(phases, responses, design @ solution)
        *amplitudes, offset = solution.tolist()
        return cls(cosines=tuple(amplitudes[:harmonics]), sines=tuple(amplitudes[harmonics:]), offset=offset)


def _check_fit(phases: np.ndarray, responses: np.ndarray, fitted: np.ndarray) -> None:
    largest_measured = np.abs(responses).max()
    largest_fitted = np.abs(fitted).max()
    # Noise may carry the measurements beyond 1, and overshoot the fit. If both lie beyond it, the response does.
    both_too_large = largest_measured > MAX_MEASURED and largest_fitted > MAX_MEASURED
    if both_too_large or largest_measured > MAX_SERIES:
        span = f"[{responses.min():g}, {responses.max():g}]"
        raise ValueError(f"responses must lie in [-1, 1], but span {span}; rescale them")
    # Evenly spaced degrees can alias to a harmonic that explains much of the variance, so they must fit closely.
    may_be_degrees = np.ptp(phases) >= 180
    tolerated_share = 0.05 if may_be_degrees else 0.5
    if np.var(responses - fitted) > tolerated_share * np.var(responses) + 1e-12:
        raise ValueError(
            "the fit misses too much of the responses' variance; give phases in radians, or more harmonics"
        )


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Device:
    """One emulated chip. The default is noise-free and has the arithmetic of the vendor's CPU backend.

    It is a pytree whose numbers may be traced. Give it arrays, and it is a batch of chips to `jax.vmap` over.

    Attributes:
        npu_id: Which unit this is; it fixes the gain error.
        dac_bits: Both operands of a product are rounded to this many bits over their range, sign included.
        adc_bits: Each product is rounded to this many bits over the product of the ranges, rather than to bfloat16.
        noise_std: Gaussian noise on each product, as a share of the product of the ranges.
        gain_std: The spread of the gain over units, around 1.
        input_range: Features are clipped to this magnitude. By default each row's range is its largest magnitude.
        weight_range: Likewise for weights.
        tcos: The periodic response, if it is not a cosine.
    """

    npu_id: Integer = 0
    dac_bits: Integer | None = None
    adc_bits: Integer | None = None
    noise_std: Number = 0.0
    gain_std: Number = 0.0
    input_range: Number | None = None
    weight_range: Number | None = None
    tcos: Tcos | None = None

    def __post_init__(self) -> None:
        if self.tcos is not None:
            if not isinstance(self.tcos, Tcos):
                raise TypeError(f"tcos must be a Tcos, such as Tcos.fit(phases, responses); got {self.tcos!r}")
            object.__setattr__(self, "tcos", Tcos(tuple(self.tcos.cosines), tuple(self.tcos.sines), self.tcos.offset))
        self._check_settings()
        batch_shape = self._batch_shape()
        if self.tcos is not None:
            _check_response(self.tcos)
        if batch_shape:  # Every setting gets that shape, so that `jax.vmap` can map over the device.
            settings = vars(self)
            settings.update(jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch_shape), settings))

    def _check_settings(self) -> None:
        for npu_id in _known_numbers(self.npu_id):
            check_int(0, npu_id=npu_id)
            check_range(0, 2**32, npu_id=npu_id)
        for dac_bits in _known_numbers(self.dac_bits, optional=True):
            check_int(2, dac_bits=dac_bits)
            check_range(0, MAX_BITS + 1, dac_bits=dac_bits)
        for adc_bits in _known_numbers(self.adc_bits, optional=True):
            check_int(2, adc_bits=adc_bits)
            check_range(0, MAX_BITS + 1, adc_bits=adc_bits)
        for noise_std in _known_numbers(self.noise_std):
            check_range(0, noise_std=noise_std)
        for gain_std in _known_numbers(self.gain_std):
            check_range(0, 1, gain_std=gain_std)
        for input_range in _known_numbers(self.input_range, optional=True):
            check_range(0, open_low=True, input_range=input_range)
        for weight_range in _known_numbers(self.weight_range, optional=True):
            check_range(0, open_low=True, weight_range=weight_range)

    def _batch_shape(self) -> tuple[int, ...]:
        """The shape of the settings that are arrays, or () for a single device."""
        shapes = {name: np.shape(leaf) for name, leaf in by_name(vars(self)).items() if np.ndim(leaf)}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"the arrays of a batch of devices must have one shape, got {shapes}")
        return next(iter(shapes.values()), ())

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], None]:
        return tuple(vars(self).values()), None

    @classmethod
    def tree_unflatten(cls, _: None, settings: tuple[PyTree, ...]) -> Self:
        device = object.__new__(cls)  # JAX puts anything in the leaves, so they go unchecked.
        names = [field.name for field in dataclasses.fields(cls)]
        vars(device).update(zip(names, settings, strict=True))
        return device

    def replace(self, **changes: PyTree) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def gain(self) -> Float[Array, ""]:
        """What this unit multiplies every result by."""
        return unit_gain(jnp.uint32(self.npu_id), self.gain_std)


@jax.jit
@functools.partial(jnp.vectorize, signature="(),()->()")
def unit_gain(npu_id: Array, gain_std: Number) -> Array:
    unit_key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), npu_id)
    return (1 + gain_std * jax.random.normal(unit_key, dtype=jnp.float32)).astype(jnp.float32)


def _known_numbers(setting: Number | None, optional: bool = False) -> list[object]:
    """What there is to check in a setting: nothing if it is traced, or optional and left out."""
    if isinstance(setting, jax.core.Tracer) or (optional and setting is None):
        return []
    if isinstance(setting, np.ndarray | np.generic | jax.Array):
        return np.ravel(setting).tolist()
    return [setting]


def _check_response(tcos: Tcos) -> None:
    """Refuse a series that is not finite, or that clipping would distort."""
    coefficients = jax.tree.leaves(tcos)
    for coefficient in coefficients:
        for number in _known_numbers(coefficient):
            check_range(-np.inf, open_low=True, tcos=number)
    if any(isinstance(coefficient, jax.core.Tracer) for coefficient in coefficients):
        return
    phases = np.linspace(0, 2 * np.pi, 256)
    series = np.multiply.outer(np.asarray(tcos.offset), np.ones_like(phases))
    for wave, amplitudes in ((np.cos, tcos.cosines), (np.sin, tcos.sines)):
        for k, amplitude in enumerate(amplitudes, 1):
            series = series + np.multiply.outer(np.asarray(amplitude), wave(k * phases))
    if np.abs(series).max() > MAX_SERIES:
        raise ValueError(f"tcos must lie in [-1, 1], but spans [{series.min():.3g}, {series.max():.3g}]; rescale it")


IDEAL = Device()
"""The vendor's CPU arithmetic, with no noise."""

ASSUMED = Device(dac_bits=10, adc_bits=10, noise_std=0.002, gain_std=0.005)
"""Our assumption about a real chip. The vendor publishes none of these figures."""
