import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy.special import softmax

from sneppx_jax import npe, optim
from tests.npe.programs import assemble, growth

X = np.random.default_rng(0).normal(size=(2, 40, 4)).astype(np.float32)
NORMED = X / np.sqrt(np.mean(X**2, -1, keepdims=True) + 1e-6)


def layer(program=None, **options):
    return npe.NPE(npe.NPEConfig(width=4, **options), program, rngs=nnx.Rngs(0))


def test_the_default_layer_is_a_residual_mlp_that_trains():
    model, optimizer = layer(hidden_width=32), optim.adam(0.03)
    w = jax.device_get(model.layers[0].program.weights)
    assert_allclose(jax.jit(npe.NPE.__call__)(model, X), X + np.maximum(NORMED @ w["w1"], 0) @ w["w2"], atol=1e-5)
    assert jax.eval_shape(model, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16

    @jax.jit
    def step(model, state):
        loss, grads = jax.value_and_grad(lambda model: jnp.mean((model(X) - X - abs(NORMED)) ** 2))(model)
        return *optim.step(optimizer, model, grads, state), loss

    state = optimizer.init(model)
    for _ in range(100):
        model, state, loss = step(model, state)
    assert loss < 0.01


def test_each_token_takes_its_own_branch():
    lines = ("BRANCH", None, 0, 3), ("LOAD", 1, (), "w"), ("MUL", 0, (0, 1))
    model, scaled = layer(assemble(*lines, weights={"w": np.float32(3)})), X[..., :1] <= 0

    def total(model):
        return (y := model(X)).sum(), y

    grads, y = jax.jit(jax.grad(total, has_aux=True))(model)
    assert_allclose(y, X + np.where(scaled, 3, 1) * NORMED, atol=1e-5)
    assert_allclose(grads.layers[0].program.weights["w"], (scaled * NORMED).sum(), rtol=1e-5)


def test_a_program_can_see_its_sequence():
    y = jax.jit(npe.NPE.__call__)(layer(npe.compile_attention(4), scope="sequence"), X)
    assert_allclose(y, X + softmax(NORMED @ NORMED.mT / 2, -1) @ NORMED, atol=1e-5)


def test_bad_layers():
    with pytest.raises(ValueError, match=r"instruction 0 .*\[time, dim\]"):
        layer(npe.compile_attention(4))
    with pytest.raises(ValueError, match=r"must map shape \(4,\) to itself"):
        jax.eval_shape(layer(assemble(("SPLIT", 0, 0))), X)
    with pytest.raises(ValueError, match="width=4"):
        layer()(X[..., :3])
    with pytest.raises(ValueError, match="did not halt"):
        layer(growth())(-abs(X[0, :2]))
