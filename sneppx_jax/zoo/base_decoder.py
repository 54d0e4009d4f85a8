"""What a zoo model offers, whether it is whole or sharded, and the checks of its inputs.

Args:
    tokens: Token ids, as `[batch, time]`.
    targets: The token after each of `tokens`.
    segment_ids: A token sees only those with its own id, so several sequences can share a row.
    positions: For the rotary positions. By default they count from 0 along each row.
    embeddings: In place of `tokens`, such as those of `embed` with a learned prompt before them.
    cache: The KV cache, from `init_cache` or an earlier call.
    counts: How many of each row's tokens are not padding.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sneppx_jax import ops, quant
from sneppx_jax._core.checks import check_array, check_choice, check_int, check_range
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.module import Module, count_parameters
from sneppx_jax._core.trees import nbytes
from sneppx_jax.lm.protocol import Counts, Logits, Tokens, check_token_ids, checked_counts, token_array
from sneppx_jax.lm.scoring import Scores, through_head
from sneppx_jax.ops._losses import check_label_range
from sneppx_jax.quant.weights import Precision
from sneppx_jax.zoo.architecture import Architecture, Arrays
from sneppx_jax.zoo.cache import Cache
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.formats import generation_json
from sneppx_jax.zoo.forward import Forward
from sneppx_jax.zoo.inputs import Embeddings, Inputs, PerToken
from sneppx_jax.zoo.lora import Adapters, check_adapters, scale_of
from sneppx_jax.zoo.scope import Hidden, Tuning
from sneppx_kernels.runtime.dispatch import BackendName, is_on_cpu

Model = TypeVar("Model", bound="BaseDecoder")
Rows = TypeVar("Rows")
Result = TypeVar("Result")


class BaseDecoder(Module, abc.ABC):
    """What a zoo model is, whether whole or sharded. It is an `sx.lm.LanguageModel`."""

    config: LLMConfig
    source: str | None
    generation_json: str
    chosen_compute_dtype: np.dtype | None
    weights: nnx.List
    tuning: Tuning
    deterministic: bool  # `eval()` sets it, which turns the adapters' dropout off.

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def context(self) -> int:
        return self.config.context

    @property
    def max_rewind(self) -> int | None:
        """The most tokens that `rewind` can forget, or None if there is no limit."""
        return self.config.architecture.max_rewind

    @property
    def stop_tokens(self) -> list[int]:
        return generation_json.end_tokens(self.config, self.generation_json)

    @property
    def dtype(self) -> np.dtype:
        """That of the weights that are not quantised."""
        return self.weights[0][self.config.architecture.norm.gain.name].get_value().dtype

    @property
    def compute_dtype(self) -> np.dtype:
        """That of the activations. Unless one was chosen, it is the weights', and on a CPU at least float32."""
        if self.chosen_compute_dtype is not None:
            return self.chosen_compute_dtype
        return _at_least_float32_on_cpu(self.dtype)

    @property
    def cache_dtype(self) -> np.dtype | None:
        """That of the cache in `generate`, if not `init_cache`'s default. Beside integer weights, 16 bits are ample."""
        is_quantized = any(isinstance(x, quant.QuantizedWeights) for group in leaves_of(self) for x in group.values())
        return np.dtype(np.float16) if is_quantized and is_on_cpu() else None

    @property
    def nbytes(self) -> int:
        return nbytes(self)

    def __call__(
        self,
        tokens: Tokens | None = None,
        *,
        segment_ids: PerToken | None = None,
        positions: PerToken | None = None,
        embeddings: Embeddings | None = None,
        backend: BackendName | None = None,
    ) -> Logits:
        """The float32 logits after each token. Pad on the right: no token sees a later one."""
        return _full_pass(self, self._checked_inputs(Inputs(tokens, embeddings, segment_ids, positions)), backend)

    def embed(self, tokens: Tokens) -> Hidden:
        """What `embeddings=` takes in place of the tokens."""
        return self._on_rows(Forward.embed, self._checked(tokens), None)

    def hidden(self, tokens: Tokens, backend: BackendName | None = None) -> Hidden:
        """The last layer's output, before the final norm."""
        return self._on_rows(Forward.hidden, Inputs(tokens), backend)

    def hidden_states(
        self,
        tokens: Tokens | None = None,
        *,
        segment_ids: PerToken | None = None,
        positions: PerToken | None = None,
        embeddings: Embeddings | None = None,
        backend: BackendName | None = None,
    ) -> Float[Array, "layers+1 batch time width"]:
        """As in Transformers: the embeddings, and each layer's output. The last has been through the final norm."""
        return _hidden_states(self, self._checked_inputs(Inputs(tokens, embeddings, segment_ids, positions)), backend)

    def loss(
        self,
        tokens: Tokens | None,
        targets: Tokens,
        mask: Bool[Array, "batch time"] | None = None,
        *,
        segment_ids: PerToken | None = None,
        positions: PerToken | None = None,
        embeddings: Embeddings | None = None,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> Float[Array, ""]:
        """`cross_entropy(self(tokens), targets, mask)`, by way of `sx.ops.linear_cross_entropy`.

        Args:
            mask: True for the targets that count. By default all do.
            key: The random key, which turns on the adapters' dropout.
        """
        inputs = self._checked_inputs(Inputs(tokens, embeddings, segment_ids, positions))
        if key is not None and self.tuning.lora_dropout and not self.deterministic:
            inputs = inputs._replace(dropout_keys=jax.random.split(key, len(inputs.given)))
        targets = cast(Array, token_array(targets))
        loss = _loss(self, inputs, targets, mask, backend)
        check_label_range(targets, mask, self.vocab_size)
        return loss

    def target_log_probs(self, tokens: Tokens, targets: Tokens, *, backend: BackendName | None = None) -> Scores:
        """For `sx.lm.log_probs`: the log-probability of the target after each token."""
        head = functools.partial(self.logits, backend=backend)
        return through_head(head, self.hidden(tokens, backend), targets, backend)

    def extend(
        self, tokens: Tokens, cache: Cache, counts: Counts | None = None, *, backend: BackendName | None = None
    ) -> tuple[Logits, Cache]:
        """Continue the cached sequences with the first `counts` tokens of each row, by default all.

        A row that would pass the cache's capacity raises or, under `jit`, gets NaN logits from then on.
        """
        tokens = self._checked(tokens)
        check_array("tokens", tokens, "batch time", jnp.integer, batch=len(cache.lengths))
        counts = checked_counts(counts, tokens)
        if not isinstance(counts, jax.core.Tracer) and not isinstance(cache.lengths, jax.core.Tracer):
            needed = int((np.asarray(cache.lengths) + np.asarray(counts)).max())
            if needed > cache.capacity:
                raise ValueError(f"the cache is full: it has room for {cache.capacity} tokens, and {needed} are needed")
        return _extend(self, tokens, cache, counts, backend)

    def rewind(self, cache: Cache, counts: Counts) -> Cache:
        """The cache without the last `counts` tokens of each row, of which there may be at most `max_rewind`.

        Args:
            counts: How many tokens each row forgets.
        """
        if not isinstance(counts, jax.core.Tracer) and not isinstance(cache.lengths, jax.core.Tracer):
            limit = cache.capacity if self.max_rewind is None else self.max_rewind
            most = np.minimum(np.asarray(cache.lengths), limit)
            asked = np.asarray(counts)
            if ((asked < 0) | (asked > most)).any():
                raise ValueError(f"the cache's rows can forget from 0 to {most.tolist()} tokens, got {asked.tolist()}")
        return cache.advanced(-counts)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike | None = None) -> Cache:
        """An empty KV cache for `extend`.

        Args:
            batch: The number of sequences.
            capacity: The most tokens in each.
            dtype: A floating type, or "int8" for INT8 values and float16 keys.
        """
        check_int(1, batch=batch, capacity=capacity)
        check_range(1, self.context + 1, capacity=capacity)
        # On a CPU, XLA would convert the whole of a bfloat16 cache for each write.
        default = _at_least_float32_on_cpu(self.compute_dtype)
        dtype = default if dtype is None else jnp.dtype(dtype)
        if dtype.name not in ("int8", "bfloat16", "float16", "float32", default.name):
            raise ValueError(f"the cache's dtype must be int8, bfloat16, float16 or float32; got {dtype}")
        return self._empty_cache(batch, capacity, dtype)

    def with_lora(self, adapters: Adapters, *, alpha: float | None = None, dropout: float = 0.0) -> Self:
        """This model, sharing its weights, with the adapters of `init_lora` in place. They replace any of their names.

        Args:
            adapters: From `init_lora`.
            alpha: Each adapter adds `alpha / rank * b @ a`. By default it is the rank.
            dropout: The share of the adapters' inputs that `loss` drops when it is given a key.
        """
        check_adapters(self.config, adapters)
        check_range(0, 1, dropout=dropout)
        scale = scale_of(adapters, alpha)
        correction = self.tuning.lora_scale / scale  # Adapters that stay must add what they did.
        added = self._placed([dict(arrays) for arrays in ({}, *adapters)])
        groups = []
        for own, new in zip(leaves_of(self), added, strict=True):
            earlier = [name for name in own if name.endswith("_lora_b") and correction != 1]
            groups.append(own | {name: cast(Array, own[name]) * correction for name in earlier} | new)
        model = with_leaves(self, groups)
        model.tuning = dataclasses.replace(self.tuning, lora_scale=scale, lora_dropout=float(dropout))
        return model

    def with_gradient_checkpointing(self, enabled: bool | None) -> Self:
        """This model, with gradient checkpointing on or off.

        Args:
            enabled: Whether the gradient computes each layer again. With None, it does if memory is short.
        """
        check_choice((None, True, False), enabled=enabled)
        model = jax.tree.map(lambda leaf: leaf, self)
        model.tuning = dataclasses.replace(self.tuning, gradient_checkpointing=enabled)
        return model

    @abc.abstractmethod
    def arrays(self) -> Arrays:
        """The weights by name: first those outside the layers, then those of each stack."""

    @abc.abstractmethod
    def quantized(self, precision: Precision) -> Self:
        """This model as `load(..., quantize=precision)` gives it. Adapters and integer weights stay as they are."""

    @abc.abstractmethod
    def cached_hidden(
        self, tokens: Tokens, cache: Cache, counts: Counts, backend: BackendName | None
    ) -> tuple[Hidden, Cache]:
        """Like `hidden` after the cached tokens."""

    @abc.abstractmethod
    def logits(self, x: Float[Array, "*batch width"], backend: BackendName | None = None) -> Array:
        """The head, on the last layer's output."""

    @abc.abstractmethod
    def _on_rows(self, function: Callable[[Forward, Rows], Result], rows: Rows, backend: BackendName | None) -> Result:
        """`function(forward, rows)`, where the first axis of each array in `rows` and in the result is the batch."""

    @abc.abstractmethod
    def _empty_cache(self, batch: int, capacity: int, dtype: np.dtype) -> Cache: ...

    @abc.abstractmethod
    def _placed(self, arrays: Arrays) -> Arrays:
        """Some of a whole model's arrays, as this model holds them."""

    def _outline(self) -> dict[str, str]:
        sizes = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
        outline = {name: repr(getattr(self.config, name)) for name in ("model_type", *sizes, "context")}
        arrays = [x for group in leaves_of(self) for x in group.values()]
        formats = {x.format.name for x in arrays if isinstance(x, quant.QuantizedWeights)}
        dtypes = {str(x.dtype) for x in arrays if hasattr(x, "dtype")}
        outline["weights"] = " and ".join([*sorted(formats), *sorted(dtypes)]) or "None"
        if in_adapters := count_parameters(self, nnx.LoRAParam):
            outline["adapters"] = f"{in_adapters:,} parameters"
        return outline | {"source": repr(self.source)}

    def _head_loss(self, x: Hidden, targets: Array, mask: Array | None, backend: BackendName | None) -> Array:
        return ops.cross_entropy(self.logits(x, backend), targets, mask, backend=backend)

    def _checked(self, tokens: Tokens) -> Tokens:
        return self._checked_inputs(Inputs(tokens)).given

    def _checked_inputs(self, inputs: Inputs) -> Inputs:
        if inputs.tokens is not None:
            inputs = inputs._replace(tokens=token_array(inputs.tokens))
        inputs.check(self.config.hidden_size)
        batch, time = inputs.given.shape[:2]
        context = max(self.context, self.config.max_position_embeddings)  # LongRoPE limits only the cache.
        if batch == 0 or not 0 < time <= context:
            raise ValueError(f"tokens must have rows of 1 to {context} tokens, the context; got {batch} of {time}")
        if inputs.tokens is not None:
            check_token_ids("tokens", inputs.tokens, self.vocab_size)
        return inputs


def _at_least_float32_on_cpu(dtype: np.dtype) -> np.dtype:
    return jnp.promote_types(dtype, jnp.float32) if is_on_cpu() else dtype


@functools.partial(jax.jit, static_argnames="backend")
def _full_pass(model: BaseDecoder, inputs: Inputs, backend: BackendName | None) -> Logits:
    return model.logits(model._on_rows(Forward.hidden, inputs, backend), backend)


@functools.partial(jax.jit, static_argnames="backend")
def _hidden_states(model: BaseDecoder, inputs: Inputs, backend: BackendName | None) -> Array:
    return model._on_rows(Forward.hidden_states, inputs, backend).swapaxes(0, 1)


@one_call("backend")
def _loss(model: BaseDecoder, inputs: Inputs, targets: Array, mask: Array | None, backend: BackendName | None) -> Array:
    x = model._on_rows(functools.partial(Forward.hidden, for_training=True), inputs, backend)
    return model._head_loss(x, targets, mask, backend)


@one_call("backend")
def _extend(
    model: BaseDecoder, tokens: Tokens, cache: Cache, counts: Counts, backend: BackendName | None
) -> tuple[Logits, Cache]:
    x, cache = model.cached_hidden(tokens, cache, counts, backend)
    return model.logits(x, backend), cache


def leaves_of(model: BaseDecoder) -> Arrays:
    """The arrays as the model holds them, which for a sharded one is in the devices' order."""
    # `nnx.tabulate` adds a private entry to each group, and breaks its `items`.
    return [{name: group[name].get_value() for name in group if name[0] != "_"} for group in model.weights]


def as_parameters(architecture: Architecture, arrays: Arrays) -> nnx.List:
    """An array that has no slot is an adapter."""
    groups = [
        nnx.Dict({name: nnx.Param(x) if name in slots else nnx.LoRAParam(x) for name, x in group.items()})
        for group, slots in zip(arrays, architecture.slots, strict=True)
    ]
    return nnx.List(groups)


def with_leaves(model: Model, arrays: Arrays) -> Model:
    copy = jax.tree.map(lambda leaf: leaf, model)
    copy.weights = as_parameters(model.config.architecture, arrays)
    return copy
