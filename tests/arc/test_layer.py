import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
from flax import nnx
from sklearn.datasets import load_digits

from sneppx_jax.arc import ARC, ARCConfig, Guard

RNG = np.random.default_rng(0)
MIXING = (np.eye(8) + 0.2 * RNG.normal(size=(8, 8))) * np.logspace(-2, 2, 8)
DATA = (RNG.standard_t(4, size=(40000, 8)) @ MIXING + 3).astype(np.float32)
CLEAN, X = DATA[:20000], DATA[-6:] * np.float32([[1], [1], [1], [1], [30], [-30]])
FITTED = CLEAN[np.random.RandomState(0).permutation(len(CLEAN))[::2]]
project = jax.jit(Guard.project)


@pytest.fixture(scope="module")
def layer():
    return ARC(ARCConfig(input_dim=8, output_dim=3), rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def guard(layer):
    return layer.calibrate(CLEAN)


def test_the_score_is_the_mahalanobis_distance(layer, guard):
    fitted = np.float64(FITTED)
    expected = scipy.spatial.distance.cdist(X, [fitted.mean(0)], "mahalanobis", VI=np.linalg.inv(np.cov(fitted.T)))
    np.testing.assert_allclose(jax.jit(ARC.guard_score)(layer, X, guard), expected[:, 0], rtol=2e-3)


def test_unseen_heavy_tailed_data_is_flagged_at_the_rate(guard):
    assert project(guard, DATA[20000:])[1].mean() == pytest.approx(0.01, abs=0.003)


@pytest.mark.parametrize("kinds", [np.arange(20000) % 2, np.arange(20000) < 10000], ids=["in turn", "sorted"])
def test_the_rate_holds_in_any_order_of_the_rows(layer, kinds):
    clean, unseen = DATA.reshape(2, -1, 8) * np.float32(5 - 4 * kinds)[:, None]
    assert project(layer.calibrate(clean), unseen)[1].mean() == pytest.approx(0.01, abs=0.003)


def test_the_rate_holds_with_few_rows_and_constant_features():
    digits = load_digits().data.astype(np.float32)

    def rate(order):
        return Guard.calibrate(order[:198], 0.05).project(order[198:])[1].mean()

    rates = jax.jit(lambda orders: jax.lax.map(rate, orders))(np.stack([RNG.permutation(digits) for _ in range(40)]))
    assert rates.mean() == pytest.approx(0.05, abs=0.01)


def test_flagged_rows_land_on_the_threshold_and_others_stay(guard):
    x = X.copy()
    x[3, 0] = np.nan
    guarded, flagged = project(guard, x)
    assert flagged.tolist() == [False] * 3 + [True] * 3
    np.testing.assert_array_equal(guarded[:4], [*X[:3], guard.mean])
    np.testing.assert_allclose(jax.jit(Guard.score)(guard, guarded)[4:], guard.threshold, rtol=1e-4)


def test_the_guard_does_not_mask_gradients(guard):
    x, direction = np.stack([X[4], guard.mean]), np.float32(MIXING[:2])
    tangent = jax.jit(lambda x, dx: jax.jvp(lambda x: guard.project(x)[0], (x,), (dx,))[1])(x, direction)
    ahead, behind = (project(guard, x + step * direction)[0] for step in (0.5, -0.5))
    np.testing.assert_allclose(tangent, ahead - behind, rtol=0.01, atol=1e-6)


def test_a_running_guard_settles_at_the_rate_with_small_batches(guard):
    def step(guard, rows):
        rows = jnp.concatenate([2 * rows + 1, jnp.full((1, 8), 1e6)])
        return guard.update(rows, 0.05, jnp.arange(17) < 16), guard.project(rows[:16])[1].mean()

    final, rates = jax.lax.scan(step, guard, DATA.reshape(-1, 16, 8))
    assert rates[500:].mean() == pytest.approx(0.05, abs=0.005)
    np.testing.assert_allclose(np.sqrt(np.diag(final.covariance)), 2 * DATA.std(0), rtol=0.3)


def test_metrics_and_verifier_follow_their_definitions(layer, guard):
    key, call = jax.random.key(1), jax.jit(ARC.__call__)
    y, metrics = jax.jit(ARC.forward)(layer, X, guard, key=key)
    noise = 0.05 * FITTED.std(0, ddof=1) * np.asarray(jax.random.normal(key, (8, 8)))
    mean = np.mean([call(layer, X + draw, guard) for draw in noise], axis=0)
    scores = np.array([1 - scipy.spatial.distance.cosine(a, b) / 2 for a, b in zip(y, mean, strict=True)])
    np.testing.assert_allclose(metrics, [1 / 3, scores.mean(), 1 / 3, np.sqrt(np.mean(np.square(y)))], rtol=1e-5)
    alone = jax.jit(ARC.verify_score)(layer, X[2], guard, key=key)
    assert 1 - alone == pytest.approx(1 - scores[2], abs=3e-7)


@pytest.mark.parametrize("attack_type", ["fgsm", "pgd", "cw"])
def test_simulated_attacks_change_predictions_within_the_ball(layer, attack_type):
    clean = RNG.normal(size=(400, 8)).astype(np.float32)
    x, guard = clean[:40].reshape(4, 10, 8), layer.calibrate(clean)

    @jax.jit
    def run(x):
        attacked = layer.simulate_attack(x, guard, attack_type=attack_type, eps=1.0)
        return attacked, layer(x, guard).argmax(-1) != layer(attacked, guard).argmax(-1)

    attacked, changed = run(x)
    assert np.linalg.norm(attacked - x, 2 if attack_type == "cw" else np.inf, axis=-1).max() <= 1 + 1e-6
    assert changed.mean() > 0.7


def test_clean_and_attacked_outputs_train_the_same_weights(layer, guard):
    attack = {"attack_type": "fgsm", "eps": 0.5, "loss_fn": lambda y: y[:, 0]}

    @jax.jit
    def both(layer):
        attacked = layer.simulate_attack(X, guard, **attack)
        shared = jax.grad(lambda layer: sum(layer.adversarial_outputs(X, guard, **attack)).sum())(layer)
        return shared, jax.grad(lambda layer: (layer(X, guard) + layer(attacked, guard)).sum())(layer)

    shared, separate = both(layer)
    np.testing.assert_allclose(shared.hidden.kernel[...], separate.hidden.kernel[...], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer, guard: layer(X), ValueError, "not calibrated"),
        (lambda layer, guard: layer.forward(X), ValueError, "not calibrated"),
        (lambda layer, guard: layer.guard_score(X), ValueError, "not calibrated"),
        (lambda layer, guard: layer.simulate_attack(X, eps=0.1), ValueError, "not calibrated"),
        (lambda layer, guard: layer(X, CLEAN), TypeError, "guard must be"),
        (lambda layer, guard: layer(X[:, :7], guard), ValueError, "x must have shape"),
        (lambda layer, guard: layer.calibrate(X), ValueError, "needs 198 clean rows"),
        (lambda layer, guard: layer.calibrate(CLEAN * np.inf), ValueError, "finite"),
        (lambda layer, guard: layer.simulate_attack(X, guard, attack_type=1, eps=0.1), ValueError, "attack_type"),
        (lambda layer, guard: layer.simulate_attack(X, guard, attack_type="cw", eps=0), ValueError, "eps"),
        (lambda layer, guard: ARCConfig(false_positive_rate=0.0), ValueError, "false_positive_rate"),
    ],
)
def test_mistakes_name_the_argument(layer, guard, call, error, message):
    with pytest.raises(error, match=message):
        call(layer, guard)
