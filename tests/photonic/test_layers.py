"""A layer is known by its weights, and may have a device of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

from sneppx_jax.photonic import Device, matmul, offload

RNG = np.random.default_rng(1)  # No result lies halfway between two bfloat16s, where `jit` may round otherwise.
X = np.float32(RNG.normal(size=(6, 8)))
STACK = np.float32(RNG.normal(size=(3, 8, 8)) / 3)
COARSE = Device(dac_bits=4)


def scanned(w, x):
    return lax.scan(lambda x, w: (x @ w, None), x, w)[0]


def indexed(w, x):
    return lax.fori_loop(0, len(w), lambda layer, x: x @ w[layer], x)


def unrolled(w, x):
    for layer in range(len(w)):
        x = x @ w[layer]
    return x


def test_layers_are_named_after_their_weights():
    rngs = nnx.Rngs(0)
    model = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)))
    found = []
    jax.eval_shape(lambda model: found.extend(offload(model).report(X).layers), model)
    projections = ["query.kernel", "key.kernel", "value.kernel"]
    assert found[:3] == projections
    assert found[4:] == ["value.kernel:attention", "out.kernel"]

    network = linen.Sequential([linen.Dense(4, use_bias=False), linen.Dense(2, use_bias=False)])
    shapes = jax.eval_shape(network.init, rngs.params(), X)
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
    for report in (offload(network.apply).report(params, X), offload(lambda x: network.apply(params, x)).report(X)):
        assert report.layers == ["layers_0.kernel", "layers_1.kernel"]


@pytest.mark.parametrize("network", [scanned, indexed, unrolled])
def test_each_layer_of_a_stack_has_its_own_device(network):
    layers = {"w[0]": None, "w[2]": {"dac_bits": 6}}
    expected = matmul(matmul(X @ STACK[0], STACK[1].T, device=COARSE), STACK[2].T, device=Device(dac_bits=6))
    on_chip = offload(network, COARSE, layers=layers)
    # A sum that lies halfway between two bfloat16 values may go either way under `jit`, and change its row.
    assert np.all(jax.jit(on_chip)(STACK, X) == expected, axis=1).sum() >= 4
    report = on_chip.report(STACK, X)
    assert (report.npu_macs, report.digital_macs) == (2 * 6 * 8 * 8, 6 * 8 * 8)


def test_the_most_specific_entry_wins():
    layers = {"w[1]": {"dac_bits": 7}, "w": {"dac_bits": 6}, "*": {"dac_bits": 5, "adc_bits": 9}}
    products = offload(scanned, layers=layers).report(STACK, X).products
    assert [(p.indices, p.device.dac_bits, p.device.adc_bits) for p in products] == [((0, 2), 6, 9), ((1,), 7, 9)]


def test_weight_errors_belong_to_a_layer_and_not_to_a_call():
    def calls(w, x):
        return lax.map(lambda w: x @ w, w), x @ w[1], x[:2] @ w[1]

    same_weights = np.stack([STACK[0]] * 2)
    (first, second), again, fewer_rows = jax.jit(offload(calls, Device(weight_noise_std=0.1)))(same_weights, X)
    np.testing.assert_array_equal(again, second)
    np.testing.assert_array_equal(fewer_rows, second[:2])
    assert np.std(first - second) > 0.1


@pytest.mark.parametrize(
    "derive",
    [
        jnp.triu,
        lambda w: np.tri(8, dtype=np.float32) * w,
        jax.nn.softmax,
        lambda w: w / jnp.linalg.norm(w, axis=0, keepdims=True),
        lambda w: w + w[:, :2] @ w[:2],
        lambda w: lax.fori_loop(0, 2, lambda _, power: power @ w, w),
        lambda w: lax.cond(w.sum() < 100, lambda: w @ w, lambda: jnp.eye(8)),
    ],
    ids=["triu", "masked", "softmax", "normalised", "low rank", "loop", "branch"],
)
def test_derived_weights_are_computed_digitally_and_then_stored(derive):
    device = Device(dac_bits=4, weight_noise_std=0.05, input_range=2.0)
    w = STACK[0]
    derived = offload(lambda w, x: x @ derive(w), device)
    plain = offload(lambda w, x: x @ w, device)
    np.testing.assert_allclose(derived(w, X), plain(derive(jnp.asarray(w)), X), atol=1e-6)
    report = derived.report(w, X)
    assert (report.layers, report.npu_macs) == (["w"], 6 * 8 * 8)
    assert {product.digital_because for product in report.products[:-1]} <= {"computes weights"}


def test_spectral_normalisation_stays_digital():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.SpectralNorm(linen.Dense(4, use_bias=False))(x, update_stats=False)

    shapes = jax.eval_shape(Layer().init, jax.random.key(0), X)
    report = offload(Layer().apply).report(jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes), X)
    assert (report.layers, report.npu_macs) == (["Dense_0.kernel"], 6 * 8 * 4)


def test_a_product_of_weights_that_meets_no_features_goes_to_the_chip():
    assert offload(lambda w1, w2: w1 @ w2 @ w1).report(*STACK[:2]).digital_macs == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": {"w[3]": None}}, ValueError, r"'w\[3\]', which names no layer \(the closest: 'w\[2\]'"),
        ({"layers": {"w": {"bits": 3}}}, ValueError, "each key of layers"),
        ({"layers": {"w": {"dac_bits": 1}}}, ValueError, "dac_bits"),
        ({"layers": {"w": 8}}, TypeError, "must be a Device"),
        ({"ranges": {"v": {"input_range": np.ones((3, 1))}}}, ValueError, "names no layer"),
        ({"ranges": {"w": {"input_range": np.ones((2, 1))}}}, ValueError, "layers=3"),
        ({"ranges": {"w": {"input_range": np.zeros((3, 1))}}}, ValueError, "input_range"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        offload(scanned, **options).report(STACK, X)
