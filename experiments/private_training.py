"""Train a SNEPPX model with jax-privacy's DP-SGD, so that its weights protect each window of a text.

    pip install jax-privacy
    python -m experiments.private_training --text FILE

Nothing here is specific to the model: `train` takes any pytree of parameters and any loss.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import dp_accounting
import jax
import jax_privacy
import numpy as np
import optax
import tyro
from flax import nnx
from jax import Array
from jaxtyping import PyTree

import sneppx_jax as sx

MICROBATCH = 16
"""Examples whose gradients are held at once."""


@dataclass(frozen=True)
class Settings:
    """The number of examples counts as public, since the rate of sampling comes from it."""

    epsilon: float = 8.0
    delta: float = 1e-6  # Far below one over the number of examples.
    steps: int = 200
    batch_size: int = 128  # On average: each example joins each batch by chance.
    clip_norm: float = 1.0
    learning_rate: float = 1e-2


def noise_multiplier(settings: Settings, examples: int) -> float:
    """The noise, in clip norms, for which all the steps together spend the budget."""

    def all_steps(multiplier: float) -> dp_accounting.DpEvent:
        noisy_sum = dp_accounting.GaussianDpEvent(multiplier)
        step = dp_accounting.PoissonSampledDpEvent(settings.batch_size / examples, noisy_sum)
        return dp_accounting.SelfComposedDpEvent(step, settings.steps)

    accountant = dp_accounting.rdp.RdpAccountant
    return dp_accounting.calibrate_dp_mechanism(accountant, all_steps, settings.epsilon, settings.delta)


def train(
    loss_fn: Callable[[PyTree, Array], Array],
    params: PyTree,
    examples: np.ndarray,
    settings: Settings,
    optimizer: optax.GradientTransformation | None = None,
    seed: int | None = None,
) -> PyTree:
    """`params` after DP-SGD, by default with Adam. Whoever knows `seed` can undo the privacy: it is for tests."""
    rng = np.random.default_rng(secrets.randbits(128) if seed is None else seed)
    # `jax.random.key` would keep only 32 bits of a seed, few enough to try them all.
    noise_key = jax.random.wrap_key_data(jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32)))

    clipped_gradient = jax_privacy.clipped_grad(
        loss_fn, l2_clip_norm=settings.clip_norm, normalize_by=settings.batch_size, microbatch_size=MICROBATCH
    )
    noise_std = noise_multiplier(settings, len(examples)) * settings.clip_norm / settings.batch_size
    add_noise = jax_privacy.noise_addition.gaussian_privatizer(stddev=noise_std, prng_key=noise_key)
    private_optimizer = optax.chain(add_noise, optimizer or optax.adam(settings.learning_rate))

    @jax.jit
    def step(params: PyTree, state: optax.OptState, batch: Array, is_padding: Array) -> tuple[PyTree, optax.OptState]:
        gradient = clipped_gradient(params, batch, is_padding_example=is_padding)
        updates, state = private_optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state = private_optimizer.init(params)
    sampling = jax_privacy.batch_selection.CyclicPoissonSampling(settings.batch_size / len(examples), settings.steps)
    padded_size = MICROBATCH * (2 * settings.batch_size // MICROBATCH + 1)
    for rows in sampling.batch_iterator(len(examples), rng):
        # Nearly every batch pads to one size, so the step compiles once. Microbatches of padding are skipped.
        size = padded_size * (len(rows) // padded_size + 1)
        rows = jax_privacy.batch_selection.split_and_pad_global_batch(rows, size, MICROBATCH)[0]
        params, state = step(params, state, examples[rows], rows < 0)
    return params


def next_byte_loss(model: sx.model.Sneppx, windows: Array) -> Array:
    logits, balance_loss, _ = model.forward(windows[:, :-1])
    return sx.ops.cross_entropy(logits, windows[:, 1:]) + balance_loss


def main(text: Path, window: int = 65, settings: Settings = Settings()) -> None:
    """Cut the text into windows that do not overlap, hold out the last tenth, and train on the rest."""
    data = np.frombuffer(text.read_bytes(), np.uint8).astype(np.int32)
    windows = data[: len(data) - len(data) % window].reshape(-1, window)
    private, held_out = np.split(windows, [len(windows) * 9 // 10])
    if len(private) < settings.batch_size:
        raise SystemExit(
            f"{text} gives {len(private)} windows to train on, fewer than a batch of {settings.batch_size}"
        )

    # Every weight gets noise, so the large n-gram tables are left out.
    config = sx.model.SneppxConfig(width=32, num_layers=1, ngrams=sx.model.NgramOptions(orders=()))
    model = sx.model.Sneppx(config, rngs=nnx.Rngs(0))
    model = train(next_byte_loss, model, private, settings)
    loss = jax.jit(next_byte_loss)(model, held_out[:256])
    print(f"Held-out loss {loss:.3f} at epsilon {settings.epsilon:g} and delta {settings.delta:g}")


if __name__ == "__main__":
    tyro.cli(main)
