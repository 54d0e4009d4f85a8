"""`arc.evaluate` against torchattacks' AutoAttack, both at their defaults, on the same weights and MNIST digits.

PyTorch trains each network against PGD. torchattacks pins an old `requests`: `pip install --no-deps torchattacks`.
"""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import numpy as np
import torch
import torchattacks
import tyro
from torch import nn

from experiments import mnist
from experiments.benchmarks.torch_to_jax import FlattenChannelsLast, Round, convert
from sneppx_jax import arc

Result = TypeVar("Result")
TEST_IMAGES = 1000


def mlp() -> nn.Sequential:
    hidden = nn.Linear(784, 256), nn.ReLU(True), nn.Linear(256, 256), nn.ReLU(True)
    return nn.Sequential(FlattenChannelsLast(), *hidden, nn.Linear(256, 10))


def cnn() -> nn.Sequential:
    convolutions = nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(True), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU(True)
    head = FlattenChannelsLast(), nn.Linear(7 * 7 * 64, 128), nn.ReLU(True), nn.Linear(128, 10)
    return nn.Sequential(*convolutions, *head).to(memory_format=torch.channels_last)


class Case(NamedTuple):
    network: Callable[[], nn.Sequential]
    norm: Literal["linf", "l2"]
    eps: float
    images: int
    peer_batch: int
    rounded: bool = False


CASES = {
    "mlp-linf": Case(mlp, "linf", 0.1, 512, 512),
    "mlp-l2": Case(mlp, "l2", 1.5, 512, 512),
    "cnn-linf": Case(cnn, "linf", 0.1, 256, 128),
    "cnn-l2": Case(cnn, "l2", 1.5, 256, 128),
    "rounded-mlp": Case(mlp, "linf", 0.1, 256, 256, rounded=True),
}


@functools.cache
def digits() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = mnist.load()
    return torch.tensor(images).reshape(-1, 1, 28, 28), torch.tensor(labels).long()


@functools.cache
def trained(network: Callable[[], nn.Sequential]) -> nn.Sequential:
    torch.manual_seed(0)
    model = network()
    images, labels = digits()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    attack = torchattacks.PGD(model, eps=0.1, alpha=0.06, steps=2)
    for rows in torch.randint(TEST_IMAGES, len(images), (500, 64)):
        loss = nn.functional.cross_entropy(model(attack(images[rows], labels[rows])), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def timed(function: Callable[[], Result]) -> tuple[Result, float]:
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def compare(name: str, case: Case, exhaustive: bool = False, peer_steps: int = 10) -> dict[str, float]:
    """Print what each side leaves standing, and return their seconds."""
    model = trained(case.network)
    if case.rounded:
        model = nn.Sequential(Round(), *model)
    images, labels = (tensor[: case.images] for tensor in digits())
    weights, network = convert(model)

    def ours() -> arc.Evaluation:
        return arc.evaluate(
            functools.partial(network, weights),
            images.movedim(1, -1).numpy(),
            labels.numpy(),
            eps=case.eps,
            norm=case.norm,
            key=jax.random.key(0),
            bounds=(0, 1),
            exhaustive=exhaustive,
        )

    def theirs() -> torch.Tensor:
        attack = torchattacks.AutoAttack(model, norm=case.norm.capitalize(), eps=case.eps, seed=0)
        for gradient_attack in attack._autoattack.attacks[:-1]:  # The last is Square.
            gradient_attack.steps = peer_steps
        batches = zip(images.split(case.peer_batch), labels.split(case.peer_batch), strict=True)
        return torch.cat([attack(*batch) for batch in batches])

    def standing(points: torch.Tensor) -> int:
        """PyTorch judges both sides' points, which must be valid images within the ball."""
        distances = (points - images).flatten(1).norm(np.inf if case.norm == "linf" else 2, dim=1)
        assert distances.max() <= case.eps * (1 + 1e-5)
        assert 0 <= points.min() <= points.max() <= 1
        return int((model(points).argmax(1) == labels).sum())

    _, first_seconds = timed(ours)
    their_points, their_seconds = timed(theirs)
    result, seconds = timed(ours)
    our_count = standing(torch.tensor(result.adversarial).movedim(-1, 1))
    print(
        f"{name}: {standing(images)} of {case.images} right when clean; left standing by ours {our_count}, "
        f"by theirs {standing(their_points)}. Ours {seconds:.1f} s ({first_seconds:.1f} s with compiling), "
        f"theirs {their_seconds:.1f} s: {their_seconds / seconds:.1f}x. Masked: {result.gradients_masked}",
        flush=True,
    )
    return {"ours": seconds, "torchattacks": their_seconds}


def main(cases: tuple[str, ...] = tuple(CASES), exhaustive: bool = False, peer_steps: int = 10) -> None:
    """torchattacks takes 10 steps in each gradient attack. The AutoAttack paper takes 100, as we do."""
    warnings.filterwarnings("ignore", "Gradients look masked")
    for name in cases:
        compare(name, CASES[name], exhaustive, peer_steps)


if __name__ == "__main__":
    tyro.cli(main)
