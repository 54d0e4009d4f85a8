"""A residual CNN with batch norm, built in the graph and trained on scikit-learn's 8 x 8 digits.

The data are Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
Run `python -m experiments.digits_cnn`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import sneppx_jax as sx
from sneppx_jax.graph import ConvGeometry, GraphBuilder, Value

CLASSES = 10
Arrays = dict[str, Any]


class Network(NamedTuple):
    g: GraphBuilder
    logits: Value
    loss: Value
    statistics: dict[str, Value]  # Of each batch norm, under the names that a frozen network's inputs have.


def build(shape: tuple[int, ...], width: int, frozen: bool = False) -> Network:
    """Two stages, each a convolution and a residual block. A `frozen` network takes its statistics as inputs."""
    g, statistics = GraphBuilder(), {}

    def convolve(x: Value, name: str, channels: int) -> Value:
        filters = g.parameter((channels, 3, 3, x.shape[-1]), f"{name}.filters")
        x = g.conv2d(x, filters, None, ConvGeometry.square(3, pad=1))
        gamma, beta = (g.parameter((channels,), f"{name}.{part}") for part in ("gamma", "beta"))
        if frozen:
            gain = g.mul(gamma, g.input((channels,), f"{name}.inv_std"))
            return g.channel_affine(x, gain, g.sub(beta, g.mul(gain, g.input((channels,), f"{name}.mean"))))
        x, statistics[f"{name}.mean"], statistics[f"{name}.inv_std"] = g.batchnorm2d(x, gamma, beta)
        return x

    def stage(x: Value, name: str, channels: int) -> Value:
        x = g.relu(convolve(x, f"{name}.0", channels))
        return g.relu(g.add(x, convolve(g.relu(convolve(x, f"{name}.1", channels)), f"{name}.2", channels)))

    x = stage(g.input(shape, "images"), "first", width)
    x = stage(g.maxpool2d(x, ConvGeometry.square(2, stride=2)).output, "second", 2 * width)
    scores = g.matmul(g.spatial_mean(x), g.parameter((CLASSES, 2 * width), "head.filters"), transpose_b=True)
    logits = g.bias_add(scores, g.parameter((CLASSES,), "head.beta"))
    return Network(g, logits, g.nll_loss(g.log_softmax(logits), g.input(logits.shape, "targets")), statistics)


def initial_parameters(g: GraphBuilder, rng: np.random.Generator) -> Arrays:
    def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("filters"):
            return rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:]))
        return np.full(shape, name.endswith("gamma"), np.float32)

    return {name: initial(name, value.shape) for name, value in g.parameters.items()}


def training_step(loss: Callable[..., jax.Array], optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def step(parameters: Arrays, state: optax.OptState, batch: Arrays) -> tuple[Arrays, optax.OptState, jax.Array]:
        value, grads = jax.value_and_grad(loss)(parameters, batch)
        return *sx.optim.step(optimizer, parameters, grads, state), value

    return jax.jit(step)


def held_out_accuracy(seed: int = 0, steps: int = 200, batch: int = 64, width: int = 16) -> float:
    """Train on four fifths of the digits, and classify each of the others by the training set's statistics."""
    rng, digits = np.random.default_rng(seed), load_digits()
    images, targets = (
        (digits.images[..., None] / 16).astype(np.float32),
        np.eye(CLASSES, dtype=np.float32)[digits.target],
    )
    test, train = np.split(rng.permutation(len(images)), [len(images) // 5])

    network, optimizer = build((batch, 8, 8, 1), width), sx.optim.adam(sx.optim.cosine(0.0, 0.01, steps))
    parameters, step = initial_parameters(network.g, rng), training_step(network.g.compile(network.loss), optimizer)
    state = jax.jit(optimizer.init)(parameters)
    for _ in range(steps):
        chosen = rng.choice(train, batch, replace=False)
        parameters, state, _ = step(parameters, state, {"images": images[chosen], "targets": targets[chosen]})

    whole, frozen = build(images[train].shape, width), build(images[test].shape, width, frozen=True)
    statistics = whole.g.compile(whole.statistics)(parameters, {"images": images[train]})
    logits = frozen.g.compile(frozen.logits)(parameters, {"images": images[test], **statistics})
    return float(np.mean(np.argmax(logits, 1) == digits.target[test]))


if __name__ == "__main__":
    for seed in range(3):
        print(f"Seed {seed}: {held_out_accuracy(seed):.1%} of the held-out digits")
