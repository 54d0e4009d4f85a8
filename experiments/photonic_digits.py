"""Accuracy on scikit-learn's digits against converter bits and noise, with and without hardware-aware training.

    python -m experiments.photonic_digits

The network is plain Flax. Each curve is one `vmap` over devices. Results are emulated.
"""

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
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from sneppx_jax import optim, photonic

_images, _labels = load_digits(return_X_y=True)
TRAIN, TEST, TRAIN_LABELS, TEST_LABELS = map(
    jnp.asarray, train_test_split(_images / 16, _labels, test_size=0.3, random_state=0, stratify=_labels)
)
BITS, NOISE = np.array([2, 3, 4, 5, 6, 8]), np.array([0.002, 0.01, 0.03, 0.05, 0.1, 0.2])


def train(device: photonic.Device | None, steps: int, seed: Array) -> nnx.Sequential:
    """Train digitally, or through the device."""
    optimizer, rngs = optim.adamw(optim.cosine(1e-4, 0.01, steps), weight_decay=0.01), nnx.Rngs(jax.random.key(seed))
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), jax.nn.relu, nnx.Linear(64, 10, rngs=rngs))

    def loss(model: nnx.Sequential, key: Array) -> Array:
        batch, noise = jax.random.split(key)
        rows = jax.random.choice(batch, len(TRAIN), (128,))
        logits = model(TRAIN[rows]) if device is None else photonic.offload(model, device)(TRAIN[rows], key=noise)
        return optax.softmax_cross_entropy_with_integer_labels(logits, TRAIN_LABELS[rows]).mean()

    def step(carry: Any, key: Array) -> tuple[Any, None]:
        updates, state = optimizer.update(jax.grad(loss)(carry[0], key), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (model, optimizer.init(model)), jax.random.split(rngs(), steps))[0][0]


def accuracies(device: photonic.Device, steps: int, seed: Array) -> Array:
    """On the device, after digital and after hardware-aware training."""
    key = jax.random.key(seed + 1000)
    logits = [photonic.offload(train(used, steps, seed), device)(TEST, key=key) for used in (None, device)]
    return jnp.array([100 * jnp.mean(x.argmax(1) == TEST_LABELS) for x in logits])


def main(steps: int = 1000, seeds: int = 3, plot: Path = Path("docs/images/photonic-digits.png")) -> None:
    sweeps = {
        "DAC and ADC bits": (BITS, photonic.Device(dac_bits=BITS, adc_bits=BITS)),
        "Noise for each product": (NOISE, photonic.ASSUMED.replace(noise_std=NOISE)),
    }
    sweep = jax.jit(jax.vmap(accuracies, (0, None, None)), static_argnums=1)
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    for axis, (name, (values, devices)) in zip(axes, sweeps.items(), strict=True):
        results = np.array([sweep(devices, steps, seed) for seed in range(seeds)])
        for column, label in enumerate(("Trained digitally", "Hardware-aware")):
            mean, spread = results[..., column].mean(0), results[..., column].std(0)
            print(f"{name} {values}, {label}: {mean.round(1)} +- {spread.round(1)}")
            axis.errorbar(values, mean, spread, marker="o", label=label)
        axis.set_xlabel(name)
    axes[0].set_ylabel("Test accuracy, % (emulated)")
    axes[0].legend()
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
