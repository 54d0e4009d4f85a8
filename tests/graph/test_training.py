"""A batch size that is set by the run, dropout, and the gradients of a transformer's operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

from sneppx_jax.graph import BATCH, ComputeBackend, Executor, GraphBuilder

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)


def test_gradients_agree_with_differences_of_a_float64_definition():
    data = {"x": RNG.normal(size=(2, 3, 4)), "gamma": RNG.normal(size=4), "beta": RNG.normal(size=4)}
    cotangent = RNG.normal(size=(4, 2, 3))
    g = GraphBuilder()
    normalized = g.layer_norm(g.input((None, 3, 4), "x"), g.input(4, "gamma"), g.input(4, "beta"))
    function = g.compile(g.dropout(g.softmax(g.permute(normalized, (2, 0, 1)), axis=0), 0.25))

    def loss(data):
        y = function({}, data, KEY)
        return jnp.vdot(y, cotangent), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(data)
    kept = np.asarray(y) != 0
    assert 0 < kept.mean() < 1

    def definition(flat, name):
        x, gamma, beta = {**data, name: flat.reshape(data[name].shape)}.values()
        normalized = gamma * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) + beta
        return np.vdot(special.softmax(normalized.transpose(2, 0, 1), 0) * kept / 0.75, cotangent)

    for name, array in data.items():
        expected = optimize.approx_fprime(array.ravel(), definition, 1e-7, name)
        np.testing.assert_allclose(np.ravel(gradients[name]), expected, atol=1e-5)


def test_dropout_needs_a_key_and_draws_for_each_node():
    g = GraphBuilder()
    x = g.input(400, "x")
    first, second = g.dropout(x, 0.25), g.dropout(x, 0.25)
    g.add(first, second)
    executor = Executor(g)
    executor.set_input(x, np.full(400, 3))
    executor.execute(key=KEY)
    a, b, total = (np.asarray(executor.get_output(value)) for value in g.graph().values[1:])
    assert set(a) == {0, 4}
    assert 0.18 < np.mean(a == 0) < 0.32
    assert 0.3 < np.mean(a != b) < 0.45
    np.testing.assert_array_equal(a + b, total)  # What is computed on demand has the run's masks.
    for options in ({}, {"key": KEY, "training": False}):
        executor.execute(**options)
        assert set(executor.get_output(first).tolist()) == {3}
    with pytest.raises(ValueError, match="needs a random key"):
        executor.execute(training=True)


def test_a_key_for_the_npu_is_not_taken_for_training():
    g = GraphBuilder()
    x = g.input((2, 2), "x")
    function = g.compile(g.dropout(g.matmul(x, x, backend=ComputeBackend.NPU), 0.5))
    with pytest.raises(ValueError, match="training=True or False"):
        function({}, {"x": np.eye(2)}, KEY)


def test_each_run_sets_the_batch_size(tmp_path):
    g = GraphBuilder()
    rows = g.label(g.reshape(g.input((None, 4), "x"), (2 * BATCH, 2)), "rows")
    g.label(g.concat(g.add(rows, g.zeros(rows.shape)), g.zeros((1, 2))), "y")
    g.label(g.zeros((None,)), "zeros")
    executor = Executor(g)
    for size in (1, 3):
        x = np.float32(RNG.normal(size=(size, 4)))
        executor.set_input("x", x.tobytes() if size == 3 else x)
        executor.execute(tmp_path / "profile" if size == 3 else "")
        np.testing.assert_array_equal(executor.get_output("y"), [*x.reshape(-1, 2), [0, 0]])
        np.testing.assert_array_equal(executor.get_output("rows"), x.reshape(-1, 2))
    assert g.compile("zeros")({}, {"x": x}).shape == (3,)


def test_none_is_the_batch_size_in_every_shape():
    g = GraphBuilder()
    x, shape = g.input((None, 4), "x"), (None, 2, 2, 4)
    values = g.zeros_like(x, shape), g.declare_like(x, shape, x.dtype, x.lifetime), g.spatial_mean_backward(x, shape)
    assert {value.shape for value in values} == {(BATCH, 2, 2, 4)}


def test_mistakes_with_the_batch_are_named():
    g = GraphBuilder()
    x, y = g.input((None, 2), "x"), g.input((2 * BATCH,), "y")
    function = g.compile([g.label(g.relu(x), "same"), g.label(g.relu(y), "same")])
    for mistake, message in [
        (lambda: function({}, {"x": np.ones((3, 2)), "y": np.ones(4)}), "one batch size, but x has 3, y has 2"),
        (lambda: function({}, {"x": np.ones((1, 2)), "y": np.ones(3)}), "was given data of shape"),
        (lambda: function({}, {"x": np.ones((0, 2)), "y": np.ones(0)}), "empty batch"),
        (lambda: g.add(x, g.input((4, 2))), "must have the shape"),
        (lambda: g.slice(x, 0, 0, 2), "some batch sizes only"),
        (lambda: g.parameter((BATCH, 2)), "cannot depend on the batch size"),
        (lambda: g.input((BATCH + 1,)), "positive multiple"),
        (lambda: g.compile("same"), "all have the label"),
        (lambda: Executor(g).get_output("other"), "no leaf or label is called 'other'"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
