"""The FM layer, as the SNEPPX model uses it.

Args:
    config: The settings of the memory. Keys and values must have one size.
    anchors: As for `Controller.create`.
    shares: As for `Controller.create`.
    x: The input, with its channels last.
    controller: The memory, from `init_state` or `remember`.
    node_id: The node that reads and writes.
    reads: What a call on `[batch, time, dim]` returned beside its output.
    mask: False for padding.
    segment_ids: Each token's document, for packed rows.
    key: Makes the privacy noise repeatable.

>>> layer = FM(FMConfig(dim=4, capacity=8), rngs=nnx.Rngs(0))
>>> x, controller = jnp.arange(12.0).reshape(1, 3, 4) % 5, layer.init_state()
>>> y, reads = layer(x, controller)
>>> controller = layer.remember(controller, reads)
>>> layer(x, controller)[1].match.hit.tolist()[0][:2]
[True, True]
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax._core.checks import check_array
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.module import Module
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax.fm.bank import Match
from sneppx_jax.fm.config import FMConfig
from sneppx_jax.fm.controller import Controller, NodeId
from sneppx_jax.fm.sync import tick
from sneppx_jax.layers import Linear, RMSNorm
from sneppx_kernels.runtime.dispatch import BackendName


@brief_repr
class Reads(NamedTuple):
    """What a call looked up and found."""

    keys: Float[Array, "*batch dim"]
    match: Match


class FM(Module):
    """`x + out(controller.forward(node_id, norm(x)))`. A call only reads; `remember` writes."""

    def __init__(self, config: FMConfig, *, rngs: nnx.Rngs) -> None:
        if config.value_size != config.dim:
            raise ValueError(f"the layer needs value_dim to equal dim={config.dim}, got {config.value_dim}")
        self.config = config
        self.norm = RMSNorm(config.dim, rngs=rngs)
        self.out = Linear(config.dim, config.dim, rngs=rngs)

    def init_state(self, anchors: Float[Array, "anchors dim"] | None = None, *, shares: int = 1) -> Controller:
        """A controller with empty banks."""
        return Controller.create(self.config, anchors, shares=shares)

    @automatically_sharded
    def __call__(
        self,
        x: Float[Array, "*batch dim"],
        controller: Controller | None = None,
        node_id: NodeId = 0,
        *,
        backend: BackendName | None = None,
    ) -> tuple[Float[Array, "*batch dim"], Reads | None]:
        """The output and, given a controller, the reads. Without one the memory is empty."""
        check_array("x", x, "*batch dim", dim=self.config.dim)
        normalized = self.norm(x, backend)
        if controller is None:
            return x + self.out(normalized, backend), None
        match = controller.query(node_id, normalized, backend=backend)
        blended = controller.mix(normalized, match)
        reads = jax.lax.stop_gradient(Reads(normalized, match))
        return x + self.out(blended, backend), reads

    @automatically_sharded
    def remember(
        self,
        controller: Controller,
        reads: Reads,
        node_id: NodeId = 0,
        *,
        mask: Bool[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> Controller:
        """One step: count the hits, store what followed some evenly spread tokens, and `tick` with `key`."""
        batch, time, _ = check_array("reads.keys", reads.keys, "batch time dim", dim=self.config.dim)
        controller = controller.record(node_id, reads.match, mask)
        if batch > 0 and time > 1:
            rows, times = _tokens_to_store(batch, time, self.config.writes, controller.step)
            usable = jnp.ones(len(rows), bool)
            if mask is not None:
                both_are_real = mask[:, :-1] & mask[:, 1:]
                usable &= jnp.asarray(both_are_real)[rows, times]
            if segment_ids is not None:
                same_segment = segment_ids[:, :-1] == segment_ids[:, 1:]
                usable &= jnp.asarray(same_segment)[rows, times]
            tokens = reads.keys[rows, times]
            successors = reads.keys[rows, times + 1]
            controller = controller.write(node_id, tokens, successors, usable, backend=backend)
        return tick(controller, key, backend=backend)


def _tokens_to_store(batch: int, time: int, writes: int, step: Array) -> tuple[Array, Array]:
    """The rows and times of up to `writes` evenly spread tokens that have a successor. They shift with each step."""
    candidates = batch * (time - 1)
    count = min(writes, candidates)
    first = step % candidates
    stride = candidates // count
    chosen = (first + jnp.arange(count) * stride) % candidates
    return jnp.divmod(chosen, time - 1)
