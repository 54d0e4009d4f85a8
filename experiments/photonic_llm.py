"""A pretrained language model on an 8-bit chip: what tiles, calibration and learned ranges win back.

    python -m experiments.photonic_llm

The text is the language reference that ships with Python. Ranks and ranges come from its first quarter, and the
perplexity from the rest. No weight is changed. Results are emulated.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from jax import Array

from sneppx_jax import optim, photonic, tensor, zoo
from sneppx_jax.data.corpus import python_reference
from sneppx_jax.photonic.assignment import Layers, Ranges

SCORED_LENGTH = 512
TUNING_LENGTH = 128

LINEAR_LAYERS: Layers = {"*embedding": None, "*:activations": None, "*:attention": None}
"""The head and the two products of attention stay digital."""

ON_PRODUCTS = photonic.Device(dac_bits=8, adc_bits=8)
ON_SUMS = photonic.Device(dac_bits=8, output_bits=8, tile_size=64)

Setting = tuple[str, photonic.Device, Layers, Ranges]


def windows(tokens: np.ndarray, count: int, length: int) -> np.ndarray:
    """Batches of one row, evenly spread over the tokens. Each row has one more, as its last target."""
    starts = np.linspace(0, len(tokens) - length - 1, count).astype(int)
    return tokens[starts[:, None, None] + np.arange(length + 1)]


def loss(model: zoo.Decoder, tokens: Array) -> Array:
    return tensor.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


def perplexity(losses: list[Array]) -> float:
    return float(np.exp(np.mean(losses)))


def learned(model: zoo.Decoder, ranges: Ranges, batches: np.ndarray) -> Ranges:
    """Ranges that bring the chip's predictions close to the digital ones, so that they cannot adapt it to the text."""
    optimizer = optim.adam(optax.linear_schedule(0.05, 0, len(batches)))

    def divergence(log_ranges: Ranges, model: zoo.Decoder, tokens: Array) -> Array:
        on_chip = photonic.offload(model, ON_SUMS, layers=LINEAR_LAYERS, ranges=jax.tree.map(jnp.exp, log_ranges))
        return optax.softmax_cross_entropy(on_chip(tokens), jax.nn.softmax(model(tokens))).mean()

    @jax.jit
    def step(log_ranges: Ranges, state: optax.OptState, model: zoo.Decoder, tokens: Array) -> tuple:
        return optim.step(optimizer, log_ranges, jax.grad(divergence)(log_ranges, model, tokens), state)

    log_ranges = jax.tree.map(jnp.log, ranges)
    state = optimizer.init(log_ranges)
    for tokens in batches:
        log_ranges, state = step(log_ranges, state, model, tokens[:, :-1])
    return jax.tree.map(jnp.exp, log_ranges)


def settings(model: zoo.Decoder, tokens: np.ndarray, steps: int, worst: int) -> Iterator[Setting]:
    """Each is worked out when it is asked for, from these tokens."""
    batches = [(model, row) for row in windows(tokens, 4, SCORED_LENGTH)]

    def calibrated(device: photonic.Device, layers: Layers, fields: list[str] | None = None) -> Ranges:
        return photonic.offload(loss, device, layers=layers).calibrate(batches, fields=fields)

    yield "ADC on products", ON_PRODUCTS, LINEAR_LAYERS, {}
    yield "  tiles of 64", ON_PRODUCTS.replace(tile_size=64), LINEAR_LAYERS, {}
    if worst:
        on_chip = photonic.offload(model, ON_PRODUCTS, layers=LINEAR_LAYERS)
        ranking = on_chip.rank([row[:, :-1] for row in windows(tokens, 1, TUNING_LENGTH)])
        names = list(itertools.islice(ranking.costs, worst))
        print("The costliest layers:", *names)
        yield f"  no tiles, those {worst} digital", ON_PRODUCTS, {**LINEAR_LAYERS, **dict.fromkeys(names)}, {}

    yield "ADC on sums, tiles of 64", ON_SUMS, LINEAR_LAYERS, {}
    yield "  calibrated", ON_SUMS, LINEAR_LAYERS, calibrated(ON_SUMS, LINEAR_LAYERS)
    large_tiles = ON_SUMS.replace(tile_size=512)
    yield "  calibrated, tiles of 512", large_tiles, LINEAR_LAYERS, calibrated(large_tiles, LINEAR_LAYERS)
    yield "  calibrated, head and attention too", ON_SUMS, {}, calibrated(ON_SUMS, {})

    fixed = calibrated(ON_SUMS, LINEAR_LAYERS, ["input_range", "output_range"])
    yield "  fixed input ranges, calibrated", ON_SUMS, LINEAR_LAYERS, fixed
    if steps:
        ranges = learned(model, fixed, windows(tokens, steps, TUNING_LENGTH))
        yield "  fixed input ranges, learned", ON_SUMS, LINEAR_LAYERS, ranges


def main(model: str = "HuggingFaceTB/SmolLM2-135M", count: int = 8, steps: int = 40, worst: int = 12) -> None:
    """Print a line for each setting of the chip.

    Args:
        model: A name on the hub, or a folder.
        count: Windows of 512 tokens to score.
        steps: Of learning the ranges, or 0 to leave that out.
        worst: How many of the costliest layers stay digital in one setting, or 0 to leave that out.
    """
    decoder = zoo.load(model, dtype="float32")
    tokens = np.array(zoo.Tokenizer(model).encode(python_reference().decode()))
    tuning, held_out = np.split(tokens, [len(tokens) // 4])
    scored = windows(held_out, count, SCORED_LENGTH)

    digital = perplexity([loss(decoder, row) for row in scored])
    print(f"{'float32':<38} perplexity {digital:8.2f}", flush=True)
    for label, device, layers, ranges in settings(decoder, tuning, steps, worst):
        on_chip = jax.jit(photonic.offload(loss, device, layers=layers, ranges=ranges))
        value = perplexity([on_chip(decoder, row) for row in scored])
        print(f"{label:<38} perplexity {value:8.2f} ({value / digital - 1:+.1%})", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
