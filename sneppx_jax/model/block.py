"""One block of the SNEPPX model.

Attention and HSS look across time, and so have a decoding *state*. ARC and FM work token by token, but consult a
*memory* of earlier training steps, which a call only reads.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sneppx_jax.arc import ARC, ARCConfig, Guard
from sneppx_jax.fm import FM, Controller, FMConfig
from sneppx_jax.hss import HSSConfig, HSSLayer
from sneppx_jax.layers import RMSNorm
from sneppx_jax.model.attention import AttentionLayer
from sneppx_jax.model.config import SneppxConfig
from sneppx_jax.npe import NPEConfig, NPELayer
from sneppx_jax.ser import SERConfig, SERLayer
from sneppx_kernels.runtime.dispatch import BackendName

Stream = Float[Array, "batch time width"]
ByStage = dict[str, Any]


class BlockOutput(NamedTuple):
    x: Stream
    aux_loss: Float[Array, ""]
    state: ByStage
    seen: ByStage  # What `remember` needs.


class ARCStage(nnx.Module):
    """`x` plus an ARC layer on the normalised `x`."""

    def __init__(self, config: ARCConfig, *, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(config.input_dim, rngs=rngs)
        self.layer = ARC(config, rngs=rngs)

    def init_state(self) -> Guard:
        """A guard with twice the radius of a normalised row, which flags nothing until it has seen data."""
        width = self.layer.config.input_dim
        mean, covariance = jnp.zeros(width, jnp.float32), jnp.eye(width, dtype=jnp.float32)
        return Guard(mean, covariance, jnp.copy(covariance), jnp.float32(2 * math.sqrt(width)))

    def __call__(self, x: Stream, guard: Guard | None, backend: BackendName | None) -> tuple[Stream, Stream]:
        u = self.norm(x, backend)
        y = self.layer.unguarded(u, backend) if guard is None else self.layer(u, guard, backend=backend)
        return x + y, jax.lax.stop_gradient(u)


class Block(nnx.Module):
    """The enabled stages, each pre-norm and residual."""

    def __init__(self, config: SneppxConfig, *, rngs: nnx.Rngs) -> None:
        on, width = config.stages, config.width
        self.attention = AttentionLayer(width, config.attention, rngs=rngs) if "attention" in on else None
        self.hss = HSSLayer(HSSConfig(width=width, **vars(config.hss)), rngs=rngs) if "hss" in on else None
        self.ser = SERLayer(SERConfig(width=width, **vars(config.ser)), rngs=rngs) if "ser" in on else None
        self.arc = ARCStage(ARCConfig(input_dim=width, **vars(config.arc)), rngs=rngs) if "arc" in on else None
        self.npe = NPELayer(NPEConfig(width=width, **vars(config.npe)), rngs=rngs) if "npe" in on else None
        self.fm = FM(FMConfig(dim=width, **vars(config.fm)), rngs=rngs) if "fm" in on else None

    @property
    def mixers(self) -> ByStage:
        """The stages that have a decoding state."""
        return {name: layer for name, layer in (("attention", self.attention), ("hss", self.hss)) if layer}

    @property
    def learners(self) -> ByStage:
        """The stages that have a memory."""
        return {name: layer for name, layer in (("arc", self.arc), ("fm", self.fm)) if layer}

    def init_state(self, batch: int, max_length: int | None) -> ByStage:
        limits = {"attention": (max_length,), "hss": ()}
        return {name: mixer.init_state(batch, *limits[name]) for name, mixer in self.mixers.items()}

    def init_memory(self) -> ByStage:
        return {name: learner.init_state() for name, learner in self.learners.items()}

    def __call__(
        self,
        x: Stream,
        state: ByStage,
        memory: ByStage,
        *,
        segment_ids: Array | None,
        mask: Array | None,
        key: Array | None,
        backend: BackendName | None,
    ) -> BlockOutput:
        state, loss, seen = dict(state), jnp.float32(0), dict[str, Any]()
        for name, mixer in self.mixers.items():
            x, state[name] = mixer(x, state.get(name), segment_ids=segment_ids, backend=backend)
        if self.ser:
            x, loss = self.ser(x, mask=mask, key=key, backend=backend)
        if self.arc:
            x, seen["arc"] = self.arc(x, memory.get("arc"), backend)
        if self.npe:
            x = self.npe(x, backend=backend)
        if self.fm:
            x, seen["fm"] = self.fm(x, memory.get("fm"), _turn(memory.get("fm")), backend=backend)
        return BlockOutput(x, loss, state, seen)

    def remember(
        self,
        memory: ByStage,
        seen: ByStage,
        *,
        segment_ids: Array | None,
        mask: Array | None,
        key: Array | None,
        backend: BackendName | None,
    ) -> ByStage:
        after = {}
        if self.arc:
            after["arc"] = memory["arc"].update(seen["arc"], self.arc.layer.config.false_positive_rate, mask, backend)
        if self.fm:
            after["fm"] = self.fm.remember(
                memory["fm"],
                seen["fm"],
                _turn(memory["fm"]),
                mask=mask,
                segment_ids=segment_ids,
                key=key,
                backend=backend,
            )
        return after


def _turn(controller: Controller | None) -> int | Array:
    """The nodes take the steps in turn, so a sequence's place in the batch never matters."""
    return 0 if controller is None else controller.step % controller.config.num_nodes
