"""No call erases or contradicts what a folder holds, and whatever ends a run leaves it resumable."""

import csv
import dataclasses
import io
import json
import logging
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_jax.cli import main
from sneppx_jax.model import SneppxConfig
from sneppx_jax.train import LogUniform, Recipe, TrainConfig, fit, orbax_noise, sweep
from sneppx_jax.train.checkpoints import Checkpoints
from sneppx_jax.train.files import locked
from sneppx_jax.train.loop import Loop
from sneppx_jax.train.sweeps.space import expand
from tests.train.helpers import SMALLEST, batch, by_hand, contents, default_handler, losses, quadratic, records, refused

pytestmark = pytest.mark.usefixtures("shared_compilations")


@pytest.fixture
def train(text, tmp_path):
    return ["train", *SMALLEST, "--data", str(text), "--out", str(tmp_path), "--lr", "0.02", "--steps", "2"]


@pytest.fixture(autouse=True)
def no_sample(monkeypatch):
    """Sampling after a run compiles for seconds, and these tests are about what comes before it."""
    monkeypatch.setattr("sneppx_jax.cli._run_summary.continue_text", lambda *args, **options: "")


def run(space, **options):
    return sweep(quadratic, space, **{"steps": 8, "progress": False} | options)


def table(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def test_an_option_that_is_not_given_takes_the_folders_value(train, tmp_path, capsys):
    assert main([*train, "--eval-every", "1"]) == 0
    assert main(["train", "--out", str(tmp_path), "--steps", "3"]) == 0
    assert fit(TrainConfig(out=tmp_path), progress=False).step == 3
    config = TrainConfig(out=tmp_path, steps=4, lr=None, model=SneppxConfig(num_layers=1))
    assert fit(pickle.loads(pickle.dumps(config)), progress=False).step == 4
    assert all("val_bits_per_byte" in record for record in records(tmp_path))

    assert "batch_size was 2, not 8" in refused(capsys, "train", "--out", tmp_path, "--batch-size", 8)
    with pytest.raises(ValueError, match="batch_size was 2, not 8"):
        fit(TrainConfig(out=tmp_path, batch_size=8))


@pytest.mark.parametrize("command", [["train"], ["sweep", "--seeds", "2"]])
def test_an_address_is_refused_before_anything_is_written(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "not a gs:// address" in refused(capsys, *command, "--out", "gs://bucket/run")
    assert list(tmp_path.iterdir()) == []


def test_a_finished_run_without_checkpoints_keeps_its_history(train, tmp_path, capsys):
    assert main(train) == 0
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    assert "history of 2 steps" in refused(capsys, *train)
    assert contents(tmp_path) == before

    (tmp_path / "loss.png").unlink()  # Now it looks like a run that was killed before its first checkpoint.
    assert main([*train, "--steps", "1"]) == 0
    assert (tmp_path / "repeated.jsonl").read_bytes() == before[tmp_path / "metrics.jsonl"]


@pytest.mark.parametrize("sweeping", [False, True])
def test_what_failed_before_its_first_step_gives_way(train, tmp_path, monkeypatch, capsys, sweeping):
    def out_of_memory(*_):
        raise MemoryError

    command = ["sweep", *train[1:]] if sweeping else train
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "advance", out_of_memory)
        assert main([*command, "--batch-size", "64", *["--seeds", "3"] * sweeping]) == 1
    assert main(command) == 0
    assert [len(records(path.parent)) for path in tmp_path.rglob("run.json")] == [2]


def test_a_full_disk_is_one_line_and_the_run_resumes(train, tmp_path):
    """A limit on the size of files fails a write as a full disk does. Only a checkpoint's index is over it."""
    assert main(train) == 0
    before = contents(tmp_path / "checkpoints")
    script = (
        "import resource, sys; from sneppx_jax.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); sys.exit(main(sys.argv[1:]))"
    )
    done = subprocess.run([sys.executable, "-B", "-c", script, *train, "--steps", "3"], capture_output=True, text=True)
    assert done.returncode == 1
    _, line = done.stderr.strip().replace("\n\n", "\n").splitlines()
    assert "cannot save step 3" in line
    assert "File too large" in line
    assert contents(tmp_path / "checkpoints").items() >= before.items()  # Writes under way may leave a draft.
    assert not (tmp_path / "checkpoints/3").exists()
    assert main([*train, "--steps", "3"]) == 0
    assert {entry.name for entry in (tmp_path / "checkpoints").iterdir()} == {"2", "3"}
    assert [record["step"] for record in records(tmp_path)] == [1, 2, 3]


def test_a_write_that_fails_after_the_save_has_failed_prints_nothing(caplog, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    with pytest.raises(OSError, match="full"), orbax_noise.silenced():
        raise OSError("full")
    logging.getLogger("absl").error("_SignalingThread.run() raised an exception")
    logging.getLogger("absl").error("another library's")
    assert caplog.messages == ["another library's"]


def test_a_closed_terminal_does_not_end_a_run(train, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(pipe, write_through=True))
        assert main([*train, "--eval-every", "1"]) == 0
    assert Checkpoints(tmp_path / "checkpoints").steps() == [2]


def test_a_signal_saves_a_sweep_and_a_call_without_a_grid_finishes_it(tmp_path):
    def interrupted(lr):
        def last_batch(seed, step):
            if step == 1 and armed:
                signal.raise_signal(signal.SIGTERM)
            return batch(seed, step)

        return dataclasses.replace(quadratic(lr), batch=last_batch)

    armed = True
    with default_handler(signal.SIGTERM), pytest.raises(SystemExit, match="143"):
        sweep(interrupted, {"lr": [0.1, 0.2, 0.3]}, seeds=2, steps=80, out=tmp_path, memory=1, progress=False)
    assert 0 < Checkpoints(tmp_path / "lr=0.1,seed=0/checkpoints").steps()[0] < 80
    armed = False
    trials = sweep(interrupted, out=tmp_path, progress=False).trials
    assert len(trials) == 6
    for trial in trials:
        np.testing.assert_allclose(losses(trial.folder), by_hand(trial.settings["lr"], trial.seed, steps=80)[0], 1e-4)


def test_the_table_covers_every_call(tmp_path):
    run({"lr": [0.01, 0.1, 1e9]}, out=tmp_path)
    assert len(run({"lr": [0.03]}, out=tmp_path).rows) == 1
    rows = table(tmp_path)
    assert [(row["lr"], row["diverged"]) for row in rows] == [
        ("0.1", "0"),
        ("0.03", "0"),
        ("0.01", "0"),
        ("1000000000.0", "1"),
    ]
    assert [float(row["val_loss_mean"]) for row in rows[:3]] == pytest.approx(
        [by_hand(lr, 0)[1] for lr in (0.1, 0.03, 0.01)]
    )
    run({"lr": [0.03]}, out=tmp_path, steps=9)
    assert [row["steps"] for row in table(tmp_path)[:3]] == ["8", "9", "8"]


def test_the_table_keeps_trials_without_checkpoints_and_ignores_copies(tmp_path):
    old, new = run({"lr": [0.01, 0.1]}, out=tmp_path).trials
    shutil.rmtree(old.folder / "checkpoints")
    backup = shutil.copytree(new.folder, f"{new.folder}.backup")
    run({"lr": [0.1]}, out=tmp_path, steps=9)
    assert [(row["lr"], row["seeds"], row["steps"]) for row in table(tmp_path)] == [
        ("0.1", "1", "9"),
        ("0.01", "1", "8"),
    ]
    assert (len(records(new.folder)), len(records(tmp_path / backup))) == (9, 8)
    with pytest.raises(ValueError, match="give the ranges again"):
        run(None, out=tmp_path, samples=5)


def test_a_seed_that_diverged_counts_against_its_setting_whatever_the_steps(tmp_path):
    def recipe(lr):
        def spoilt(seed, step):
            return batch(seed, step) * (np.nan if (seed, step) == (1, 5) else 1)

        return dataclasses.replace(quadratic(lr), batch=spoilt)

    options = {"seeds": 2, "out": tmp_path, "checkpoint_every": 4, "progress": False}
    for steps in 8, 2:
        (row,) = sweep(recipe, {"lr": [0.1]}, steps=steps, **options).rows
        assert (len(row.trials), row.diverged, row.steps) == (2, 1, 8)
    sweep(recipe, {"lr": [0.2]}, steps=3, **options)
    assert [(row["lr"], row["seeds"], row["diverged"]) for row in table(tmp_path)] == [
        ("0.2", "2", "0"),
        ("0.1", "2", "1"),
    ]


def test_the_command_adds_to_the_grid_that_the_folder_has(train, tmp_path):
    assert main(["sweep", *train[1:], "--weight-decay", "0", "0.1", "--seed", "5", "--seeds", "2"]) == 0
    assert main(["sweep", "--out", str(tmp_path), "--lr", "0.03"]) == 0
    assert sorted((row["lr"], row["weight_decay"], row["seeds"]) for row in table(tmp_path)) == [
        (lr, decay, "2") for lr in ("0.02", "0.03") for decay in ("0.0", "0.1")
    ]
    trial = tmp_path / "lr=0.03,weight_decay=0.1,seed=6"
    with locked(tmp_path), pytest.raises(ValueError, match="another process"):
        fit(TrainConfig(out=trial, steps=3))
    with locked(trial), pytest.raises(ValueError, match="another process"):
        sweep(TrainConfig(out=tmp_path))


def test_a_sweep_remembers_its_length_and_where_its_data_went(text, tmp_path):
    out = tmp_path / "sweep"
    first, moved = tmp_path / "first.txt", tmp_path / "moved.txt"
    shutil.copy(text, first)
    assert main(["sweep", *SMALLEST, "--out", str(out), "--data", str(first), "--lr", "0.01", "--steps", "2"]) == 0
    first.rename(moved)
    assert main(["sweep", "--out", str(out), "--data", str(moved), "--lr", "0.02"]) == 0
    assert main(["sweep", "--out", str(out), "--steps", "1"]) == 0
    assert main(["sweep", "--out", str(out), "--lr", "0.03"]) == 0
    assert [len(records(path.parent)) for path in out.rglob("run.json")] == [2, 2, 2]


def test_the_table_tells_of_trials_whose_data_is_gone_or_that_were_continued(text, tmp_path):
    out = tmp_path / "sweep"
    other = shutil.copy(text, tmp_path / "other.txt")
    assert main(["sweep", *SMALLEST, "--out", str(out), "--data", str(text), str(other), "--steps", "1", "2"]) == 0
    short = [path.parent for path in out.rglob("metrics.jsonl") if len(records(path.parent)) == 1]
    fit(TrainConfig(out=short[0], steps=3), progress=False)
    other.unlink()
    assert main(["sweep", "--out", str(out), "--data", str(text), "--steps", "2"]) == 0
    lengths = sorted((row["steps"], row["trained_steps"]) for row in table(out))
    assert lengths == [("1", "1"), ("1", "3"), ("2", "2"), ("2", "2")]


def test_a_trials_score_is_that_of_the_model_that_it_loads(tmp_path):
    (first,) = run({"lr": [0.01]}, out=tmp_path, steps=4).trials
    run({"lr": [0.01]}, out=tmp_path, eval_every=2)
    (shorter,) = run({"lr": [0.01]}, out=tmp_path, steps=6).trials
    for trial in first, shorter:
        assert trial.score == pytest.approx((trial.load_model().sum() - 3) ** 2 + 0.5)
    run({"lr": [0.01]}, out=tmp_path, steps=9)
    with pytest.raises(ValueError, match="no checkpoint of step 4"):
        first.load_model()


def test_samples_are_all_different_and_more_add_to_them():
    drawn = expand({"lr": LogUniform(1e-4, 1e-2)}, samples=1000)
    assert len({settings["lr"] for settings in drawn}) == 1000
    assert drawn[:500] == expand({"lr": LogUniform(1e-4, 1e-2)}, samples=500)
    assert [len(expand({"a": [1, 2, 3], "b": [1, 2]}, samples=n)) for n in (5, 6, 7)] == [5, 6, 6]


@pytest.mark.parametrize("tensorboard", [False, True])
def test_a_sweep_may_have_more_trials_than_open_files(tmp_path, monkeypatch, tensorboard):
    monkeypatch.setattr("sneppx_jax.train.sweeps.chunks._MAX_TENSORBOARD_WRITERS", 8)
    monkeypatch.setattr("sneppx_jax.train.sweeps.search.PLOTTED_TRIALS", 1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 48, limits[1]))  # noqa: PTH208
    try:
        result = run({"lr": [0.1]}, seeds=56, steps=2, out=tmp_path, tensorboard=tensorboard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(result.best.scores) == 56


def test_a_losss_own_metrics_are_logged_and_any_leaves_are_stored(tmp_path):
    def recipe(lr):
        def init(key):
            return {"a": {"b": jnp.ones(2, jnp.bfloat16)}, "a.b": 2.0, "empty": jnp.ones(0), "name": "text"}

        def loss_fn(model, batch, key):
            return model["a.b"] ** 2, {"weight": model["a.b"], "undefined": jnp.nan}

        return Recipe(init=init, loss_fn=loss_fn, optimizer=sx.optim.sgd(lr))

    (trial,) = sweep(recipe, {"lr": [0.25]}, steps=2, out=tmp_path, progress=False).trials
    assert [(record["weight"], record["undefined"]) for record in records(trial.folder)] == [(2, None), (1, None)]
    model = trial.load_model()
    assert (model["a"]["b"].tolist(), model["a.b"], model["empty"].shape, model["name"]) == ([1, 1], 0.5, (0,), "text")


def test_a_damaged_archive_falls_back_to_the_one_before(tmp_path):
    (trial,) = run({"lr": [0.1]}, out=tmp_path, checkpoint_every=4).trials
    archive = trial.folder / "checkpoints/8/state.npz"
    weights = np.asarray(trial.load_model()).tobytes()
    archive.write_bytes(archive.read_bytes().replace(weights, bytes(4)))
    with pytest.raises(ValueError, match="is damaged"):
        trial.load_model()
    (trial,) = run({"lr": [0.1]}, out=tmp_path, steps=9).trials
    np.testing.assert_allclose(losses(trial.folder), by_hand(0.1, 0, steps=9)[0], 1e-5)
    assert json.loads((trial.folder / "run.json").read_text())["format_version"] == 2
