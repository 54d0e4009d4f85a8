"""Rotary frequencies, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sneppx_jax._core.checks import check_choice, check_int, check_range
from sneppx_jax._core.numerics import cos_and_sin

ROPE_TYPES = ("linear", "llama3", "yarn")

Rotation = tuple[Float[Array, "#batch time 1 half"], Float[Array, "#batch time 1 half"]]
"""The cosine and the sine of each position's angles."""


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Hugging Face's scaling parameters, under its names."""

    rope_type: Literal["linear", "llama3", "yarn"]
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

    def gain(self, weight: float | None) -> float:
        """YaRN's correction for the flatter attention of a longer context."""
        return 1 + 0.1 * (weight or 0) * math.log(self.factor)

    @property
    def amplitude(self) -> float:
        """What the sines and cosines are multiplied by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)

    def kept(self, plain: np.ndarray, theta: float) -> np.ndarray:
        """How far each frequency stays as it was, rather than slowed by the factor. Fast ones stay."""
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

    def frequencies(self) -> np.ndarray:
        """Radians for each position, for each pair of channels."""
        plain = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        if self.scaling is None:
            return plain
        kept = self.scaling.kept(plain, self.theta)
        return plain * (kept + (1 - kept) / self.scaling.factor)

    def rotation(self, positions: Int[Array, "#batch time"]) -> Rotation:
        frequencies = self.frequencies().astype(np.float32)
        angles = positions[:, :, None, None].astype(jnp.float32) * frequencies[None, None, None]
        cos, sin = cos_and_sin(angles)
        amplitude = self.scaling.amplitude if self.scaling else 1
        return amplitude * cos, amplitude * sin
