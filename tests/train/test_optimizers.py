"""Optimizers that ask more of a run than a gradient: schedule-free ones, and Muon."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sneppx_jax as sx
from sneppx_jax.train import Recipe, TrainState, fit, load_model, optimizers, step, sweep
from tests.train import models
from tests.train.helpers import batch, quadratic

run = functools.partial(fit, progress=False)


def schedule_free(lr):
    return dataclasses.replace(quadratic(lr), optimizer=optax.chain(optax.contrib.schedule_free_sgd(lr, b1=0.5)))


def mean_of_sgd(lr, steps):
    """Defazio et al.'s x, with gradients taken halfway between it and z."""
    x = z = 0.0
    for count in range(1, steps + 1):
        z -= lr * 2 * ((x + z) / 2 - batch(0, count - 1).mean())
        x += (z - x) / count
    return x


def test_a_schedule_free_run_is_scored_and_loaded_at_its_mean(tmp_path):
    result = run(schedule_free(0.1), steps=4, out=tmp_path)
    x = mean_of_sgd(0.1, 4)
    np.testing.assert_allclose([result.model, load_model(tmp_path, recipe=schedule_free(0.1))], x, 1e-5)
    np.testing.assert_allclose(result.metrics["val_loss"], (x - 3) ** 2 + 0.5, 1e-5)


def test_a_schedule_free_trial_that_was_stored_without_its_mean_opens_and_continues(tmp_path, monkeypatch):
    swept = functools.partial(sweep, schedule_free, {"lr": [0.1]}, out=tmp_path, progress=False)
    with monkeypatch.context() as earlier:
        earlier.setattr(optimizers, "is_schedule_free", lambda state: False)
        earlier.setattr("sneppx_jax.train.fingerprints.libraries", lambda: "an earlier release")
        (trial,) = swept(steps=2).trials
        stored = trial.load_model()
    assert swept(steps=2).trials[0].load_model() == stored
    (trial,) = swept(steps=4).trials
    np.testing.assert_allclose(trial.load_model(), mean_of_sgd(0.1, 4), 1e-5)


def test_only_the_schedule_free_part_of_a_model_moves_to_its_mean():
    def is_bias(params):
        return jax.tree.map(lambda param: param.ndim == 1, params)

    optimizer = optax.masked(optax.contrib.schedule_free_sgd(0.1, b1=0.5), is_bias)
    state = TrainState.create(models.Net(nnx.Rngs(0)), optimizer, jax.random.key(0))
    state.model.first.bias[...] += 1  # Its z stays at 0.
    model = step.evaluation_model(state, None)
    np.testing.assert_array_equal(model.first.bias[...], [2, 2, 2])
    np.testing.assert_array_equal(model.first.kernel[...], state.model.first.kernel[...])
    np.testing.assert_array_equal(model.second.kernel[...], model.first.kernel[...])


def with_muon(lr):
    """Two matrices that are orthogonalised together, a stack of them, and a vector for AdamW."""
    shapes = {"wide": (4, 6), "tall": (6, 4), "stack": (2, 4, 4), "bias": (4,)}

    def init(key):
        keys = jax.random.split(key, len(shapes))
        return {
            name: jax.random.normal(key, shape) / 2 for key, (name, shape) in zip(keys, shapes.items(), strict=True)
        }

    def loss_fn(model, x, key):
        y = jnp.tanh(x @ model["wide"]) @ model["tall"] @ model["stack"][0] @ model["stack"][1]
        return jnp.mean((y + model["bias"][None] - x) ** 2)

    return Recipe(
        init=init,
        loss_fn=loss_fn,
        optimizer=sx.optim.muon(lr, matrices={name: name != "bias" for name in shapes}),
        batch=lambda seed, step: np.random.default_rng([seed, step]).normal(size=(8, 4)).astype(np.float32),
    )


@pytest.fixture(scope="module")
def muon_alone():
    return run(with_muon(0.1), steps=3, seed=1).model


def test_muon_orthogonalises_each_trial_of_a_sweep_by_itself(muon_alone):
    trials = sweep(with_muon, {"lr": [0.01, 0.1]}, seeds=2, steps=3, progress=False).trials
    (trial,) = (trial for trial in trials if (trial.settings["lr"], trial.seed) == (0.1, 1))
    chex.assert_trees_all_close(trial.load_model(), muon_alone, atol=1e-4)


def test_muon_orthogonalises_whole_matrices_when_they_are_sharded(muon_alone):
    model = run(with_muon(0.1), steps=3, seed=1, sharding="full").model
    assert model["wide"].addressable_shards[0].data.shape == (4, 3)
    chex.assert_trees_all_close(model, muon_alone, atol=1e-4)
