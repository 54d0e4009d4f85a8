"""`fit` and `load_model` for a user's own model."""

import dataclasses
import functools
import itertools
import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from sneppx_jax.train import Recipe, TrainConfig, fit, load_model, ordered_batches, shuffled_batches, sweep
from sneppx_jax.train.loop import Loop
from tests.train import models
from tests.train.helpers import by_hand, contents, losses, quadratic, records, refused
from tests.train.models import arrays

run = functools.partial(fit, progress=False)

IN_EVALUATION = {
    models.nnx_recipe: models.squared_error,
    models.linen_recipe: lambda variables, batch: models.squared_error(
        functools.partial(models.LinenNet().apply, variables, train=False), batch
    ),
    models.equinox_recipe: lambda model, batch: models.equinox_loss(model, batch, None),
}


@pytest.mark.parametrize("make", IN_EVALUATION, ids=lambda make: make.__name__)
def test_each_librarys_model_resumes_exactly_and_loads_as_it_was_scored(make, tmp_path):
    whole = run(make(0.05), steps=6, out=tmp_path, seed=3, checkpoint_every=3)
    shutil.rmtree(tmp_path / "checkpoints/6")
    resumed = run(make(0.05), out=tmp_path)
    assert losses(tmp_path) == [record["loss"] for record in whole.records]
    loaded = load_model(tmp_path, recipe=make(0.05))
    chex.assert_trees_all_equal(arrays(whole.model), arrays(resumed.model), arrays(loaded))

    all_rows = jax.tree.map(lambda *x: np.concatenate(x), *make(0.05).held_out)
    for model in whole.model, loaded:
        np.testing.assert_allclose(IN_EVALUATION[make](model, all_rows), whole.metrics["val_loss"], rtol=1e-5)


def regression(**changes):
    """Haiku's names have slashes. A batch has a scalar, and the last held-out one has a single row."""

    def loss_fn(model, batch, key):
        error = batch["scale"] * (batch["x"] @ model["mlp/~/linear"]["w"] - batch["x"][:, :2])
        return jnp.mean(error**2), {"$\\bias[/b]$": error.mean()}

    def with_scale(x):
        return {"x": x, "scale": 2.0}

    x = np.random.default_rng(0).normal(size=(25, 4)).astype(np.float32)
    batch = shuffled_batches(x[:20], 4)
    recipe = Recipe(
        init=lambda key: {"mlp/~/linear": {"w": jax.random.normal(key, (4, 2))}},
        loss_fn=loss_fn,
        optimizer=optax.contrib.muon(0.1),
        batch=lambda seed, step: with_scale(batch(seed, step)),
        held_out=[with_scale(rows) for rows in ordered_batches(x[20:], 4)],
    )
    return dataclasses.replace(recipe, **changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return fit(regression(), steps=4, eval_every=2, out=tmp_path_factory.mktemp("recipe"))


def test_a_losss_metrics_are_taken_on_held_out_data_and_plotted(finished):
    x = np.concatenate([batch["x"] for batch in regression().held_out])
    error = 2 * (x @ np.asarray(load_model(finished.folder, recipe=regression())["mlp/~/linear"]["w"]) - x[:, :2])
    last = records(finished.folder)[-1]
    np.testing.assert_allclose([last["val_loss"], last["val_$\\bias[/b]$"]], [np.mean(error**2), error.mean()], 1e-5)
    assert last == finished.metrics | {"step": 4}

    panels = {axes.get_ylabel(): [list(line.get_xdata()) for line in axes.lines] for axes in finished.plot().axes}
    assert panels == {name: [[1, 2, 3, 4], [2, 4]] for name in ("loss", "$\\bias[/b]$")}
    assert (finished.folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert repr(finished).startswith("RecipeResult(model=<dict of 32 bytes>, step=4, metrics={'loss': ")


def test_a_sharded_run_follows_the_unsharded_one(finished):
    sharded = run(regression(), steps=4, sharding="full")
    assert sharded.model["mlp/~/linear"]["w"].addressable_shards[0].data.shape == (2, 2)
    np.testing.assert_allclose(sharded.metrics["val_loss"], finished.metrics["val_loss"], 1e-4)


def test_a_folder_takes_only_its_own_recipe(finished, capsys):
    out, before = finished.folder, contents(finished.folder)
    for change, message in [({"optimizer": optax.sgd(0.1)}, "code was different"), ({"held_out": []}, "data was diff")]:
        with pytest.raises(ValueError, match=message):
            run(regression(**change), out=out)
    with pytest.raises(ValueError, match="seed was 0, not 1"):
        run(regression(), out=out, seed=1)
    with pytest.raises(ValueError, match="it was trained by a recipe"):
        run(TrainConfig(), out=out)
    assert "load_model(folder, recipe=recipe)" in refused(capsys, "generate", out, "a")
    assert contents(out) == before


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"w": np.ones((2, 4))}, r"linear.w has shape \(4, 2\), not \(2, 4\)"),
        ({"w": np.ones((4, 2)), "b": np.ones(2)}, "it has no mlp/~/linear.b"),
    ],
)
def test_another_model_does_not_load(finished, layer, message):
    with pytest.raises(ValueError, match=message):
        load_model(finished.folder, recipe=regression(init=lambda key: {"mlp/~/linear": layer}))


def test_a_trial_loads_from_its_folder_with_its_average_and_all_its_layers(tmp_path):
    def recipe(lr, names="ab", average=1.0):
        layers = dict.fromkeys(names, 1.0)
        return Recipe(init=lambda key: layers, loss_fn=lambda m, *_: m["a"], optimizer=optax.sgd(lr), average=average)

    (trial,) = sweep(recipe, {"lr": [0.5]}, steps=2, out=tmp_path, progress=False).trials
    assert load_model(trial.folder, recipe=recipe(0.5, average=None)) == {"a": 0.25, "b": 1}
    with pytest.raises(ValueError, match="it also has b"):
        load_model(trial.folder, recipe=recipe(0.5, names="a"))


def test_after_an_upgrade_a_recipe_must_give_its_first_losses_again(tmp_path):
    assert run(quadratic(0.1), steps=8, out=tmp_path, stop=lambda: True).step == 1
    run(quadratic(0.1), steps=3, out=tmp_path)
    manifest = tmp_path / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"code_sha256": {"jax 0.1": ""}}))
    with pytest.raises(ValueError, match="gave other losses"):
        run(quadratic(0.2), steps=8, out=tmp_path)
    result = run(quadratic(0.1), steps=8, out=tmp_path)
    history, score, total = by_hand(0.1, 0)
    found = [*losses(tmp_path), result.metrics["val_loss"], result.model.sum()]
    np.testing.assert_allclose(found, [*history, score, total], 1e-5)


def test_a_model_that_exists_trains_outside_the_program_and_stays_as_it_was(monkeypatch):
    model, keys = models.Net(nnx.Rngs(0)), []
    recipe = dataclasses.replace(models.nnx_recipe(0.05), init=lambda key: keys.append(key) or model, held_out=[])
    monkeypatch.setattr("sneppx_jax.train.recipe_runs._MAX_CONSTANT_BYTES", 0)
    trained = run(recipe, steps=2).model
    chex.assert_trees_all_equal(arrays(model), arrays(models.Net(nnx.Rngs(0))))
    assert not all(isinstance(key, jax.core.Tracer) for key in keys)
    assert trained.first.kernel is trained.second.kernel
    assert 0 < abs(trained.first.kernel[...] - model.first.kernel[...]).max() < 0.11


def test_a_convolution_trains_outside_any_loop_where_xla_would_be_slow(monkeypatch):
    def loss_fn(w, x, key):
        return jnp.mean((jnp.convolve(jnp.ones(4), w) - x) ** 2)

    programs, resume = [], Loop.resume
    monkeypatch.setattr(Loop, "resume", lambda loop, **_: programs.append(loop.compile().as_text()) or resume(loop))
    result = run(dataclasses.replace(quadratic(0.1), loss_fn=loss_fn, held_out=[]), steps=8)
    np.testing.assert_allclose([record["loss"] for record in result.records], by_hand(0.1, 0)[0], 1e-5)
    assert " while(" not in programs[0]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"steps": None}, "needs steps"),
        ({}, {"eval_every": 0}, "eval_every must be"),
        ({}, {"seed": -1}, "seed must be"),
        ({}, {"sharding": "all"}, "sharding must be"),
        ({"batch": lambda seed, step: np.ones(3)}, {"sharding": "data"}, "multiple of 2 rows"),
        ({"batch": lambda seed, step, rows=itertools.count(): next(rows)}, {}, "two different batches"),  # noqa: B008
        ({"batch": [np.ones(3)]}, {}, "batch must be a function"),
        ({"held_out": (np.ones(3), np.ones(3))}, {}, "list of batches"),
        ({"init": nnx.Dropout(0.1)}, {}, "lambda key: model"),
        ({"optimizer": optax.sgd}, {}, "must be an Optax optimizer"),
        ({"average": -1.0}, {}, "average must be"),
        ({"loss_fn": lambda w, x: w.sum()}, {}, r"called as loss_fn\(model, batch, key\), but: too many"),
        ({"score": lambda w, x, key: w.sum()}, {}, r"called as score\(model, batch\), but: missing .* 'key'"),
        ({"batch": lambda step: np.ones(3)}, {}, r"called as batch\(seed, step\)"),
        ({"batch": lambda seed, step: {"name": "cat"}}, {}, r"batch\['name'\] must hold numbers"),
        ({"loss_fn": lambda w, x, key: (w.sum(), x)}, {}, "Return metrics in a dict"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, changes, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(dataclasses.replace(quadratic(0.1), **changes), **{"steps": 2, "out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


def test_a_dataset_gives_the_batches_of_its_columns_in_a_new_order_each_epoch():
    columns = {"x": np.arange(14).reshape(7, 2), "y": list(range(7))}
    examples = [{"x": [2 * y, 2 * y + 1], "y": y} for y in range(7)]
    chex.assert_trees_all_equal(ordered_batches(columns, 3), ordered_batches(examples, 3))
    batch = shuffled_batches(examples, 10)(seed=1, step=2)
    chex.assert_trees_all_equal(batch, shuffled_batches(columns, 10)(seed=1, step=2))

    batch_of = shuffled_batches(np.arange(7), 3)
    epochs = [np.concatenate([batch_of(seed, step) for step in range(7)]).reshape(3, 7) for seed in (0, 1)]
    np.testing.assert_array_equal(np.sort(epochs), np.broadcast_to(np.arange(7), (2, 3, 7)))
    assert len(np.unique(np.concatenate(epochs), axis=0)) == 6


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.ones(3), np.ones(4)), "a row for each example"),
        (iter([1]), "could not resume"),
        ([], "no examples"),
        ([[1, 2], [1]], r"example 1 has shape \(1,\)"),
        ([{"text": "a"}], r"data\['text'\] must hold numbers"),
    ],
)
def test_unusable_data_is_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ordered_batches(data, 2)
