"""The settings of a federated memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import optax

from sneppx_jax._core.checks import check_int, check_share
from sneppx_jax._settings.stages import FMOptions
from sneppx_jax.fm.compression import top_k_compression


@dataclass(frozen=True, kw_only=True)
class FMConfig(FMOptions):
    """`FMOptions` with the sizes of keys and values, and the share of a gradient that compression keeps.

    Attributes:
        dim: The size of a key.
        value_dim: The size of a value. None means `dim`.
        compression_ratio: The share of a gradient that `compressor` keeps.
    """

    dim: int = 512
    value_dim: int | None = None
    compression_ratio: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(1, dim=self.dim, value_dim=self.value_size)
        check_share(open_low=True, compression_ratio=self.compression_ratio)

    @property
    def value_size(self) -> int:
        return self.dim if self.value_dim is None else self.value_dim

    @property
    def clip_norm(self) -> float:
        return math.sqrt(self.value_size) if self.clip is None else self.clip

    def compressor(self) -> optax.GradientTransformation:
        """`top_k_compression` at the configured ratio."""
        return top_k_compression(self.compression_ratio)
