"""A hardware-aware training step against aihwkit-lightning, at equal settings and with converters on sums only."""

import argparse
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from aihwkit_lightning.nn import AnalogLinear
from aihwkit_lightning.simulator import configs
from jax import Array

from experiments.benchmarks.harness import Contender, normal, race, report, to_torch
from sneppx_jax import devices, photonic

BITS = 8
LEARNING_RATE = 0.01

# Round ranges would put many values halfway between two codes, which each library may round either way.
INPUT_RANGE = 3.1
OUTPUT_RANGE = 12.1

Layers = list[tuple[Array, Array]]
"""Each layer's weights, [in, out] as in Flax, and its bias."""


class Work(NamedTuple):
    batch: int
    widths: tuple[int, ...]
    tile_size: int
    noise_std: float = 0.002
    weight_noise_std: float = 0.0
    input_range: float | None = INPUT_RANGE

    def device(self) -> photonic.Device:
        return photonic.Device(
            tile_size=self.tile_size,
            dac_bits=BITS,
            output_bits=BITS,
            input_range=self.input_range,
            output_range=OUTPUT_RANGE,
            noise_std=self.noise_std,
            weight_noise_std=self.weight_noise_std,
        )


WORKS = (
    Work(256, (1024, 1024, 1024, 10), 512),
    Work(256, (1024, 1024, 1024, 10), 512, noise_std=0.0),
    Work(256, (1024, 1024, 1024, 10), 512, input_range=None),
    Work(256, (1024, 1024, 1024, 10), 512, weight_noise_std=0.02),
    Work(1024, (768, 3072, 768), 256),
    Work(128, (784, 256, 256, 10), 392),
    Work(64, (64, 128, 10), 512),
)


def _steps(bits: object) -> int:
    """From a converter's smallest code to its largest."""
    assert isinstance(bits, int)
    return 2**bits - 2


def their_layer(weights: Array, device: photonic.Device) -> AnalogLinear:
    """The same effects in the peer, which counts a converter's steps and gives the noise of a whole sum.

    It cuts tiles of equal size, so the device's must divide the inner axis. Its `fast_mode` keeps input ranges fixed.
    """
    inner, columns = weights.shape
    config = configs.TorchInferenceRPUConfig()
    config.mapping.max_input_size = device.tile_size or inner
    config.forward.inp_res = config.modifier.res = _steps(device.dac_bits)
    config.forward.out_res = _steps(device.output_bits)
    config.forward.out_bound = device.output_range
    config.forward.out_noise = device.noise_std * inner**0.5
    config.forward.out_noise_per_channel = True
    config.modifier.quantization_type = configs.WeightQuantizationType.DISCRETIZE_PER_CHANNEL
    config.clip.type = configs.WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL  # Each column has its own output range.
    if device.weight_noise_std:
        config.modifier.noise_type = configs.WeightNoiseInjectionType.ADD_NORMAL_PER_CHANNEL
        config.modifier.std_dev = device.weight_noise_std

    ranges = config.pre_post.input_range
    ranges.enable = True
    ranges.learn_input_range = False
    ranges.init_from_data = 0
    ranges.dynamic = device.input_range is None
    if not ranges.dynamic:
        ranges.fast_mode = True
        ranges.init_value = device.input_range

    layer = AnalogLinear(inner, columns, rpu_config=config)
    layer.set_weights_and_biases(to_torch(weights.T).contiguous(), torch.zeros(columns))
    return layer


def their_model(layers: Layers, device: photonic.Device) -> torch.nn.Module:
    parts = [part for weights, _ in layers for part in (their_layer(weights, device), torch.nn.ReLU())]
    return torch.nn.Sequential(*parts[:-1])


def first_layers(widths: Sequence[int]) -> Layers:
    """Weights that bfloat16 holds exactly, since we round operands to it and the peer does not."""
    layers = []
    for seed, (inner, columns) in enumerate(itertools.pairwise(widths), 1):
        weights = normal(inner, columns, seed=seed) * (2 / inner) ** 0.5
        layers.append((weights.astype(jnp.bfloat16).astype(jnp.float32), jnp.zeros(columns)))
    return layers


def network(layers: Layers, x: Array) -> Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias[None])
    weights, bias = layers[-1]
    return x @ weights + bias[None]


def our_loss(layers: Layers, x: Array, labels: Array, device: photonic.Device, key: Array | None) -> Array:
    logits = photonic.offload(network, device)(layers, x, key=key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _shares_of_range(weights: Array, device: photonic.Device) -> np.ndarray:
    """Each weight's magnitude over the largest of its column in its tile."""
    inner, columns = weights.shape
    tiles = np.abs(weights).reshape(-1, min(device.tile_size or inner, inner), columns)
    return (tiles / tiles.max(1, keepdims=True)).reshape(inner, columns)


def without_ties(weights: Array, device: photonic.Device) -> Array:
    """With zeros for the weights that lie halfway between two codes."""
    codes = _shares_of_range(weights, device) * _steps(device.dac_bits) / 2
    return jnp.where(np.abs(codes % 1 - 0.5) < 1e-3, 0, weights)


def differences(layers: Layers, x: Array, labels: Array, device: photonic.Device) -> tuple[float, float]:
    """The relative errors of the loss and of the worst gradient, without noise and with fixed input ranges.

    For this check alone, the peer's results are rounded to bfloat16 as ours are.
    """
    device = device.replace(noise_std=0.0, weight_noise_std=0.0, input_range=INPUT_RANGE)
    layers = [(without_ties(weights, device), bias) for weights, bias in layers]
    loss, gradients = jax.jit(jax.value_and_grad(lambda layers: our_loss(layers, x, labels, device, None)))(layers)

    model = their_model(layers, device)
    for layer in model[::2]:
        layer.register_forward_hook(lambda _, __, y: y + (y.bfloat16().float() - y).detach())
    their_loss = torch.nn.functional.cross_entropy(model(to_torch(x)), to_torch(labels).long())
    their_loss.backward()

    errors = []
    for (weights, _), (gradient, _), layer in zip(layers, gradients, model[::2], strict=True):
        # Only here does a range have a gradient, which goes to the largest weight of a column in a tile.
        shared = _shares_of_range(weights, device) < 1
        theirs = layer.weight.grad.numpy().T[shared]
        errors.append(np.linalg.norm(np.asarray(gradient)[shared] - theirs) / np.linalg.norm(theirs))
    return abs(float(loss) / their_loss.item() - 1), float(max(errors))


def our_step(layers: Layers, x: Array, labels: Array, device: photonic.Device) -> Contender:
    def step(layers: Layers, key: Array, x: Array, labels: Array) -> tuple[Layers, Array]:
        key, noise_key = jax.random.split(key)
        gradients = jax.grad(our_loss)(layers, x, labels, device, noise_key)
        return jax.tree.map(lambda value, gradient: value - LEARNING_RATE * gradient, layers, gradients), key

    compiled = jax.jit(step, donate_argnums=0)
    state = jax.tree.map(jnp.copy, layers), jax.random.key(0)

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(*state, x, labels))

    return run


def their_step(layers: Layers, x: Array, labels: Array, device: photonic.Device, compiled: bool) -> Contender:
    """With a plain optimizer: the peer's own would also clip the weights."""
    model = their_model(layers, device)
    for layer in model[::2]:  # Comparing these counts as tensors would add a break to the compiled graph.
        del layer.input_range_update_idx
        layer.input_range_update_idx = [0] * len(layer.in_sizes)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model
    inputs = to_torch(x)
    targets = to_torch(labels).long()

    def run() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(forward(inputs), targets).backward()
        optimizer.step()

    return run


def data(work: Work) -> tuple[Layers, Array, Array]:
    x = normal(work.batch, work.widths[0]).astype(jnp.bfloat16).astype(jnp.float32)
    return first_layers(work.widths), x, jnp.arange(work.batch) % work.widths[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time the peer under torch.compile")
    arguments = parser.parse_args()
    devices.keep_freed_memory()
    torch.compiler.config.recompile_limit = 64  # The peer compiles once for each tile.
    for work in WORKS:
        operands = *data(work), work.device()
        loss_error, gradient_error = differences(*operands)
        if loss_error > 1e-3 or gradient_error > 0.05:
            raise AssertionError(f"{work}: losses differ by {loss_error:.2g}, gradients by {gradient_error:.2g}")
        steps = {"ours": our_step(*operands), "aihwkit-lightning": their_step(*operands, compiled=False)}
        if arguments.compile:
            torch.compiler.reset()
            steps["compiled"] = their_step(*operands, compiled=True)
        report(str(work), race(steps, unchecked=list(steps), rounds=3), f"gradients within {gradient_error:.1e}")


if __name__ == "__main__":
    main()
