"""The effects that our NPU shares with aihwkit-lightning, at equal settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax.photonic import Device, matmul

pytestmark = pytest.mark.peers

DEVICE = Device(tile_size=64, dac_bits=6, output_bits=7, input_range=2.3, output_range=3.1)


@pytest.fixture(scope="module")
def peer():
    from experiments.benchmarks import hardware_aware

    return hardware_aware


def operands(rows=200, inner=192, columns=100):
    """bfloat16 values, since we round operands to it and the peer does not. The columns' ranges differ widely."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, inner))
    weights = rng.normal(size=(inner, columns)) * np.geomspace(0.01, 1, columns)
    return [np.float32(array.astype(jnp.bfloat16)) for array in (x, weights)]


def ours(x, weights, device, backend=None):
    return np.asarray(matmul(x, weights.T, device=device, key=jax.random.key(0), backend=backend))


def theirs(peer, x, weights, device):
    peer.torch.manual_seed(0)
    y = peer.their_layer(weights, device)(peer.to_torch(x))
    return y.detach().bfloat16().float().numpy()


@pytest.mark.parametrize("backend", ["xla", "cpu"])
@pytest.mark.parametrize(
    "changes", [{}, {"input_range": None}, {"tile_size": None}, {"dac_bits": 10, "output_bits": 4}], ids=str
)
def test_tiles_clipping_and_converters(peer, changes, backend):
    """With each row's own range, some inputs lie halfway between two codes. They may go to either."""
    x, weights = operands()
    device = DEVICE.replace(**changes)
    weights = np.asarray(peer.without_ties(weights, device))
    expected = theirs(peer, x, weights, device)
    actual = ours(x, weights, device, backend)
    agreeing = np.isclose(actual, expected, rtol=2**-7, atol=1e-6)
    assert agreeing.mean() > (0.95 if device.input_range is None else 0.999)
    assert np.isclose(x @ weights, expected, rtol=2**-7, atol=1e-6).mean() < 0.2


@pytest.mark.parametrize("effect", ["noise_std", "weight_noise_std"])
def test_noise_has_the_same_size_in_every_column(peer, effect):
    x, weights = operands(rows=1000, inner=512)
    quiet = DEVICE.replace(output_bits=12, output_range=20.0)
    noisy = quiet.replace(**{effect: 0.05})
    our_errors = ours(x, weights, noisy) - ours(x, weights, quiet)
    their_errors = theirs(peer, x, weights, noisy) - theirs(peer, x, weights, quiet)
    ratios = our_errors.std(0) / their_errors.std(0)
    assert ratios.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(ratios, 1, atol=0.25)


def test_a_network_has_the_same_loss_and_gradients(peer):
    work = peer.Work(64, (128, 128, 10), tile_size=64)
    loss_error, gradient_error = peer.differences(*peer.data(work), work.device())
    assert loss_error < 1e-4
    assert gradient_error < 0.005
