"""A whole model: a config and its weights.

Args:
    tokens: Token ids, as `[batch, time]`.
    cache: The KV cache, from `init_cache` or an earlier call.
    counts: How many of each row's tokens are not padding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from sneppx_jax import quant, tensor
from sneppx_jax._core.checks import check_choice
from sneppx_jax.lm.protocol import Counts, Tokens
from sneppx_jax.quant.weights import Precision, Weights, format_of
from sneppx_jax.zoo.architecture import Architecture, Arrays
from sneppx_jax.zoo.base_decoder import BaseDecoder, Result, Rows, leaves_of, with_leaves
from sneppx_jax.zoo.cache import Cache
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.formats import generation_json
from sneppx_jax.zoo.forward import Forward
from sneppx_jax.zoo.scope import Hidden, Tuning
from sneppx_jax.zoo.slots import Slot
from sneppx_kernels.runtime.dispatch import BackendName


class Decoder(BaseDecoder):
    """A language model of any family. `zoo.load` gives one with pretrained weights.

    Args:
        config: The architecture.
        dtype: That of the weights.
        compute_dtype: That of the activations. By default a CPU computes in float32, and an accelerator in `dtype`.
        rngs: For random weights.
        make: Instead gives each array, from its name and its `Slot`.
        source: The folder that has the tokenizer and the generation settings.
    """

    def __init__(
        self,
        config: LLMConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        compute_dtype: DTypeLike | None = None,
        rngs: nnx.Rngs | None = None,
        make: Callable[[str, Slot], Weights | np.ndarray] | None = None,
        source: str | None = None,
    ) -> None:
        if make is None:
            if rngs is None:
                raise TypeError("Decoder needs rngs=nnx.Rngs(seed) for random weights; zoo.load gives pretrained ones")
            make = functools.partial(_random, rngs, dtype)
        self.config = config
        self.source = source
        self.tuning = Tuning()
        self.deterministic = False
        self.chosen_compute_dtype = None if compute_dtype is None else float_dtype("compute_dtype", compute_dtype)
        self.generation_json = generation_json.read(source)
        groups = [
            nnx.Dict({name: nnx.Param(make(name, slot)) for name, slot in group.items()})
            for group in config.architecture.slots
        ]
        self.weights = nnx.List(groups)

    def arrays(self) -> Arrays:
        """The weights by name: first those outside the layers, then those of each stack."""
        return leaves_of(self)

    def quantized(self, precision: Precision) -> Self:
        """This model as `load(..., quantize=precision)` gives it. Adapters and integer weights stay as they are.

        Args:
            precision: "int8" or "int4".
        """
        return with_leaves(self, quantize_arrays(self.config.architecture, self.arrays(), precision))

    def cached_hidden(
        self, tokens: Tokens, cache: Cache, counts: Counts, backend: BackendName | None
    ) -> tuple[Hidden, Cache]:
        """Like `hidden` after the cached tokens."""
        return self._forward(backend).cached_hidden(tokens, cache, counts)

    def logits(self, x: Float[Array, "*batch width"], backend: BackendName | None = None) -> Array:
        """The head, on the last layer's output.

        Args:
            x: The last layer's output, as from `hidden`.
        """
        return self._forward(backend).logits(x)

    def _on_rows(self, function: Callable[[Forward, Rows], Result], rows: Rows, backend: BackendName | None) -> Result:
        return function(self._forward(backend), rows)

    def _empty_cache(self, batch: int, capacity: int, dtype: np.dtype) -> Cache:
        return Cache.empty(self.config, batch, capacity, dtype)

    def _placed(self, arrays: Arrays) -> Arrays:
        return arrays

    def _head_loss(self, x: Hidden, targets: Array, mask: Array | None, backend: BackendName | None) -> Array:
        return self._forward(backend).loss(x, targets, mask)

    def _forward(self, backend: BackendName | None) -> Forward:
        return Forward(self.config.architecture, leaves_of(self), self.compute_dtype, backend, self.tuning)


def float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """The argument `name`, if a model can hold or compute in it."""
    checked = tensor.as_dtype(dtype)
    check_choice(("bfloat16", "float16", "float32", "float64"), **{name: checked.name})
    return checked


def _random(rngs: nnx.Rngs, dtype: DTypeLike, name: str, slot: Slot) -> Array:
    if slot.columns is None:
        return jnp.full(slot.shape, slot.fill, dtype)
    return 0.02 * jax.random.normal(rngs.params(), slot.shape, dtype)


def quantize_arrays(architecture: Architecture, arrays: Arrays, precision: Precision) -> Arrays:
    wanted = format_of(precision)

    def rounded(weights: Weights, slot: Slot | None) -> Weights:
        format = slot.format(wanted) if slot else None
        if format is None or isinstance(weights, quant.QuantizedWeights):
            return weights
        return quant.quantize(weights, format.name)

    return [
        {name: rounded(weights, slots.get(name)) for name, weights in group.items()}
        for group, slots in zip(arrays, architecture.slots, strict=True)
    ]
