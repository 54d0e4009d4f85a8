"""Folders that commit 628fbeb wrote still open and continue.

version_1.tar.xz has them, without their plots and with their paths made relative. Its expected.json has what that
commit gave for each run: some logits of its model, and its losses when continued to step 4.
"""

import csv
import dataclasses
import functools
import json
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from sneppx_jax.cli import main
from sneppx_jax.train import TrainConfig, fit, load_model, sweep
from tests.train.helpers import by_hand, losses, quadratic


@pytest.fixture
def expected(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("version_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def swept_rates(folder):
    return sorted(float(row["lr"]) for row in csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))


@pytest.mark.parametrize("name", ["run", "lora", "full"])
def test_a_run_opens_and_continues_without_its_options(expected, name, monkeypatch):
    monkeypatch.setattr("sneppx_jax.data.windows.MAX_TABLE", 0)  # It keeps its order of windows, however many it has.
    logits = jax.jit(lambda model, tokens: model(tokens))(load_model(name), np.array([list(b"the q")]))
    np.testing.assert_allclose(logits[0, -1, :8], expected[name]["logits"], atol=1e-4)
    fit(TrainConfig(out=Path(name), data=Path("text.txt"), steps=4), progress=False)
    np.testing.assert_allclose(losses(Path(name)), expected[name]["losses"], rtol=1e-4)


def test_a_sweep_of_a_config_continues_and_grows(expected):
    assert main(["sweep", "--out", "sweep", "--data", "text.txt", "--steps", "4"]) == 0
    trial = "sweep/lr=0.1,seed=0"
    np.testing.assert_allclose(losses(Path(trial)), expected[trial]["losses"], rtol=1e-4)
    assert main(["sweep", "--out", "sweep", "--lr", "0.03", "0.3"]) == 0
    assert swept_rates("sweep") == [0.01, 0.03, 0.1, 0.3]


@pytest.mark.usefixtures("expected")
def test_a_sweep_of_a_recipe_opens_and_continues_unless_it_was_edited():
    def edited(lr):
        return dataclasses.replace(quadratic(lr), loss_fn=lambda w, x, key: jnp.mean(abs(w.sum() - x)))

    with pytest.raises(ValueError, match="its code was different"):
        sweep(edited, {"lr": [0.1]}, steps=4, out="recipe", progress=False)
    for steps in 4, 8:
        (trial,) = sweep(quadratic, {"lr": [0.1]}, steps=steps, out="recipe", progress=False).trials
        history, score, total = by_hand(0.1, 0, steps=steps)
        np.testing.assert_allclose(
            [*trial.losses, trial.score, trial.load_model().sum()], [*history, score, total], 1e-5
        )
    assert swept_rates("recipe") == [0.01, 0.1]


def test_a_trial_of_version_1_loads_in_the_mode_that_it_was_scored_in(tmp_path):
    def recipe(lr, tied=False):
        def init(key):
            model = nnx.BatchNorm(1, rngs=nnx.Rngs(key))
            if tied:
                model.bias = model.scale
            return model

        return dataclasses.replace(quadratic(lr), init=init, loss_fn=lambda model, x, key: model(x[:, None]).var())

    def run(steps, **options):
        function = functools.partial(recipe, **options)
        return sweep(function, {"lr": [0.1]}, steps=steps, out=tmp_path, progress=False).trials[0]

    manifest = run(1).folder / "run.json"
    as_version_1 = {"format_version": 1, "code_sha256": {"0.10.2": ""}}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | as_version_1))
    with pytest.raises(ValueError, match="trained as separate copies"):
        run(1, tied=True)
    assert [run(steps).load_model().use_running_average for steps in (1, 1, 2)] == [False, False, True]
