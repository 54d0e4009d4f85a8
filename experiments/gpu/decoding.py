"""Decoding with the shape of Llama 3 8B and random weights: INT4 beside our own 16-bit floats."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import PyTree

import sneppx_jax as sx
from experiments.gpu.timing import OURS, Race, Target, jitted
from sneppx_jax._tuning.calls import Call, calls_in
from sneppx_jax._tuning.catalogue import half_precision
from sneppx_kernels.runtime.dispatch import BackendName

FLOATS = "ours, 16-bit weights"
TARGET = Target("INT4 at 2x our bfloat16", (FLOATS,))

CAPACITY = 256
_BYTES_A_LAYER = 1.1e9
_OTHER_BYTES = 4.5e9
"""For both models, and for the float32 from which they are drawn."""


def _models(config: sx.zoo.LLMConfig) -> tuple[sx.zoo.Decoder, sx.zoo.Decoder]:
    floats = sx.zoo.Decoder(config, rngs=nnx.Rngs(0), dtype=half_precision())
    return floats, floats.quantized("int4")


def _config(small: bool) -> sx.zoo.LLMConfig:
    """A card that cannot hold all the layers gets fewer."""
    config = sx.zoo.config_from_name("llama3", "8B")
    if small:
        narrow = dataclasses.replace(config, hidden_size=32, intermediate_size=32, head_dim=16, vocab_size=32)
        return dataclasses.replace(narrow, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    fitting = int((sx.devices.memory().limit - _OTHER_BYTES) / _BYTES_A_LAYER)
    return dataclasses.replace(config, num_hidden_layers=min(max(fitting, 1), config.num_hidden_layers))


def _decode(model: sx.zoo.Decoder, *, tokens: int, backend: BackendName | None = None) -> Array:
    """The logits of given tokens, one at a time. Sampled ones would differ between the contenders."""

    def step(cache: PyTree, token: Array) -> tuple[PyTree, Array]:
        logits, cache = model.extend(token[None, None], cache, backend=backend)
        return cache, logits[0, 0]

    _, logits = jax.lax.scan(step, model.init_cache(1, CAPACITY), jnp.arange(tokens))
    return logits


def survey() -> list[Call]:
    """One layer has the calls of all."""
    models = _models(dataclasses.replace(_config(small=False), num_hidden_layers=1))
    return [call for model in reversed(models) for call in calls_in(functools.partial(_decode, tokens=1), model)]


def races(small: bool) -> list[Callable[[], Race]]:
    return [functools.partial(_race, _config(small), 2 if small else 64)]


def _race(config: sx.zoo.LLMConfig, tokens: int) -> Race:
    floats, int4 = _models(config)
    decode = functools.partial(_decode, tokens=tokens)
    contenders = {
        "ours, xla": jitted(functools.partial(decode, backend="xla"), int4),
        OURS: jitted(decode, int4),
        FLOATS: jitted(decode, floats),
    }
    title = f"Decoding {tokens} tokens in INT4, width {config.hidden_size}, {config.num_hidden_layers} layers"
    return Race(title, tokens, "tokens/s", 0.1, contenders, unchecked=(FLOATS,))
