"""A device is recovered from products that NumPy simulates."""

import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax.photonic import Device, fit_device

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=(rows, 32)).astype(jnp.bfloat16).astype(np.float32) for rows in (256, 64))


def measure(bits, gain, noise_std, weight_noise_std):
    x_range, w_range = (np.abs(operand).max(1, keepdims=True) for operand in (X, W))
    steps = 2 ** (bits - 1) - 1
    x = np.rint(X / x_range * steps) / steps
    w = np.rint(W / w_range * steps) / steps + weight_noise_std * RNG.normal(size=W.shape)
    noise = noise_std * RNG.normal(size=(256, 64, 32)).sum(-1)
    return (gain * x @ w.T + noise) * x_range * w_range.T


@pytest.mark.parametrize(("gain", "noise_std", "weight_noise_std"), [(0.95, 0.01, 0.03), (1.02, 0.02, 0.0)])
def test_bits_gain_noise_and_weight_errors_are_recovered(gain, noise_std, weight_noise_std):
    candidates = [Device(dac_bits=bits) for bits in (4, 5, 6)]
    device = fit_device(X, W, measure(5, gain, noise_std, weight_noise_std), candidates)
    assert device.dac_bits == 5
    assert device.gain == pytest.approx(gain, abs=0.004)
    assert device.noise_std == pytest.approx(noise_std, rel=0.05)
    assert device.weight_noise_std == pytest.approx(weight_noise_std, abs=0.005)


@pytest.mark.parametrize(
    ("features", "measured", "message"),
    [
        (X, W @ X.T, "measured must have shape"),
        (X, 127 * X @ W.T, "is 127 times"),
        (X, np.nan * X @ W.T, "measured must be finite"),
        (X[:16], X[:16] @ W.T, "16 rows cannot tell noise from weight errors"),
    ],
)
def test_mistakes_are_named(features, measured, message):
    with pytest.raises(ValueError, match=message):
        fit_device(features, W, measured)
