"""The norms over the whole range of float32, against their formulas in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sneppx_jax import ops
from tests.kernels.test_conformance import pattern

pytestmark = pytest.mark.parametrize("backend", ["xla", "cpu"])

WIDTH = 771
NOISE = np.random.default_rng(0).normal(size=WIDTH)
ONES, ZEROS = np.ones(WIDTH, np.float32), np.zeros(WIDTH, np.float32)


def layer_norm(x, epsilon, backend):
    return ops.layer_norm(x, eps=epsilon, backend=backend)


def rms_norm(x, epsilon, backend):
    return ops.rms_norm(x, ONES, epsilon, backend=backend)


def batch_norm(x, epsilon, backend):
    """Each row is a channel."""
    images = x.T.reshape(3, 1, WIDTH // 3, len(x))
    output = ops.batchnorm2d(images, ONES[: len(x)], ZEROS[: len(x)], epsilon, backend=backend).output
    return output.reshape(WIDTH, len(x)).T


def exact(x, dy, epsilon, centered):
    """The result and the gradient."""
    x, dy = np.float64(x), np.float64(dy)
    if centered:
        x, dy = x - x.mean(1, keepdims=True), dy - dy.mean(1, keepdims=True)
    deviation = np.sqrt((x**2).mean(1, keepdims=True) + epsilon)
    unit = x / deviation
    return unit, (dy - unit * (dy * unit).mean(1, keepdims=True)) / deviation


def check_rows(norm, rows, epsilon, backend):
    x = np.float32(rows)
    y, pullback = jax.vjp(jax.jit(functools.partial(norm, epsilon=epsilon, backend=backend)), x)
    expected = exact(x, pattern(x), epsilon, centered=norm is not rms_norm)
    for ours, right in zip((y, *pullback(pattern(x))), expected, strict=True):
        for number, (row, right_row) in enumerate(zip(np.float64(ours), right, strict=True)):
            tolerance = 2e-5 * abs(right_row).max() + 2e-38  # Processors flush smaller numbers to zero.
            assert_allclose(row, right_row, rtol=0, atol=tolerance, equal_nan=False, err_msg=f"row {number}")


@pytest.mark.parametrize("norm", [layer_norm, batch_norm])
def test_equal_values_give_exactly_zero(norm, backend):
    tiny = np.geomspace(1e-35, 1e-18, 20)  # Which of their means round depends on the width of a vector.
    x = np.float32([1234.567, -0.001, 1e10 / 3, 3e38, 1e-30, 0, *tiny])[:, None] * ONES
    assert_array_equal(norm(x, 1e-5, backend), 0)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm, batch_norm])
def test_large_means_and_huge_values(norm, backend):
    outlier = np.where(np.arange(WIDTH) == 0, 1e4, NOISE)
    means = [7 + NOISE, 1e3 + NOISE, 1e6 + NOISE / 10, -1e30 + 1e24 * NOISE, 1234.567 * ONES]
    huge = [1e18 * NOISE, 1e20 * NOISE, 1e30 * NOISE, 3e38 * np.sign(NOISE), 5e37 * abs(NOISE)]
    check_rows(norm, [outlier, 1e-30 * NOISE, *means, *huge], 1e-5, backend)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm, batch_norm])
def test_tiny_values_beside_a_tinier_epsilon(norm, backend):
    if norm is batch_norm:  # It needs an epsilon, which float32 must hold.
        check_rows(norm, [1e-18 * NOISE, 1e-15 + 1e-19 * NOISE], 1e-37, backend)
    else:
        check_rows(norm, [1e-20 * NOISE, 1e-30 * NOISE, 1e-25 + 1e-29 * NOISE], 0.0, backend)


@pytest.mark.parametrize(("mean", "deviation"), [(1e6, 0.1), (0, 1e25)])
def test_the_saved_statistics_give_the_gradient(mean, deviation, backend):
    x = np.float32(mean + deviation * NOISE).reshape(3, 1, -1, 1)
    _, *saved = ops.batchnorm2d(x, ONES[:1], ZEROS[:1], backend=backend)
    assert_allclose(saved[0], x.mean(dtype=float), rtol=1e-7, atol=1e-6 * deviation)
    assert_allclose(saved[1], (x.var(dtype=float) + 1e-5) ** -0.5, rtol=1e-5)
    dx = ops.batchnorm2d_backward(pattern(x), x, jnp.ones(1), *saved).dx
    _, expected = exact(x.reshape(1, -1), pattern(x).reshape(1, -1), 1e-5, centered=True)
    assert_allclose(dx.reshape(1, -1), expected, atol=2e-5 * abs(expected).max())
