"""A residual CNN with batch norm, built in the graph and trained on scikit-learn's 8 x 8 digits.

The data are Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
Run `python -m experiments.digits_cnn`.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import sneppx_jax as sx
from sneppx_jax.graph import ConvGeometry, GraphBuilder, Value

CLASSES = 10
Arrays = Mapping[str, jax.Array | np.ndarray]
Step = Callable[..., tuple[Arrays, optax.OptState, jax.Array]]


class Network(NamedTuple):
    g: GraphBuilder
    logits: Value
    loss: Value
    statistics: dict[str, Value]  # Of each batch norm, under the names that a frozen network's inputs have.


def build(shape: tuple[int, ...], width: int, frozen: bool = False) -> Network:
    """Two stages, each a convolution and a residual block. A `frozen` network takes its statistics as inputs."""
    g = GraphBuilder()
    statistics = {}

    def convolve(x: Value, name: str, channels: int) -> Value:
        filters = g.parameter((channels, 3, 3, x.shape[-1]), f"{name}.filters")
        x = g.conv2d(x, filters, None, ConvGeometry.square(3, pad=1))
        gamma = g.parameter((channels,), f"{name}.gamma")
        beta = g.parameter((channels,), f"{name}.beta")
        if frozen:
            gain = g.mul(gamma, g.input((channels,), f"{name}.inv_std"))
            mean = g.input((channels,), f"{name}.mean")
            shift = g.sub(beta, g.mul(gain, mean))
            return g.channel_affine(x, gain, shift)
        normalized = g.batchnorm2d(x, gamma, beta)
        statistics[f"{name}.mean"] = normalized.saved_mean
        statistics[f"{name}.inv_std"] = normalized.saved_inv_std
        return normalized.output

    def stage(x: Value, name: str, channels: int) -> Value:
        x = g.relu(convolve(x, f"{name}.0", channels))
        hidden = g.relu(convolve(x, f"{name}.1", channels))
        residual = convolve(hidden, f"{name}.2", channels)
        return g.relu(g.add(x, residual))

    x = stage(g.input(shape, "images"), "first", width)
    x = g.maxpool2d(x, ConvGeometry.square(2, stride=2)).output
    x = stage(x, "second", 2 * width)
    scores = g.matmul(g.spatial_mean(x), g.parameter((CLASSES, 2 * width), "head.filters"), transpose_b=True)
    logits = g.bias_add(scores, g.parameter((CLASSES,), "head.beta"))
    loss = g.nll_loss(g.log_softmax(logits), g.input(logits.shape, "targets"))
    return Network(g, logits, loss, statistics)


def initial_parameters(g: GraphBuilder, rng: np.random.Generator) -> Arrays:
    def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("filters"):
            return rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:]))
        if name.endswith("gamma"):
            return np.ones(shape, np.float32)
        return np.zeros(shape, np.float32)

    return {name: initial(name, value.shape) for name, value in g.parameters.items()}


def training_step(loss: Callable[..., jax.Array], optimizer: optax.GradientTransformation) -> Step:
    def step(parameters: Arrays, state: optax.OptState, batch: Arrays) -> tuple[Arrays, optax.OptState, jax.Array]:
        value, grads = jax.value_and_grad(loss)(parameters, batch)
        parameters, state = sx.optim.step(optimizer, parameters, grads, state)
        return parameters, state, value

    return jax.jit(step)


def held_out_accuracy(seed: int = 0, steps: int = 200, batch: int = 64, width: int = 16) -> float:
    """Train on four fifths of the digits, and classify each of the others by the training set's statistics."""
    rng = np.random.default_rng(seed)
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    targets = np.eye(CLASSES, dtype=np.float32)[digits.target]
    test, train = np.split(rng.permutation(len(images)), [len(images) // 5])

    network = build((batch, 8, 8, 1), width)
    optimizer = sx.optim.adam(sx.optim.cosine(0.0, 0.01, steps))
    step = training_step(network.g.compile(network.loss), optimizer)
    parameters = initial_parameters(network.g, rng)
    state = jax.jit(optimizer.init)(parameters)
    for _ in range(steps):
        chosen = rng.choice(train, batch, replace=False)
        parameters, state, _ = step(parameters, state, {"images": images[chosen], "targets": targets[chosen]})

    whole = build(images[train].shape, width)
    frozen = build(images[test].shape, width, frozen=True)
    statistics = whole.g.compile(whole.statistics)(parameters, {"images": images[train]})
    logits = frozen.g.compile(frozen.logits)(parameters, {"images": images[test], **statistics})
    return float(np.mean(np.argmax(logits, 1) == digits.target[test]))


if __name__ == "__main__":
    for seed in range(3):
        print(f"Seed {seed}: {held_out_accuracy(seed):.1%} of the held-out digits")
