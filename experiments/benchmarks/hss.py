"""One causal layer of hierarchical HSS, flat HSS and our attention, at equal width: time and memory against length.

Memory is the compiled program's arguments, results and temporaries. Attention has heads of 64.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import tyro
from flax import nnx
from jax import Array

from experiments.benchmarks.harness import normal, report
from sneppx_jax.hss import HSSConfig, HSSLayer
from sneppx_jax.model import AttentionLayer, AttentionOptions

LENGTHS = 2048, 8192, 32768, 131072


@functools.cache
def layers(width: int) -> dict[str, nnx.Module]:
    return {
        "Hierarchical HSS": HSSLayer(HSSConfig(width=width), rngs=nnx.Rngs(0)),
        "Flat HSS": HSSLayer(HSSConfig(width=width, hierarchical=False), rngs=nnx.Rngs(0)),
        "Attention": AttentionLayer(width, AttentionOptions(num_heads=width // 64), rngs=nnx.Rngs(0)),
    }


def forward(layer: Any, x: Array) -> Array:
    return layer(x)[0]


def with_backward(layer: Any, x: Array) -> Any:
    return jax.value_and_grad(lambda *args: (forward(*args) ** 2).mean(), (0, 1))(layer, x)


def measure(function: Callable[[Any, Array], Any], layer: nnx.Module, x: Array) -> tuple[float, float]:
    """The median seconds of the calls that fill half a second, which for long attention is one, and megabytes."""
    compiled, times = jax.jit(function).lower(layer, x).compile(), list[float]()
    while sum(times) < 0.5:
        start = time.perf_counter()
        jax.block_until_ready(compiled(layer, x))
        times.append(time.perf_counter() - start)
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return float(np.median(times)), held / 1e6


def compare(function: Callable[[Any, Array], Any], width: int, length: int) -> list[tuple[float, float]]:
    x = normal(1, length, width)
    results = [measure(function, layer, x) for layer in layers(width).values()]
    seconds, megabytes = zip(*results, strict=True)
    work = f"{function.__name__}, width {width}, {length} tokens"
    report(work, dict(zip(layers(width), seconds, strict=True)), f"{np.round(megabytes)} MB")
    return results


def main(plot: Path = Path("docs/images/hss-scaling.png")) -> None:
    results = np.array([compare(forward, 128, length) for length in LENGTHS])
    compare(forward, 512, 32768)
    compare(with_backward, 128, 32768)
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    for axis, name, values in zip(axes, ("Seconds", "Megabytes"), results.T, strict=True):
        axis.loglog(LENGTHS, values.T, marker="o", label=list(layers(128)))
        axis.set(xlabel="Tokens", ylabel=name)
    axes[0].legend()
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
