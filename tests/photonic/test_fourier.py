import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax import photonic
from sneppx_jax.photonic import Device


def signals(*shape):
    return np.random.default_rng(0).uniform(-1, 1, (*shape, 2)).astype(jnp.bfloat16)


def exact(x, transform=np.fft.fft):
    spectrum = transform(np.float64(x) @ [1, 1j])
    return np.stack([spectrum.real, spectrum.imag], -1)


@pytest.mark.parametrize("size", [1, 97, 4096])
def test_the_ideal_transform_is_rounded_once(size):
    x = signals(3, size)
    y = photonic.dft(x)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(y), exact(x), rtol=2**-8, atol=1e-4)


def test_the_gradient_is_the_inverse_transform_under_jit_and_vmap():
    x, cotangents = signals(2, 2, 3, 12)
    gradient = jax.grad(lambda x, cotangent: (photonic.dft(x) * cotangent).astype(jnp.float32).sum())
    actual = jax.jit(jax.vmap(gradient))(x, cotangents)
    np.testing.assert_allclose(np.float32(actual), 12 * exact(cotangents, np.fft.ifft), rtol=2**-7, atol=1e-4)


def test_converters_act_on_each_signal_and_each_result():
    x = (signals(4, 16) * np.float32([1, 2, 4, 8])[:, None, None]).astype(jnp.bfloat16)
    x_range = np.abs(np.float64(x)).max((1, 2), keepdims=True)
    codes = np.rint(np.float64(x) / x_range * 7) / 7
    expected = np.rint(np.clip(exact(codes) / 3.1, -1, 1) * 15) / 15 * 3.1 * x_range
    actual = photonic.dft(x, device=Device(dac_bits=4, output_bits=5, output_range=3.1))
    np.testing.assert_allclose(np.float32(actual), expected, rtol=2**-8)


def test_noise_is_that_of_a_sum_over_both_parts():
    x = signals(50, 50)
    device = Device(noise_std=0.01, input_range=2.0, gain_std=0.1)
    errors = np.float32(photonic.dft(x, device=device, key=jax.random.key(0))) - float(device.gain) * exact(x)
    assert errors.std() == pytest.approx(0.01 * 2 * np.sqrt(100), rel=0.04)


def test_operands_are_checked_and_may_be_empty():
    assert photonic.dft(signals(2, 0)).shape == (2, 0, 2)
    with pytest.raises(ValueError, match=r"shape \[batch, size, parts=2\]"):
        photonic.dft(signals(1, 8)[..., :1])
    with pytest.raises(TypeError, match="bfloat16"):
        photonic.dft(np.float32(signals(1, 8)))
