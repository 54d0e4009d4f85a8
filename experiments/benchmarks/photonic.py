"""The photonic product against exact plain JAX, and a hardware-aware training step against aihwkit-lightning."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from aihwkit_lightning.nn import AnalogLinear
from aihwkit_lightning.simulator.configs import TorchInferenceRPUConfig, WeightClipType, WeightQuantizationType
from flax import nnx
from jax import Array, lax

from experiments.benchmarks.harness import Contender, jitted, normal, race, report, to_torch
from sneppx_jax import photonic

KEY = jax.random.key(0)


def plain(x: Array, w: Array, unroll: int) -> Array:
    """The fastest exact form that we found: an unrolled loop, which XLA fuses into one pass over the sums."""

    def add(total: Array, factors: tuple[Array, Array]) -> tuple[Array, None]:
        return total + lax.reduce_precision(jnp.outer(*factors), 8, 7), None

    factors = x.T.astype(jnp.float32), w.T.astype(jnp.float32)
    return lax.scan(add, jnp.zeros((len(x), len(w))), factors, unroll=unroll)[0].astype(jnp.bfloat16)


def products(rows: int, inner: int, columns: int) -> dict[str, float]:
    x, w = normal(rows, inner), normal(columns, inner, seed=1)
    operands = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    exact = {f"scan by {unroll}": jitted(functools.partial(plain, unroll=unroll), *operands) for unroll in (8, 16, 32)}
    ours = jitted(photonic.linear_fprop, *operands)
    for contender in exact.values():
        np.testing.assert_array_equal(contender().view(jnp.uint16), ours().view(jnp.uint16))
    others = {
        "float32 product": jitted(jnp.inner, x, w),
        "assumed device": jitted(
            lambda x, w, key: photonic.linear_fprop(x, w, device=photonic.ASSUMED, key=key), *operands, KEY
        ),
    }
    contenders = {"ours": ours, **exact, **others}
    return race(contenders, unchecked=list(contenders), rounds=3)


def our_step(widths: tuple[int, ...], x: Array, labels: Array) -> Contender:
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths)]
    model = nnx.Sequential(*[part for layer in layers for part in (jax.nn.relu, layer)][1:])
    weights, structure = jax.tree.flatten(model)

    def loss(weights: Any, x: Array, key: Array) -> Array:
        logits = photonic.offload(jax.tree.unflatten(structure, weights), photonic.ASSUMED)(x, key=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(weights: Any, x: Array, key: Array) -> Any:
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss)(weights, x, key))

    return jitted(step, weights, x, KEY)


def their_step(widths: tuple[int, ...], x: Array, labels: Array) -> Contender:
    """Ten-bit inputs, weights and outputs, with output noise. It converts each sum, where we convert each product."""
    config = TorchInferenceRPUConfig()
    config.forward.inp_res = config.forward.out_res = config.modifier.res = 2**10 - 2
    config.forward.out_bound, config.forward.out_noise = 12, 0.002
    config.modifier.quantization_type = WeightQuantizationType.DISCRETIZE_PER_CHANNEL
    config.clip.type = WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 1
    layers = [AnalogLinear(*pair, rpu_config=config) for pair in itertools.pairwise(widths)]
    model = torch.nn.Sequential(*[part for layer in layers for part in (torch.nn.ReLU(), layer)][1:])
    optimizer, inputs, targets = torch.optim.SGD(model.parameters(), 0.01), to_torch(x), to_torch(labels).long()

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    return step


def main() -> None:
    for shape in (256, 1024, 1024), (1, 2048, 2048), (1000, 77, 10), (32, 64, 64):
        report("linear_fprop {} x {} x {}".format(*shape), products(*shape))
    for batch, widths in (256, (1024, 1024, 1024, 10)), (64, (64, 128, 10)):
        data = normal(batch, widths[0]), jnp.arange(batch) % 10
        steps = {"ours": our_step(widths, *data), "aihwkit-lightning": their_step(widths, *data)}
        report(f"Training step, batch {batch}, widths {widths}", race(steps, unchecked=list(steps), rounds=3))


if __name__ == "__main__":
    main()
