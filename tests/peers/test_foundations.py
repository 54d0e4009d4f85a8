"""The foundations against PyTorch, in float64 so that a wrong formula cannot hide in rounding."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sneppx_jax import autodiff, optim, tensor

pytestmark = pytest.mark.peers

CLASSES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "adagrad": "Adagrad"}
STEPS = 12


@pytest.fixture
def torch():
    import torch

    with jax.enable_x64(True):
        yield torch


def assert_same_steps(torch, ours, make_theirs, make_scheduler=None):
    rng = np.random.default_rng(0)
    params = rng.normal(size=4)
    weight = torch.tensor(params, requires_grad=True)
    theirs = make_theirs([weight])
    scheduler = make_scheduler and make_scheduler(theirs)
    state, step = ours.init(params), jax.jit(optim.step, static_argnums=0)
    for grads in rng.normal(size=(STEPS, 4)) * [1, 1e-4, 1e-9, 0]:
        params, state = step(ours, params, grads, state)
        weight.grad = torch.tensor(grads)
        theirs.step()
        if scheduler:
            scheduler.step()
        assert_allclose(params, weight.detach(), rtol=1e-10)


@pytest.mark.parametrize("name", CLASSES)
def test_default_optimizers(torch, name):
    assert_same_steps(torch, getattr(optim, name)(), getattr(torch.optim, CLASSES[name]))


@pytest.mark.parametrize("schedule", ["step_lr", "cosine"])
@pytest.mark.parametrize("name", CLASSES)
def test_optimizers_with_momentum_decay_and_a_schedule(torch, name, schedule):
    options = {"weight_decay": 0.1} | ({"momentum": 0.8} if name in ("sgd", "rmsprop") else {})
    schedulers = torch.optim.lr_scheduler
    lr, make_scheduler = {
        "step_lr": (optim.step_lr(0.1, 0.5, 3), lambda o: schedulers.StepLR(o, 3, 0.5)),
        "cosine": (optim.cosine(0.01, 0.1, STEPS), lambda o: schedulers.CosineAnnealingLR(o, STEPS, 0.01)),
    }[schedule]
    theirs = getattr(torch.optim, CLASSES[name])
    ours = getattr(optim, name)(lr, **options)
    assert_same_steps(torch, ours, lambda weights: theirs(weights, lr=0.1, **options), make_scheduler)


def test_a_network_and_its_clipped_gradients(torch):
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape) for shape in [(2, 5, 6, 3), (4, 3, 2, 3), (4,), (4,)]]
    labels = rng.integers(-1, 4, (2, 3, 4))

    def network(params):
        image, kernel, gamma, beta = params
        hidden = tensor.gelu(tensor.layer_norm(tensor.conv2d(image, kernel, stride=2, pad=1), gamma, beta))
        error = tensor.mse_loss(tensor.softmax(hidden, 1), tensor.tanh(hidden))
        return error + tensor.cross_entropy(hidden, labels, labels >= 0)

    loss, grads = jax.jit(autodiff.value_and_grad(network))(params)

    f = torch.nn.functional
    image, kernel, gamma, beta = weights = [torch.tensor(p, requires_grad=True) for p in params]
    hidden = f.conv2d(image.movedim(-1, 1), kernel.movedim(-1, 1), stride=2, padding=1).movedim(1, -1)
    hidden = f.gelu(f.layer_norm(hidden, (4,), gamma, beta), approximate="tanh")
    expected = f.mse_loss(hidden.softmax(1), hidden.tanh())
    expected = expected + f.cross_entropy(hidden.movedim(-1, 1), torch.tensor(labels), ignore_index=-1)
    expected.backward()

    assert_allclose(loss, expected.item(), rtol=1e-10)
    assert_allclose(autodiff.global_norm(grads), torch.nn.utils.clip_grad_norm_(weights, 0.1), rtol=1e-10)
    for got, weight in zip(autodiff.clip_grad_norm(grads, 0.1), weights, strict=True):
        assert_allclose(got, weight.grad, rtol=1e-5)  # PyTorch adds 1e-6 to the norm.
