import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from sneppx_jax import arc, ops
from sneppx_jax.arc import attacks
from sneppx_jax.rewrite.staging import stage

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(16, 6)).astype(np.float32)
W = RNG.normal(size=6).astype(np.float32)
CLASSES = (RNG.normal(size=(6, 4)) * [1, 3, 0.3, 1]).astype(np.float32)
KEY = jax.random.key(0)
ORDER = {"linf": np.inf, "l2": 2}


def distances(attacked, x=X, norm="l2"):
    delta = np.asarray(attacked, np.float64) - np.asarray(x, np.float64)
    return np.linalg.norm(delta.reshape(len(x), -1), ORDER[norm], axis=1)


def linear(w):
    return lambda x: x @ w


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30])
@pytest.mark.parametrize("norm", ORDER)
def test_fgsm_and_pgd_reach_a_linear_models_worst_case(norm, scale):
    worst = X + 0.3 * (np.sign(W) if norm == "linf" else W / np.linalg.norm(W))
    loss = linear(np.float32(scale) * W)
    np.testing.assert_allclose(arc.fgsm(loss, X, eps=0.3, norm=norm), worst, atol=1e-6)
    np.testing.assert_allclose(arc.pgd(loss, X, eps=0.3, steps=20, norm=norm, key=KEY), worst, atol=3e-4)


def test_l2_pgd_reaches_the_worst_case_within_bounds():
    def worst(x):
        def point(t):
            return np.clip(x + t * W.astype(np.float64), 0, 1)

        return point(scipy.optimize.brentq(lambda t: np.linalg.norm(point(t) - x) - 0.5, 0, 1e4))

    attacked = arc.pgd(linear(W), X, eps=0.5, steps=20, norm="l2", key=KEY, bounds=(0, 1))
    np.testing.assert_allclose(attacked @ W, np.array([worst(x) for x in X]) @ W, atol=1e-4)


@pytest.mark.parametrize(("dtype", "offset"), [(jnp.float32, 1000.0), (jnp.bfloat16, 0.0)])
@pytest.mark.parametrize("norm", ORDER)
def test_rounding_never_leaves_the_ball_or_the_bounds(norm, dtype, offset):
    x, low, high = jnp.asarray(X.reshape(16, 2, 3) * 0.69 + offset, dtype), offset, np.float32(offset + 0.7)
    attacked = arc.pgd(
        lambda x: jnp.sin(9 * x).sum((1, 2)), x, eps=0.11, steps=4, norm=norm, key=KEY, bounds=(low, high), restarts=2
    )
    assert attacked.dtype == dtype
    assert 0.1 < distances(attacked, x, norm).max() <= np.float32(0.11)
    assert low <= np.float32(attacked).min() <= np.float32(attacked).max() <= high


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_useless_gradients_give_valid_points(value):
    loss = linear(np.full(6, value, np.float32))
    for norm in ORDER:
        assert (distances(arc.fgsm(loss, X, eps=0.3, norm=norm), norm=norm) <= 0.3 + 1e-7).all()
        assert (distances(arc.pgd(loss, X, eps=0.3, steps=20, norm=norm, key=KEY), norm=norm) <= 0.3 + 1e-7).all()
    np.testing.assert_array_equal(arc.cw(loss, X), X)


def test_pgd_keeps_the_best_point_it_visits():
    def loss(x):
        return -jnp.abs(x - 0.25)[:, 0]

    x = jnp.array([[0.0], [0.25]])
    assert arc.pgd(loss, x, eps=1.0, steps=2, step_size=0.2).ravel().tolist() == pytest.approx([0.2, 0.25])
    assert arc.pgd(loss, x, eps=1.0, steps=2, key=KEY)[1, 0] == 0.25


@pytest.mark.parametrize("norm", ORDER)
def test_the_random_start_is_uniform_in_the_ball(norm):
    x = np.zeros((2000, 3), np.float32)
    start = arc.pgd(lambda x: 0 * x[:, 0], x, eps=2.0, steps=1, norm=norm, key=KEY)
    assert scipy.stats.kstest((distances(start, x, norm) / 2) ** 3, "uniform").pvalue > 0.01


def test_new_weights_are_attacked_without_compiling_again():
    def loss(x):
        return jax.nn.relu(x @ w + shift)

    compiled = []
    for w, shift in ((W, 9.0), (-W, 9.0), (W, -9.0)):
        expected = X + np.float32(0.1) * np.sign(w) * (shift > 0)
        np.testing.assert_allclose(arc.pgd(loss, X, eps=0.1, steps=2), expected, atol=1e-6)
        compiled.append(attacks._pgd._cache_size())
    assert compiled[0] == compiled[1]
    for w in (W, -W):  # Here the weights hide inside a compiled function.
        np.testing.assert_allclose(arc.fgsm(jax.jit(linear(w)), X, eps=0.1), X + 0.1 * np.sign(w), atol=1e-6)


@pytest.mark.parametrize(
    ("layout", "options", "rerouted"),
    [
        (("NHWC", "HWIO", "NHWC"), {"window_strides": (2, 3), "padding": "SAME"}, 1),
        (("NCHW", "OIHW", "HCNW"), {"window_strides": (1, 1), "padding": [(2, 0), (0, 1)], "rhs_dilation": (2, 1)}, 1),
        (("NHWC", "OHWI", "NCHW"), {"window_strides": (1, 1), "padding": [(1, 3), (0, 0)], "lhs_dilation": (1, 2)}, 1),
        (("NHWC", "HWIO", "NHWC"), {"window_strides": (2, 2), "padding": [(-1, 0), (0, 0)]}, 1),
    ],
)
def test_convolutions_on_our_kernel_give_the_same_loss_and_gradient(layout, options, rerouted):
    x = RNG.normal(size=[{"N": 2, "H": 7, "W": 8, "C": 3}[axis] for axis in layout[0]]).astype(np.float32)
    w = RNG.normal(size=[{"H": 3, "W": 2, "I": 3, "O": 5}[axis] for axis in layout[1]]).astype(np.float32)
    check_rerouting(lambda x: jax.lax.conv_general_dilated(x, w, dimension_numbers=layout, **options), x, rerouted)


def test_dense_layers_on_our_kernel_give_the_same_loss_and_gradient():
    x, w = (np.float32(0.2 * RNG.normal(size=shape)) for shape in ((2, 35, 65), (65, 65)))
    check_rerouting(lambda x: jnp.einsum("bti,oi->bto", x @ w, w), x, True)


@pytest.mark.parametrize("construct", ["scan", "remat", "shard_map"])
def test_layers_inside_other_constructs_run_on_our_kernel_too(construct):
    x, w = (np.float32(0.1 * RNG.normal(size=shape)) for shape in ((140, 65), (65, 65)))
    mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
    layers = {
        "scan": lambda x: jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, np.stack([w, w.T]))[0],
        "remat": jax.checkpoint(lambda x: jnp.tanh(x @ w)),
        "shard_map": jax.shard_map(lambda x: x @ w, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices")),
    }
    check_rerouting(layers[construct], x, True)


def check_rerouting(layer, x, rerouted):
    probe = jax.jit(jax.value_and_grad(lambda x: jnp.sin(layer(x)).sum()))
    staged = stage(probe, x)
    assert bool(ops.which_backend(staged, x)) == rerouted
    chex.assert_trees_all_close(jax.jit(staged)(x), probe(x), rtol=1e-5, atol=1e-4)


def test_a_sweep_over_radii_and_models_is_one_vmap():
    def gain(w, eps):
        return (arc.pgd(linear(w), X, eps=eps, steps=3, bounds=(-9, 9)) - X) @ w

    gains = jax.jit(jax.vmap(gain))(jnp.stack([W, -2 * W]), jnp.array([0.1, 0.2]))
    np.testing.assert_allclose(gains, np.abs(W).sum() * np.repeat([[0.1], [0.4]], 16, 1), rtol=1e-4)


def test_a_traced_radius_of_zero_changes_nothing_and_a_negative_one_gives_nan():
    def both(eps):
        return jnp.stack([arc.fgsm(linear(W), X, eps=eps, norm="l2"), arc.pgd(linear(W), X, eps=eps, steps=2)])

    zero, negative = np.asarray(jax.jit(jax.vmap(both))(np.float32([0, -0.1])))
    np.testing.assert_array_equal(zero, [X, X])
    assert np.isnan(negative).all()


@pytest.mark.parametrize(("scale", "size"), [(1.0, 1.0), (1e-20, 1.0), (1.0, 1e4)])
def test_carlini_wagner_finds_a_linear_models_margin(scale, size):
    x, w = np.float32(size) * X, np.float32(scale) * CLASSES
    logits = np.float64(x) @ CLASSES
    labels = logits.argmax(1)
    with np.errstate(invalid="ignore"):
        gaps = (logits.max(1, keepdims=True) - logits) / np.linalg.norm(CLASSES.T - CLASSES.T[labels, None], axis=-1)
    attacked = arc.cw(lambda x: arc.class_margins(x @ w, labels), x)
    assert ((np.float64(attacked) @ CLASSES).argmax(1) != labels).all()
    np.testing.assert_allclose(distances(attacked, x), np.nanmin(gaps, 1), rtol=2e-3)


def test_carlini_wagner_with_bounds_confidence_and_no_way_out():
    x = jnp.array([[0.9, 0.0], [1.0, 0.9], [0.0, 0.0]])
    options = {"confidence": 0.5, "bounds": (0, 1), "return_distances": True}
    attacked, found = arc.cw(lambda x: x.sum(1) - jnp.array([1.0, 1.0, 3.0]), x, **options)
    np.testing.assert_allclose(found, [np.hypot(0.1, 0.5), 0, np.inf], atol=5e-3)
    np.testing.assert_allclose(attacked, [[1, 0.5], [1, 0.9], [0, 0]], atol=5e-3)


def test_adversarial_training_of_a_linear_model_is_an_l1_penalty():
    y = np.sign(RNG.normal(size=16)).astype(np.float32)

    def loss(w, x, y, penalty=0.0):
        return jax.nn.softplus(penalty - y * (x @ w))

    def exact(w, x):
        return (0.75 * loss(w, x, y, 0.1 * jnp.abs(w).sum()) + 0.25 * loss(w, x, y)).mean()

    robust = arc.adversarial_loss(loss, eps=0.1, clean_weight=0.25)
    ours = jax.jit(jax.grad(lambda w, x: robust(w, x, y, key=KEY).mean(), (0, 1)))(W, X)
    for actual, expected in zip(ours, jax.jit(jax.grad(exact, (0, 1)))(W, X), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_certified_radii_exceed_the_true_margin_no_more_often_than_alpha():
    margins = np.tile(np.float32([0.1, 0.4, -0.7, 1.0]), 500)

    def certificate(alpha):
        x = np.stack([0.6 * margins, 0.8 * margins], 1)
        w = np.float32([[0, 3], [0, 4]])
        return arc.certify(linear(w), x, sigma=0.5, key=KEY, samples=499, selection_samples=20, alpha=alpha)

    for alpha, fewest, most in ((0.001, 0, 6), (0.2, 250, 440)):
        prediction, radius = map(np.asarray, certificate(alpha))
        wrong = (prediction != arc.ABSTAIN) & ((prediction != (margins > 0)) | (radius > abs(margins)))
        assert fewest <= wrong.sum() <= most
    assert certificate(0.001).accuracy(np.int32(margins > 0), np.array([0.2, 1.0])).tolist() == pytest.approx(
        [0.75, 0], abs=0.01
    )


def test_unanimous_votes_give_the_clopper_pearson_radius_and_nan_abstains():
    x = np.float32([[9, 0], [np.nan, 0]])
    certificate = jax.jit(lambda x: arc.certify(lambda x: x, x, sigma=0.25, key=KEY, samples=1000, batch_size=14))(x)
    exact = 0.25 * scipy.stats.norm.ppf(0.001 ** (1 / 1000))
    assert certificate.prediction.tolist() == [0, arc.ABSTAIN]
    assert exact * (1 - 1e-5) < float(certificate.radius[0]) <= exact
    assert certificate.radius[1] == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: arc.pgd(linear(W), X, eps=0.0, steps=1), ValueError, "eps"),
        (lambda: arc.fgsm(linear(W), X, eps=float("nan")), ValueError, "eps"),
        (lambda: arc.adversarial_loss(linear(W), eps=-1.0), ValueError, "eps"),
        (lambda: arc.pgd(linear(W), X, eps=0.1, steps=0), ValueError, "steps"),
        (lambda: arc.pgd(linear(W), X, eps=0.1, steps=1, norm="l1"), ValueError, "norm"),
        (lambda: arc.pgd(linear(W), X, eps=0.1, steps=1, restarts=2), ValueError, "needs a key"),
        (lambda: arc.fgsm(jnp.sum, X, eps=0.1), ValueError, r"loss_fn\(x\) must have shape \[batch=16\]"),
        (lambda: arc.fgsm(linear(W), X, eps=0.1, bounds=(0, np.nan)), ValueError, "bounds must not hold NaN"),
        (lambda: arc.fgsm(linear(W), 255 * X, eps=0.1, bounds=(0, 1)), ValueError, "x must lie within bounds"),
        (lambda: arc.cw(linear(W), X, bounds=(1, 0)), ValueError, "bounds"),
        (lambda: arc.cw(linear(W), X, bounds=1), TypeError, "bounds"),
        (lambda: arc.cw(linear(W), X.astype(np.uint8)), TypeError, "x must be"),
        (lambda: arc.cw(lambda x: arc.margin_loss(x, np.arange(16)), X), ValueError, r"labels must be in \[0, 6\)"),
        (lambda: arc.certify(lambda x: x, X, sigma=0.0, key=KEY), ValueError, "sigma"),
        (lambda: arc.certify(lambda x: x, X, sigma=1.0, key=KEY, alpha=1.0), ValueError, "alpha"),
        (lambda: arc.certify(lambda x: x, X, sigma=1.0, key=KEY, samples=10**9), ValueError, "samples"),
        (lambda: arc.certify(lambda x: x[:, :1], X, sigma=1.0, key=KEY), ValueError, "two classes"),
    ],
)
def test_mistakes_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
