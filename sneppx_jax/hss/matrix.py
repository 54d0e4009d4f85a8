"""HSS with a matrix for a state: each level is a head of Gated DeltaNet (Yang et al. 2025) with its own time scale.

A token chooses how much each level forgets, and how far the value under the token's key is replaced by its own.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sneppx_jax import ops
from sneppx_jax._core.checks import check_array, check_int, check_state
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.history import History, SegmentIds, checked_segment_ids
from sneppx_jax._core.module import Module
from sneppx_jax._core.numerics import per_column, widen
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax.hss.config import HSSConfig
from sneppx_jax.hss.diagonal import Sequences, inverse_softplus
from sneppx_jax.layers import Linear, RMSNorm, ShortConvolution
from sneppx_jax.lm.protocol import Counts
from sneppx_kernels.runtime.dispatch import BackendName

CONV_SIZE = 4
"""Queries, keys and values each mix this many tokens, so one layer can store a token under the one before it."""


@brief_repr
class MatrixHSSState(NamedTuple):
    """All that a layer remembers. Its size does not depend on the length."""

    h: Float[Array, "batch levels state state"]
    history: History  # Of the convolution.


class MatrixHSSLayer(Module):
    """`x + out(silu(gate(u)) * norm(y))`, where `y` is what each level recalls by `ops.gated_delta_rule`.

    Args:
        config: The layer's settings.
    """

    def __init__(self, config: HSSConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        levels = len(config.windows)
        channels = levels * config.state_dim
        self.norm = RMSNorm(config.width, rngs=rngs)
        self.qkv = Linear(config.width, 3 * channels, rngs=rngs)
        self.conv = ShortConvolution(3 * channels, CONV_SIZE, rngs=rngs)
        self.rates = Linear(config.width, 2 * levels, rngs=rngs)  # Of forgetting, then of writing.
        # The first level starts at the largest step size, and the last at the smallest.
        self.dt_bias = nnx.Param(inverse_softplus(jnp.geomspace(config.dt_max, config.dt_min, levels, dtype="float32")))
        self.output_norm = RMSNorm(config.state_dim, rngs=rngs)
        self.gate = Linear(config.width, channels, rngs=rngs)
        self.out = Linear(channels, config.width, rngs=rngs)

    def init_state(self, batch: int) -> MatrixHSSState:
        """The state before the first token.

        Args:
            batch: The number of sequences.
        """
        check_int(0, batch=batch)
        size = self.config.state_dim
        dtype = jnp.promote_types(self.dt_bias.dtype, jnp.float32)
        h = jnp.zeros((batch, len(self.config.windows), size, size), dtype)
        return MatrixHSSState(h, self.conv.init_state(batch))

    @automatically_sharded
    def __call__(
        self,
        x: Sequences,
        state: MatrixHSSState | None = None,
        *,
        segment_ids: SegmentIds | None = None,
        counts: Counts | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Sequences, MatrixHSSState]:
        """Continue from `state`, starting afresh wherever the segment id changes.

        Args:
            x: Sequences, as `[batch, time, width]`.
            state: From `init_state` or an earlier call. None starts afresh.
            segment_ids: Each token's document, for packed rows.
            counts: How many of each row's tokens enter the returned state. By default all.
        """
        batch, time, _ = check_array("x", x, "batch time width", width=self.config.width)
        state = check_state(state, self.init_state(batch))
        segment_ids = checked_segment_ids(segment_ids, batch, time)
        _, levels, size, _ = state.h.shape

        u = self.norm(x, backend)
        mixed, history = self.conv(self.qkv(u, backend), state.history, segment_ids=segment_ids, counts=counts)
        q, k, v = jnp.split(jax.nn.silu(mixed).reshape(batch, time, 3 * levels, size), 3, axis=2)
        dt_shift, beta_logits = jnp.split(widen(self.rates(u, backend)), 2, axis=-1)
        decay = -jax.nn.softplus(dt_shift + per_column(widen(self.dt_bias[...]), dt_shift))
        beta = jax.nn.sigmoid(beta_logits)

        if segment_ids is not None:
            previous_ids = jnp.concatenate([state.history.segment_ids[:, -1:], segment_ids], axis=1)[:, :-1]
            decay = jnp.where((segment_ids != previous_ids)[..., None], -jnp.inf, decay)
        if counts is not None:
            is_real = (jnp.arange(time)[None] < counts[:, None])[..., None]
            decay = jnp.where(is_real, decay, 0)
            beta = jnp.where(is_real, beta, 0)

        y, h = ops.gated_delta_rule(_unit(q, backend), _unit(k, backend), v, decay, beta, state.h, backend=backend)
        y = self.output_norm(y, backend).reshape(batch, time, levels * size)
        gate = jax.nn.silu(self.gate(u, backend))
        return x + self.out(y * gate, backend), MatrixHSSState(h, history)


def _unit(x: Array, backend: BackendName | None) -> Array:
    """Each vector along the last axis, with length 1."""
    size = x.shape[-1]
    return ops.rms_norm(x, jnp.full(size, 1 / math.sqrt(size), x.dtype), epsilon=1e-6, backend=backend)
