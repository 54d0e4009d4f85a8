"""Ranges from data, and the ranking of layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from sneppx_jax.photonic import Device, matmul, offload

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(2, 256, 8)) * np.repeat([1, 10], 4))
STACK = np.float32(RNG.normal(size=(3, 8, 8)))
BATCHES = [(STACK, x) for x in X]
TILED = Device(tile_size=4, dac_bits=8, output_bits=8)
BIN = 1 + 1 / 16


def scanned(w, x):
    return lax.scan(lambda x, w: (x @ w, None), x, w)[0]


def test_each_tile_of_each_layer_gets_the_range_of_its_own_values():
    ranges = offload(scanned, TILED).calibrate(iter(BATCHES), fields=["output_range", "input_range"], quantile=1)["w"]
    x = X.reshape(-1, 8)
    for layer, w in enumerate(STACK):
        x_tiles, w_tiles = x.reshape(-1, 2, 4), w.reshape(2, 4, 8)
        input_range = ranges["input_range"][layer]
        np.testing.assert_array_less(np.abs(x_tiles).max((0, 2)), input_range)
        np.testing.assert_array_less(input_range, np.abs(x_tiles).max((0, 2)) * BIN)
        sums = np.einsum("rti,tic->trc", x_tiles, w_tiles / np.abs(w_tiles).max(1, keepdims=True))
        np.testing.assert_allclose(ranges["output_range"][layer], np.abs(sums).max((1, 2)) / input_range, rtol=0.08)
        x = x @ w


def test_the_default_range_is_the_known_optimum_for_gaussian_values():
    """For 15 levels, the uniform quantiser with the least squared error has steps of 0.3534 (Max, 1960)."""
    x = np.float32(RNG.normal(size=(4096, 8)))
    ranges = offload(lambda w, x: x @ w, Device(dac_bits=4, input_range=1.0)).calibrate([(STACK[0], x)])
    assert list(ranges["w"]) == ["input_range"]
    np.testing.assert_allclose(ranges["w"]["input_range"], [[7 * 0.3534]], rtol=0.06)


def test_ranges_have_gradients_even_inside_a_custom_derivative():
    with_rule = jax.custom_jvp(scanned)
    with_rule.defjvp(lambda primals, tangents: jax.jvp(scanned, primals, tangents))

    def error(ranges):
        w, x = STACK[:2] / 3, X[0]
        return jnp.mean((offload(with_rule, TILED, ranges=ranges)(w, x) - scanned(w, x)) ** 2)

    clips_one_tile = {"w": {"input_range": jnp.array([[5.0, 5.0], [60.0, 60.0]])}}
    gradient = jax.jit(jax.grad(error))(clips_one_tile)["w"]["input_range"]
    assert gradient[0, 1] < -100 * np.abs(np.delete(gradient, 1)).max()


def test_calibration_changes_no_state():
    model = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    ranges = offload(model, TILED).calibrate([X[0]], per_tile=False)
    assert jax.tree.map(np.shape, ranges) == {"layers.0.kernel": {"output_range": (1, 1)}}
    np.testing.assert_array_equal(model.layers[1].mean[...], 0)


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        ([], {}, ValueError, "batches is empty"),
        ((STACK, X[0]), {}, TypeError, "must be a list"),
        (BATCHES, {"quantile": 99.9}, ValueError, r"quantile must be in \(0, 1\], got 99.9"),
        (BATCHES, {"fields": ["weights"]}, ValueError, "fields"),
        (BATCHES, {"fields": []}, ValueError, "no layer on the chip has a range to calibrate"),
        ([(STACK, X[0] * np.nan)], {}, ValueError, "'w' meets infinities or NaN"),
    ],
)
def test_calibration_names_mistakes(batches, options, error, message):
    with pytest.raises(error, match=message):
        offload(scanned, TILED).calibrate(batches, **options)


def test_a_layer_s_cost_is_the_error_with_it_alone_on_the_chip():
    bits = [8, 3, 5]
    layers = {f"w[{layer}]": Device(dac_bits=count) for layer, count in enumerate(bits)}
    ranking = offload(scanned, layers=layers).rank(BATCHES)

    def error(on_chip):
        exact = y = X
        for layer, w in enumerate(STACK):
            exact = exact @ w
            y = matmul(y, w.T, device=Device(dac_bits=bits[layer])) if layer in on_chip else y @ w
        return np.linalg.norm(y - exact) / np.linalg.norm(exact)

    assert list(ranking.costs) == ["w[1]", "w[2]", "w[0]"]
    np.testing.assert_allclose(list(ranking.costs.values()), [error([1]), error([2]), error([0])], rtol=0.01)
    np.testing.assert_allclose(ranking.together, error([0, 1, 2]), rtol=0.01)


def test_results_that_are_all_zero_cannot_be_ranked():
    with pytest.raises(ValueError, match="all zero"):
        offload(lambda w, x: x @ w, TILED).rank([(STACK[0], 0 * X[0])])


def test_layers_are_ranked_by_the_function_s_own_number():
    def accuracy(params, x, labels):
        return jnp.mean((x @ params["hidden"] @ params["head"]).argmax(1) == labels)

    params = {"hidden": STACK[0], "head": STACK[1]}
    batches = [(params, x, (x @ STACK[0] @ STACK[1]).argmax(1)) for x in X]
    on_chip = offload(accuracy, Device(dac_bits=2), layers={"hidden": None})
    ranking = on_chip.rank(batches)
    lost = np.mean([on_chip(*batch) for batch in batches]) - 1
    assert lost < -0.1
    assert (ranking.digital, ranking.costs) == (1, {"head": pytest.approx(lost)})
    assert str(ranking).endswith(f"{lost:+.3g}  head")


def test_the_sums_of_attention_are_calibrated_after_its_weights_are_clipped():
    """A row of [0.75, 0.25] sums to 4/3 of its largest weight, but to twice that once both are clipped to 0.25."""
    scores, values = np.log(np.float32([[3, 1], [3, 1]])), np.ones((2, 4), np.float32)
    on_chip = offload(lambda scores, values: jax.nn.softmax(scores) @ values, Device(output_bits=8, input_range=0.25))
    (ranges,) = on_chip.calibrate([(scores, values)], quantile=1).values()
    np.testing.assert_allclose(ranges["output_range"], 2, rtol=0.07)
