"""The settings of a federated memory."""

import math
from dataclasses import dataclass

import optax

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax._core.options import Options
from sneppx_jax.fm.compression import check_ratio, top_k_compression
from sneppx_jax.fm.privacy import check_budget


@dataclass(frozen=True, kw_only=True)
class FMOptions(Options):
    """How a federated memory works, apart from its sizes."""

    num_nodes: int = 4
    """Nodes, each with a bank of its own."""
    capacity: int = 1024
    """Entries in each node's bank, and in the shared one."""
    blend: float = 0.9
    """The input's share of the output on a hit; the rest is the stored value."""
    writes: int = 64
    """Tokens that the layer stores in one step."""
    sync_every: int = 100
    """Steps between syncs."""
    private: bool = True
    """Share only noisy sums. Without it, nodes see each other's entries."""
    epsilon: float = 1.0
    """The privacy budget for all syncs together."""
    delta: float = 1e-5
    """The probability with which the budget may fail."""
    rounds: int = 10
    """Private syncs that share the budget evenly. After them syncing stops."""
    clip: float | None = None
    """Largest L2 norm of a value in a private sync; None means that of a vector of ones."""
    num_anchors: int = 16
    """Random public keys for a private sync, unless anchors are given."""
    max_magnitude: float = 1000.0
    """An entry that holds a larger number, or NaN, is left out of every sync."""

    def __post_init__(self) -> None:
        counts = {
            "num_nodes": self.num_nodes,
            "capacity": self.capacity,
            "writes": self.writes,
            "sync_every": self.sync_every,
            "num_anchors": self.num_anchors,
        }
        check_int(1, **counts)
        check_range(1, 2**31, open_low=False, **counts)
        check_range(0, blend=self.blend)
        if self.blend > 1:
            raise ValueError(f"blend must be in [0, 1], got {self.blend}")
        check_private(self.private)
        check_budget(self.epsilon, self.delta, self.rounds)
        check_range(0, 1e15, open_low=True, max_magnitude=self.max_magnitude)
        if self.clip is not None:
            check_range(1e-15, 1e15, clip=self.clip)


@dataclass(frozen=True, kw_only=True)
class FMConfig(FMOptions):
    """`FMOptions` with the sizes of keys and values, and the share of a gradient that compression keeps."""

    dim: int = 512
    value_dim: int | None = None  # None means `dim`.
    compression_ratio: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(1, dim=self.dim, value_dim=self.value_size)
        check_ratio(self.compression_ratio)

    @property
    def value_size(self) -> int:
        return self.dim if self.value_dim is None else self.value_dim

    @property
    def clip_norm(self) -> float:
        return math.sqrt(self.value_size) if self.clip is None else self.clip

    def compressor(self) -> optax.GradientTransformation:
        """`top_k_compression` at the configured ratio."""
        return top_k_compression(self.compression_ratio)


def check_private(private: object) -> None:
    """Require a bool, so that None, 0 or an empty string cannot turn privacy off."""
    if not isinstance(private, bool):
        raise TypeError(f"private must be True or False, got {private!r}")
