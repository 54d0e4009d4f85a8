"""Five nodes that each hold two MNIST classes: recall with no sync, a plain sync, and one private sync over epsilon.

    python -m experiments.federated_recall

Of the 5,000 images, 3,500 go to the nodes, 1,000 are queries, and 500 count as public and are used without labels.
A key is an image's first principal components, fitted to the public ones; its value is the one-hot label.
"""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import tyro
from jax import Array
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from experiments import mnist
from sneppx_jax import fm

CONFIG = fm.FMConfig(dim=32, value_dim=10, num_nodes=5, clip=1.0, rounds=1)
EPSILONS = 0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0


@jax.jit
def filled(anchors: Array | None, keys: Array, labels: Array) -> fm.Controller:
    def write(node: Array, controller: fm.Controller) -> fm.Controller:
        return controller.write(node, keys, jax.nn.one_hot(labels, 10), labels // 2 == node)

    return jax.lax.fori_loop(0, CONFIG.num_nodes, write, fm.Controller.create(CONFIG, anchors))


@jax.jit
def recall(controller: fm.Controller, keys: Array, labels: Array) -> Array:
    """How often a node finds the right label for a new image of any class, in percent."""
    match = jax.vmap(controller.query, (0, None))(jnp.arange(CONFIG.num_nodes), keys)
    return 100 * (match.hit & (match.value.argmax(-1) == labels[None])).mean()


def trial(images: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, list[Array]]:
    public, test, private = np.split(np.random.default_rng(seed).permutation(len(images)), [500, 1500])
    keys = PCA(CONFIG.dim, random_state=seed).fit(images[public]).transform(images)
    keys /= keys[public].std()

    def after_sync(controller: fm.Controller, epsilon: float) -> Array:
        controller = dataclasses.replace(controller, budget=fm.Budget.create(epsilon, CONFIG.delta))
        return recall(fm.sync_all_reduce(controller, key=jax.random.key(seed)), keys[test], labels[test])

    anchors = {f"{n} public centres": KMeans(n, random_state=seed).fit(keys[public]).cluster_centers_ for n in (16, 64)}
    results = {}
    for name, rows in (anchors | {"default anchors": None}).items():
        controller = filled(rows, keys[private], labels[private])
        results[f"Private, {name}"] = [after_sync(controller, epsilon) for epsilon in EPSILONS]
    for name, synced in (("Plain sync", fm.sync_all_reduce(controller, private=False)), ("No sync", controller)):
        results[name] = [recall(synced, keys[test], labels[test])] * len(EPSILONS)
    return results


def main(seeds: int = 5, plot: Path = Path("docs/images/federated-recall.png")) -> None:
    images, labels = mnist.load()
    trials = [trial(images, labels, seed) for seed in range(seeds)]
    figure, axis = plt.subplots(figsize=(7, 3), layout="constrained")
    print("Epsilon:", EPSILONS)
    for name in trials[0]:
        curves = np.array([results[name] for results in trials])
        print(f"{name}: {curves.mean(0).round(1)} +- {curves.std(0).round(1)}")
        axis.errorbar(EPSILONS, curves.mean(0), curves.std(0), fmt=".-" if "Private" in name else "--", label=name)
    axis.set(xscale="log", xlabel=f"Epsilon, at delta {CONFIG.delta}", ylabel="Recall, %", ylim=(0, 100))
    figure.legend(loc="outside right center")
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
