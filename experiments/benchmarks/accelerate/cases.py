"""Each model at a small and a large size, with a batch for it."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from jaxtyping import PyTree

from experiments.benchmarks.accelerate import equinox_models, flax_models, torch_models

RNG = np.random.default_rng(0)


class Case(NamedTuple):
    loss: Callable[[PyTree, Array, Array], Array]  # Of the parameters, the inputs and the labels.
    params: PyTree
    inputs: np.ndarray
    labels: np.ndarray
    torch_model: Callable


def _case(model: Callable, torch_model: Callable, inputs: np.ndarray) -> Case:
    if isinstance(model, nnx.Module):
        graphdef, state, rest = nnx.split(model, nnx.Param, ...)
        params = nnx.to_pure_dict(state)

        def logits(params: PyTree, x: Array) -> Array:
            return nnx.merge(graphdef, params, rest, copy=True)(x)
    else:
        params, static = eqx.partition(model, eqx.is_array)

        def logits(params: PyTree, x: Array) -> Array:
            return jax.vmap(eqx.combine(params, static))(x)

    def loss(params: PyTree, x: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), labels).mean()

    *rows, classes = jax.eval_shape(logits, params, inputs).shape
    return Case(loss, params, inputs, RNG.integers(classes, size=rows), torch_model)


def _floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def gpt(width: int, layers: int, vocabulary: int, batch: int, length: int) -> Case:
    model = flax_models.GPT(width, layers, vocabulary, length, nnx.Rngs(0))
    return _case(model, torch_models.gpt, RNG.integers(vocabulary, size=(batch, length)))


def bert(width: int, layers: int, vocabulary: int, batch: int, length: int) -> Case:
    model = flax_models.BERT(width, layers, vocabulary, length, nnx.Rngs(0))
    is_text = np.arange(length) < np.linspace(length // 2, length, batch)[:, None]
    return _case(model, torch_models.bert, is_text * RNG.integers(1, vocabulary, size=(batch, length)))


def llama(width: int, layers: int, vocabulary: int, batch: int, length: int, has_experts: bool = False) -> Case:
    model = flax_models.Llama(width, layers, vocabulary, nnx.Rngs(0), has_experts)
    return _case(model, torch_models.llama, RNG.integers(vocabulary, size=(batch, length)))


def vit(width: int, layers: int, batch: int, side: int, patch: int) -> Case:
    model = equinox_models.ViT(width, layers, side, patch, jax.random.key(0))
    return _case(model, torch_models.vit, _floats(batch, 3, side, side))


def resnet(widths: tuple[int, ...], batch: int, side: int) -> Case:
    model = flax_models.ResNet(widths, side > 32, nnx.Rngs(0))
    return _case(model, torch_models.resnet, _floats(batch, side, side, 3))


def mobilenet(widths: tuple[int, ...], batch: int, side: int) -> Case:
    return _case(flax_models.MobileNet(widths, nnx.Rngs(0)), torch_models.mobilenet, _floats(batch, side, side, 3))


def unet(widths: tuple[int, ...], batch: int, side: int) -> Case:
    return _case(equinox_models.UNet(widths, jax.random.key(0)), torch_models.unet, _floats(batch, 3, side, side))


def mlp(widths: tuple[int, ...], batch: int) -> Case:
    return _case(flax_models.MLP(widths, nnx.Rngs(0)), torch_models.mlp, _floats(batch, widths[0]))


def lstm(width: int, vocabulary: int, batch: int, length: int) -> Case:
    model = flax_models.LSTM(width, vocabulary, nnx.Rngs(0))
    return _case(model, torch_models.lstm, RNG.integers(vocabulary, size=(batch, length)))


CASES: dict[str, Callable[[], Case]] = {
    "gpt-small": lambda: gpt(width=128, layers=2, vocabulary=1024, batch=8, length=128),
    "gpt-large": lambda: gpt(width=384, layers=2, vocabulary=4096, batch=2, length=1024),
    "llama-small": lambda: llama(width=128, layers=2, vocabulary=1024, batch=4, length=256),
    "llama-large": lambda: llama(width=384, layers=2, vocabulary=4096, batch=1, length=2048),
    "vit-small": lambda: vit(width=128, layers=2, batch=32, side=32, patch=4),
    "vit-large": lambda: vit(width=384, layers=2, batch=8, side=224, patch=16),
    "bert-small": lambda: bert(width=128, layers=2, vocabulary=1024, batch=8, length=128),
    "bert-large": lambda: bert(width=384, layers=2, vocabulary=4096, batch=4, length=512),
    "moe-small": lambda: llama(width=128, layers=2, vocabulary=1024, batch=4, length=256, has_experts=True),
    "moe-large": lambda: llama(width=256, layers=2, vocabulary=4096, batch=2, length=1024, has_experts=True),
    "resnet-small": lambda: resnet((16, 32, 64), batch=32, side=32),
    "resnet-large": lambda: resnet((64, 128, 256, 512), batch=8, side=128),
    "mobilenet-small": lambda: mobilenet((16, 16, 24, 24, 32), batch=32, side=32),
    "mobilenet-large": lambda: mobilenet((16, 24, 24, 32, 64, 64), batch=8, side=128),
    "unet-small": lambda: unet((16, 32), batch=8, side=32),
    "unet-large": lambda: unet((32, 64, 128), batch=2, side=96),
    "mlp-small": lambda: mlp((784, 256, 128), batch=64),
    "mlp-large": lambda: mlp((1024, 2048, 2048), batch=512),
    "lstm-small": lambda: lstm(width=128, vocabulary=256, batch=16, length=64),
    "lstm-large": lambda: lstm(width=512, vocabulary=1024, batch=32, length=64),
}
