"""Rotary frequencies, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sneppx_jax._checks import check_choice, check_int, check_range

ROPE_TYPES = ("linear", "llama3", "yarn")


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
        return (
            self.gain(self.mscale) / self.gain(self.mscale_all_dim)
            if self.mscale and self.mscale_all_dim
            else self.gain(1)
        )

    def kept(self, plain: np.ndarray, theta: float) -> np.ndarray:
        """How far each frequency stays as it was, rather than slowed by the factor. Fast ones stay."""
        context, dim = self.original_max_position_embeddings or 0, 2 * len(plain)
        if self.rope_type == "linear":
            return np.zeros_like(plain)
        if self.rope_type == "llama3":
            return np.interp(
                context * plain / math.tau, (self.low_freq_factor or 0, self.high_freq_factor or 0), (0, 1)
            )
        # YaRN's ramp lies between the channels that make this many turns in the original context.
        turns = self.beta_fast or 32, self.beta_slow or 1
        fast, slow = (dim * math.log(context / (n * math.tau)) / (2 * math.log(theta)) for n in turns)
        if self.truncate is not False:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, dim - 1)
        return 1 - np.clip((np.arange(len(plain)) - fast) / (slow - fast or 0.001), 0, 1)


def frequencies(dim: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    """Radians for each position, for each pair of channels."""
    plain = theta ** -(np.arange(0, dim, 2) / dim)
    if scaling is None:
        return plain
    kept = scaling.kept(plain, theta)
    return plain * (kept + (1 - kept) / scaling.factor)
