"""The two-layer graph convolutional network of Kipf and Welling (2017) on Cora, with every seed under one `vmap`.

    python experiments/gcn_cora.py FOLDER

The hyperparameters and the split are the paper's, which reports 81.5%. Every seed trains for all 200 epochs.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import tyro
from jaxtyping import Array, Float, Int

from sneppx_jax import optim, sparse

HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY, EPOCHS = 16, 0.5, 0.01, 5e-4, 200
TRAIN, TEST = slice(0, 140), slice(1708, 2708)

Weights = tuple[Float[Array, "words hidden"], Float[Array, "hidden classes"]]


class Cora(NamedTuple):
    adjacency: sparse.CSR  # D^-1/2 (A + I) D^-1/2
    features: sparse.CSR  # Each row sums to 1.
    labels: Int[Array, " nodes"]


def load(folder: Path) -> Cora:
    links, words = (sparse.read(folder / f"cora_{name}.mtx").to_scipy() for name in ("adj", "features"))
    links += scipy.sparse.eye_array(links.shape[0])
    scale = links.sum(axis=1) ** -0.5
    return Cora(
        sparse.CSR.from_scipy(links * scale[:, None] * scale),
        sparse.CSR.from_scipy(words / words.sum(axis=1)[:, None]),
        jnp.asarray(np.loadtxt(folder / "cora_labels.txt", np.int32)),
    )


def dropout(x: Array, key: Array | None) -> Array:
    return x if key is None else jnp.where(jax.random.bernoulli(key, 1 - DROPOUT, x.shape), x / (1 - DROPOUT), 0)


def logits(weights: Weights, cora: Cora, key: Array | None = None) -> Float[Array, "nodes classes"]:
    first, second = (None, None) if key is None else jax.random.split(key)
    features = cora.features.with_values(dropout(cora.features.values, first))
    hidden = jax.nn.relu(cora.adjacency @ (features @ weights[0]))
    return cora.adjacency @ (dropout(hidden, second) @ weights[1])


def loss(weights: Weights, cora: Cora, key: Array) -> Float[Array, ""]:
    errors = optax.softmax_cross_entropy_with_integer_labels(logits(weights, cora, key)[TRAIN], cora.labels[TRAIN])
    return errors.mean() + WEIGHT_DECAY / 2 * jnp.sum(weights[0] ** 2)


def train_and_test(cora: Cora, classes: int, seed: Array) -> Float[Array, ""]:
    first, second, noise = jax.random.split(jax.random.key(seed), 3)
    glorot = jax.nn.initializers.glorot_uniform()
    weights = glorot(first, (cora.features.shape[1], HIDDEN)), glorot(second, (HIDDEN, classes))
    optimizer = optim.adam(LEARNING_RATE)

    def epoch(carry: tuple[Weights, optax.OptState], key: Array) -> tuple[tuple[Weights, optax.OptState], None]:
        weights, state = carry
        updates, state = optimizer.update(jax.grad(loss)(weights, cora, key), state, weights)
        return (optax.apply_updates(weights, updates), state), None

    (weights, _), _ = jax.lax.scan(epoch, (weights, optimizer.init(weights)), jax.random.split(noise, EPOCHS))
    return jnp.mean(logits(weights, cora)[TEST].argmax(axis=1) == cora.labels[TEST])


def main(folder: Path, /, seeds: int = 10) -> None:
    """Train a GCN on Cora and print its test accuracy.

    Args:
        folder: Holds cora_adj.mtx, cora_features.mtx and cora_labels.txt, in the Planetoid order.
        seeds: How many networks to train at once.
    """
    cora = load(folder)
    run = functools.partial(train_and_test, cora, int(cora.labels.max()) + 1)
    percent = 100 * np.asarray(jax.jit(jax.vmap(run))(jnp.arange(seeds)))
    print(
        f"Test accuracy over {seeds} seeds: mean {percent.mean():.2f}%, standard deviation {percent.std():.2f}, "
        f"from {percent.min():.1f}% to {percent.max():.1f}%"
    )


if __name__ == "__main__":
    tyro.cli(main)
