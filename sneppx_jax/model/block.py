"""One block of the SNEPPX model.

The convolution, attention and HSS look across time, and so have a decoding *state*. ARC and FM work token by token, but
consult a *memory* of earlier training steps, which a call only reads.

Args:
    config: The model's settings.
    batch: The number of sequences.
    max_length: The most tokens in each.
    x: Sequences, as `[batch, time, width]`.
    state: The decoding state of each stage. An empty dict starts afresh.
    memory: The memory of each stage that has one.
    seen: What a call gave for those stages.
    segment_ids: Each token's document, for packed rows.
    mask: False for padding.
    key: The random key for dropout and noise.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from sneppx_jax._core.history import History
from sneppx_jax._core.module import Module
from sneppx_jax._settings.model import SneppxConfig
from sneppx_jax.arc import ARC, ARCConfig, Guard
from sneppx_jax.fm import FM, Controller, FMConfig
from sneppx_jax.fm.layer import Reads
from sneppx_jax.hss import HSSConfig, HSSLayer, HSSState, MatrixHSSLayer
from sneppx_jax.hss.stack import Layer, LayerState, make_layer
from sneppx_jax.layers import RMSNorm, ShortConvolution
from sneppx_jax.lm import KVCache
from sneppx_jax.lm.protocol import Counts
from sneppx_jax.model.attention import AttentionLayer
from sneppx_jax.npe import NPEConfig, NPELayer
from sneppx_jax.ser import SERConfig, SERLayer
from sneppx_kernels.runtime.dispatch import BackendName

Stream = Float[Array, "batch time width"]


class BlockSeen(TypedDict, total=False):
    arc: Stream
    fm: Reads


class BlockState(TypedDict, total=False):
    conv: History
    attention: KVCache
    hss: LayerState


class BlockMemory(TypedDict, total=False):
    arc: Guard
    fm: Controller


class BlockOutput(NamedTuple):
    x: Stream
    aux_loss: Float[Array, ""]
    state: BlockState
    seen: BlockSeen  # What `remember` needs.


class ConvolutionStage(Module):
    """`x` plus a short convolution of the normalised `x`."""

    def __init__(self, width: int, size: int, *, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(width, rngs=rngs)
        self.layer = ShortConvolution(width, size, rngs=rngs)

    def __call__(
        self,
        x: Stream,
        history: History | None,
        segment_ids: Array | None,
        counts: Counts | None,
        backend: BackendName | None,
    ) -> tuple[Stream, History]:
        y, history = self.layer(self.norm(x, backend), history, segment_ids=segment_ids, counts=counts)
        return x + y, history


class ARCStage(Module):
    """`x` plus an ARC layer on the normalised `x`."""

    def __init__(self, config: ARCConfig, *, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(config.input_dim, rngs=rngs)
        self.layer = ARC(config, rngs=rngs)

    def init_state(self) -> Guard:
        """A guard with twice the radius of a normalised row, which flags nothing until it has seen data."""
        width = self.layer.config.input_dim
        mean = jnp.zeros(width, jnp.float32)
        covariance = jnp.eye(width, dtype=jnp.float32)
        return Guard(mean, covariance, jnp.copy(covariance), jnp.float32(2 * math.sqrt(width)))

    def __call__(self, x: Stream, guard: Guard | None, backend: BackendName | None) -> tuple[Stream, Stream]:
        u = self.norm(x, backend)
        y = self.layer.unguarded(u, backend) if guard is None else self.layer(u, guard, backend=backend)
        return x + y, jax.lax.stop_gradient(u)


class Block(Module):
    """The enabled stages, each pre-norm and residual."""

    def __init__(self, config: SneppxConfig, *, rngs: nnx.Rngs) -> None:
        stages = config.stages
        width = config.width
        self.num_blocks = config.num_layers
        self.conv = ConvolutionStage(width, config.conv_size, rngs=rngs) if config.conv_size else None
        self.attention = AttentionLayer(width, config.attention, rngs=rngs) if "attention" in stages else None
        self.hss = make_layer(HSSConfig(width=width, **vars(config.hss)), rngs=rngs) if "hss" in stages else None
        self.ser = SERLayer(SERConfig(width=width, **vars(config.ser)), rngs=rngs) if "ser" in stages else None
        self.arc = ARCStage(ARCConfig(input_dim=width, **vars(config.arc)), rngs=rngs) if "arc" in stages else None
        self.npe = NPELayer(NPEConfig(width=width, **vars(config.npe)), rngs=rngs) if "npe" in stages else None
        self.fm = FM(FMConfig(dim=width, **vars(config.fm)), rngs=rngs) if "fm" in stages else None

        # A block that starts close to the identity learns sooner.
        if self.conv:
            self.conv.layer.taps[...] *= config.init_scale
        if self.attention:
            self.attention.out.kernel[...] *= config.init_scale
        if self.ser:
            self.ser.experts.w_out[...] *= config.init_scale

    @property
    def mixers(self) -> dict[str, ConvolutionStage | AttentionLayer | Layer]:
        """The stages that have a decoding state."""
        stages = {"conv": self.conv, "attention": self.attention, "hss": self.hss}
        return {name: layer for name, layer in stages.items() if layer}

    @property
    def learners(self) -> dict[str, ARCStage | FM]:
        """The stages that have a memory."""
        return {name: layer for name, layer in (("arc", self.arc), ("fm", self.fm)) if layer}

    def init_state(self, batch: int, max_length: int | None) -> BlockState:
        """The decoding state before the first token."""
        state: BlockState = {}
        if self.conv:
            state["conv"] = self.conv.layer.init_state(batch)
        if self.attention:
            state["attention"] = self.attention.init_state(batch, max_length)
        if self.hss:
            state["hss"] = self.hss.init_state(batch)
        return state

    def init_memory(self) -> BlockMemory:
        """The model's blocks all see the same data, so each gets an equal share of FM's privacy budget."""
        memory: BlockMemory = {}
        if self.arc:
            memory["arc"] = self.arc.init_state()
        if self.fm:
            memory["fm"] = self.fm.init_state(shares=self.num_blocks)
        return memory

    def __call__(
        self,
        x: Stream,
        state: BlockState,
        memory: BlockMemory,
        *,
        segment_ids: Array | None,
        mask: Array | None,
        key: Array | None,
        backend: BackendName | None,
    ) -> BlockOutput:
        """Beside a state, the padding that `mask` marks is kept out of that state."""
        after: BlockState = {}
        seen: BlockSeen = {}
        loss = jnp.float32(0)
        counts = count_tokens(mask)
        if self.conv:
            x, after["conv"] = self.conv(x, state.get("conv"), segment_ids, counts, backend)
        if self.attention:
            cache = state.get("attention")
            x, cache = self.attention(x, cache, segment_ids=segment_ids, counts=counts, backend=backend)
            if cache is not None:
                after["attention"] = cache
        if self.hss:
            before: Any = state.get("hss")  # Of the layer's own kind, which the layer checks.
            if isinstance(self.hss, MatrixHSSLayer):
                x, after["hss"] = self.hss(x, before, segment_ids=segment_ids, counts=counts, backend=backend)
            elif mask is not None and before is not None:
                x, after["hss"] = _skip_padding(self.hss, x, before, mask, backend)
            else:
                x, after["hss"] = self.hss(x, before, segment_ids=segment_ids, backend=backend)
        if self.ser:
            x, loss = self.ser(x, mask=mask, key=key, backend=backend)
        if self.arc:
            x, seen["arc"] = self.arc(x, memory.get("arc"), backend)
        if self.npe:
            x = self.npe(x, backend=backend)
        if self.fm:
            controller = memory.get("fm")
            x, reads = self.fm(x, controller, _active_node(controller), backend=backend)
            if reads is not None:
                seen["fm"] = reads
        return BlockOutput(x, loss, after, seen)

    def remember(
        self,
        memory: BlockMemory,
        seen: BlockSeen,
        *,
        segment_ids: Array | None,
        mask: Array | None,
        key: Array | None,
        backend: BackendName | None,
    ) -> BlockMemory:
        """The memory after a training step."""
        after: BlockMemory = {}
        if self.arc:
            after["arc"] = memory["arc"].update(seen["arc"], self.arc.layer.config.false_positive_rate, mask, backend)
        if self.fm:
            controller = memory["fm"]
            node = _active_node(controller)
            after["fm"] = self.fm.remember(
                controller, seen["fm"], node, mask=mask, segment_ids=segment_ids, key=key, backend=backend
            )
        return after


def count_tokens(mask: Bool[Array, "batch time"] | None) -> Counts | None:
    """How many of each row's tokens are not padding."""
    return None if mask is None else mask.sum(1, dtype=jnp.int32)


def _skip_padding(
    layer: HSSLayer, x: Stream, state: HSSState, mask: Bool[Array, "batch time"], backend: BackendName | None
) -> tuple[Stream, HSSState]:
    """Run the recurrence token by token, and hold a row's state where it has padding."""

    def step(before: HSSState, inputs: tuple[Array, Array]) -> tuple[HSSState, Array]:
        token, is_real = inputs
        y, after = layer(token[:, None], before, backend=backend)

        def choose(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(is_real, range(1, new.ndim)), new, old)

        return jax.tree.map(choose, after, before), y[:, 0]

    state, y = jax.lax.scan(step, state, (x.swapaxes(0, 1), mask.T))
    return y.swapaxes(0, 1), state


def _active_node(controller: Controller | None) -> int | Array:
    """The nodes take the steps in turn, so a sequence's place in the batch never matters."""
    return 0 if controller is None else controller.step % controller.config.num_nodes
