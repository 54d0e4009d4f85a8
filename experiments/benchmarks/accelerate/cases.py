"""Each model at a small and a large size, with a batch for it."""

from collections.abc import Callable
from functools import partial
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


def _filled(shapes: PyTree) -> PyTree:
    """Random arrays of a usual size. The models' own initialisers would take longer to compile than the models."""

    def fill(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> np.ndarray | Array:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        if name == "bias" or x.ndim < 2:
            return ((name != "bias") + 0.1 * RNG.standard_normal(x.shape)).astype(x.dtype)
        outputs = x.shape[0] if name == "weight" else x.shape[-1]
        return _floats(*x.shape) * (outputs / x.size) ** 0.5

    return jax.tree.map_with_path(fill, shapes)


def _flax(make: Callable[[nnx.Rngs], nnx.Module], torch_model: Callable, inputs: np.ndarray) -> Case:
    graphdef, whole = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    state, rest = nnx.split_state(whole, nnx.Param, ...)
    rest = jax.device_put(_filled(rest))

    def logits(params: PyTree, x: Array) -> Array:
        return nnx.merge(graphdef, params, rest, copy=True)(x)

    return _case(logits, _filled(nnx.to_pure_dict(state)), torch_model, inputs)


def _equinox(make: Callable[[Array], eqx.Module], torch_model: Callable, inputs: np.ndarray) -> Case:
    model = eqx.filter_eval_shape(make, jax.random.key(0))
    shapes, static = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def logits(params: PyTree, x: Array) -> Array:
        return jax.vmap(eqx.combine(params, static))(x)

    return _case(logits, _filled(shapes), torch_model, inputs)


def _case(logits: Callable[[PyTree, Array], Array], params: PyTree, torch_model: Callable, inputs: np.ndarray) -> Case:
    def loss(params: PyTree, x: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), labels).mean()

    shape = jax.eval_shape(logits, params, inputs).shape
    return Case(loss, params, inputs, RNG.integers(shape[-1], size=shape[:-1]), torch_model)


def _floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def gpt(width: int, layers: int, vocabulary: int, batch: int, length: int) -> Case:
    make = partial(flax_models.GPT, width, layers, vocabulary, length)
    return _flax(make, torch_models.gpt, RNG.integers(vocabulary, size=(batch, length)))


def bert(width: int, layers: int, vocabulary: int, batch: int, length: int) -> Case:
    make = partial(flax_models.BERT, width, layers, vocabulary, length)
    is_text = np.arange(length) < np.linspace(length // 2, length, batch)[:, None]
    return _flax(make, torch_models.bert, is_text * RNG.integers(1, vocabulary, size=(batch, length)))


def llama(width: int, layers: int, vocabulary: int, batch: int, length: int, has_experts: bool = False) -> Case:
    make = partial(flax_models.Llama, width, layers, vocabulary, has_experts=has_experts)
    return _flax(make, torch_models.llama, RNG.integers(vocabulary, size=(batch, length)))


def vit(width: int, layers: int, batch: int, side: int, patch: int) -> Case:
    make = partial(equinox_models.ViT, width, layers, side, patch)
    return _equinox(make, torch_models.vit, _floats(batch, 3, side, side))


def resnet(widths: tuple[int, ...], batch: int, side: int) -> Case:
    return _flax(partial(flax_models.ResNet, widths, side > 32), torch_models.resnet, _floats(batch, side, side, 3))


def mobilenet(widths: tuple[int, ...], batch: int, side: int) -> Case:
    return _flax(partial(flax_models.MobileNet, widths), torch_models.mobilenet, _floats(batch, side, side, 3))


def unet(widths: tuple[int, ...], batch: int, side: int) -> Case:
    return _equinox(partial(equinox_models.UNet, widths), torch_models.unet, _floats(batch, 3, side, side))


def mlp(widths: tuple[int, ...], batch: int) -> Case:
    return _flax(partial(flax_models.MLP, widths), torch_models.mlp, _floats(batch, widths[0]))


def lstm(width: int, vocabulary: int, batch: int, length: int) -> Case:
    make = partial(flax_models.LSTM, width, vocabulary)
    return _flax(make, torch_models.lstm, RNG.integers(vocabulary, size=(batch, length)))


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
