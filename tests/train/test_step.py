import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sneppx_jax as sx
from sneppx_jax.train import Batch, TrainState, train_step

SGD = sx.optim.sgd(1.0)
KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(256, size=(4, 9))


def masked_mean(w, batch, key):
    losses, mask = batch
    return (w * losses * mask).sum() / mask.sum(), mask.sum()


def step(batch, loss_fn=masked_mean, **options):
    return train_step(TrainState.create(jnp.float32(1), SGD, KEY), batch, optimizer=SGD, loss_fn=loss_fn, **options)


def small_model(**options):
    return sx.model.Sneppx(sx.model.SneppxConfig(width=16, num_layers=1, **options), rngs=nnx.Rngs(0))


def test_accumulation_weighs_tokens_and_not_micro_batches():
    losses, mask = (jnp.array([[4.0, 9, 9], [0, 0, 0], [9, 9, 9]]), jnp.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]]))
    state, metrics = step((losses, mask), micro_batches=3)
    assert (metrics.loss, metrics.grad_norm, state.model, state.step) == (1, 1, 0, 1)


def test_accumulation_equals_the_whole_batch():
    state = TrainState.create(small_model(ser=sx.ser.SEROptions(balance_coefficient=0)), SGD, KEY)
    batch = Batch(TOKENS[:, :-1], TOKENS[:, 1:], np.arange(8) < np.array([[8], [1], [3], [0]]))
    whole, parts = (
        jax.jit(functools.partial(train_step, optimizer=SGD, micro_batches=n))(state, batch) for n in (1, 4)
    )
    chex.assert_trees_all_close((whole[0].model, whole[1]), (parts[0].model, parts[1]), atol=1e-5)


def test_nothing_clips_unless_asked():
    batch = jnp.array([10.0]), jnp.array([1])
    assert step(batch)[0].model == -9
    state, metrics = step(batch, clip_norm=2.0)
    assert (state.model, metrics.grad_norm) == (-1, 10)


def test_every_step_gets_a_new_key():
    def noise(w, batch, key):
        return w * jax.random.normal(key), 1

    state, first = step((), noise)
    _, second = train_step(state, (), optimizer=SGD, loss_fn=noise)
    assert first.grad_norm != second.grad_norm


def test_mixed_precision_keeps_float32_parameters():
    state, batch = TrainState.create(small_model(), SGD, KEY), Batch(TOKENS[:, :-1], TOKENS[:, 1:])
    full, mixed = (jax.jit(functools.partial(train_step, optimizer=SGD, compute_dtype=t)) for t in (None, "bfloat16"))
    after, metrics = mixed(state, batch)
    chex.assert_trees_all_equal_dtypes(after.model, state.model)
    chex.assert_trees_all_close(metrics, full(state, batch)[1], rtol=0.03)
    assert "xbf16>" in next(
        line for line in mixed.lower(state, batch).as_text().splitlines() if "@sneppx_attention" in line
    )


def test_a_sweep_is_one_vmap():
    def final(lr):
        optimizer = sx.optim.sgd(lr)
        state = TrainState.create(jnp.float32(1), optimizer, KEY)
        one = functools.partial(train_step, optimizer=optimizer, loss_fn=lambda w, batch, key: (w**2 / 2, 1))
        return jax.lax.scan(one, state, length=3)[0].model

    np.testing.assert_allclose(jax.vmap(final)(jnp.array([0.1, 0.5])), [0.9**3, 0.5**3], rtol=1e-6)


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"compute_dtype": "float16"}, {"clip_norm": -1.0}])
def test_mistakes_name_the_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        step((jnp.ones(3), jnp.ones(3)), **options)


@pytest.mark.parametrize("second", [jnp.float32(1), 0.5, jnp.ones(2, int), jnp.bool(True), "8"])
def test_a_second_result_that_is_no_count_is_refused(second):
    with pytest.raises(TypeError, match=r"must be an integer.*metrics in a dict"):
        step((), lambda w, batch, key: (w, second))


def test_a_third_result_that_nothing_can_use_is_refused():
    with pytest.raises(TypeError, match="third result"):
        step((), lambda w, batch, key: (w, 1, w))


def test_metrics_in_a_dict_are_averaged_like_the_loss():
    def with_share(w, batch, key):
        values, mask = batch
        return *masked_mean(w, batch, key), {"large": ((values > 2) * mask).sum() / mask.sum()}

    batch = jnp.array([[4.0, 9, 9], [0, 0, 0], [9, 9, 9]]), jnp.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]])
    assert step(batch, with_share)[1] == step(batch, with_share, micro_batches=3)[1] == (1, 1, {"large": 0.25})
