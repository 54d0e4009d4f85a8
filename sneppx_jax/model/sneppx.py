"""The SNEPPX model: an embedding, blocks of attention, HSS and SER, and an output head.

>>> model = Sneppx(SneppxConfig(width=16, num_layers=1), rngs=nnx.Rngs(0))
>>> model(jnp.array([list(b"hello")])).shape
(1, 5, 256)
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax import tensor
from sneppx_jax._checks import check_array, check_choice, check_int, check_int32, check_range
from sneppx_jax._numerics import subkey
from sneppx_jax._sharding import automatically_sharded
from sneppx_jax.hss import HSSConfig, HSSLayer, HSSOptions
from sneppx_jax.layers import Linear
from sneppx_jax.model.attention import AttentionLayer, AttentionOptions
from sneppx_jax.ser import SERConfig, SERLayer, SEROptions
from sneppx_kernels.runtime.dispatch import BackendName

Stage = Literal["attention", "hss", "ser"]
BlockState = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SneppxConfig:
    """The shape of a SNEPPX model."""

    vocab_size: int = 256
    """Number of different tokens."""
    width: int = 128
    """Size of the residual stream."""
    num_layers: int = 2
    """Number of blocks."""
    stages: tuple[Stage, ...] = get_args(Stage)
    """The stages in each block. They always run in the order attention, hss, ser."""
    dropout: float = 0.0
    """Share of each block's update that is dropped, when a key is given."""
    attention: AttentionOptions = field(default_factory=AttentionOptions)
    hss: HSSOptions = field(default_factory=HSSOptions)
    ser: SEROptions = field(default_factory=SEROptions)

    def __post_init__(self) -> None:
        check_int(1, vocab_size=self.vocab_size, width=self.width, num_layers=self.num_layers)
        check_range(0, 1, dropout=self.dropout)
        if isinstance(self.stages, str):
            raise TypeError(f"stages must be a tuple of names, such as ({self.stages!r},)")
        for stage in self.stages:
            check_choice(get_args(Stage), stages=stage)
        object.__setattr__(self, "stages", tuple(stage for stage in get_args(Stage) if stage in self.stages))
        for name, kind in (("attention", AttentionOptions), ("hss", HSSOptions), ("ser", SEROptions)):
            if type(getattr(self, name)) is not kind:
                raise TypeError(f"{name} must be an {kind.__name__}, got {getattr(self, name)!r}")
        if "attention" in self.stages:
            self.attention.head_dim(self.width)


class Output(NamedTuple):
    logits: Float[Array, "batch time vocab"]
    aux_loss: Float[Array, ""]  # To add to the training loss: SER's weighted balance losses.
    state: tuple[BlockState, ...] | None


class Block(nnx.Module):
    """The enabled stages, each pre-norm and residual."""

    def __init__(self, config: SneppxConfig, *, rngs: nnx.Rngs) -> None:
        on, width = config.stages, config.width
        self.attention = AttentionLayer(width, config.attention, rngs=rngs) if "attention" in on else None
        self.hss = HSSLayer(HSSConfig(width=width, **vars(config.hss)), rngs=rngs) if "hss" in on else None
        self.ser = SERLayer(SERConfig(width=width, **vars(config.ser)), rngs=rngs) if "ser" in on else None

    @property
    def mixers(self) -> dict[str, Any]:
        """The stages that look across time, and so have a state."""
        return {name: layer for name, layer in (("attention", self.attention), ("hss", self.hss)) if layer}

    def init_state(self, batch: int, max_length: int | None) -> BlockState:
        limits = {"attention": (max_length,), "hss": ()}
        return {name: mixer.init_state(batch, *limits[name]) for name, mixer in self.mixers.items()}

    def __call__(
        self,
        x: Float[Array, "batch time width"],
        state: BlockState,
        *,
        segment_ids: Array | None,
        mask: Array | None,
        key: Array | None,
        backend: BackendName | None,
    ) -> tuple[Float[Array, "batch time width"], Float[Array, ""], BlockState]:
        state, loss = dict(state), jnp.float32(0)
        for name, mixer in self.mixers.items():
            x, state[name] = mixer(x, state.get(name), segment_ids=segment_ids, backend=backend)
        if self.ser:
            x, loss = self.ser(x, mask=mask, key=key, backend=backend)
        return x, loss, state


class Sneppx(nnx.Module):
    """A causal language model."""

    def __init__(self, config: SneppxConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = nnx.Param(jax.random.normal(rngs.params(), (config.vocab_size, config.width), jnp.float32))
        self.blocks = nnx.List([Block(config, rngs=rngs) for _ in range(config.num_layers)])
        self.norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.head = Linear(config.width, config.vocab_size, rngs=rngs)

    def init_state(self, batch: int, max_length: int | None = None) -> tuple[BlockState, ...]:
        """The state for decoding up to `max_length` tokens; None serves any length if attention has a window."""
        check_int(0, batch=batch)
        return tuple(block.init_state(batch, max_length) for block in self.blocks)

    def __call__(self, tokens: Int[Array, "batch time"], **options: Any) -> Float[Array, "batch time vocab"]:
        """The logits of `forward`."""
        return self.forward(tokens, **options).logits

    @automatically_sharded
    def forward(
        self,
        tokens: Int[Array, "batch time"],
        state: tuple[BlockState, ...] | None = None,
        *,
        segment_ids: Int[Array, "batch time"] | None = None,
        mask: Bool[Array, "batch time"] | None = None,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> Output:
        """Predict the token after each one.

        Args:
            tokens: An id outside the vocabulary raises, or gives NaN if it is traced.
            state: From `init_state` or an earlier call. The output has a state only if this is given.
            segment_ids: Runs of equal ids are separate documents. Give each its own id.
            mask: False for the padding at a sequence's end, which may hold any id and counts for nothing in SER.
            key: Turns on dropout and routing noise.
            backend: Force a backend for every kernel.
        """
        if state is not None and [set(part) for part in state] != [set(block.mixers) for block in self.blocks]:
            raise ValueError("state must come from this model, but its blocks or stages differ")
        if mask is not None:
            if state is not None:
                raise ValueError("mask cannot be used with state, which would take in the padding; cut it off")
            batch, time = check_array("tokens", tokens, "batch time", jnp.integer)
            check_array("mask", mask, "batch time", jnp.bool, batch=batch, time=time)
            tokens = tokens * mask
        x = self.embedding[...].at[self.check_tokens(tokens)].get(mode="fill", wrap_negative_indices=False)
        aux_loss, after = jnp.float32(0), []
        for number, block in enumerate(self.blocks):
            before = {} if state is None else state[number]
            y, loss, block_state = block(
                x, before, segment_ids=segment_ids, mask=mask, key=subkey(key, 2 * number), backend=backend
            )
            if key is not None and self.config.dropout:
                y = x + tensor.dropout(y - x, self.config.dropout, jax.random.fold_in(key, 2 * number + 1))
            x, aux_loss = y, aux_loss + loss
            after.append(block_state)
        return Output(self.head(self.norm(x), backend), aux_loss, None if state is None else tuple(after))

    def check_tokens(self, tokens: Int[Array, "batch time"]) -> Int[Array, "batch time"]:
        """Raise unless `tokens` is a batch of ids from the vocabulary, as far as can be known before running."""
        check_array("tokens", tokens, "batch time", jnp.integer)
        tokens = jnp.asarray(check_int32("tokens", tokens), int)
        outside = (tokens < 0) | (tokens >= self.config.vocab_size)
        if not isinstance(outside, jax.core.Tracer) and outside.any():
            raise ValueError(f"tokens must be in [0, {self.config.vocab_size}), got {tokens[outside][0]}")
        return tokens
