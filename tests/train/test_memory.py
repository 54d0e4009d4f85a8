"""The model with every stage on, and the memory that ARC and FM add to a run."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tyro
from flax import nnx
from jax.sharding import AxisType

import sneppx_jax as sx
from sneppx_jax.cli import main
from sneppx_jax.model import STAGES, Sneppx
from sneppx_jax.train import Batch, TrainConfig, TrainState, fit, load_model, train_step
from tests.train.helpers import started, stored

TEXT = b"the quick brown fox jumps over it\n" * 30
TOKENS = np.frombuffer(TEXT, np.uint8)[:64].reshape(4, 16).astype(np.int32)
OPTIONS = (
    "--steps 80 --batch-size 4 --context 16 --warmup-steps 0 --privacy-seed 7 --model.width 16 --model.num-layers 1 "
    "--optimizer adamw --model.ngrams.orders --model.init-scale 1 --model.embedding-gain 1 --model.ser.expansion 4 "
    "--model.ser.num-experts 8 "
    "--model.hss.levels 1 --model.arc.false-positive-rate 0.2 --model.fm.capacity 32 --model.fm.num-nodes 2 "
    f"--model.fm.sync-every 20 --model.fm.rounds 3 --model.fm.epsilon 30 --model.stages {' '.join(STAGES)}"
).split()
forward = jax.jit(Sneppx.forward)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    (path := tmp_path_factory.mktemp("data") / "text.txt").write_bytes(TEXT)
    return [*OPTIONS, "--data", str(path), "--out", str(tmp_path_factory.mktemp("run"))]


@pytest.fixture(scope="module")
def config(arguments):
    config = tyro.cli(TrainConfig, args=arguments)
    fit(config, progress=False)
    return config


@pytest.fixture(scope="module")
def model(config):
    return load_model(config.out)


def test_a_checkpoint_holds_a_memory_that_is_in_use(config, model):
    output, seen = jax.jit(Sneppx.observe)(model, TOKENS)
    guard, controller = model.memory[0]["arc"], model.memory[0]["fm"]
    assert 0.05 < jax.jit(sx.arc.Guard.project)(guard, seen.blocks[0]["arc"])[1].mean() < 0.6
    assert seen.blocks[0]["fm"].match.hit.mean() > 0.5
    assert (controller.step, controller.budget.rounds_left, controller.shared.filled.any()) == (80, 0, True)
    assert controller.budget.epsilon_spent() == pytest.approx(30, rel=1e-3)
    assert sx.tensor.cross_entropy(output.logits[:, :-1], TOKENS[:, 1:]) < 1.5
    weights = (sx.train.split_memory(m)[0] for m in (model, started(config).state.average))
    assert all(np.any(a != b) for a, b in zip(*map(jax.tree.leaves, weights), strict=True))


def test_no_later_token_and_no_other_sequence_changes_a_logit(model):
    before, rng = forward(model, TOKENS).logits, np.random.default_rng(0)
    for position in range(1, 16):
        tokens = rng.integers(256, size=TOKENS.shape, dtype=np.int32)
        tokens[1, :position] = TOKENS[1, :position]
        np.testing.assert_array_equal(forward(model, tokens).logits[1, :position], before[1, :position])


def test_decoding_equals_the_whole_sequence(model):
    def step(state, token):
        logits, _, state = model.forward(token[None, None], state)
        return state, logits[0, 0]

    _, logits = jax.lax.scan(step, model.init_state(1), TOKENS[2])
    np.testing.assert_allclose(logits, forward(model, TOKENS).logits[2], atol=1e-4)


def test_a_resumed_run_has_the_same_memory_and_budget_whenever_it_evaluates(config, tmp_path):
    other = dataclasses.replace(config, out=tmp_path)
    fit(dataclasses.replace(other, steps=30), progress=False)
    assert load_model(tmp_path).memory[0]["fm"].budget.rounds_left == 2
    fit(other, progress=False)
    chex.assert_trees_all_equal(*(stored(c, 80) for c in (config, other)))


def test_the_command_reports_the_budget(config, arguments, capsys, monkeypatch):
    monkeypatch.setattr("sneppx_jax.cli._run_summary.continue_text", lambda *args, **options: "")
    assert main(["train", *arguments]) == 0
    assert "spent epsilon 30" in capsys.readouterr().out


def test_micro_batches_sharding_and_vmap_leave_the_memory_alone_but_privacy_noise_is_new():
    options = sx.fm.FMOptions(capacity=32, sync_every=1, epsilon=1000.0, num_anchors=2, rounds=1)
    config = sx.model.SneppxConfig(width=8, num_layers=1, stages=("arc", "fm"), fm=options)
    optimizer, batch = sx.optim.sgd(0.1), Batch(TOKENS, TOKENS, np.arange(16) < np.array([[16], [9], [0], [3]]))
    state = jax.jit(lambda key: TrainState.create(Sneppx(config, rngs=nnx.Rngs(key)), optimizer, key))(
        jax.random.PRNGKey(0)
    )
    step = functools.partial(train_step, optimizer=optimizer)
    trials = jax.jit(jax.vmap(step, (0, None)))(jax.tree.map(lambda x: np.stack([x, x]), state), batch)[0].model
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        placed = jax.device_put(state, jax.P()), jax.device_put(batch, jax.P("data"))
        sharded = jax.jit(functools.partial(step, micro_batches=2))(*placed)[0].model

    models = [jax.tree.map(lambda x, i=i: x[i], jax.device_get(trials)) for i in (0, 1)] + [jax.device_get(sharded)]
    noisy = [model.memory[0]["fm"].shared.values for model in models]
    assert (noisy[0] != noisy[1]).any()
    assert (noisy[0] != noisy[2]).any()
    rest = [(m.with_memory(None), m.memory[0]["arc"], m.memory[0]["fm"].banks) for m in models]
    chex.assert_trees_all_close(*rest, atol=1e-5)
    assert rest[0][2].filled.sum() > 5


def test_a_memory_from_another_model_is_refused(model):
    with pytest.raises(ValueError, match="memory must come from this model"):
        model.with_memory(model.memory * 2)
    with pytest.raises(ValueError, match="has no memory"):
        model.with_memory(None).remember(None)
    assert not any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(model.with_memory(None)))
