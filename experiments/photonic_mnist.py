"""Hardware-aware training of a deep MLP under heavy noise, on MNIST at 14 x 14 pixels.

    python -m experiments.photonic_mnist

The noise grows with the largest weight and activation, so training succeeds only if it learns to keep them small.
Results are emulated.
"""

import itertools
from typing import Any

import jax
import numpy as np
import optax
import tyro
from flax import nnx
from jax import Array

from experiments import mnist
from sneppx_jax import optim, photonic

WIDTHS = 196, 64, 64, 64, 10
TRAINING_IMAGES = 4000
BATCH = 128


def network(rngs: nnx.Rngs) -> nnx.Sequential:
    layers: list[Any] = []
    for inputs, outputs in itertools.pairwise(WIDTHS):
        layers += [nnx.Linear(inputs, outputs, rngs=rngs), jax.nn.relu]
    return nnx.Sequential(*layers[:-1])


def main(noise_std: float = 0.1, bits: int | None = None, steps: int = 3000, seeds: int = 3) -> None:
    images, labels = mnist.load()
    images = images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, WIDTHS[0])
    device = photonic.Device(noise_std=noise_std, dac_bits=bits, adc_bits=bits)
    optimizer = optim.adam(1e-3)

    @jax.jit
    def run(seed: int, images: Array, labels: Array) -> tuple[Array, Array]:
        def loss(model: nnx.Sequential, key: Array) -> Array:
            batch_key, noise_key = jax.random.split(key)
            rows = jax.random.choice(batch_key, TRAINING_IMAGES, (BATCH,))
            logits = photonic.offload(model, device)(images[rows], key=noise_key)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

        def step(carry: Any, key: Array) -> tuple[Any, Array]:
            model, state = carry
            value, grads = jax.value_and_grad(loss)(model, key)
            return optim.step(optimizer, model, grads, state), value

        rngs = nnx.Rngs(jax.random.key(seed))
        model = network(rngs)
        (model, _), losses = jax.lax.scan(step, (model, optimizer.init(model)), jax.random.split(rngs(), steps))
        logits = photonic.offload(model, device)(images[TRAINING_IMAGES:], key=rngs())
        return losses, (logits.argmax(1) == labels[TRAINING_IMAGES:]).mean()

    for seed in range(seeds):
        losses, accuracy = run(seed, images, labels)
        first, last = np.mean(losses[:100]), np.mean(losses[-100:])
        print(f"seed {seed}: loss from {first:.2f} to {last:.2f}, test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    tyro.cli(main)
