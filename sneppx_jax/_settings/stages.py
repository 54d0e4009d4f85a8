"""How each stage of a SNEPPX model works, apart from the model's width."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from sneppx_jax._core.options import Options
from sneppx_jax._core.value_checks import check_choice, check_int, check_range, check_share

MAX_ORDER = 64
MAX_INSTRUCTIONS = 256
MAX_STEPS = 2**30
"""The NPE's highest step limit, which keeps the step counter within 32 bits."""


@dataclass(frozen=True, kw_only=True)
class NgramOptions(Options):
    """The hashed n-gram embeddings that are added to each token's own."""

    orders: tuple[int, ...] = (2, 3, 4, 6)
    """The lengths of the n-grams, which share the width. With none there are no tables."""
    rows: int = 8192
    """Rows in each order's table. N-grams that hash alike share one."""

    def __post_init__(self) -> None:
        if not isinstance(self.orders, tuple | list):
            raise TypeError(f"orders must be a tuple of lengths, such as (2, 3); got {self.orders!r}")
        object.__setattr__(self, "orders", tuple(self.orders))
        for order in self.orders:
            check_int(2, orders=order)
            check_range(2, MAX_ORDER + 1, orders=order)
        if len(set(self.orders)) < len(self.orders):
            raise ValueError(f"orders must differ from each other, got {self.orders}")
        check_int(1, rows=self.rows)
        check_range(1, 2**31 // MAX_ORDER, rows=self.rows)


@dataclass(frozen=True, kw_only=True)
class AttentionOptions(Options):
    """How an attention layer works, apart from its width."""

    num_heads: int = 4
    """Query heads; they share the width."""
    num_kv_heads: int | None = None
    """Key and value heads; None means one for each query head."""
    window: int | None = None
    """How many tokens each one sees, itself included; None means all before it."""
    rope_theta: float = 10000.0
    """Base of the rotary positions."""
    qk_norm: bool = False
    """Normalise each head's queries and keys, which bounds the scores."""

    def __post_init__(self) -> None:
        check_int(1, num_heads=self.num_heads, num_kv_heads=self.kv_heads)
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads={self.num_heads}, got {self.kv_heads}")
        if self.window is not None:
            check_int(1, window=self.window)
        check_range(0, open_low=True, rope_theta=self.rope_theta)

    @property
    def kv_heads(self) -> int:
        return self.num_heads if self.num_kv_heads is None else self.num_kv_heads

    def head_dim(self, width: int) -> int:
        """The channels of one head.

        Args:
            width: The model's width.
        """
        if width % (2 * self.num_heads):
            raise ValueError(f"width must be a multiple of 2 * num_heads = {2 * self.num_heads}, got {width}")
        return width // self.num_heads


@dataclass(frozen=True, kw_only=True)
class HSSOptions(Options):
    """How an HSS layer works, apart from its width."""

    matrix: bool = False
    """Give each level a matrix that stores values under keys. Its steps always depend on the input."""
    state_dim: int = 64
    """Size of each level's state, or of each side of its matrix."""
    dt_min: float = 0.001
    """Smallest initial step size."""
    dt_max: float = 0.1
    """Largest initial step size."""
    selective: bool = False
    """Let the step sizes depend on the input."""
    hierarchical: bool = True
    """Use all the levels; otherwise only the first."""
    levels: int = 3
    """Number of time scales."""
    stride: int = 4
    """How much longer each level's windows are than the last one's."""

    def __post_init__(self) -> None:
        check_int(1, state_dim=self.state_dim, levels=self.levels)
        check_int(2, stride=self.stride)
        check_range(0, open_low=True, dt_min=self.dt_min)
        check_range(self.dt_min, dt_max=self.dt_max)
        if (self.levels - 1) * math.log2(self.stride) > 30:
            raise ValueError(f"levels={self.levels} and stride={self.stride} give windows above 2**30 tokens")

    @property
    def windows(self) -> tuple[int, ...]:
        """The length of each level's windows, in tokens."""
        levels = self.levels if self.hierarchical else 1
        return tuple(self.stride**level for level in range(levels))


@dataclass(frozen=True, kw_only=True)
class SEROptions(Options):
    """How an SER layer works, apart from its width."""

    num_experts: int = 4
    """Experts in a layer."""
    num_active: int = 2
    """Experts that each token visits."""
    expert_width: int | None = None
    """Hidden units of an expert; None means `expansion` times the width."""
    expansion: int = 1
    """Hidden units of an expert as a multiple of the width, unless `expert_width` is given."""
    activation: Literal["relu", "gelu", "silu"] = "relu"
    """The experts' nonlinearity."""
    router: Literal["linear", "mlp"] = "linear"
    """What scores the experts: one matrix, or the two-layer gater."""
    gater_width: int = 64
    """Hidden units of the "mlp" router."""
    noise_std: float = 0.0
    """Gaussian noise on the router's scores, when a key is given."""
    capacity_factor: float | None = None
    """The most tokens an expert takes, as a multiple of its fair share; None drops none."""
    balance_coefficient: float = 0.01
    """Weight of the balance loss."""

    def __post_init__(self) -> None:
        check_int(1, num_experts=self.num_experts, num_active=self.num_active, gater_width=self.gater_width)
        check_int(1, expansion=self.expansion)
        if self.num_active > self.num_experts:
            raise ValueError(f"num_active must be at most num_experts={self.num_experts}, got {self.num_active}")
        if self.expert_width is not None:
            check_int(1, expert_width=self.expert_width)
        if self.capacity_factor is not None:
            check_range(0, open_low=True, capacity_factor=self.capacity_factor)
        check_choice(("relu", "gelu", "silu"), activation=self.activation)
        check_choice(("linear", "mlp"), router=self.router)
        check_range(0, noise_std=self.noise_std, balance_coefficient=self.balance_coefficient)


@dataclass(frozen=True, kw_only=True)
class ARCOptions(Options):
    """How an ARC layer works, apart from its sizes and its verifier."""

    hidden_dim: int | None = None
    """Hidden units; None means as many as there are inputs."""
    false_positive_rate: float = 0.01
    """Share of clean rows that the guard flags."""

    def __post_init__(self) -> None:
        if self.hidden_dim is not None:
            check_int(1, hidden_dim=self.hidden_dim)
        check_range(0, 1, open_low=True, false_positive_rate=self.false_positive_rate)


@dataclass(frozen=True, kw_only=True)
class NPEOptions(Options):
    """How the machine and an NPE layer work, apart from the layer's width."""

    max_instructions: int = MAX_INSTRUCTIONS
    """The longest program."""
    num_registers: int = 16
    """Tensor registers."""
    max_steps: int = 1024
    """The most instructions that one run may execute."""
    hidden_width: int | None = None
    """Hidden units of the default program, an MLP; None means twice the width."""
    scope: Literal["token", "sequence"] = "token"
    """What a layer's program sees in one run: a [width] vector, or a [time, width] matrix."""

    def __post_init__(self) -> None:
        check_int(1, max_instructions=self.max_instructions, num_registers=self.num_registers, max_steps=self.max_steps)
        check_range(1, MAX_STEPS + 1, max_steps=self.max_steps)
        if self.hidden_width is not None:
            check_int(1, hidden_width=self.hidden_width)
        check_choice(("token", "sequence"), scope=self.scope)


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
        check_share(blend=self.blend)
        check_private(self.private)
        check_budget(self.epsilon, self.delta, self.rounds)
        check_range(0, 1e15, open_low=True, max_magnitude=self.max_magnitude)
        if self.clip is not None:
            check_range(1e-15, 1e15, clip=self.clip)


def check_private(private: object) -> None:
    """Require a bool, so that None, 0 or an empty string cannot turn privacy off."""
    if not isinstance(private, bool):
        raise TypeError(f"private must be True or False, got {private!r}")


def check_budget(epsilon: float, delta: float, rounds: int) -> None:
    check_range(0, open_low=True, epsilon=epsilon)
    check_range(1e-6, 1e6, epsilon=epsilon)  # Outside this the curve cancels or overflows in float64.
    check_range(0, 1, open_low=True, delta=delta)
    check_int(1, rounds=rounds)
