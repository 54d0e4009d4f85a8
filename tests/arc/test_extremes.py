"""Magnitudes whose squares leave float32, and models that change when they are called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from sneppx_jax import arc

CLEAN = np.random.default_rng(0).standard_normal((400, 2), np.float32)
KEY = jax.random.key(0)


@pytest.mark.parametrize(("size", "eps"), [(1e-30, 1.0), (5e37, 1.0), (1.0, 1e-25), (1.0, 1e25)])
def test_an_l2_step_follows_the_gradient(size, eps):
    w = np.float32([3, 4]) * np.float32(size)
    attacked = arc.fgsm(lambda x: x @ w, jnp.zeros((1, 2)), eps=eps, norm="l2")
    assert_allclose(attacked, [[0.6 * eps, 0.8 * eps]], rtol=1e-5)


def test_a_step_far_beyond_the_ball_ends_on_it():
    w = np.float32([3, 4])
    attacked = arc.pgd(lambda x: x @ w, jnp.zeros((1, 2)), eps=1e-20, steps=1, step_size=1.0, norm="l2")
    assert_allclose(attacked, [[0.6e-20, 0.8e-20]], rtol=1e-5)


def test_the_guard_measures_and_projects_a_huge_row():
    guard, rows = arc.Guard.calibrate(CLEAN), np.float32([[3e10, 4e10], [3e25, 4e25]])
    near, far = guard.score(rows)
    assert_allclose(far, near * 1e15, rtol=1e-5)
    assert_allclose(*guard.project(rows)[0], rtol=1e-5)
    assert np.isfinite(guard.update(rows[1:], 0.01).whitener).all()


@pytest.mark.parametrize("size", [1e-25, 1e20])
def test_data_whose_covariance_is_out_of_range_is_refused(size):
    with pytest.raises(ValueError, match="rescale"):
        arc.Guard.calibrate(np.float32(size) * CLEAN)


def training_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(2, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.parametrize(
    "attack", [lambda f, x: arc.fgsm(f, x, eps=0.1), arc.cw, lambda f, x: arc.certify(f, x, sigma=1.0, key=KEY)]
)
def test_a_model_in_training_mode_is_refused(attack):
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        attack(training_model(), CLEAN)


def test_adversarial_training_advances_a_model_once():
    model = training_model()
    robust = arc.adversarial_loss(lambda model, x: model(x).sum(1), eps=0.01, steps=2)
    nnx.grad(lambda model: robust(model, CLEAN + 5).mean())(model)
    assert_allclose(model.layers[0].mean[...], 2.5, atol=0.1)
    assert model.layers[1].rngs.count[...] == 1
