import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from sneppx_jax import photonic
from sneppx_jax.photonic import Device, Drift, PerTile

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(21, 40)).astype(jnp.bfloat16))
W = np.float32(RNG.normal(size=(37, 40)).astype(jnp.bfloat16))
EYE = np.eye(40, dtype=np.float32)


def run(device, x=X, w=W, key=None, **options):
    return np.asarray(photonic.matmul(x, w, device=device, key=key, **options))


def converted(values, limit, bits):
    step = limit / (2 ** (bits - 1) - 1)
    return np.rint(np.clip(values, -limit, limit) / step) * step


def by_formula(input_ranges, output_range):
    """Tiles of 16, 16 and 8 products, 6-bit operands and 5-bit sums, in float64."""
    total = 0
    for start, fixed_range in zip((0, 16, 32), input_ranges, strict=True):
        x = np.float64(X[:, start : start + 16])
        w = np.float64(W[:, start : start + 16])
        x_range = fixed_range or np.abs(x).max(1, keepdims=True)
        w_range = np.abs(w).max(1, keepdims=True)
        sums = converted(x, x_range, 6) @ converted(w, w_range, 6).T
        total += converted(sums, (output_range or 16) * x_range * w_range.T, 5)
    return total


@pytest.mark.parametrize("backend", ["xla", "cpu"])
@pytest.mark.parametrize(("input_ranges", "output_range"), [(None, None), ([0.9, 2.1, 1.3], 1.7)])
def test_tiles_follow_the_formula(backend, input_ranges, output_range):
    input_range = input_ranges and PerTile(np.float32(input_ranges))
    device = Device(tile_size=16, dac_bits=6, output_bits=5, input_range=input_range, output_range=output_range)
    expected = by_formula(input_ranges or [None] * 3, output_range)
    # A value that lies halfway between two codes may go to either.
    assert np.isclose(run(device, backend=backend), expected, rtol=2**-8, atol=1e-6).mean() > 0.99


def test_an_outlier_spoils_only_its_own_tile():
    x, w = X.copy(), W.copy()
    x[:, 0] = 1024
    w[:, 0] = 0
    whole, tiled = (np.std(run(Device(dac_bits=8, tile_size=size), x, w) - x @ w.T) for size in (None, 4))
    assert tiled < whole / 3


@pytest.mark.parametrize("output_bits", [None, 16])
def test_tiles_have_independent_noise_for_their_own_products(output_bits):
    x = np.resize(np.float32([2, -2]), (100, 40))
    device = Device(tile_size=32, dac_bits=8, noise_std=0.01, output_bits=output_bits)
    errors = run(device, x, np.full((100, 40), 3, np.float32), KEY)
    assert errors.std() == pytest.approx(0.01 * 6 * np.sqrt(40), rel=0.03)
    assert not run(device, 0 * x, np.full((100, 40), 3, np.float32), KEY).any()


def test_weight_errors_persist_and_belong_to_a_unit_and_a_layer():
    device = Device(weight_noise_std=0.1, npu_id=3, tile_size=20)
    w = np.sign(W) * 2
    errors = run(device, EYE, w) - w.T
    assert (errors.mean(), errors.std()) == pytest.approx((0, 0.2), abs=0.015)
    np.testing.assert_allclose(run(device, X, w, KEY), X @ (w.T + errors), atol=0.3)
    np.testing.assert_array_equal(run(device, EYE[::-1], w)[::-1] - w.T, errors)
    np.testing.assert_array_equal(run(device, EYE[:9, :9], w[:5, :9]) - w.T[:9, :5], errors[:9, :5])

    others = [run(other, EYE, w) - w.T for other in (device.replace(npu_id=4), device.replace(layer=1))]
    for first, second in [(errors, others[0]), (errors, others[1]), (errors[:20], errors[20:])]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.12


def test_the_cells_hold_the_weights_on_either_side():
    device = Device(weight_noise_std=0.1)
    right = photonic.offload(lambda x, w: x @ w.T, device)(X, W)
    left = photonic.offload(lambda x, w: w @ x.T, device)(X, W)
    errors = [np.ravel(y - X @ W.T) for y in (right, left.T)]
    assert errors[0].std() == pytest.approx(errors[1].std(), rel=0.15)
    twice = photonic.offload(lambda x, w: w @ x.T, device)(X[[0, 0]], W)
    np.testing.assert_array_equal(twice[:, 0], twice[:, 1])


def test_drift_follows_its_power_law_and_compensation_restores_the_mean():
    ones = np.ones_like(W)
    drift = Drift(np.array([[0.0], [2e7]]), exponent=0.1, exponent_std=0.02, compensated=np.array([False, True]))
    devices = Device(drift=drift)
    stored = jax.vmap(lambda device: photonic.matmul(EYE, ones, device=device))(devices.ravel())
    fresh, (aged, compensated) = np.asarray(stored).reshape(*devices.shape, -1)
    np.testing.assert_array_equal(fresh, 1)
    exponents = -np.log(aged) / np.log(1 + 2e7 / 20)
    assert (exponents.mean(), exponents.std()) == pytest.approx((0.1, 0.02), abs=0.0015)
    assert compensated.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(compensated / compensated.mean(), aged / aged.mean(), rtol=0.02)


def test_a_grid_of_bits_by_noise_is_one_vmap():
    fixed = {"tile_size": 20, "input_range": PerTile(np.float32([2, 3])), "output_range": 4.0}
    grid = Device(output_bits=np.array([[4], [8]]), noise_std=np.float32([0, 0.01, 0.1]), **fixed)
    results = jax.vmap(lambda device: photonic.matmul(X, W, device=device, key=KEY))(grid.ravel())
    alone = run(Device(output_bits=8, noise_std=0.1, **fixed), key=KEY)
    assert np.mean(results.reshape(*grid.shape, *alone.shape)[1, 2] == alone) > 0.99


def test_ranges_can_be_learned():
    def loss(logs):
        ranges = jnp.exp(logs)
        device = Device(
            dac_bits=4, output_bits=4, tile_size=20, input_range=PerTile(ranges[:2]), output_range=ranges[2]
        )
        return jnp.mean((photonic.matmul(X, W, device=device) - X @ W.T) ** 2)

    step = jax.jit(jax.value_and_grad(loss))
    logs = np.log(np.float32([0.3, 9.0, 12.0]))
    first, _ = step(logs)
    for _ in range(60):
        last, gradient = step(logs)
        logs = logs - 0.05 * np.sign(gradient)
    assert last < first / 8
    assert (np.abs(logs[:2] - np.log(2.5)) < 0.6).all()


@pytest.mark.parametrize(
    "device",
    [
        Device(weight_noise_std=0.1),
        Device(tile_size=4, dac_bits=6, output_bits=6, weight_noise_std=0.05, drift=Drift(1e6), noise_std=0.01),
    ],
)
def test_hidden_tokens_and_other_examples_have_no_effect(device):
    def attention(x):
        scores = jnp.where(np.tri(10, dtype=bool)[None], x @ x.mT, -jnp.inf)
        return jax.nn.softmax(scores) @ x

    on_chip = jax.jit(photonic.offload(attention, device).__call__)
    x = X[:20, :8].reshape(2, 10, 8) / 2
    loud = x.copy()
    loud[0, -1] *= 10
    loud[1] *= 100
    np.testing.assert_array_equal(on_chip(loud, key=KEY)[0, :-1], on_chip(x, key=KEY)[0, :-1])
    assert 0.01 < np.std(on_chip(x, key=KEY) - attention(x)) < 0.3


def test_per_tile_ranges_must_match_the_product():
    device = Device(tile_size=16, input_range=PerTile(np.ones(2)))
    with pytest.raises(ValueError, match=r"2 ranges, but .* into 3"):
        run(device)
    with pytest.raises(ValueError, match="for matrix products"):
        photonic.mul_npu(jnp.bfloat16([1]), jnp.bfloat16([1]), device=device)


@pytest.mark.parametrize("adc_bits", [None, 10])
def test_second_derivatives_pass_straight_through(adc_bits):
    """Nothing is clipped, so the Hessian of half the squared result is that of the exact product."""
    device = Device(tile_size=4, dac_bits=12, adc_bits=adc_bits, output_bits=12, input_range=5.0)
    w = W[:3, :8]

    def loss(x):
        return jnp.sum(photonic.matmul(x, w, device=device, backend="xla") ** 2) / 2

    np.testing.assert_allclose(jax.jit(jax.hessian(loss))(X[0, :8]), w.T @ w, atol=0.01)


@pytest.mark.parametrize("adc_bits", [None, 10])
@pytest.mark.parametrize("manual", [False, True])
def test_a_sharded_batch_gets_the_same_results(adc_bits, manual):
    device = Device(tile_size=16, dac_bits=8, adc_bits=adc_bits, output_bits=8, gain_std=0.1, weight_noise_std=0.05)

    def product(x):
        return photonic.matmul(x, W, device=device)

    expected = run(device, X[:20])
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    sharded = jax.shard_map(product, mesh=mesh, out_specs=jax.P("data")) if manual else product
    with jax.set_mesh(mesh):
        actual = jax.jit(sharded)(jax.device_put(X[:20], NamedSharding(mesh, jax.P("data"))))
    assert np.isclose(actual, expected, rtol=2**-7, atol=1e-6).mean() > 0.99
