"""The SNEPPX model: embeddings, blocks of attention, HSS, SER, ARC, NPE and FM, and an output head.

Args:
    config: The model's shape.
    tokens: Ids, as `[batch, time]`.
    state: As for `forward`.
    segment_ids: As for `forward`.
    mask: As for `forward`.
    key: As for `forward`.
    options: The keywords of `forward`.
    batch: The number of sequences.
    max_length: The most tokens in each.
    capacity: The most tokens in each.
    cache: From `init_cache` or an earlier call.
    counts: How many of each row's tokens are not padding.
    memory: From `init_memory` or `remember`.
    deterministic: True turns dropout and routing noise off.

>>> model = Sneppx(SneppxConfig(width=16, num_layers=1), rngs=nnx.Rngs(0))
>>> model(jnp.array([list(b"hello")])).shape
(1, 5, 256)
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax import tensor
from sneppx_jax._core.checks import check_array, check_int, check_int32, check_state
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.history import History, checked_segment_ids
from sneppx_jax._core.module import Module
from sneppx_jax._core.numerics import subkey
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax._settings.model import SneppxConfig
from sneppx_jax.layers import Linear, RMSNorm
from sneppx_jax.lm.protocol import Counts, Logits, Tokens, checked_counts
from sneppx_jax.model.block import Block, BlockMemory, BlockSeen, BlockState, count_tokens
from sneppx_jax.model.ngrams import NgramEmbedding
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.scatter.rows import take_rows

Memory = tuple[BlockMemory, ...]


@brief_repr
class State(NamedTuple):
    """What decoding carries from one call to the next."""

    blocks: tuple[BlockState, ...]
    ngrams: History | None


@brief_repr
class Output(NamedTuple):
    """What `Sneppx.forward` gives."""

    logits: Float[Array, "batch time vocab"]
    aux_loss: Float[Array, ""]  # To add to the training loss: SER's weighted balance losses.
    state: State | None


@brief_repr
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Seen:
    """What ARC and FM met in a call, for `Sneppx.remember`. Every array starts with the batch axis.

    Attributes:
        blocks: What each block's stages met.
        segment_ids: Those of the call.
        mask: That of the call.
        backend: That of the call.
    """

    blocks: tuple[BlockSeen, ...]
    segment_ids: Int[Array, "batch time"] | None
    mask: Bool[Array, "batch time"] | None
    backend: BackendName | None = field(metadata={"static": True})


class Sneppx(Module):
    """A causal language model, with the members of `sx.lm.LanguageModel`.

    Its `memory` holds ARC's guards and FM's banks and budgets. A new model has None, and so only weights as leaves;
    it flags nothing and recalls nothing. A memory is no `nnx.Param`, so it does not train. `nnx.tabulate` takes
    only variables, so give it `model.with_memory(None)`.
    """

    def __init__(self, config: SneppxConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        embedding = jax.random.normal(rngs.params(), (config.vocab_size, config.width), jnp.float32)
        self.embedding = nnx.Param(embedding / config.embedding_gain)
        self.blocks = nnx.List([Block(config, rngs=rngs) for _ in range(config.num_layers)])
        self.norm = RMSNorm(config.width, rngs=rngs)
        self.head = Linear(config.width, config.vocab_size, rngs=rngs)
        std = config.init_scale / config.embedding_gain
        self.ngrams = NgramEmbedding(config.width, config.ngrams, std, rngs=rngs) if config.ngrams.orders else None
        self.memory: Memory | None = nnx.data(None)
        self.deterministic = False  # `eval()` sets it, and a key then has no effect.

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def init_memory(self) -> Memory | None:
        """The memory before training, or None if no stage has one."""
        memory = tuple(block.init_memory() for block in self.blocks)
        return memory if any(memory) else None

    def with_memory(self, memory: Memory | None) -> Self:
        """The same weights with another memory, or with None the weights alone."""
        if memory is not None and [set(part) for part in memory] != [set(block.learners) for block in self.blocks]:
            raise ValueError("memory must come from this model, but its blocks or stages differ")
        model = jax.tree.map(lambda leaf: leaf, self)
        model.memory = nnx.data(memory)
        return model

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The state for decoding up to `max_length` tokens; None serves any length if attention has a window."""
        check_int(0, batch=batch)
        blocks = tuple(block.init_state(batch, max_length) for block in self.blocks)
        return State(blocks, self.ngrams.init_state(batch) if self.ngrams else None)

    def init_cache(self, batch: int, capacity: int) -> State:
        """`init_state`, for `extend`."""
        return self.init_state(batch, capacity)

    @automatically_sharded
    def extend(
        self, tokens: Tokens, cache: State, counts: Counts | None = None, *, backend: BackendName | None = None
    ) -> tuple[Logits, State]:
        """Continue the cached sequences with the first `counts` tokens of each row, by default all."""
        _, time = check_array("tokens", tokens, "batch time", jnp.integer)
        mask = None if counts is None else jnp.arange(time)[None] < checked_counts(counts, tokens)[:, None]
        output, _ = self._run(tokens, cache, None, mask, None, backend)
        assert output.state is not None
        return output.logits, output.state

    def __call__(self, tokens: Tokens, **options: Any) -> Float[Array, "batch time vocab"]:
        """The logits of `forward`."""
        return self.forward(tokens, **options).logits

    def forward(
        self,
        tokens: Tokens,
        state: State | None = None,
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
            mask: False for the padding at a sequence's end, which may hold any id and counts for nothing.
            key: Turns on dropout and routing noise, unless the model is in `eval()` mode.
            backend: Force a backend for every kernel.
        """
        return self.observe(tokens, state, segment_ids=segment_ids, mask=mask, key=key, backend=backend)[0]

    @automatically_sharded
    def observe(
        self,
        tokens: Tokens,
        state: State | None = None,
        *,
        segment_ids: Int[Array, "batch time"] | None = None,
        mask: Bool[Array, "batch time"] | None = None,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Output, Seen | None]:
        """`forward`, and for a model with a memory what it could `remember`."""
        if mask is not None:
            if state is not None:
                raise ValueError("mask cannot be used with state, which would take in the padding; cut it off")
            batch, time = check_array("tokens", tokens, "batch time", jnp.integer)
            check_array("mask", mask, "batch time", jnp.bool, batch=batch, time=time)
        key = None if self.deterministic else key
        output, seen = self._run(tokens, state, segment_ids, mask, key, backend)
        return output, None if self.memory is None else Seen(seen, segment_ids, mask, backend)

    def _run(
        self,
        tokens: Tokens,
        state: State | None,
        segment_ids: Array | None,
        mask: Array | None,
        key: PRNGKeyArray | None,
        backend: BackendName | None,
    ) -> tuple[Output, tuple[BlockSeen, ...]]:
        if state is not None and [set(part) for part in state.blocks] != [set(block.mixers) for block in self.blocks]:
            raise ValueError("state must come from this model, but its blocks or stages differ")
        ids = self.check_tokens(tokens if mask is None else tokens * mask)
        segment_ids = checked_segment_ids(segment_ids, *ids.shape)
        x = take_rows(self.embedding[...], ids)
        history = None
        if self.ngrams:
            history = check_state(None if state is None else state.ngrams, self.ngrams.init_state(len(ids)))
            ngrams, history = self.ngrams(ids, history, segment_ids=segment_ids, counts=count_tokens(mask))
            x += ngrams
        x *= self.config.embedding_gain

        outputs = []
        for number, block in enumerate(self.blocks):
            output = block(
                x,
                {} if state is None else state.blocks[number],
                {} if self.memory is None else self.memory[number],
                segment_ids=segment_ids,
                mask=mask,
                key=subkey(key, 2 * number),
                backend=backend,
            )
            outputs.append(output)
            if key is not None and self.config.dropout:
                dropout_key = jax.random.fold_in(key, 2 * number + 1)
                x = x + tensor.dropout(output.x - x, self.config.dropout, dropout_key, backend=backend)
            else:
                x = output.x

        logits = self.head(self.norm(x, backend), backend)
        aux_loss = sum((output.aux_loss for output in outputs), jnp.float32(0))
        after = None if state is None else State(tuple(output.state for output in outputs), history)
        return Output(logits, aux_loss, after), tuple(output.seen for output in outputs)

    @automatically_sharded
    def remember(self, seen: Seen, *, key: PRNGKeyArray | None = None) -> Memory:
        """The memory after a training step.

        Args:
            seen: From `observe`.
            key: Makes FM's privacy noise repeatable.
        """
        if self.memory is None:
            raise ValueError("the model has no memory; give it one with model.with_memory(model.init_memory())")
        after = []
        for number, (block, memory, met) in enumerate(zip(self.blocks, self.memory, seen.blocks, strict=True)):
            own_key = subkey(key, number)
            after.append(
                block.remember(
                    memory, met, segment_ids=seen.segment_ids, mask=seen.mask, key=own_key, backend=seen.backend
                )
            )
        return tuple(after)

    def epsilon_spent(self) -> float:
        """The epsilon that FM's syncs have spent in all blocks together. Call it outside `jit`."""
        budgets = [memory["fm"].budget for memory in self.memory or () if "fm" in memory]
        if not budgets:
            return 0.0
        # The blocks sync at the same steps, and the mu of Gaussian mechanisms add as squares (Dong et al. 2022).
        budget = jax.device_get(budgets[0])
        return budget._replace(mu=budget.mu * len(budgets) ** 0.5).epsilon_spent()

    def check_tokens(self, tokens: Tokens) -> Int[Array, "batch time"]:
        """Raise unless `tokens` is a batch of ids from the vocabulary, as far as can be known before running."""
        check_array("tokens", tokens, "batch time", jnp.integer)
        tokens = jnp.asarray(check_int32("tokens", tokens), int)
        outside = (tokens < 0) | (tokens >= self.config.vocab_size)
        if not isinstance(outside, jax.core.Tracer) and outside.any():
            raise ValueError(f"tokens must be in [0, {self.config.vocab_size}), got {tokens[outside][0]}")
        return tokens
