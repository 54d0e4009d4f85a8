"""jax-privacy's DP-SGD trains our models through our kernels. `make test-privacy` runs this in its own environment."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

import sneppx_jax as sx
from tests.zoo import tiny

pytestmark = pytest.mark.privacy
jax_privacy = pytest.importorskip("jax_privacy")
example = pytest.importorskip("experiments.private_training")

TOKENS = np.random.default_rng(0).integers(99, size=(4, 17), dtype=np.int32)


def sneppx():
    config = sx.model.SneppxConfig(width=32, num_layers=1, stages=sx.model.STAGES)
    return example.next_byte_loss, sx.model.Sneppx(config, rngs=nnx.Rngs(0)), TOKENS


def adapters_over_int8():
    base = tiny.with_random_weights(tiny.config("llama", num_hidden_layers=1)).quantized("int8")
    adapters = jax.tree.map(lambda x: x + 0.1, sx.zoo.init_lora(base, 2, jax.random.key(0)))

    def loss(adapters, tokens):
        targets = tokens[:, 1:]
        return base.with_lora(adapters).loss(tokens[:, :-1], targets, mask=targets % 3 > 0)

    return loss, adapters, TOKENS


def accelerated_cnn():
    rngs = nnx.Rngs(0)
    pool = functools.partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
    convolutions = nnx.Conv(3, 16, (3, 3), rngs=rngs), jax.nn.relu, pool, nnx.Conv(16, 16, (3, 3), rngs=rngs)
    loss = sx.accelerate(lambda model, images: jnp.mean(model(images) ** 2))
    return loss, nnx.Sequential(*convolutions), jax.random.normal(rngs(), (4, 16, 16, 3))


@pytest.mark.parametrize("case", [sneppx, adapters_over_int8, accelerated_cnn])
def test_the_clipped_sum_is_that_of_each_example_alone(case):
    """The guarantee needs this: under `vmap`, no kernel may let one example reach another's gradient."""
    loss, params, batch = case()
    gradient = jax.jit(lambda params, batch: ravel_pytree(jax.grad(loss)(params, batch))[0])
    alone = np.array([gradient(params, batch[row : row + 1]) for row in range(len(batch))])
    norms = np.linalg.norm(alone, axis=1, keepdims=True)
    clip_norm = float(np.median(norms))
    expected = (alone * np.minimum(1, clip_norm / norms)).sum(0)

    clipped = jax_privacy.clipped_grad(loss, l2_clip_norm=clip_norm, microbatch_size=2)
    lowered = jax.jit(lambda params, batch: ravel_pytree(clipped(params, batch))[0]).lower(params, batch)
    assert "custom_call @sneppx" in lowered.as_text()
    np.testing.assert_allclose(lowered.compile()(params, batch), expected, atol=1e-5 * np.abs(expected).max())


def test_the_example_adds_the_noise_that_it_accounts_for():
    """With plain SGD and a constant gradient, the weights are the sum of the clipped gradients and of the noise."""
    settings = example.Settings(epsilon=1.0, steps=50, batch_size=40, clip_norm=0.5)
    examples = np.full((400, 1), 100, np.float32)
    train = functools.partial(example.train, lambda w, x: w[0] * x.sum(), jnp.zeros(20_000), examples)
    weights = train(settings, optax.sgd(1.0), seed=0)

    multiplier = np.std(weights[1:]) / np.sqrt(settings.steps) * settings.batch_size / settings.clip_norm
    run = jax_privacy.accounting.analysis.DpParams(
        noise_multipliers=float(multiplier), num_samples=400, delta=settings.delta, batch_size=40
    )
    accountant = jax_privacy.accounting.analysis.DpsgdTrainingAccountant(
        jax_privacy.accounting.accountants.RdpAccountantConfig()
    )
    assert accountant.compute_epsilon(settings.steps, run) == pytest.approx(settings.epsilon, rel=0.03)
    assert float(weights[0]) == pytest.approx(-settings.steps * settings.clip_norm, rel=0.1)

    one_step = dataclasses.replace(settings, steps=1)
    assert (train(one_step, optax.sgd(1.0)) != train(one_step, optax.sgd(1.0))).any()


def test_the_example_learns_more_than_the_frequencies_of_bytes(tmp_path, capsys):
    text = b"".join(path.read_bytes() for path in sorted(Path(sx.__file__).parent.rglob("*.py")))[:300_000]
    (tmp_path / "text").write_bytes(text)
    example.main(tmp_path / "text", window=33, settings=example.Settings(steps=120, batch_size=64, learning_rate=0.02))

    frequencies = np.unique(np.frombuffer(text, np.uint8), return_counts=True)[1] / len(text)
    loss = float(capsys.readouterr().out.split()[2])
    assert loss < -(frequencies * np.log(frequencies)).sum() - 0.2
