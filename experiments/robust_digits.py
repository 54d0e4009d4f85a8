"""Plain, adversarial and noisy training on MNIST digits: accuracy under PGD, and certified accuracy against radius.

    python -m experiments.robust_digits

The network is plain Flax: 784-256-128-10, trained on 4,000 images and tested on the other 1,000.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import tyro
from flax import nnx
from jax import Array

from experiments import mnist
from sneppx_jax import arc, optim

EPS, SIGMA = 0.1, 0.5
BUDGETS, RADII = np.array([0.025, 0.05, 0.1, 0.15, 0.2]), np.arange(0, 1.26, 0.05)


def plain(model: nnx.Sequential, x: Array, labels: Array, key: Array | None = None) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels)


def noisy(model: nnx.Sequential, x: Array, labels: Array, key: Array) -> Array:
    return plain(model, x + SIGMA * jax.random.normal(key, x.shape), labels)


LOSSES: dict[str, Callable[..., Array]] = {
    "Plain": plain,
    "Adversarial": arc.adversarial_loss(plain, eps=EPS, bounds=(0, 1)),
    "With noise": noisy,
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(loss_fn: Callable[..., Array], steps: int, images: Array, labels: Array, key: Array) -> nnx.Sequential:
    optimizer, rngs = optim.adamw(optim.cosine(1e-4, 3e-3, steps), weight_decay=0.05), nnx.Rngs(key)
    first, second, third = (nnx.Linear(*sizes, rngs=rngs) for sizes in ((784, 256), (256, 128), (128, 10)))
    model = nnx.Sequential(first, jax.nn.relu, second, jax.nn.relu, third)

    def loss(model: nnx.Sequential, key: Array) -> Array:
        batch, rest = jax.random.split(key)
        rows = jax.random.choice(batch, len(images), (128,))
        return loss_fn(model, images[rows], labels[rows], key=rest).mean()

    def step(carry: Any, key: Array) -> tuple[Any, None]:
        return optim.step(optimizer, carry[0], jax.grad(loss)(carry[0], key), carry[1]), None

    return jax.lax.scan(step, (model, optimizer.init(model)), jax.random.split(rngs(), steps))[0][0]


@jax.jit
def evaluate(model: nnx.Sequential, x: Array, labels: Array, key: Array) -> tuple[Array, Array]:
    """Accuracy when clean and at each of `BUDGETS`, and certified accuracy at each of `RADII`, in percent."""

    def margin(x: Array) -> Array:
        return arc.margin_loss(model(x), labels)

    def attacked(eps: Array) -> Array:
        return margin(arc.pgd(margin, x, eps=eps, steps=50, key=key, bounds=(0, 1)))

    margins = jnp.vstack([margin(x), jax.lax.map(attacked, BUDGETS)])
    certificate = arc.certify(model, x[:500], sigma=SIGMA, key=key, samples=1000)
    return 100 * (margins < 0).mean(1), 100 * certificate.accuracy(labels[:500], RADII)


def main(steps: int = 800, seeds: int = 3, plot: Path = Path("docs/images/robust-digits.png")) -> None:
    images, labels = mnist.load()
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    for name, loss_fn in LOSSES.items():
        results = []
        for seed in range(seeds):
            first, second = jax.random.split(jax.random.key(seed))
            model = train(loss_fn, steps, images[1000:], labels[1000:], first)
            results.append(evaluate(model, images[:1000], labels[:1000], second))
        for axis, sizes, curves in zip(axes, (np.append(0, BUDGETS), RADII), zip(*results, strict=True), strict=True):
            mean, spread = np.mean(curves, 0), np.std(curves, 0)
            points = zip(sizes, mean, spread, strict=True)
            print(f"{name}:", ", ".join("{:.3g}: {:.1f} +- {:.1f}".format(*point) for point in points), flush=True)
            axis.errorbar(sizes, mean, spread, marker=".", label=name)
    axes[0].set(xlabel="L-infinity radius of PGD", ylabel="Test accuracy, %")
    axes[1].set(xlabel=f"Certified L2 radius, sigma {SIGMA}")
    axes[1].legend()
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
