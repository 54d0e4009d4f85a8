"""The CPU's tiled product, whose gradients are written by hand, against its definition and JAX's derivatives of it."""

import jax
import numpy as np
import pytest

from sneppx_jax.photonic import Device, PerTile, emulation
from sneppx_jax.photonic.chip import prepare
from tests.kernels.test_bounds import fenced

KEY = jax.random.key(1)


def operands(rows, inner, columns, transposed):
    rng = np.random.default_rng(0)
    shapes = (rows, inner), (columns, inner) if transposed else (inner, columns), (rows, columns)
    return [np.float32(rng.normal(size=shape)) for shape in shapes]


def with_gradients(backend, transposed, **fixed):
    """The result, and its gradients in both operands and in the device's `varying` fields."""

    def product(x, w, varying):
        return emulation.linear(x, w, prepare(Device(**fixed, **varying), KEY), backend, transposed)

    def run(x, w, dy, varying):
        y, pullback = jax.vjp(product, x, w, varying)
        return y, pullback(dy)

    return jax.jit(run)


def assert_close(actual, expected):
    """In norm, since a sum at the border of two codes may go to either."""
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        assert np.linalg.norm(np.float64(x) - y) <= 1e-3 * np.linalg.norm(np.float64(y))


EVERY_FIELD = {
    "input_range": PerTile(np.float32([2.1, 1.3, 2.9])),
    "weight_range": 2.3,
    "output_range": PerTile(np.float32([3.1, 1.7, 2.2])),
    "noise_std": 0.01,
    "gain_std": 0.1,
}


@pytest.mark.parametrize(
    ("shape", "transposed", "fixed", "varying"),
    [
        pytest.param((271, 133, 290), False, {"tile_size": 51, "dac_bits": 8}, EVERY_FIELD, id="many-blocks"),
        pytest.param((9, 1201, 19), True, {"tile_size": 700, "dac_bits": 8, "output_range": 12.0}, {}, id="deep"),
        pytest.param((21, 133, 19), False, {"dac_bits": 15, "output_range": 5.0}, {}, id="too-large-for-int32"),
        pytest.param((21, 70, 19), True, {"tile_size": 33}, {"weight_noise_std": 0.02}, id="fractional-codes"),
        pytest.param((3, 0, 4), False, {"tile_size": 2, "dac_bits": 8}, {}, id="no-inner"),
    ],
)
def test_values_and_gradients(shape, transposed, fixed, varying):
    x, w, dy = operands(*shape, transposed)
    x[1] = dy[2] = 0  # A row without a range, and one without a gradient.
    cpu, xla = (with_gradients(backend, transposed, output_bits=8, **fixed) for backend in ("cpu", "xla"))
    guarded = [fenced(array) if array.size else array for array in (x, w, dy)]
    assert_close(cpu(*guarded, varying), xla(x, w, dy, varying))


def test_small_rows_keep_their_gradients_and_nan_stays_in_its_row():
    x, w, dy = operands(21, 70, 19, True)
    dy *= np.float32(10.0 ** -np.arange(21))[:, None]
    x[0, 40] = np.inf
    dy[1, 3] = np.nan
    device = {"tile_size": 33, "dac_bits": 8, "output_bits": 8, "output_range": 4.0}
    y, (dx, _, _) = jax.device_get(with_gradients("cpu", True, **device)(x, w, dy, {}))
    expected_y, (expected_dx, _, _) = jax.device_get(with_gradients("xla", True, **device)(x, w, dy, {}))
    assert np.isnan(y[0]).all()
    assert np.isnan(dx[1]).all()
    assert_close([y[1:], *dx[2:]], [expected_y[1:], *expected_dx[2:]])
