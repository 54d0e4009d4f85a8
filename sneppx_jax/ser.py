"""SER, sparse expert routing: each token visits its best few of many feed-forward networks.

Tokens are sorted by expert and multiplied by `ops.grouped_matmul`, so none is dropped unless a capacity is set,
and the cost follows the routed tokens (Shazeer et al. 2017; Gale et al. 2023).

Args:
    x: Tokens, with their channels last.
    config: The number and size of the experts, and how tokens are routed.
    key: Turns on the routing noise.

>>> model = SER(SERConfig(width=8, num_experts=4), rngs=nnx.Rngs(0))
>>> y, balance_loss = model(jnp.ones((2, 5, 8)))
>>> y.shape, balance_loss.shape
((2, 5, 8), ())
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax import ops
from sneppx_jax._core.checks import check_array, check_int, check_range
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.module import Module
from sneppx_jax._core.numerics import subkey, widen
from sneppx_jax._core.sharding import Place, automatically_sharded
from sneppx_jax._settings.stages import SEROptions
from sneppx_jax.layers import Linear, RMSNorm
from sneppx_jax.lm import experts as dispatch
from sneppx_kernels.random_numbers import rules as random_numbers
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.runtime.sharding import possible_shards

__all__ = ["SER", "Expert", "MLPGater", "Routing", "SERConfig", "SERLayer", "SEROptions", "load_balance_loss"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"relu": jax.nn.relu, "gelu": jax.nn.gelu, "silu": jax.nn.silu}

Tokens = Float[Array, "*batch width"]
Mask = Bool[Array, " *batch"]


@dataclass(frozen=True, kw_only=True)
class SERConfig(SEROptions):
    """`SEROptions` with a width and a depth. It has more and larger experts than the SNEPPX model by default.

    Attributes:
        width: The channels of the input and the output.
        num_layers: The layers in the stack.
        num_experts: Experts in a layer.
        expansion: Hidden units of an expert as a multiple of the width, unless `expert_width` is given.
    """

    num_experts: int = 8
    expansion: int = 4
    width: int = 512
    num_layers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(1, width=self.width, num_layers=self.num_layers)


class Routing(NamedTuple):
    """Where the router sends each token."""

    probabilities: Float[Array, "*batch experts"]
    experts: Int[Array, "*batch active"]  # The most probable, best first.
    weights: Float[Array, "*batch active"]  # Their probabilities, renormalised.


class Expert(Module):
    """`activation(x @ w_in) @ w_out`. A layer keeps its experts as one, stacked along a leading axis."""

    def __init__(self, config: SERConfig, *, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.place: Place | None = None  # After `parallel.shard`, the mesh axis along which the experts are divided.
        init = jax.nn.initializers.lecun_normal()
        hidden = config.expert_width or config.expansion * config.width
        self.w_in = nnx.Param(init(rngs.params(), (config.width, hidden), jnp.float32))
        self.w_out = nnx.Param(init(rngs.params(), (hidden, config.width), jnp.float32))

    def __call__(self, x: Tokens, product: Callable[[Array, Array], Array] = jnp.matmul) -> Tokens:
        """The expert's output for each token.

        Args:
            product: The matrix product to use.
        """
        hidden = ACTIVATIONS[self.activation](product(x, self.w_in[...]))
        return product(hidden, self.w_out[...])

    def mix(
        self,
        x: Float[Array, "tokens width"],
        chosen: Int[Array, "tokens active"],
        weights: Float[Array, "tokens active"],
        backend: BackendName | None,
    ) -> Float[Array, "tokens width"]:
        """For stacked experts, each token's weighted sum over its chosen ones. Their number stands for none.

        Args:
            chosen: Each token's experts.
            weights: The weight of each of those.
        """
        place = self.place
        if place is None:
            return self._mix_own(x, chosen, weights, backend)

        def on_device(own: Expert, x: Array, chosen: Array, weights: Array) -> Array:
            count = own.w_in.shape[0]
            chosen -= count * jax.lax.axis_index(place.axis)
            is_own = (chosen >= 0) & (chosen < count)
            mixed = own._mix_own(x, jnp.where(is_own, chosen, count), weights, backend)
            return jax.lax.psum(mixed, place.axis)

        rows = jax.P(place.batch_axes(len(x)))
        return place.run(on_device, (self, x, chosen, weights), (place.along(0), rows, rows, rows), rows)

    def _mix_own(self, x: Array, chosen: Array, weights: Array, backend: BackendName | None) -> Array:
        def run(rows: Array, sizes: Array) -> Array:
            return self(rows, lambda x, w: ops.grouped_matmul(x, w.astype(x.dtype), sizes, backend=backend))

        return dispatch.mix(run, self.w_in.shape[0], x, chosen, weights)


class MLPGater(Module):
    """Scores the experts with a two-layer ReLU network."""

    def __init__(self, config: SERConfig, *, rngs: nnx.Rngs) -> None:
        self.hidden = Linear(config.width, config.gater_width, rngs=rngs)
        self.scores = Linear(config.gater_width, config.num_experts, rngs=rngs)

    def __call__(self, x: Tokens, backend: BackendName | None = None) -> Float[Array, "*batch experts"]:
        """Each token's score for each expert."""
        return self.scores(jax.nn.relu(self.hidden(x, backend)), backend)


def load_balance_loss(routing: Routing, mask: Mask | None = None) -> Float[Array, ""]:
    """E * sum over experts of (share of assignments) * (mean probability), as in Fedus et al. 2022.

    It is 1 when the load is even. Tokens where `mask` is false do not count.

    Args:
        routing: From `SERLayer.route`.
        mask: False for tokens that do not count.
    """
    *tokens, num_experts = routing.probabilities.shape
    real = _real_tokens(mask, tuple(tokens))[:, None]
    chosen = jax.nn.one_hot(routing.experts, num_experts, dtype=routing.probabilities.dtype).mean(-2)

    def mean_over_tokens(x: Array) -> Array:
        return jnp.where(real, x.reshape(-1, num_experts), 0).sum(0) / jnp.maximum(real.sum(), 1)

    return num_experts * (mean_over_tokens(chosen) * mean_over_tokens(routing.probabilities)).sum()


class SERLayer(Module):
    """`x` plus the weighted outputs of its experts on the normalised `x`."""

    def __init__(self, config: SERConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.norm = RMSNorm(config.width, rngs=rngs)
        self.router = (
            MLPGater(config, rngs=rngs)
            if config.router == "mlp"
            else Linear(config.width, config.num_experts, rngs=rngs)
        )
        keys = jax.random.split(rngs.params(), config.num_experts)
        self.experts = jax.vmap(lambda key: Expert(config, rngs=nnx.Rngs(key)))(keys)

    @automatically_sharded
    def expert(self, index: int) -> Expert:
        """One expert, as a module of its own.

        Args:
            index: The expert's number, from 0.
        """
        check_int(0, index=index)
        check_range(0, self.config.num_experts, index=index)
        return jax.tree.map(lambda stacked: stacked[index], self.experts)

    @automatically_sharded
    def route(self, x: Tokens, *, key: PRNGKeyArray | None = None) -> Routing:
        """Where the layer sends each token of its input. A `key` turns on the routing noise."""
        return self._route(self._normalize(x, None), key, None)

    @automatically_sharded
    @one_call("backend")
    def __call__(
        self,
        x: Tokens,
        *,
        mask: Mask | None = None,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Tokens, Float[Array, ""]]:
        """The output, and the balance loss times its coefficient. Tokens where `mask` is false pass through.

        Args:
            mask: False for padding, which passes through and does not count in the balance loss.
        """
        real = _real_tokens(mask, check_array("x", x, "*batch width")[:-1])
        without_padding = x if mask is None else jnp.where(mask[..., None], x, 0)
        u = self._normalize(without_padding, backend).reshape(-1, x.shape[-1])
        routing = self._route(u, key, backend)
        mixed = self.experts.mix(u, self._admit(routing.experts, real), routing.weights, backend)
        loss = self.config.balance_coefficient * load_balance_loss(routing, real)
        return x + mixed.reshape(x.shape).astype(u.dtype), loss

    def _normalize(self, x: Tokens, backend: BackendName | None) -> Tokens:
        check_array("x", x, "*batch width", width=self.config.width)
        return self.norm(x, backend)

    def _route(self, u: Tokens, key: PRNGKeyArray | None, backend: BackendName | None) -> Routing:
        scores = widen(self.router(u, backend))
        if key is not None and self.config.noise_std:
            scores += self.config.noise_std * random_numbers.normal(key, scores.shape, backend=backend)
        probabilities = ops.softmax(scores, backend=backend)
        best, experts = dispatch.top_k(probabilities, self.config.num_active)
        return Routing(probabilities, experts, best / best.sum(-1, keepdims=True))

    def _admit(self, experts: Int[Array, "tokens active"], real: Bool[Array, " tokens"]) -> Array:
        """Padding, and the latest tokens of an expert that is over capacity, go to no expert."""
        no_expert = self.config.num_experts
        experts = jnp.where(real[:, None], experts, no_expert)
        if self.config.capacity_factor is None:
            return experts
        # Each device counts its own part of the batch, and then adds the counts of the parts before it.
        shards = possible_shards(experts)
        parts = experts.reshape(shards, experts.size // shards)
        positions, sizes = jax.vmap(lambda part: dispatch.queue_positions(part, no_expert + 1))(parts)
        in_earlier_parts = sizes.cumsum(0) - sizes
        positions += jnp.take_along_axis(in_earlier_parts, parts, 1)
        assignments = sizes[:, :no_expert].sum()
        capacity = jnp.ceil(self.config.capacity_factor * assignments / self.config.num_experts)
        return jnp.where(positions < capacity, parts, no_expert).reshape(experts.shape)


class SER(Module):
    """A stack of `SERLayer`s. It returns the output and the sum of their losses."""

    def __init__(self, config: SERConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layers = nnx.List([SERLayer(config, rngs=rngs) for _ in range(config.num_layers)])

    def __call__(
        self,
        x: Tokens,
        *,
        mask: Mask | None = None,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Tokens, Float[Array, ""]]:
        """The output, and the sum of the layers' balance losses.

        Args:
            mask: False for padding, which passes through and does not count in the balance loss.
        """
        losses = []
        for number, layer in enumerate(self.layers):
            x, loss = layer(x, mask=mask, key=subkey(key, number), backend=backend)
            losses.append(loss)
        return x, jnp.stack(losses).sum()


def _real_tokens(mask: Mask | None, shape: tuple[int, ...]) -> Bool[Array, " tokens"]:
    if mask is None:
        return jnp.ones(shape, bool).ravel()
    axes = {f"axis{number}": size for number, size in enumerate(shape)}
    check_array("mask", mask, " ".join(axes), jnp.bool, **axes)
    return jnp.ravel(mask)
