"""The kinds of feed-forward network that a layer can have."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sneppx_jax.lm import experts
from sneppx_jax.zoo.layers import Hidden, Linear, Scope
from sneppx_jax.zoo.slots import Split, Units

Scores = Float[Array, "tokens experts"]


@dataclass(frozen=True)
class GatedMLP:
    """`down(silu(gate(x)) * up(x))` (Shazeer 2020). The matrices `gate` and `up` are joined."""

    gate_and_up: Linear
    down: Linear

    @classmethod
    def create(
        cls, name: str, module: str, width: int, hidden: int, *, bias: bool = False, experts: int | None = None
    ) -> Self:
        """For a checkpoint's `module` that has a `gate_proj`, an `up_proj` and a `down_proj`."""
        inputs = {f"{module}.gate_proj": hidden, f"{module}.up_proj": hidden}
        outputs = {f"{module}.down_proj": width}
        units = Units(hidden)
        return cls(
            Linear.create(f"{name}_up", inputs, width, Split("rows", units), bias=bias, experts=experts),
            Linear.create(f"{name}_down", outputs, hidden, Split("columns", units), bias=bias, experts=experts),
        )

    def __call__(self, scope: Scope, x: Hidden) -> Hidden:
        return self.down(scope, self.gate_and_up.gated(scope, x))

    def by_expert(self, scope: Scope, rows: Array, sizes: Int[Array, " experts"]) -> Array:
        """For a stack of experts, and rows sorted by expert. The caller sums the result over the devices."""
        hidden = scope.matmul(rows, self.gate_and_up.matrix.name, sizes, gated=True)
        return scope.matmul(hidden, self.down.matrix.name, sizes)


class GroupLimit(NamedTuple):
    """The experts form equal groups, and a token may choose only within those that have its best scores."""

    groups: int
    allowed: int

    def __call__(self, scores: Scores) -> Scores:
        grouped = scores.reshape(len(scores), self.groups, -1)
        _, best = experts.top_k(grouped.max(-1), self.allowed)
        is_allowed = jax.nn.one_hot(best, self.groups, dtype=bool).any(1)
        return jnp.where(is_allowed[..., None], grouped, 0).reshape(scores.shape)


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    """Each token visits the experts that the router scores highest, and the shared network if there is one."""

    routed: GatedMLP
    router: Linear
    shared: GatedMLP | None = None
    active: int
    group_limit: GroupLimit | None = None
    routed_scale: float = 1.0

    def __call__(self, scope: Scope, x: Hidden) -> Hidden:
        tokens = x.reshape(-1, x.shape[-1])
        scores = jax.nn.softmax(self.router(scope, tokens.astype(jnp.float32)))
        if self.group_limit is not None:
            scores = self.group_limit(scores)
        weights, chosen = experts.top_k(scores, self.active)

        def run(rows: Array, sizes: Array) -> Array:
            return self.routed.by_expert(scope, rows, sizes)

        mixed = experts.mix(run, scores.shape[-1], tokens, chosen, self.routed_scale * weights)
        y = scope.sum_over_devices(mixed.astype(x.dtype)).reshape(x.shape)
        return y if self.shared is None else y + self.shared(scope, x)
