"""HSS with a vector for a state: diagonal linear recurrences at several time scales.

Level l runs the zero-order-hold recurrence of S4D (Gu et al. 2022) and S5 (Smith et al. 2023),

    h <- exp(dt A) h + (exp(dt A) - 1) / A * B mean(u),

once for each window of stride ** l tokens that ends. In between it holds its state, so the layer is causal.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax import ops
from sneppx_jax._core.checks import check_array, check_int, check_state
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.history import SegmentIds, checked_segment_ids
from sneppx_jax._core.module import Module
from sneppx_jax._core.numerics import by_rows, per_column, widen
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax.hss.config import HSSConfig
from sneppx_jax.layers import Linear, RMSNorm
from sneppx_kernels.runtime.dispatch import BackendName

Sequences = Float[Array, "batch time width"]

CHUNK = 1024
"""A long sequence is run this many tokens at a time."""


@brief_repr
class HSSState(NamedTuple):
    """All that a layer remembers. Its size does not depend on the length."""

    h: Float[Array, "batch levels state"]
    pending: Float[Array, "batch levels-1 inputs"]  # The sum over each level's unfinished window.
    position: Int[Array, " batch"]  # Tokens into the segment, modulo the longest window.
    segment: Int[Array, " batch"]


class HSSLayer(Module):
    """`x + silu(gate(u)) * (C h + D u)`, where `u` is the normalised `x` and `h` joins every level's state.

    Args:
        config: The layer's settings.
    """

    def __init__(self, config: HSSConfig, *, rngs: nnx.Rngs) -> None:
        if config.matrix:
            raise ValueError("config.matrix is set, and that layer is MatrixHSSLayer")
        self.config = config
        width = config.width
        state_shape = len(config.windows), config.state_dim
        self.norm = RMSNorm(width, rngs=rngs)
        # B u, followed in a selective layer by what the input adds to the step sizes.
        inputs = 2 * config.state_dim if config.selective else config.state_dim
        self.b = Linear(width, inputs, rngs=rngs)
        self.c = Linear(math.prod(state_shape), width, rngs=rngs)
        self.d = nnx.Param(jnp.ones(width, jnp.float32))
        self.gate = Linear(width, width, rngs=rngs)
        self.log_rate = nnx.Param(_uniform_log(rngs.params(), state_shape, 1, 16))  # A = -exp(log_rate)
        dt = jnp.exp(_uniform_log(rngs.params(), state_shape, config.dt_min, config.dt_max))
        self.dt_bias = nnx.Param(inverse_softplus(dt))  # dt = softplus(dt_bias)

    def init_state(self, batch: int) -> HSSState:
        """The state before the first token.

        Args:
            batch: The number of sequences.
        """
        check_int(0, batch=batch)
        levels = len(self.config.windows)
        dtype = jnp.promote_types(self.d.dtype, jnp.float32)
        return HSSState(
            h=jnp.zeros((batch, levels, self.config.state_dim), dtype),
            pending=jnp.zeros((batch, levels - 1, self.b.out_features), dtype),
            position=jnp.zeros(batch, jnp.int32),
            segment=jnp.zeros(batch, jnp.int32),
        )

    @automatically_sharded
    def __call__(
        self,
        x: Sequences,
        state: HSSState | None = None,
        *,
        segment_ids: Int[Array, "batch time"] | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Sequences, HSSState]:
        """Continue from `state`, starting afresh wherever the segment id changes.

        Args:
            x: Sequences, as `[batch, time, width]`.
            state: From `init_state` or an earlier call. None starts afresh.
            segment_ids: Each token's document, for packed rows.
        """
        batch, time, _ = check_array("x", x, "batch time width", width=self.config.width)
        state = check_state(state, self.init_state(batch))
        segment_ids = checked_segment_ids(segment_ids, batch, time)
        if time == 0:
            return x, state
        return self._run_in_chunks(x, state, segment_ids, backend)

    @one_call("backend")
    def _run_in_chunks(
        self, x: Sequences, state: HSSState, segment_ids: SegmentIds | None, backend: BackendName | None
    ) -> tuple[Sequences, HSSState]:
        """Each chunk of a long sequence stays in cache, and is recomputed for a gradient."""
        batch, time, width = x.shape
        if time < 4 * CHUNK:
            return self._run(x, state, segment_ids, backend)

        # The head takes the tokens that do not fill a chunk.
        head_length = time % CHUNK or CHUNK
        num_chunks = (time - head_length) // CHUNK

        def head_of(array: Array) -> Array:
            return array[:, :head_length]

        def chunks_of(array: Array) -> Array:
            return array[:, head_length:].reshape(batch, num_chunks, CHUNK, *array.shape[2:]).swapaxes(0, 1)

        def step(state: HSSState, chunk: tuple[Sequences, SegmentIds | None]) -> tuple[HSSState, Sequences]:
            chunk_x, chunk_ids = chunk
            y, state = self._run(chunk_x, state, chunk_ids, backend)
            return state, y

        state, head_y = step(state, jax.tree.map(head_of, (x, segment_ids)))
        chunks = jax.tree.map(chunks_of, (x, segment_ids))
        state, chunk_ys = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), state, chunks)
        rest_y = chunk_ys.swapaxes(0, 1).reshape(batch, num_chunks * CHUNK, width)
        return jnp.concatenate([head_y, rest_y], 1), state

    def _run(
        self, x: Sequences, state: HSSState, segment_ids: SegmentIds | None, backend: BackendName | None
    ) -> tuple[Sequences, HSSState]:
        segments = _follow_segments(state, segment_ids, x.shape[1])
        chex.assert_equal_shape_prefix([x, segments.starts, segments.positions], 2)
        u = self.norm(x, backend)
        inputs = self.b(u, backend).astype(state.h.dtype)

        level_states = []
        pending = []
        for level, window in enumerate(self.config.windows):
            place_in_window = (segments.positions % window)[..., None]
            if level == 0:
                window_means = inputs
            else:
                continues_window = (place_in_window > 0).astype(inputs.dtype)
                window_sums = ops.linear_scan(continues_window, inputs, state.pending[:, level - 1], backend=backend)
                pending.append(window_sums[:, -1:])
                window_means = window_sums / window
            decay, drive = by_rows(functools.partial(self._discretize, level), window_means)

            # The state moves only at the end of a window, and is cleared at the start of a segment.
            ends_window = place_in_window == window - 1
            decay = jnp.where(ends_window, decay, 1)
            decay = jnp.where(segments.starts[..., None], 0, decay)
            drive = jnp.where(ends_window, drive, 0)
            level_states.append(ops.linear_scan(decay, drive, state.h[:, level], backend=backend))

        y = self.c(jnp.concatenate(level_states, axis=-1).astype(u.dtype), backend)
        y += by_rows(lambda u: per_column(self.d[...], u) * u, u)
        gate = jax.nn.silu(self.gate(u, backend))
        next_state = HSSState(
            h=jnp.stack([h[:, -1] for h in level_states], axis=1),
            pending=jnp.concatenate(pending, axis=1) if pending else state.pending,
            position=(segments.positions[:, -1] + 1) % self.config.windows[-1],
            segment=segments.last_id,
        )
        chex.assert_trees_all_equal_shapes(state, next_state)
        return x + y * gate, next_state

    def _discretize(self, level: int, inputs: Float[Array, "*batch inputs"]) -> tuple[Array, Array]:
        """The two terms of one step: exp(dt A), and (exp(dt A) - 1) / A * B u."""
        drive, dt_shift = jnp.split(inputs, [self.config.state_dim], axis=-1)
        rate = jnp.exp(per_column(widen(self.log_rate[level]), inputs))
        dt_bias = per_column(widen(self.dt_bias[level]), inputs)
        dt = jax.nn.softplus(dt_bias + dt_shift if self.config.selective else dt_bias)
        decay_minus_one = jnp.expm1(-dt * rate)
        return 1 + decay_minus_one, -decay_minus_one / rate * drive


def inverse_softplus(y: Array) -> Array:
    return y + jnp.log(-jnp.expm1(-y))


def _uniform_log(key: Array, shape: tuple[int, ...], low: float, high: float) -> Array:
    """The logarithms of numbers that are log-uniform between `low` and `high`."""
    return jax.random.uniform(key, shape, jnp.float32, math.log(low), math.log(high))


class _Segments(NamedTuple):
    starts: Bool[Array, "batch time"]  # Whether a token is the first of a new segment.
    positions: Int[Array, "batch time"]  # Of each token in its segment. Windows align with these.
    last_id: Int[Array, " batch"]


def _follow_segments(state: HSSState, segment_ids: SegmentIds | None, time: int) -> _Segments:
    times = jnp.arange(time, dtype=jnp.int32)[None]
    running_segment_start = -state.position[:, None]  # It began before this call.
    if segment_ids is None:
        no_starts = jnp.zeros((len(state.position), time), bool)
        return _Segments(no_starts, times - running_segment_start, state.segment)
    previous_ids = jnp.concatenate([state.segment[:, None], segment_ids[:, :-1]], axis=1)
    starts = segment_ids != previous_ids
    latest_start = jax.lax.cummax(jnp.where(starts, times, running_segment_start), axis=1)
    return _Segments(starts, times - latest_start, segment_ids[:, -1])
