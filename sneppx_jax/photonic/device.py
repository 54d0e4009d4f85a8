"""Profiles of the emulated chip."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from sneppx_jax._checks import check_int, check_range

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

    cosines: Any = (1.0,)
    sines: Any = ()
    offset: Any = 0.0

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
        u, y = np.asarray(phases, np.float64), np.asarray(responses, np.float64)
        if u.ndim != 1 or u.shape != y.shape:
            raise ValueError(f"phases and responses must be vectors of one length, got {u.shape} and {y.shape}")
        if not (np.isfinite(u) & np.isfinite(y)).all():
            raise ValueError("phases and responses must be finite")
        angles = np.outer(u, np.arange(1, harmonics + 1))
        design = np.column_stack([np.cos(angles), np.sin(angles), np.ones_like(u)])
        solution, _, rank, _ = np.linalg.lstsq(design, y, rcond=1e-4)
        if rank < len(solution):
            raise ValueError(f"{harmonics} harmonics need {len(solution)} or more phases spread over a whole period")
        fitted = design @ solution
        # Noise alone may carry the measurements beyond 1, and overshoot alone the fit.
        largest = np.abs(y).max()
        if largest > MAX_SERIES or min(largest, np.abs(fitted).max()) > MAX_MEASURED:
            raise ValueError(f"responses must lie in [-1, 1], but span [{y.min():g}, {y.max():g}]; rescale them")
        if np.var(y - fitted) > np.var(y) / 2 + 1e-12:
            raise ValueError(
                "the fit misses most of the responses' variance; give phases in radians, or more harmonics"
            )
        *amplitudes, offset = solution.tolist()
        return cls(tuple(amplitudes[:harmonics]), tuple(amplitudes[harmonics:]), offset)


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

    npu_id: Any = 0
    dac_bits: Any = None
    adc_bits: Any = None
    noise_std: Any = 0.0
    gain_std: Any = 0.0
    input_range: Any = None
    weight_range: Any = None
    tcos: Tcos | None = None

    def __post_init__(self) -> None:
        if self.tcos is not None:
            if not isinstance(self.tcos, Tcos):
                raise TypeError(f"tcos must be a Tcos, such as Tcos.fit(phases, responses); got {self.tcos!r}")
            object.__setattr__(self, "tcos", Tcos(tuple(self.tcos.cosines), tuple(self.tcos.sines), self.tcos.offset))
        fields = vars(self)
        for name, value in fields.items():
            for number in jax.tree.leaves(value) if name == "tcos" else [value]:
                _check(name, number)
        if self.tcos is not None:
            _check_response(self.tcos)
        shapes = {name: np.shape(x) for name, value in fields.items() for x in jax.tree.leaves(value) if np.ndim(x)}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"the arrays of a batch of devices must have one shape, got {shapes}")
        for shape in set(shapes.values()):
            fields.update(jax.tree.map(lambda x, shape=shape: jnp.broadcast_to(x, shape), fields))

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return tuple(vars(self).values()), None

    @classmethod
    def tree_unflatten(cls, _: None, values: tuple[Any, ...]) -> Self:
        device = object.__new__(cls)  # JAX puts anything in the leaves, so they go unchecked.
        vars(device).update(zip((field.name for field in dataclasses.fields(cls)), values, strict=True))
        return device

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def gain(self) -> Float[Array, ""]:
        """What this unit multiplies every result by."""
        return unit_gain(jnp.uint32(self.npu_id), self.gain_std)


@jax.jit
@functools.partial(jnp.vectorize, signature="(),()->()")
def unit_gain(npu_id: Array, gain_std: Any) -> Array:
    unit = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), npu_id)
    return (1 + gain_std * jax.random.normal(unit, dtype=jnp.float32)).astype(jnp.float32)


def _check(name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer) or (value is None and name.endswith(("_bits", "_range"))):
        return
    for number in np.ravel(value).tolist() if hasattr(value, "dtype") else [value]:
        if name == "npu_id" or name.endswith("_bits"):
            check_int(0 if name == "npu_id" else 2, **{name: number})
            check_range(0, 2**32 if name == "npu_id" else MAX_BITS + 1, **{name: number})
        else:
            low = -np.inf if name == "tcos" else 0
            check_range(low, 1 if name == "gain_std" else np.inf, open_low=not name.endswith("_std"), **{name: number})


def _check_response(tcos: Tcos) -> None:
    """Refuse a series that clipping would distort."""
    if any(isinstance(number, jax.core.Tracer) for number in jax.tree.leaves(tcos)):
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
