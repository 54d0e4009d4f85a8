"""The row kernels on values that the conformance suite's normal ones never reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sneppx_jax import ops
from tests.kernels.test_bounds import EXTREMES, fenced

ROWS = np.random.default_rng(0).normal(size=(9, 37)).astype(np.float32)


def both(function, x, *rest):
    """The value and the gradient on each backend."""

    def run(backend, x, *rest):
        y, pullback = jax.vjp(lambda x: function(x, *rest, backend=backend), x)
        return y, *pullback(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return zip(*(jax.jit(functools.partial(run, backend))(x, *rest) for backend in ("cpu", "xla")), strict=True)


@pytest.mark.parametrize("function", [ops.softmax, ops.log_softmax, ops.layer_norm])
def test_a_value_that_is_not_finite_stays_in_its_row(function):
    x = ROWS.copy()
    x[0, 36], x[1, 3], x[2, :30], x[3], x[4], x[5] = np.nan, np.inf, -np.inf, -np.inf, 0, 300 * x[5]
    for ours, definition in both(function, x):
        assert np.isfinite(ours[4:]).all()
        assert_allclose(ours, definition, rtol=1e-4, atol=1e-4)


def test_a_traced_epsilon_has_a_derivative():
    x = jnp.full((2, 600), 2.0)
    slope = jax.grad(lambda eps: ops.rms_norm(x, jnp.ones(600), eps)[0, 0])(5.0)
    assert slope == pytest.approx(-1 / 27)
    with pytest.raises(ValueError, match="epsilon"):
        ops.rms_norm(x, jnp.ones(600), jnp.float32(5), backend="cpu")


def test_masked_rows_may_hold_anything():
    x, mask = ROWS.copy(), np.arange(9) > 3
    x[:2], x[2, 5], x[5, 1:9] = np.nan, np.inf, -np.inf
    for ours, definition in both(ops.cross_entropy, fenced(x), np.where(mask, 36, EXTREMES), mask):
        assert_allclose(ours, definition, atol=1e-6, equal_nan=False)


def test_a_traced_label_outside_the_classes_spoils_the_loss_and_its_row():
    (loss, _), (gradient, _) = both(ops.cross_entropy, fenced(ROWS), EXTREMES)
    assert np.isnan(loss)
    assert np.isnan(gradient).all(1).tolist() == ((EXTREMES < 0) | (EXTREMES >= 37)).tolist()


@pytest.mark.parametrize("mode", ["Auto", "Explicit"])
def test_any_axis_of_rows_may_be_sharded(mode):
    @jax.grad
    def gradient(x):
        return (ops.softmax(ops.dropout(ops.rms_norm(x, jnp.ones(64)), 0.5, jax.random.key(0))) ** 2).sum()

    x = jax.random.normal(jax.random.key(1), (3, 40, 64))
    mesh = jax.make_mesh((2,), ("time",), (getattr(jax.sharding.AxisType, mode),))
    expected, sharded = gradient(x), jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "time")))
    with jax.set_mesh(mesh):
        program = jax.jit(gradient).lower(sharded).compile()
        assert_allclose(program(sharded), expected, rtol=1e-5, atol=1e-6)
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.bfloat16])
def test_narrow_dtypes_are_widened_and_never_promoted(dtype):
    x, labels = jnp.asarray(np.tile(ROWS, (2, 1)), dtype), jnp.asarray(np.arange(18) % 7, jnp.int4)
    wide = x.astype(jnp.float32)
    with jax.numpy_dtype_promotion("strict"):
        for function in ops.softmax, ops.layer_norm, lambda x: ops.rms_norm(x, x[0]):
            assert_allclose(function(x).astype(jnp.float32), function(wide), rtol=0.07, atol=0.002)
        assert_allclose(ops.cross_entropy(x, labels), ops.cross_entropy(wide, labels.astype(jnp.int32)), rtol=1e-5)


@pytest.mark.parametrize("weight", [None, ROWS[0].tolist(), 1j * ROWS[0], np.ones(37, np.int32)])
def test_a_gain_must_be_real_floats(weight):
    with pytest.raises(TypeError, match="weight must be an array of floating"):
        ops.rms_norm(ROWS, weight)
