"""PGD against torchattacks and Foolbox on the same weights, at equal steps and step size, with cross entropy.

Rounding can flip the sign of a gradient near zero, so the check is that ours raises the loss at least as far.
The networks are stock JAX. torchattacks pins an old `requests`: `pip install --no-deps torchattacks`.
"""

import functools
import itertools
from typing import Any

import foolbox
import jax
import numpy as np
import optax
import torch
import torchattacks
from jax import Array
from torch import nn

from experiments.benchmarks.harness import Contender, race, report
from experiments.benchmarks.torch_to_jax import FlattenChannelsLast, Weights, convert
from sneppx_jax import arc

EPS, STEP, STEPS = 8 / 255, 2 / 255, 20


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(True))]
    return nn.Sequential(*layers[:-1])


def cnn(channels: int) -> nn.Sequential:
    """Three 3 x 3 convolutions, the last two with stride 2, then a mean over the image and a dense layer."""
    layers = ((channels, 32, 1), (32, 64, 2), (64, 64, 2))
    stack = [layer for a, b, stride in layers for layer in (nn.Conv2d(a, b, 3, stride, 1), nn.ReLU(True))]
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), FlattenChannelsLast(), nn.Linear(64, 10))


def compare(name: str, model: nn.Sequential, shape: tuple[int, ...]) -> None:
    rng, model = np.random.default_rng(0), model.eval().requires_grad_(False)
    x, labels = jax.device_put((rng.random(shape, np.float32), rng.integers(10, size=shape[0], dtype=np.int32)))
    weights, network = convert(model)
    key = jax.random.key(0)
    images, targets = torch.tensor(np.asarray(x)).movedim(-1, 1), torch.tensor(np.asarray(labels)).long()
    model = model.to(memory_format=torch.channels_last)  # As `images` is, and PyTorch's fastest.

    def loss(weights: Weights, x: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(network(weights, x), labels)

    def ours(weights: Weights, x: Array) -> Array:
        options: dict[str, Any] = {"eps": EPS, "steps": STEPS, "step_size": STEP, "key": key, "bounds": (0, 1)}
        return arc.pgd(functools.partial(loss, weights), x, **options)

    compiled, wrapped = jax.jit(ours), foolbox.PyTorchModel(model, bounds=(0, 1))
    contenders: dict[str, Contender] = {
        "ours": lambda: compiled(weights, x).block_until_ready(),
        "ours without jit": lambda: ours(weights, x).block_until_ready(),
        "torchattacks": functools.partial(torchattacks.PGD(model, EPS, STEP, STEPS), images, targets),
        "Foolbox": lambda: foolbox.attacks.LinfPGD(abs_stepsize=STEP, steps=STEPS).run(
            wrapped, images, targets, epsilon=EPS
        ),
    }
    theirs = jax.device_put(contenders["torchattacks"]().movedim(1, -1).numpy())
    clean, reached, to_reach = (loss(weights, point).mean() for point in (x, contenders["ours"](), theirs))
    assert reached - clean > 0.99 * (to_reach - clean) > 0
    report(name, race(contenders, unchecked=list(contenders), rounds=3))


def main() -> None:
    torch.manual_seed(0)
    compare("MLP 64-128-128-10, batch 256", mlp(64, 128, 128, 10), (256, 64))
    compare("MLP 784-256-256-10, batch 32", mlp(784, 256, 256, 10), (32, 784))
    compare("MLP 784-256-256-10, batch 256", mlp(784, 256, 256, 10), (256, 784))
    compare("CNN on 64 x 8 x 8 x 1", cnn(1), (64, 8, 8, 1))
    compare("CNN on 32 x 32 x 32 x 3", cnn(3), (32, 32, 32, 3))


if __name__ == "__main__":
    main()
