"""The compiled side of a run: its state, several steps in one call, and evaluation."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from sneppx_jax import ops, tensor
from sneppx_jax.model import Sneppx
from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.step import Batch, Metrics, TrainState, join_memory, language_model_loss, split_memory, train_step

MAX_STEPS_A_CALL = 32
"""On a CPU each call faults in its temporary memory afresh, which costs as much as half a small step."""


class RunState(NamedTuple):
    """What a checkpoint holds. The data's position and all randomness but FM's privacy noise follow from the step."""

    train: TrainState
    average: Sneppx  # The averaged weights, with the latest memory.


def _program(config: TrainConfig) -> TrainConfig:
    """The settings that compiled code depends on, so that runs which differ in seed, folder or length share it."""
    return TrainConfig.from_identity(config.identity() | {"seed": 0})


def initial_state(config: TrainConfig) -> RunState:
    return _initial_state(_program(config), config.seed)


@functools.partial(jax.jit, static_argnums=0)
def _initial_state(config: TrainConfig, seed: Array) -> RunState:
    # A raw key can be stored as it is, and its kind does not follow JAX's default.
    weights_key, key = jax.random.split(jax.random.PRNGKey(seed, impl="threefry2x32"))
    model = Sneppx(config.model_config(), rngs=nnx.Rngs(weights_key))
    train = TrainState.create(model, config.build_optimizer(), key)
    return RunState(train, train.model)


def state_shapes(config: TrainConfig) -> RunState:
    return _initial_state.eval_shape(_program(config), config.seed)


def check_backend(config: TrainConfig, batch: Batch) -> None:
    """Raise now, before anything is written, if a forced backend cannot run the model."""
    if config.backend is not None:
        ops.which_backend(lambda model: model(batch.inputs, backend=config.backend), state_shapes(config).average)


def advance(config: TrainConfig, state: RunState, batches: Sequence[Batch]) -> tuple[RunState, Metrics]:
    """Take a step for each batch, consuming `state`. How steps are grouped into calls never changes a bit."""
    padded = [*batches, *[batches[-1]] * (MAX_STEPS_A_CALL - len(batches))]
    state, metrics = _advance(_program(config), state, jax.tree.map(lambda *x: np.stack(x), *padded), len(batches))
    return state, jax.tree.map(lambda x: np.asarray(x)[: len(batches)], metrics)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _advance(config: TrainConfig, state: RunState, batches: Batch, count: Array) -> tuple[RunState, Metrics]:
    def step(i: Array, carry: tuple[RunState, Metrics]) -> tuple[RunState, Metrics]:
        (train, average), history = carry
        # Polynomial-decay averaging (Shamir and Zhang 2013), which needs no horizon.
        rate = 1 / (1 + config.average * train.step.astype(jnp.float32))
        train, metrics = train_step(
            train,
            jax.tree.map(lambda x: x[i], batches),
            optimizer=config.build_optimizer(),
            loss_fn=functools.partial(language_model_loss, backend=config.backend),
            clip_norm=config.clip_norm,
            micro_batches=config.micro_batches,
            compute_dtype=config.compute_dtype,
            privacy_key=None
            if config.privacy_seed is None
            else jax.random.key(config.privacy_seed, impl="threefry2x32"),
        )
        average = jax.tree.map(lambda old, new: (1 - rate) * old + rate * new, average, split_memory(train.model)[0])
        return RunState(train, average), jax.tree.map(lambda xs, x: xs.at[i].set(x), history, metrics)

    empty = jnp.zeros(MAX_STEPS_A_CALL, jnp.float32)
    start = RunState(state.train, split_memory(state.average)[0]), Metrics(empty, empty)
    (train, average), history = jax.lax.fori_loop(0, count, step, start)
    return RunState(train, join_memory(average, train.model.memory)), history


def bits_per_byte(config: TrainConfig, model: Sneppx, batches: Iterable[Batch]) -> float:
    """The cross entropy over all unmasked targets, without the auxiliary loss."""
    program = _program(config)
    nats, counts = np.array([_evaluate(program, model, batch) for batch in batches], np.float64).T
    return float(np.average(nats, weights=counts)) / math.log(2)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(config: TrainConfig, model: Sneppx, batch: Batch) -> tuple[Array, Array]:
    assert batch.mask is not None
    logits = model(batch.inputs, mask=batch.mask, backend=config.backend)
    return tensor.cross_entropy(logits, batch.targets, batch.mask), batch.mask.sum()
