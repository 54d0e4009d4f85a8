"""The model: an embedding, stacks of layers under `scan`, and a head."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from sneppx_jax import ops, quant
from sneppx_jax._checks import check_array, check_choice, check_int, check_range
from sneppx_jax._numerics import turn
from sneppx_jax._trees import nbytes
from sneppx_jax.quant.weights import BITS, Precision
from sneppx_jax.zoo import cache as caching
from sneppx_jax.zoo import generation_config, inventory, rope
from sneppx_jax.zoo.cache import Cache
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.inventory import Slot
from sneppx_jax.zoo.layer import Hidden, Layer, Turn
from sneppx_kernels.runtime.dispatch import BackendName

Tokens = Int[Any, "batch time"]
Logits = Float[Array, "batch time vocabulary"]


def _random(rngs: nnx.Rngs, dtype: DTypeLike, name: str, slot: Slot) -> Array:
    if slot.columns is None:
        return jnp.full(slot.shape, name.endswith("norm"), dtype)
    return 0.02 * jax.random.normal(rngs.params(), slot.shape, dtype)


class Decoder(nnx.Module):
    """A language model of any of the five families. `zoo.load` gives one with pretrained weights.

    Args:
        config: The architecture.
        dtype: That of the weights. A CPU computes in float32 whatever it is, and an accelerator in this dtype.
        rngs: For random weights.
        make: Instead gives each array, from its name and its `Slot`.
        source: The folder that has the tokenizer and the generation settings.
    """

    def __init__(
        self,
        config: LLMConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
        make: Callable[[str, Slot], Any] | None = None,
        source: str | None = None,
    ) -> None:
        if make is None:
            if rngs is None:
                raise TypeError("Decoder needs rngs=nnx.Rngs(seed) for random weights; zoo.load gives pretrained ones")
            make = functools.partial(_random, rngs, dtype)
        self.config, self.source = config, source
        self.generation_json = generation_config.read(source)
        groups = [
            {name: nnx.Param(make(name, slot)) for name, slot in group.items()} for group in inventory.slots(config)
        ]
        self.weights = nnx.List([nnx.Dict(group) for group in groups])

    @property
    def dtype(self) -> np.dtype:
        """That of the weights that are not quantised."""
        return self.weights[0]["norm"].get_value().dtype

    @property
    def compute_dtype(self) -> np.dtype:
        return jnp.promote_types(self.dtype, jnp.float32) if jax.default_backend() == "cpu" else self.dtype

    @property
    def nbytes(self) -> int:
        return nbytes(self)

    def arrays(self) -> list[dict[str, Any]]:
        """The weights by name: first those outside the layers, then those of each stack."""
        return [{name: param.get_value() for name, param in group.items()} for group in self.weights]

    def with_lora(self, adapters: Sequence[dict[str, Array]]) -> Self:
        """This model, sharing its weights, with the adapters of `init_lora` in place."""
        inventory.check_adapters(self.config, adapters)
        return self._with_adapters(adapters)

    def _with_adapters(self, adapters: Sequence[dict[str, Array]]) -> Self:
        model = jax.tree.map(lambda x: x, self)
        for group, added in zip(model.weights[1:], adapters, strict=True):
            for name, matrix in added.items():
                group[name] = nnx.LoRAParam(matrix)
        return model

    def quantized(self, precision: Precision) -> Self:
        """This model as `load(..., quantize=precision)` gives it. Adapters and integer weights stay as they are."""
        check_choice(BITS, precision=precision)
        model = jax.tree.map(lambda x: x, self)
        for group, slots in zip(model.weights, inventory.slots(self.config), strict=True):
            for name, slot in slots.items():
                weights, bits = group[name].get_value(), slot.bits(BITS[precision])
                if bits < 16 and not isinstance(weights, quant.QuantizedWeights):
                    group[name] = nnx.Param(quant.quantize(weights, f"int{bits}"))
        return model

    def __call__(self, tokens: Tokens, *, backend: BackendName | None = None) -> Logits:
        """The float32 logits after each token. Pad on the right: no token sees a later one."""
        return _full_pass(self, self._checked(tokens, self.config.context), backend)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike | None = None) -> Cache:
        """An empty cache for `extend`. With `dtype="int8"`, values are INT8 and keys float16."""
        check_int(1, batch=batch, capacity=capacity)
        check_range(1, self.config.context + 1, capacity=capacity)
        dtype = self.compute_dtype if dtype is None else jnp.dtype(dtype)
        if dtype.name not in ("int8", "bfloat16", "float16", "float32", self.compute_dtype.name):
            raise ValueError(f"the cache's dtype must be int8, bfloat16, float16 or float32; got {dtype}")
        return Cache.empty(self.config, batch, capacity, dtype)

    def extend(
        self,
        tokens: Tokens,
        cache: Cache,
        counts: Int[Any, " batch"] = None,
        *,
        backend: BackendName | None = None,
    ) -> tuple[Logits, Cache]:
        """Continue the cached sequences with the first `counts` tokens of each row, by default all.

        A row that would pass the cache's capacity raises or, under `jit`, gets NaN logits from then on.
        """
        tokens = self._checked(tokens, self.config.context)
        check_array("tokens", tokens, "batch time", jnp.integer, batch=len(cache.lengths))
        counts = np.full(len(tokens), tokens.shape[1], np.int32) if counts is None else counts
        check_array("counts", counts, "batch", jnp.integer, batch=len(tokens))
        if not any(isinstance(x, jax.core.Tracer) for x in (counts, cache.lengths)):
            check_range(0, tokens.shape[1] + 1, counts=int(counts.min()))
            check_range(0, tokens.shape[1] + 1, counts=int(counts.max()))
            if (needed := int((np.asarray(cache.lengths) + np.asarray(counts)).max())) > cache.capacity:
                raise ValueError(f"the cache is full: it has room for {cache.capacity} tokens, and {needed} are needed")
        return _extend(self, tokens, cache, counts, backend)

    def _checked(self, tokens: Any, limit: int) -> Array:
        tokens = np.asarray(tokens) if isinstance(tokens, list | tuple) else tokens
        if not 0 < (time := check_array("tokens", tokens, "batch time", jnp.integer)[1]) <= limit or not len(tokens):
            raise ValueError(f"tokens must have rows of 1 to {limit} tokens, the context; got {len(tokens)} of {time}")
        check_token_ids("tokens", tokens, self.config)
        return tokens

    def _embed(self, tokens: Tokens) -> Hidden:
        table = self.arrays()[0]["embedding"]
        rows = table.take(tokens) if isinstance(table, quant.QuantizedWeights) else table[tokens]
        known = (tokens >= 0) & (tokens.astype(jnp.int32) < self.config.vocab_size)
        return jnp.where(known[..., None], rows, jnp.nan).astype(self.compute_dtype)

    def _layer(self, weights: dict[str, Any], number: Array | None, backend: BackendName | None) -> Layer:
        return Layer(self.config, weights, number, backend)

    def _turn(self, positions: Int[Array, "#batch time"]) -> Turn:
        c = self.config
        rates = rope.frequencies(c.head_dim, c.rope_theta, c.rope_scaling).astype(np.float32)
        angles = positions[:, :, None, None].astype(jnp.float32) * rates[None, None, None]
        amplitude = c.rope_scaling.amplitude if c.rope_scaling else 1
        return jax.tree.map(lambda wave: amplitude * wave, turn(angles))

    def hidden(self, tokens: Tokens, backend: BackendName | None = None) -> Hidden:
        """The last layer's output. Each layer is recomputed for a gradient, so only its input is kept."""
        c, x, turns = self.config, self._embed(tokens), self._turn(jnp.arange(tokens.shape[1])[None])

        def step(window: int | None, x: Hidden, weights: dict[str, Any]) -> tuple[Hidden, None]:
            def attend(*qkv: Array) -> tuple[Array, None]:
                return ops.attention(*qkv, scale=c.softmax_scale, causal=True, window=window, backend=backend), None

            return self._layer(weights, None, backend)(x, turns, attend)

        for layers, weights in zip(inventory.stacks(c), self.arrays()[1:], strict=True):
            x, _ = lax.scan(jax.checkpoint(functools.partial(step, c.window(layers[0])), prevent_cse=False), x, weights)
        return x

    def cached_hidden(
        self, tokens: Tokens, cache: Cache, counts: Array, backend: BackendName | None
    ) -> tuple[Hidden, Cache]:
        """Like `hidden` after the cached tokens. Layers are picked by index, since `scan` would copy their weights."""
        c, x, stores = self.config, self._embed(tokens), []
        turns = self._turn(cache.lengths[:, None] + jnp.arange(tokens.shape[1])[None])

        def step(weights: dict[str, Any], window: int | None, carry: Any, index: Array) -> tuple[Any, None]:
            options: dict[str, Any] = {"scale": c.softmax_scale, "window": window, "backend": backend}
            attend = functools.partial(caching.attend, carry[1], index, cache.lengths, **options)
            return self._layer(weights, index, backend)(carry[0], turns, attend), None

        for layers, weights, store in zip(inventory.stacks(c), self.arrays()[1:], cache.stores, strict=True):
            indices = jnp.arange(len(layers), dtype=jnp.int32)
            (x, store), _ = lax.scan(functools.partial(step, weights, c.window(layers[0])), (x, store), indices)
            stores.append(store)
        lengths = cache.lengths + counts.astype(jnp.int32)
        return jnp.where((lengths <= cache.capacity)[:, None, None], x, jnp.nan), Cache(lengths, tuple(stores))

    def logits(self, x: Float[Array, "*batch width"], backend: BackendName | None = None) -> Array:
        """The head, on the last layer's output."""
        ends = self._layer(self.arrays()[0], None, backend)
        y = ends.linear("embedding" if self.config.tie_word_embeddings else "head", ends.norm("norm", x))
        return y.astype(jnp.promote_types(y.dtype, jnp.float32))


def check_token_ids(name: str, tokens: Any, config: LLMConfig) -> None:
    """Traced ids cannot be checked; one that is out of range gives NaN."""
    if not isinstance(tokens, jax.core.Tracer):
        ids = np.asarray(tokens)
        if (outside := (ids < 0) | (ids >= config.vocab_size)).any():
            raise ValueError(
                f"{name} has the token id {ids[outside][0]}, outside the vocabulary [0, {config.vocab_size})"
            )


@functools.partial(jax.jit, static_argnames="backend")
def _full_pass(model: Decoder, tokens: Tokens, backend: BackendName | None) -> Logits:
    return model.logits(model.hidden(tokens, backend), backend)


@functools.partial(jax.jit, static_argnames="backend")
def _extend(model: Decoder, tokens: Tokens, cache: Cache, counts: Array, backend: BackendName | None) -> Any:
    x, cache = model.cached_hidden(tokens, cache, counts, backend)
    return model.logits(x, backend), cache
