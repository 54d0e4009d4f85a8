"""Successive halving, against the same decisions made in NumPy."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest

from sneppx_jax._core import writing
from sneppx_jax.cli import main
from sneppx_jax.train import TrainConfig, sweep
from sneppx_jax.train.loop import Loop
from tests.train.helpers import SMALLEST, batch, by_hand, losses, quadratic, records

pytestmark = pytest.mark.usefixtures("shared_compilations")

RATES = [0.003, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.1]
FIRST_OPTIONS = {"steps": 6, "seeds": 2, "halving": 3, "cuts": [2, 6], "checkpoint_every": 4}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("sneppx_jax.train.sweeps.search.PLOTTED_TRIALS", 0)
    monkeypatch.setattr("sneppx_jax.train.report.save_figure", lambda *_: None)


def run(rates=RATES, what=quadratic, **options):
    return sweep(what, rates and {"lr": rates}, **{"progress": False} | options)


def ranking(result):
    return [(row.settings["lr"], row.steps) for row in result.rows]


def halved_by_hand(rungs, rates=RATES):
    """Each rate with the step where it ends, best first. A rung is its steps and its number of seeds."""
    stopped = []
    for step, seeds in rungs:
        rates = sorted(rates, key=lambda lr: np.mean([by_hand(lr, seed, steps=step)[1] for seed in range(seeds)]))
        places = 0 if (step, seeds) == rungs[-1] else -(-len(rates) // 3)
        rates, stopped = rates[:places], [(lr, step) for lr in rates[places:]] + stopped
    return stopped


def test_the_best_third_goes_on_under_one_vmap(monkeypatch):
    chunks, resume = [], Loop.resume
    monkeypatch.setattr(Loop, "resume", lambda loop: chunks.append(len(loop.runs)) or resume(loop))
    rates = np.geomspace(0.003, 1.1, 27).round(4).tolist()
    result = run(rates, seeds=3, steps=10, halving=3)
    assert ranking(result) == halved_by_hand([(3, 1), (9, 1), (10, 2), (10, 3)], rates)
    assert [len(row.trials) for row in result.rows] == [3, 2, 2] + [1] * 24
    assert (chunks, result.total_steps) == ([27, 9, 3, 3, 1], 27 * 3 + 9 * 6 + 3 * (1 + 10) + 10)
    for trial in result.trials:
        history, score, total = by_hand(trial.settings["lr"], trial.seed, steps=trial.steps)
        found = [*trial.losses, trial.score, trial.load_model().sum()]
        np.testing.assert_allclose(found, [*history, score, total], 1e-4)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The folder of a sweep as a kill would leave it, before each of its writes; and last as it ended."""
    root, copies, write = tmp_path_factory.mktemp("halving"), [], writing.write

    def copy():
        copies.append(shutil.copytree(root / "sweep", root / str(len(copies))))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "write", lambda *args, **options: copy() or write(*args, **options))
        patch.setattr("sneppx_jax.train.sweeps.search.PLOTTED_TRIALS", 0)
        run(RATES[3:7], out=root / "sweep", **FIRST_OPTIONS)
    return [*copies, root / "sweep"]


def test_a_kill_before_any_write_changes_nothing(killed, monkeypatch):
    *copies, whole = killed
    places, resume = set(), Loop.resume

    def note_places(loop):
        places.update(
            (run.steps, len(loop.runs), index, run.folder.path.name)
            for index, run in enumerate(loop.runs)
            if run.folder
        )
        resume(loop)

    monkeypatch.setattr(Loop, "resume", note_places)
    assert len(copies) > 25
    for folder in copies:
        has_begun = any(path.stat().st_size for path in folder.glob("*/metrics.jsonl"))
        run(None, out=folder) if has_begun else run(RATES[6:2:-1], out=folder, **FIRST_OPTIONS)
        assert (folder / "results.csv").read_bytes() == (whole / "results.csv").read_bytes()
        for log in whole.glob("*/metrics.jsonl"):
            assert losses(folder / log.parent.name) == losses(log.parent)
    assert len(places) == 4 + 2 + 1  # In each rung, a trial always had the same place in a chunk of the same width.


def test_more_steps_and_settings_keep_the_cuts_and_halving_can_be_turned_off(killed, tmp_path):
    out = shutil.copytree(killed[-1], tmp_path / "sweep")
    assert json.loads((out / "sweep.json").read_text())["format_version"] == 3
    rungs = [(2, 1), (6, 1), (9, 2)]
    assert ranking(run(None, steps=9, out=out)) == halved_by_hand(rungs, RATES[3:7])
    assert ranking(run(out=out)) == halved_by_hand(rungs)
    for trial in run(None, halving=1, out=out).trials:
        np.testing.assert_allclose(trial.losses, by_hand(trial.settings["lr"], trial.seed, steps=9)[0], 1e-4)
    assert json.loads((out / "sweep.json").read_text())["format_version"] == 2


def test_trials_that_passed_a_cut_without_a_score_take_no_place(tmp_path):
    run([0.01], steps=4, out=tmp_path)
    assert ranking(run([0.01, 0.02, 0.3], steps=6, halving=2, cuts=[2], out=tmp_path)) == [
        (0.3, 6),
        (0.01, 6),
        (0.02, 2),
    ]


def test_when_the_last_survivor_diverges_on_any_seed_the_next_best_goes_on():
    def recipe(lr):
        def spoilt(seed, step):
            return batch(seed, step) * (np.nan if (lr, seed, step) == (0.3, 1, 4) else 1)

        return dataclasses.replace(quadratic(lr), batch=spoilt)

    result = run([0.01, 0.1, 0.3, 1e30], recipe, steps=6, seeds=2, halving=4, cuts=[2])
    assert ranking(result) == [(0.1, 6), (0.01, 2), (0.3, 6), (1e30, None)]
    assert [row.diverged for row in result.rows] == [0, 0, 1, 1]


def test_a_stopped_sweep_has_no_scores_and_goes_on_later(tmp_path):
    stopped = run([0.01, 0.3], steps=6, halving=2, cuts=[3], out=tmp_path, stop=lambda: True)
    assert (stopped.total_steps, stopped.best.scores, (tmp_path / "results.csv").exists()) == (2, [], False)
    assert ranking(run(None, out=tmp_path)) == [(0.3, 6), (0.01, 3)]


def test_the_command_halves_a_config(text, tmp_path, capsys):
    options = "--lr 1e-6 0.05 --warmup-steps 0 --steps 3 --halving 2 --cuts 2 --memory 1".split()  # noqa: SIM905
    assert main(["sweep", *SMALLEST, *options, "--data", str(text), "--out", str(tmp_path)]) == 0
    assert main(["sweep", "--out", str(tmp_path), "--steps", "4"]) == 0
    assert "Halving took 6 of the whole grid's 8 steps." in capsys.readouterr().out
    table = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert [(row["lr"], row["steps"]) for row in table] == [("0.05", "4"), ("1e-06", "2")]
    assert len(records(tmp_path / "lr=1e-06,seed=0")) == 2
    with pytest.raises(ValueError, match="cannot be swept too"):
        sweep(TrainConfig(data=text, context=8), {"steps": [2, 3]}, halving=2, out=tmp_path / "other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"halving": 0}, "halving must be at least 1"),
        ({"halving": True}, "halving must be an integer"),
        ({"cuts": [2]}, "cuts needs halving"),
        ({"halving": 3, "cuts": 2}, "list of one or more steps"),
        ({"halving": 3, "cuts": [0.5]}, "cuts must be an integer"),
        ({"halving": 3, "cuts": [8]}, "over all its seeds, 8"),
        ({"halving": 3, "cuts": [12], "seeds": 2}, "multiples of steps, 8"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run([0.1], steps=8, out=tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()
