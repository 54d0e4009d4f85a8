"""Rotary frequencies, and the ways to stretch them over a longer context."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sneppx_jax._core.checks import check_choice, check_int, check_range
from sneppx_jax._core.numerics import cos_and_sin

ROPE_TYPES = ("linear", "llama3", "yarn", "longrope")

Rotation = tuple[Float[Array, "#batch time 1 half"], Float[Array, "#batch time 1 half"]]
"""The cosine and the sine of each position's angles."""


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Hugging Face's scaling parameters, under its names.

    Attributes:
        rope_type: The method.
        factor: How many times longer the context becomes.
        original_max_position_embeddings: The context that the model was trained on.
        low_freq_factor: For Llama 3: a frequency with fewer turns than this in the original context is slowed in full.
        high_freq_factor: One with more turns than this stays as it is.
        beta_fast: For YaRN: a frequency with more turns than this in the original context stays as it is.
        beta_slow: One with fewer turns than this is slowed in full.
        attention_factor: Multiplies the sines and cosines. By default it follows from `factor`.
        mscale: For DeepSeek's YaRN, the weight of the correction in the numerator of that default.
        mscale_all_dim: The weight in its denominator.
        truncate: Round the ends of YaRN's ramp to whole channels.
        short_factor: For LongRoPE, the divisor of each frequency within the original context.
        long_factor: The divisors beyond it.
    """

    rope_type: Literal["linear", "llama3", "yarn", "longrope"]
    factor: float
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None
    short_factor: tuple[float, ...] | None = None
    long_factor: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_choice(ROPE_TYPES, rope_type=self.rope_type)
        check_range(1, factor=self.factor)
        optional = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim")
        check_range(0, open_low=False, **{name: getattr(self, name) or 0 for name in optional})
        if self.rope_type != "linear":
            check_int(1, original_max_position_embeddings=self.original_max_position_embeddings)
        if self.rope_type == "llama3":
            check_range(0, open_low=True, low_freq_factor=self.low_freq_factor)
            check_range(self.low_freq_factor or 0, open_low=True, high_freq_factor=self.high_freq_factor)
        for name, factors in (("short_factor", self.short_factor), ("long_factor", self.long_factor)):
            if (self.rope_type == "longrope") != isinstance(factors, tuple):
                raise ValueError(f"{name} must be a sequence for longrope, and absent otherwise; got {factors!r:.60}")
            for factor in factors or ():
                check_range(0, open_low=True, **{name: factor})
        if self.rope_type == "longrope":
            check_int(2, original_max_position_embeddings=self.original_max_position_embeddings)

    @property
    def switches(self) -> bool:
        """Whether a sequence longer than the original context gets other frequencies, for all its tokens."""
        return self.short_factor != self.long_factor

    def gain(self, weight: float | None) -> float:
        """YaRN's correction for the flatter attention of a longer context.

        Args:
            weight: Scales the correction. None counts as 0.
        """
        return 1 + 0.1 * (weight or 0) * math.log(self.factor)

    @property
    def amplitude(self) -> float:
        """What the sines and cosines are multiplied by."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(self.factor, self.original_max_position_embeddings or 2))
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)

    def kept(self, plain: np.ndarray, theta: float) -> np.ndarray:
        """How far each frequency stays as it was, rather than slowed by the factor. Fast ones stay.

        Args:
            plain: The frequencies without scaling.
            theta: Their base.
        """
        if self.rope_type == "linear":
            return np.zeros_like(plain)
        if self.rope_type == "yarn":
            return 1 - self._yarn_ramp(2 * len(plain), theta)
        rotations = (self.original_max_position_embeddings or 0) * plain / math.tau
        return np.interp(rotations, (self.low_freq_factor or 0, self.high_freq_factor or 0), (0, 1))

    def _yarn_ramp(self, dim: int, theta: float) -> np.ndarray:
        """Rises from 0 to 1 between the pairs of channels that make `beta_fast` and `beta_slow` rotations."""
        context = self.original_max_position_embeddings or 0

        def pair_that_makes(rotations: float) -> float:
            return dim * math.log(context / (rotations * math.tau)) / (2 * math.log(theta))

        start = pair_that_makes(self.beta_fast or 32)
        stop = pair_that_makes(self.beta_slow or 1)
        if self.truncate is not False:
            start = math.floor(start)
            stop = math.ceil(stop)
        start = max(start, 0)
        stop = min(stop, dim - 1)
        return np.clip((np.arange(dim // 2) - start) / (stop - start or 0.001), 0, 1)


class Rope(NamedTuple):
    """Rotary position embedding (Su et al. 2021) of `dim` channels."""

    dim: int
    theta: float
    scaling: RopeScaling | None = None
    moving_share: float = 1  # Of the pairs of channels. The slowest others stand still.

    def frequencies(self, *, long: bool = False) -> np.ndarray:
        """Radians for each position, for each pair of channels. `long` picks LongRoPE's factors (Ding et al. 2024)."""
        plain = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        plain[int(self.moving_share * self.dim // 2) :] = 0
        if self.scaling is None:
            return plain
        if self.scaling.rope_type == "longrope":
            return plain / np.array(self.scaling.long_factor if long else self.scaling.short_factor)
        kept = self.scaling.kept(plain, self.theta)
        return plain * (kept + (1 - kept) / self.scaling.factor)

    def rotation(self, positions: Int[Array, "#batch time"], *, is_whole: bool = False) -> Rotation:
        """`is_whole` says that no keys are cached, so that the frequencies may depend on the sequences' length."""
        frequencies: Array | np.ndarray = self.frequencies().astype(np.float32)
        if is_whole and self.scaling is not None and self.scaling.switches:
            is_long = positions.max() >= (self.scaling.original_max_position_embeddings or 0)
            frequencies = jnp.where(is_long, self.frequencies(long=True).astype(np.float32), frequencies)
        angles = positions[:, :, None, None].astype(jnp.float32) * frequencies[None, None, None]
        cos, sin = cos_and_sin(angles)
        amplitude = self.scaling.amplitude if self.scaling else 1
        return amplitude * cos, amplitude * sin
