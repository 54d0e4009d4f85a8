"""The product that pairs its terms. Its error is bounded by the norms of a row and a column."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_kernels.grouped_matmul import cpu
from sneppx_kernels.runtime.target import FEATURES, LANES
from tests.kernels.test_bounds import fenced

pytestmark = pytest.mark.skipif(LANES < 8 or "+fma" not in FEATURES.split(","), reason="it needs x86's multiply-add")


@pytest.fixture(autouse=True)
def as_on_zen_5(monkeypatch):
    monkeypatch.setattr(cpu, "ADDS_BESIDE_MULTIPLYING", True)


def uneven(seed, rows, columns):
    """Rows on scales from 1e-12 to 1e12, with a few outliers as a language model's activations have."""
    rng = np.random.default_rng(seed)
    outliers = np.where(rng.random((rows, columns)) < 0.002, 1e4, 1)
    return np.float32(rng.normal(size=(rows, columns)) * outliers * 10 ** rng.uniform(-12, 12, (rows, 1)))


def assert_product(y, x, w):
    """Of `x @ w.T`."""
    x, w = np.float64(x), np.float64(w)
    bound = 3e-6 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    assert (np.abs(y - x @ w.T) <= bound).all()


@pytest.mark.parametrize(("rows", "inner", "columns"), [(128, 128, 128), (131, 1441, 137), (203, 577, 1030)])
def test_each_layout_at_ragged_sizes(rows, inner, columns):
    x, w = uneven(0, rows, inner), uneven(1, columns, inner)
    x[5] = w[7] = 0

    @jax.jit
    def layouts(x, w, x_transposed, w_transposed):
        ends = jnp.int32([rows])
        return (
            cpu.normwise_product(x, w, ends, transposed=True, batch=())[0],
            cpu.normwise_product(x, w_transposed, ends, transposed=False, batch=())[0],
            cpu.normwise_outer(x_transposed, w_transposed[0], jnp.int32([inner]), batch=())[0][0],
        )

    for y in layouts(*map(fenced, (x, w[None], x.T, w.T[None]))):
        assert_product(y, x, w)


def test_a_row_affects_no_other():
    x, w = uneven(0, 136, 1441), uneven(1, 128, 1441)
    spoiled = x.copy()
    spoiled[128:] = np.nan
    spoiled[64] = 1e30
    clean, y = (np.asarray(sx.quant.matmul(own, w)) for own in (x, spoiled))
    assert np.isnan(y[128:]).all()
    np.testing.assert_array_equal(np.delete(y[:128], 64, 0), np.delete(clean[:128], 64, 0))


def test_groups_of_any_size():
    x, w = uneven(0, 520, 130), uneven(1, 4 * 129, 130).reshape(4, 129, 130)
    dy = np.random.default_rng(2).normal(size=(520, 129)).astype(np.float32)
    starts, ends = [0, 1, 1, 400], np.int32([1, 1, 400, 500])
    (y,) = jax.jit(functools.partial(cpu.normwise_product, transposed=True, batch=()))(x, w, ends)
    (dw,) = jax.jit(functools.partial(cpu.normwise_outer, batch=()))(dy, x, ends)
    for group, rows in enumerate(map(slice, starts, ends)):
        assert_product(y[rows], x[rows], w[group])
        assert_product(dw[group], dy[rows].T, x[rows].T)
    assert not y[500:].any()


def test_stored_weights_and_their_gradients_take_it():
    """Small integers show that it ran: the plain product gives them exactly."""
    x, w, dy = np.float32(np.random.default_rng(0).integers(-9, 9, (3, 160, 160)))
    y, pullback = jax.vjp(sx.quant.matmul, x, w)
    for result, (left, right) in zip((y, *pullback(dy)), [(x, w), (dy, w.T), (dy.T, x.T)], strict=True):
        assert_product(result, left, right)
        assert (result != left @ right.T).any()
    np.testing.assert_array_equal(sx.ops.linear(x, w), x @ w)
