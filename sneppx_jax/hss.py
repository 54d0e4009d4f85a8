"""HSS, the hierarchical state space: diagonal linear recurrences at several time scales.

Level l runs the zero-order-hold recurrence of S4D (Gu et al. 2022) and S5 (Smith et al. 2023),

    h <- exp(dt A) h + (exp(dt A) - 1) / A * B mean(u),

once for each window of stride ** l tokens that ends. In between it holds its state, so the layer is causal.

>>> model = HSS(HSSConfig(width=8, state_dim=4), rngs=nnx.Rngs(0))
>>> x = jnp.ones((1, 10, 8)).cumsum(-1)
>>> whole, _ = model(x)
>>> _, state = model(x[:, :7])
>>> bool(jnp.allclose(model(x[:, 7:], state)[0], whole[:, 7:], atol=1e-5))
True
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax import ops
from sneppx_jax._checks import check_array, check_int, check_int32, check_range, check_state
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import by_rows, per_column, widen
from sneppx_jax._sharding import automatically_sharded
from sneppx_jax.layers import Linear, RMSNorm
from sneppx_kernels.runtime.dispatch import BackendName

Sequences = Float[Array, "batch time width"]
CHUNK = 1024


@dataclass(frozen=True, kw_only=True)
class HSSOptions:
    """How an HSS layer works, apart from its width."""

    state_dim: int = 64
    """Size of each level's state."""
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
        return tuple(self.stride**level for level in range(self.levels if self.hierarchical else 1))


@dataclass(frozen=True, kw_only=True)
class HSSConfig(HSSOptions):
    """`HSSOptions` with a width and a depth."""

    width: int = 512
    num_layers: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(1, width=self.width, num_layers=self.num_layers)


class HSSState(NamedTuple):
    """All that a layer remembers. Its size does not depend on the length."""

    h: Float[Array, "batch levels state"]
    pending: Float[Array, "batch levels-1 inputs"]  # The sum over each level's unfinished window.
    position: Int[Array, " batch"]  # Tokens into the segment, modulo the longest window.
    segment: Int[Array, " batch"]


class HSSLayer(nnx.Module):
    """`x + silu(gate(u)) * (C h + D u)`, where `u` is the normalised `x` and `h` joins every level's state."""

    def __init__(self, config: HSSConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width, shape = config.width, (len(config.windows), config.state_dim)
        self.norm = RMSNorm(width, rngs=rngs)
        # B u, followed in a selective layer by what the input adds to the step sizes.
        self.b = Linear(width, config.state_dim * (1 + config.selective), rngs=rngs)
        self.c = Linear(math.prod(shape), width, rngs=rngs)
        self.d = nnx.Param(jnp.ones(width, jnp.float32))
        self.gate = Linear(width, width, rngs=rngs)
        self.log_rate = nnx.Param(_uniform_log(rngs.params(), shape, 1, 16))  # A = -exp(log_rate)
        dt = jnp.exp(_uniform_log(rngs.params(), shape, config.dt_min, config.dt_max))
        self.dt_bias = nnx.Param(dt + jnp.log(-jnp.expm1(-dt)))  # dt = softplus(dt_bias)

    def init_state(self, batch: int) -> HSSState:
        """The state before the first token."""
        check_int(0, batch=batch)
        levels, dtype = len(self.config.windows), jnp.promote_types(self.d.dtype, jnp.float32)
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
        """Continue from `state`, starting afresh wherever the segment id changes."""
        batch, time, _ = check_array("x", x, "batch time width", width=self.config.width)
        state = check_state(state, self.init_state(batch))
        if segment_ids is not None:
            check_array("segment_ids", segment_ids, "batch time", jnp.integer, batch=batch, time=time)
            segment_ids = jnp.asarray(check_int32("segment_ids", segment_ids), jnp.int32)
        return self._in_chunks(x, state, segment_ids, backend) if time else (x, state)

    @one_call("backend")
    def _in_chunks(
        self, x: Sequences, state: HSSState, ids: Array | None, backend: BackendName | None
    ) -> tuple[Sequences, HSSState]:
        """Each chunk of a long sequence stays in cache, and is recomputed for a gradient."""
        batch, time, width = x.shape
        if time < 4 * CHUNK:
            return self._run(x, state, ids, backend)

        def step(state: HSSState, chunk: tuple[Array, Array | None]) -> tuple[HSSState, Array]:
            return self._run(chunk[0], state, chunk[1], backend)[::-1]

        def chunks(a: Array) -> Array:
            return a[:, first:].reshape(batch, time // CHUNK - (first == CHUNK), CHUNK, *a.shape[2:]).swapaxes(0, 1)

        first = time % CHUNK or CHUNK
        state, head = step(state, jax.tree.map(lambda a: a[:, :first], (x, ids)))
        state, rest = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), state, jax.tree.map(chunks, (x, ids)))
        return jnp.concatenate([head, rest.swapaxes(0, 1).reshape(batch, time - first, width)], 1), state

    def _run(
        self, x: Sequences, state: HSSState, ids: Array | None, backend: BackendName | None
    ) -> tuple[Sequences, HSSState]:
        fresh, positions, segment = _follow_segments(state, ids, x.shape[1])
        u = self.norm(x, backend)
        inputs = self.b(u, backend).astype(state.h.dtype)
        hs, pending = [], []
        for level, window in enumerate(self.config.windows):
            phase, means = (positions % window)[..., None], inputs
            if level:
                continues = (phase > 0).astype(inputs.dtype)
                sums = ops.linear_scan(continues, inputs, state.pending[:, level - 1], backend=backend)
                pending.append(sums[:, -1:])
                means = sums / window
            decay, drive = by_rows(functools.partial(self._discretize, level), means)
            ended = phase == window - 1
            decay = jnp.where(fresh[..., None], 0, jnp.where(ended, decay, 1))
            hs.append(ops.linear_scan(decay, jnp.where(ended, drive, 0), state.h[:, level], backend=backend))

        y = self.c(jnp.concatenate(hs, axis=-1).astype(u.dtype), backend)
        y += by_rows(lambda u: per_column(self.d[...], u) * u, u)
        return x + y * jax.nn.silu(self.gate(u, backend)), HSSState(
            h=jnp.stack([h[:, -1] for h in hs], axis=1),
            pending=jnp.concatenate(pending, axis=1) if pending else state.pending,
            position=(positions[:, -1] + 1) % self.config.windows[-1],
            segment=segment,
        )

    def _discretize(self, level: int, inputs: Float[Array, "*batch inputs"]) -> tuple[Array, Array]:
        """The two terms of one step: exp(dt A), and (exp(dt A) - 1) / A * B u."""
        drive, dt_shift = jnp.split(inputs, [self.config.state_dim], axis=-1)
        log_rate, dt_bias = (per_column(widen(x[level]), inputs) for x in (self.log_rate, self.dt_bias))
        rate, dt = jnp.exp(log_rate), jax.nn.softplus(dt_bias + (dt_shift if self.config.selective else 0))
        change = jnp.expm1(-dt * rate)
        return 1 + change, -change / rate * drive


class HSS(nnx.Module):
    """A stack of `HSSLayer`s. Its state is a tuple of theirs."""

    def __init__(self, config: HSSConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layers = nnx.List([HSSLayer(config, rngs=rngs) for _ in range(config.num_layers)])

    def init_state(self, batch: int) -> tuple[HSSState, ...]:
        return tuple(layer.init_state(batch) for layer in self.layers)

    def __call__(
        self,
        x: Sequences,
        state: tuple[HSSState, ...] | None = None,
        *,
        segment_ids: Int[Array, "batch time"] | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Sequences, tuple[HSSState, ...]]:
        batch, _, _ = check_array("x", x, "batch time width")
        after = []
        for layer, before in zip(self.layers, check_state(state, self.init_state(batch)), strict=True):
            x, layer_state = layer(x, before, segment_ids=segment_ids, backend=backend)
            after.append(layer_state)
        return x, tuple(after)


def _uniform_log(key: Array, shape: tuple[int, ...], low: float, high: float) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, math.log(low), math.log(high))


def _follow_segments(
    state: HSSState, ids: Array | None, time: int
) -> tuple[Bool[Array, "batch time"], Int[Array, "batch time"], Int[Array, " batch"]]:
    """Where segments start, each token's position in its own, and the last id. Windows align with segments."""
    steps, first = jnp.arange(time, dtype=jnp.int32)[None], -state.position[:, None]
    if ids is None:
        return jnp.zeros((len(first), time), bool), steps - first, state.segment
    fresh = ids != jnp.concatenate([state.segment[:, None], ids[:, :-1]], axis=1)
    return fresh, steps - jax.lax.cummax(jnp.where(fresh, steps, first), axis=1), ids[:, -1]
