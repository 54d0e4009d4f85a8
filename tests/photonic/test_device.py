import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from sneppx_jax import photonic
from sneppx_jax.photonic import Device, Drift, PerTile, Tcos

KEY = jax.random.key(0)
X, W = np.random.default_rng(0).uniform(-1, 1, (2, 64, 48)).astype(jnp.bfloat16)


def run(device, key=None, x=X, w=W, **options):
    return photonic.linear_fprop(x, w, device=device, key=key, **options).astype(jnp.float32)


@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_converters_follow_the_formula(backend):
    x, w = np.float64(X), np.float64(W).clip(-0.5, 0.5)
    span = np.abs(x).max(1, keepdims=True)
    u, v = np.rint(x / span * 15) / 15, np.rint(w / 0.5 * 15) / 15
    expected = np.rint(u[:, None] * v[None] * 7).sum(2) / 7 * span * 0.5
    actual = run(Device(dac_bits=5, adc_bits=4, weight_range=0.5), backend=backend)
    # A value that lies halfway between two codes may go to either.
    assert np.isclose(actual, expected, rtol=2**-8, atol=1e-6).mean() > 0.95
    np.testing.assert_allclose(actual, expected, atol=0.2)


@pytest.mark.parametrize("device", [photonic.ASSUMED, Device(dac_bits=12), Device(adc_bits=6)])
def test_backends_give_the_same_bits(device):
    np.testing.assert_array_equal(run(device, KEY, backend="cpu"), run(device, KEY, backend="xla"))


def test_noise_grows_as_the_root_of_the_inner_size():
    for inner in (16, 256, 4096):
        x = np.resize([2, -2], (100, inner)).astype(jnp.bfloat16)
        errors = np.asarray(run(Device(noise_std=0.01), KEY, x, np.full((200, inner), 3, jnp.bfloat16)))
        errors = errors / (0.01 * 6 * np.sqrt(inner))
        assert errors.std() == pytest.approx(1, abs=0.02)
        assert abs(errors.mean()) < 0.03
        assert (np.abs(errors) > 2).mean() == pytest.approx(0.0455, abs=0.006)
        assert np.abs(np.corrcoef(errors) - np.eye(100)).max() < 0.35


def test_a_key_fixes_the_noise():
    device = Device(noise_std=0.01)
    np.testing.assert_array_equal(run(device, KEY), run(device, KEY))
    assert (run(device, KEY) != run(device, jax.random.key(1))).mean() > 0.8
    with pytest.raises(ValueError, match="needs a key"):
        run(device)


def test_a_traced_device_needs_a_key_only_if_it_is_noisy():
    compiled = jax.jit(run)
    np.testing.assert_array_equal(compiled(Device()), run(Device()))
    with pytest.raises(Exception, match="needs a key"):
        compiled(Device(noise_std=0.01)).block_until_ready()


def test_vmap_sweeps_noise_and_zero_noise_is_exact():
    levels = [0.0, 0.01, 0.1]
    sweep = jax.jit(jax.vmap(chex.assert_max_traces(lambda device: run(device, KEY), 1)))
    results = sweep(Device(noise_std=jnp.array(levels)))
    stacked = jax.tree.map(lambda *x: jnp.array(x), *(Device(noise_std=level) for level in levels))
    np.testing.assert_array_equal(jax.vmap(lambda device: run(device, KEY))(stacked), results)
    np.testing.assert_array_equal(results[0], run(Device()))
    assert (results[2] - results[0]).std() / (results[1] - results[0]).std() == pytest.approx(10, rel=0.05)


def test_each_bit_halves_the_error():
    results = jax.vmap(lambda bits: run(Device(dac_bits=bits, adc_bits=bits)))(jnp.array([5, 6, 7]))
    errors = (results - np.inner(np.float32(X), np.float32(W))[None]).std((1, 2))
    np.testing.assert_allclose(errors[:-1] / errors[1:], 2, rtol=0.1)


def test_no_row_affects_another():
    loud = X.copy()
    loud[0] = np.inf
    np.testing.assert_array_equal(run(photonic.ASSUMED, KEY, loud)[1:], run(photonic.ASSUMED, KEY)[1:])
    assert not run(photonic.ASSUMED, KEY, np.zeros_like(X)).any()


def test_gain_is_fixed_by_the_unit():
    gains = Device(npu_id=jnp.arange(2000), gain_std=0.05).gain
    assert (gains.mean(), gains.std()) == pytest.approx((1, 0.05), abs=0.004)
    np.testing.assert_allclose(run(Device(npu_id=7, gain_std=0.05)), gains[7] * run(Device()), rtol=2**-7)
    assert Device(npu_id=2**32 - 1).gain == 1


@pytest.mark.parametrize("npu_id", [2**32 - 1, np.array([2**32 - 1] * 2)])
def test_a_batch_of_devices_keeps_the_largest_numbers(npu_id):
    grid = Device(npu_id=npu_id, layer=2**31, dac_bits=np.array([4, 8])).replace(gain_std=0.05)
    assert grid.npu_id.tolist() == [2**32 - 1] * 2
    assert grid.layer.tolist() == [2**31] * 2
    np.testing.assert_allclose(grid.gain, Device(npu_id=2**32 - 1, gain_std=0.05).gain, rtol=1e-6)


def test_gradients_pass_the_converters_and_stop_at_clipping():
    device = Device(dac_bits=10, adc_bits=3, noise_std=0.1, input_range=0.5)
    gradient = jax.grad(lambda x: photonic.matmul(x, np.float32(W), device=device, key=KEY).sum())(np.float32(X))
    np.testing.assert_allclose(gradient, (np.abs(X) <= 0.5) * np.float32(W).sum(0), atol=0.03)


def test_tcos_is_fitted_and_used():
    phases = np.linspace(-3, 3, 200)
    truth = 0.8 * np.cos(phases) + 0.1 * np.sin(3 * phases) + 0.05
    tcos = Tcos.fit(phases, truth + np.random.default_rng(0).normal(0, 0.003, 200), harmonics=3)
    np.testing.assert_allclose(np.hstack(tcos), [0.8, 0, 0, 0, 0, 0.1, 0.05], atol=0.002)
    u, v = phases.astype(jnp.bfloat16), np.full(200, 2, jnp.bfloat16)
    result = photonic.calc_scaled_periodic_nl_fprop(u, v, device=Device(tcos=tcos, dac_bits=10, input_range=0.1))
    np.testing.assert_allclose(np.float32(result), 2 * truth, atol=0.03)
    with pytest.raises(ValueError, match="spread over a whole period"):
        Tcos.fit(phases / 30, truth)


@pytest.mark.parametrize("size", [0, 1e-25, 1e25])
def test_gradients_hold_at_any_magnitude(size):
    device = Device(dac_bits=12, adc_bits=12, noise_std=1e-4)
    gradient = jax.grad(lambda x: photonic.matmul(x, np.float32(W), device=device, key=KEY).sum())(size * np.float32(X))
    np.testing.assert_allclose(gradient, np.tile(np.float32(W).sum(0), (len(X), 1)), atol=0.5)


def test_a_response_that_would_be_clipped_or_missed_is_refused():
    phases = np.linspace(0, 2 * np.pi, 200)
    for responses in (2.5 + 2.5 * np.cos(phases), 1.2 * np.cos(phases)):
        with pytest.raises(ValueError, match="rescale"):
            Tcos.fit(phases, responses)
    with pytest.raises(ValueError, match="radians"):
        Tcos.fit(np.degrees(phases), np.cos(phases))
    degrees = np.arange(0, 361, 5)  # Read as radians, these alias to the fifth harmonic.
    with pytest.raises(ValueError, match="radians"):
        Tcos.fit(degrees, np.cos(np.radians(degrees)))
    noisy = np.cos(phases) + np.random.default_rng(0).normal(0, 0.05, 200)
    for responses in (noisy, np.sign(np.cos(phases))):
        assert Device(tcos=Tcos.fit(phases, responses)).tcos(0.0) > 0.95


@pytest.mark.parametrize("device", [Device(noise_std=0.1), Device(noise_std=0.1, dac_bits=12, adc_bits=12)])
def test_the_gradient_sees_that_noise_grows_with_the_ranges(device):
    """Scaling an operand scales the result with its noise, so the derivative in the scale is the result."""

    def product(x_scale, w_scale):
        return photonic.matmul(x_scale * np.float32(X), w_scale * np.float32(W), device=device, key=KEY)

    for slope in jax.jacfwd(product, (0, 1))(1.0, 1.0):
        np.testing.assert_allclose(slope, product(1.0, 1.0), atol=0.06)


@pytest.mark.parametrize(
    "fields",
    [
        {"npu_id": -1},
        {"npu_id": 2**32},
        {"npu_id": 0.5},
        {"dac_bits": 1},
        {"adc_bits": 25},
        {"adc_bits": np.array([8, 0])},
        {"noise_std": -0.1},
        {"noise_std": float("nan")},
        {"noise_std": None},
        {"gain_std": 1.0},
        {"input_range": 0},
        {"weight_range": float("inf")},
        {"tile_size": 0},
        {"tile_size": np.array([4, 8])},
        {"output_bits": 1},
        {"output_range": 0},
        {"output_range": PerTile(np.array([1.0, -1.0]))},
        {"input_range": PerTile([1.0, 2.0])},
        {"weight_noise_std": -0.1},
        {"layer": -1},
        {"drift": 3600},
        {"drift": Drift(-1.0)},
        {"drift": Drift(1.0, t0=0.0)},
        {"drift": Drift(1.0, compensated="no")},
        {"tcos": (1.0,)},
        {"tcos": Tcos((2.5,), offset=2.5)},
        {"tcos": Tcos((float("nan"),))},
        {"noise_std": np.zeros(2), "dac_bits": np.full(3, 8)},
    ],
)
def test_impossible_profiles(fields):
    with pytest.raises((ValueError, TypeError), match=next(iter(fields))):
        Device(**fields)


def test_a_batch_of_devices_needs_vmap():
    with pytest.raises(ValueError, match="vmap"):
        run(Device(dac_bits=np.array([4, 8])))


def test_a_checkpoint_holds_no_device():
    layer, x = photonic.PhotonicLinear(48, 5, rngs=nnx.Rngs(0)), np.float32(X)
    layer(x, device=photonic.ASSUMED, key=KEY)
    restored = photonic.PhotonicLinear(48, 5, rngs=nnx.Rngs(1))
    nnx.update(restored, nnx.state(layer))
    assert set(nnx.state(layer)) == {"weights", "bias"}
    expected = run(Device(dac_bits=3), w=layer.weights[...].astype(jnp.bfloat16))
    np.testing.assert_array_equal(restored(x, device=Device(dac_bits=3)), expected)


def test_fourier_layer_follows_its_formula():
    layer, x = photonic.FourierLayer(3, 2, 4, rngs=nnx.Rngs(0)), 50 * np.float32(X[:6, :3]).reshape(2, 3, 3)
    phases = np.arange(1, 5) * x[..., None, :, None] + np.asarray(layer.phases[...])
    expected = (np.asarray(layer.amplitudes[...]) * np.cos(phases)).sum((-1, -2))
    np.testing.assert_allclose(jax.jit(lambda layer: layer(x))(layer), expected, atol=0.02)
