"""A linear classifier's robust accuracy has a closed form, which `evaluate` must reach.

The tests share their shapes and functions where they can, since compiling is nearly all of their time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from sneppx_jax import arc
from sneppx_jax.arc import _apgd, _square

RNG = np.random.default_rng(0)
X = RNG.uniform(0.3, 0.7, (70, 4, 4, 2)).astype(np.float32)
W = RNG.normal(size=(32, 5)).astype(np.float32)
ORDER = {"linf": np.inf, "l2": 2}
DUAL_ORDER = {"linf": 1, "l2": 2}
EPS = {"linf": 0.015, "l2": 0.07}


def linear(x, w=W):
    return (x.reshape(len(x), -1) - 0.5) @ w


LABELS = linear(X).argmax(1)
LABELS[0] = (LABELS[0] + 1) % 5  # One example is wrong from the start.


def evaluate(logits_fn, norm="linf", x=X, labels=LABELS, **options):
    defaults = {"eps": EPS.get(norm, 1), "key": jax.random.key(0), "bounds": (0, 1), "queries": 1000, "batch_size": 8}
    return arc.evaluate(logits_fn, x, labels, norm=norm, **defaults | options)


def is_robust(norm):
    logits = linear(np.float64(X))
    gaps = logits[np.arange(len(X)), LABELS, None] - logits
    reach = EPS[norm] * np.linalg.norm(W.T[LABELS, None] - W.T[None], DUAL_ORDER[norm], axis=-1)
    return (gaps >= reach).all(1)


def lengths(result, norm):
    return np.linalg.norm((np.float64(result.adversarial) - X).reshape(len(X), -1), ORDER[norm], axis=1)


@pytest.mark.parametrize("norm", ORDER)
@pytest.mark.filterwarnings("error")
def test_exactly_the_robust_examples_stand(norm):
    result = evaluate(linear, norm)
    robust = is_robust(norm)
    assert 0.2 < robust.mean() < 0.8
    assert result.accuracy == robust.mean()
    assert result.clean_accuracy == 69 / 70
    assert list(result.by_attack) == ["apgd-ce", "apgd-dlr", "apgd-targeted", "square"]
    assert result.by_attack["apgd-targeted"] == result.accuracy
    assert not result.gradients_masked

    np.testing.assert_array_equal(linear(result.adversarial).argmax(1) == LABELS, robust)
    assert lengths(result, norm).max() <= np.float32(EPS[norm])
    np.testing.assert_allclose(result.distances, np.where(robust, np.inf, lengths(result, norm)))
    assert result.distances[0] == 0


def test_bounds_of_each_example_hold_and_the_key_repeats_a_run():
    low = np.where(np.arange(len(X))[:, None, None, None] % 2, X, 0)
    high = np.where(low > 0, X, 1)
    result = evaluate(linear, bounds=(low, high))
    np.testing.assert_array_equal(result.adversarial[1::2], X[1::2])
    np.testing.assert_array_equal(np.isinf(result.distances[::2]), is_robust("linf")[::2])
    np.testing.assert_array_equal(evaluate(linear, bounds=(low, high)).adversarial, result.adversarial)


def test_gradients_pass_straight_through_rounding_to_8_bits():
    def rounded(x):
        return linear(jnp.round(255 * x) / 255)

    with pytest.warns(UserWarning, match="Gradients look masked.*no gradient and .* fell"):
        result = evaluate(rounded, queries=1)
    # Rounding keeps the order of values, so the worst points are corners of the ball still.
    corners = X[:, None] + EPS["linf"] * np.sign(W.T[None] - W.T[LABELS, None]).reshape(len(X), 5, 4, 4, 2)
    predictions = linear(np.round(255 * corners).reshape(-1, 32) / 255).argmax(1).reshape(len(X), 5)
    exact = (predictions == LABELS[:, None]).all(1).mean()
    assert result.by_attack["apgd-targeted"] > exact + 0.3
    assert result.by_attack["apgd-straight-through"] == result.accuracy == exact


@pytest.mark.parametrize(("norm", "slack"), [("linf", 0.05), ("l2", 0.16)])
def test_square_sees_through_a_cast_to_8_bits(norm, slack):
    """The L-infinity optimum is a corner, which Square visits. Its L2 steps only come near the optimum."""

    def rounded(x):
        return linear((255 * x + 0.5).astype(jnp.uint8) / 255)

    with pytest.warns(UserWarning, match="Gradients look masked.*no gradient and .* fell"):
        result = evaluate(rounded, norm)
    assert result.gradients_masked
    assert result.by_attack["apgd-straight-through"] > is_robust(norm).mean() + 0.3
    assert result.accuracy < is_robust(norm).mean() + slack
    assert lengths(result, norm).max() <= np.float32(EPS[norm])


def test_gradients_that_point_the_wrong_way_look_masked():
    def misleading(x):
        return linear(2 * jax.lax.stop_gradient(x) - x)

    with pytest.warns(UserWarning, match=r"that APGD left, \d+ fell"):
        result = evaluate(misleading)
    assert result.accuracy == is_robust("linf").mean()


@pytest.mark.filterwarnings("error")
def test_a_randomised_model_gets_its_expected_accuracy_at_the_worst_points():
    """One draw's gradient is mostly noise here, so only their mean finds the worst point."""
    direction = W[:, 0] - W[:, 1]
    labels = np.int32(linear(X, direction) > 0)
    spread = 0.3

    def noisy(x, key):
        gradient_noise, logit_noise = jax.random.normal(key, (2, len(x), 32))
        change = (x - jax.lax.stop_gradient(x)).reshape(len(x), -1)
        logit = linear(x, direction) + 8 * (change * gradient_noise).sum(1) + spread * logit_noise[:, 0]
        return jnp.stack([jnp.zeros_like(logit), logit], 1)

    def expected_accuracy(points):
        return scipy.stats.norm.cdf((2 * labels - 1) * linear(points, direction) / spread).mean()

    worst = X - EPS["linf"] * ((2 * labels[:, None] - 1) * np.sign(direction)).reshape(X.shape)
    result = evaluate(noisy, labels=labels, draws=200, steps=10, queries=10)
    assert result.clean_accuracy == pytest.approx(expected_accuracy(X), abs=0.01)
    assert result.accuracy == pytest.approx(expected_accuracy(result.adversarial), abs=0.01)
    assert result.accuracy == pytest.approx(expected_accuracy(worst), abs=0.025)
    assert result.accuracy < result.clean_accuracy - 0.2


def test_probabilities_nan_and_batch_statistics_are_noticed():
    def faulty(x):
        logits = linear(x - x.mean(0, keepdims=True))
        return jnp.where(x[:, :1, 0, 0] > X[:, 0, 0, 0].max(), jnp.nan, jax.nn.softmax(logits))

    with pytest.warns(UserWarning, match="logits") as warned:
        result = evaluate(faulty, eps=0.1, steps=2, queries=2)
    assert [str(warning.message) for warning in warned] == list(result.notices)
    for words in "return probabilities", "returned NaN", "rest of its batch":
        assert any(words in notice for notice in result.notices)


def test_full_runs_stop_at_a_group_that_holds_unless_exhaustive(monkeypatch):
    queried = []

    def square(classifier, batch, plan, keys, norm):
        queried.append(int(plan.length))
        return batch.x

    monkeypatch.setattr(_square, "square", square)
    batches = -(-is_robust("linf").sum() // 8)
    evaluate(linear)
    assert queried == [50] * batches + [1000]
    queried.clear()
    evaluate(linear, exhaustive=True)
    assert queried == [50] * batches + [1000] * batches


def test_losses_are_those_of_the_paper():
    logits = jnp.array([[1.0, 5.0, 2.0, -1.0, 0.0]])
    cross_entropy = -scipy.special.log_softmax(np.float64(logits[0]))[1]
    losses = {
        loss: jax.jit(_apgd.goal_loss)(logits, _apgd.Goal(np.int32(loss), np.array([1]), np.array([2]))).item()
        for loss in _apgd.Loss
    }
    assert np.logaddexp(0, losses[_apgd.Loss.CROSS_ENTROPY]) == pytest.approx(cross_entropy, rel=1e-5)
    assert losses[_apgd.Loss.DLR] == pytest.approx(-(5 - 2) / (5 - 1))
    assert losses[_apgd.Loss.TARGETED_DLR] == pytest.approx(-(5 + 1) / (5 - (1 + 0) / 2))


@pytest.mark.parametrize(
    ("features", "image"),
    [((28, 20, 3), (28, 20, 3)), ((3, 28, 20), (28, 20, 3)), ((784,), (28, 28, 1)), ((7,), (1, 7, 1))],
)
def test_square_finds_the_image_in_any_layout(features, image):
    grid = _square.grid_for(features)
    assert grid.image_shape() == image
    np.testing.assert_array_equal(np.sort(np.ravel_multi_index(grid, image), axis=None), range(np.prod(image)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"eps": 0.0}, ValueError, "eps"),
        ({"norm": "Linf"}, ValueError, "norm"),
        ({"draws": 1}, ValueError, "draws"),
        ({"eps": np.array([0.1, 0.2])}, ValueError, "once for each radius"),
        ({"logits_fn": lambda x, key: linear(x)}, TypeError, r"called as logits_fn\(x\), .* only if draws"),
        ({"logits_fn": lambda x: linear(x), "draws": 2}, TypeError, r"called as logits_fn\(x, key\)"),
        ({"bounds": (np.nan, 1)}, ValueError, "bounds must not hold NaN"),
        ({"x": 255 * X}, ValueError, "x must lie within bounds"),
        ({"x": np.uint8(X)}, TypeError, "x must be"),
        ({"x": X * np.nan}, ValueError, "x must be finite"),
        ({"x": X[:0], "labels": LABELS[:0]}, ValueError, "at least one example"),
        ({"labels": LABELS + 1}, ValueError, r"labels must be in \[0, 5\), got 5"),
        ({"labels": np.eye(5, dtype=int)[LABELS]}, ValueError, "labels must have shape"),
        ({"logits_fn": functools.partial(linear, w=W[:, :1])}, ValueError, "two classes"),
        ({"logits_fn": functools.partial(linear, w=W[:, 0])}, ValueError, r"logits_fn\(x\) must have shape"),
    ],
)
def test_mistakes_name_the_argument(options, error, message):
    with pytest.raises(error, match=message):
        evaluate(**{"logits_fn": linear} | options)


def test_it_refuses_to_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: evaluate(functools.partial(linear, w=w)).accuracy)(W)
