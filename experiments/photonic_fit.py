"""The vendor's function fit: a 1-4-1 Fourier network of 69 parameters beside a 1-32-32-1 ReLU network. Emulated.

python -m experiments.photonic_fit
"""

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

from sneppx_jax import optim, photonic

Predict = Callable[[Any, Array, Array], Array]


def target(x: Array) -> Array:
    return 0.5 * jnp.cos(2 * jnp.pi * x) + 0.25 * jnp.sin(8 * jnp.pi * x)


def fourier_network(rngs: nnx.Rngs) -> Any:
    return photonic.FourierLayer(1, 4, 4, rngs=rngs), photonic.FourierLayer(4, 1, 4, rngs=rngs)


def relu_network(rngs: nnx.Rngs) -> Any:
    first, second, third = (nnx.Linear(*sizes, rngs=rngs) for sizes in ((1, 32), (32, 32), (32, 1)))
    return nnx.Sequential(first, jax.nn.relu, second, jax.nn.relu, third)


def on(device: photonic.Device) -> Predict:
    def predict(layers: Any, x: Array, key: Array) -> Array:
        for layer, noise in zip(layers, jax.random.split(key), strict=True):
            x = layer(x, device=device, key=noise)
        return x

    return predict


def fit(make: Callable[[nnx.Rngs], Any], predict: Predict, test: Array, steps: int, seed: Array) -> Array:
    """Train on fresh uniform points, and predict the test points."""
    optimizer = optim.adam(optim.cosine(1e-4, 0.02, steps))
    start, train, final = jax.random.split(jax.random.key(seed), 3)

    def step(carry: Any, key: Array) -> tuple[Any, None]:
        (model, state), (points, noise) = carry, jax.random.split(key)
        x = jax.random.uniform(points, (256, 1), minval=-2, maxval=2)
        gradient = jax.grad(lambda model: jnp.mean((predict(model, x, noise) - target(x)) ** 2))(model)
        updates, state = optimizer.update(gradient, state, model)
        return (optax.apply_updates(model, updates), state), None

    model = make(nnx.Rngs(start))
    (model, _), _ = jax.lax.scan(step, (model, optimizer.init(model)), jax.random.split(train, steps))
    return predict(model, test, final)


def main(steps: int = 5000, seeds: int = 5, plot: Path = Path("docs/images/photonic-fit.png")) -> None:
    x = jnp.linspace(-2, 2, 2000)[:, None]
    networks: dict[str, tuple[Any, Predict]] = {
        "Fourier, ideal device": (fourier_network, on(photonic.IDEAL)),
        "Fourier, assumed device": (fourier_network, on(photonic.ASSUMED)),
        "ReLU, digital": (relu_network, lambda model, x, _: model(x)),
    }
    figure, axes = plt.subplots(len(networks), figsize=(7, 5), sharex=True, layout="constrained")
    for axis, (name, (make, predict)) in zip(axes, networks.items(), strict=True):
        train = jax.jit(fit, static_argnums=(0, 1, 3))
        curves = [train(make, predict, x, steps, seed) for seed in range(seeds)]
        errors = np.array([jnp.mean((curve - target(x)) ** 2) for curve in curves])
        size = sum(leaf.size for leaf in jax.tree.leaves(make(nnx.Rngs(0))))
        print(f"{name}, {size} parameters: mean squared errors {errors.round(4)}")
        median = np.argsort(errors)[seeds // 2]
        axis.plot(x, target(x), color="0.7")
        axis.plot(x, curves[median], linewidth=1)
        axis.set_title(f"{name}, {size} parameters: error {errors[median]:.4f} (median seed)", fontsize=10)
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
