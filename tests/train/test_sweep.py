"""Sweeps of a recipe, against NumPy, and of a config, against `fit`."""

import csv
import dataclasses
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tyro

import sneppx_jax as sx
from sneppx_jax.cli import main
from sneppx_jax.train import LogUniform, Recipe, TrainConfig, Uniform, fit, sweep
from sneppx_jax.train.files import locked
from sneppx_jax.train.inputs import Inputs
from sneppx_jax.train.language import plan_run
from sneppx_jax.train.layout import StackedRuns
from sneppx_jax.train.loop import Loop
from sneppx_jax.train.sweeps.space import expand, folder_name
from tests.train.helpers import TINY, by_hand, contents, losses, quadratic, records, refused


def run(space, what=quadratic, **options):
    return sweep(what, space, **{"steps": 8, "progress": False} | options)


@pytest.fixture
def compiled(caplog):
    """How often the steps were compiled."""
    with jax.log_compiles():
        yield lambda: sum("Finished XLA compilation of jit(advance)" in line for line in caplog.messages)


@pytest.fixture
def chunks(monkeypatch):
    """The number of trials and of devices in each."""
    seen, resume = [], Loop.resume

    def record(loop, **options):
        seen.append((len(loop.runs), loop.layout.mesh.size))
        resume(loop, **options)

    monkeypatch.setattr(Loop, "resume", record)
    return seen


def test_each_trial_follows_its_own_losses_and_each_shape_compiles_once(compiled, chunks):
    result = run({"lr": [0.01, 0.1, 0.2], "size": [1, 2]}, seeds=2)
    assert (compiled(), chunks) == (2, [(6, 2), (6, 2)])
    for trial in result.trials:
        history, score, total = by_hand(seed=trial.seed, **trial.settings)
        np.testing.assert_allclose(
            [*trial.losses, trial.score, trial.load_model().sum()], [*history, score, total], 1e-5
        )
    scores = [[by_hand(seed=seed, **row.settings)[1] for seed in (0, 1)] for row in result.rows]
    np.testing.assert_allclose([row.mean for row in result.rows], sorted(np.mean(scores, 1)), 1e-5)
    np.testing.assert_allclose([row.std for row in result.rows], np.std(scores, 1, ddof=1), 1e-3)


def test_chunks_fit_the_memory_and_share_a_compilation(compiled, chunks):
    result = run({"lr": [0.1]}, lambda lr: quadratic(lr / 100_000, 100_000), seeds=7, memory=2_400_000)
    assert (compiled(), chunks) == (1, [(4, 2), (3, 2)])
    np.testing.assert_allclose([t.losses for t in result.trials], [by_hand(0.1, seed)[0] for seed in range(7)], 1e-3)


def test_chunks_narrow_when_the_compiler_needs_more_than_was_estimated(chunks):
    def loss_fn(w, batch, key):
        return w * jnp.sort(jax.random.uniform(key, 100_000))[0]

    run(
        {"lr": [0.1]},
        lambda lr: Recipe(init=lambda key: 1.0, loss_fn=loss_fn, optimizer=sx.optim.sgd(lr)),
        seeds=4,
        steps=1,
        memory=400_000,
    )
    assert chunks == [(2, 2), (2, 2)]


def test_a_diverged_trial_is_marked_and_leaves_the_others_alone(tmp_path, chunks):
    result, calm = run({"lr": [1e9, 0.1, 0.2]}, out=tmp_path), run({"lr": [0.3, 0.1, 0.2]})
    assert [trial.losses.tolist() for trial in result.trials[1:]] == [
        trial.losses.tolist() for trial in calm.trials[1:]
    ]
    last = result.rows[-1]
    assert (last.settings, last.diverged) == ({"lr": 1e9}, 1)
    assert last.trials[0].diverged == "the loss or its gradient is not finite at step 3"
    with pytest.raises(ValueError, match="not finite"):
        last.trials[0].load_model()
    assert repr(run({"lr": [1e9, 0.1, 0.2]}, out=tmp_path)) == repr(result)
    assert len(chunks) == 2


@pytest.mark.usefixtures("shared_compilations")
def test_a_sweep_resumes_from_wherever_each_trial_was_left(tmp_path):
    options = {"seeds": 2, "checkpoint_every": 3, "out": tmp_path}
    stopped = run({"lr": [0.1]}, stop=lambda: True, **options)
    assert np.isnan(stopped.best.mean)
    assert not (tmp_path / "results.csv").exists()
    run({"lr": [0.1]}, steps=5, **options)
    (tmp_path / "lr=0.1,seed=1/checkpoints/5").rename(tmp_path / "lr=0.1,seed=1/checkpoints/5.orbax-checkpoint-tmp")
    result = run({"lr": [0.1, 0.2]}, **options)
    for trial in result.trials:
        history, _, total = by_hand(seed=trial.seed, **trial.settings)
        np.testing.assert_allclose([*losses(trial.folder), trial.load_model().sum()], [*history, total], 1e-5)


@pytest.mark.usefixtures("shared_compilations")
def test_a_folder_serves_one_sweep_and_one_writer(tmp_path):
    run({"lr": [0.1]}, out=tmp_path)
    before = contents(tmp_path)
    edits = {
        "code": {"loss_fn": lambda w, x, key: jnp.mean((w.sum() - x) ** 4)},
        "data": {"held_out": [np.float32([1, 1])]},
    }
    for what, edit in edits.items():
        for lr in 0.1, 0.2:  # A new value would put the edited recipe in one table with the old.
            with pytest.raises(ValueError, match=f"its {what} was different"):
                run({"lr": [lr]}, lambda lr, edit=edit: dataclasses.replace(quadratic(lr), **edit), out=tmp_path)
    with pytest.raises(ValueError, match="holds a different sweep"):
        run({"lr": [0.1], "size": [2]}, out=tmp_path)
    with pytest.raises(ValueError, match="already at step 8"):
        run({"lr": [0.1, 0.2]}, out=tmp_path, steps=4)
    with locked(tmp_path), pytest.raises(ValueError, match="another process"):
        run({"lr": [0.2]}, out=tmp_path)
    assert contents(tmp_path) == before


def test_a_csv_goes_through_a_link_and_leaves_other_files_alone(tmp_path):
    (tmp_path / ".latest.csv").write_text("mine")
    (tmp_path / "latest.csv").symlink_to(tmp_path / "table.csv")
    run({"lr": [0.1]}, steps=1).to_csv(tmp_path / "latest.csv")
    assert (tmp_path / "table.csv").read_text().startswith("rank,lr,")
    assert (tmp_path / ".latest.csv").read_text() == "mine"


@pytest.mark.usefixtures("drawn_plots")
def test_text_stays_text_in_the_table_the_csv_the_plot_and_the_folders(tmp_path):
    names = ["=1+1", "../$\\é\x1b$;@x"]
    result = run({"lr": [0.1], "name": names}, steps=1, out=tmp_path)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines()))
    assert [row["name"] for row in rows] == ["'=1+1", "'../$\\é\\x1b$;'@x"]
    assert float(rows[0]["val_loss_mean"]) == result.best.mean
    assert "\x1b" not in repr(result)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert {trial.folder.parent for trial in result.trials} == {tmp_path}
    values = ["a", "A", "1", 1, 1.0, True, "true", None, "none", "a/b", "a_b", "a" * 300, "a" * 301, ("a",)]
    assert len({folder_name({"x": value}, 0).lower() for value in values}) == len(values)


def test_a_model_may_hold_keys_and_a_recipe_may_have_no_data(tmp_path):
    def noisy(lr):
        return Recipe(
            init=lambda key: {"w": 1.0, "key": jax.random.wrap_key_data(key)},
            loss_fn=lambda model, _, key: model["w"] ** 2 * (lr if lr < 1 else 1),
            optimizer=sx.optim.sgd(lr),
            average=0.1,
        )

    with pytest.raises(TypeError, match=r"static=\['lr'\]"):
        run({"lr": [0.5]}, noisy)
    run({"lr": [0.5]}, noisy, static=["lr"], steps=2, out=tmp_path)
    result = run({"lr": [0.5]}, noisy, static=["lr"], steps=3, out=tmp_path)
    assert (result.score_name, result.best.mean) == ("loss", 0.5 * 0.25**2)


@pytest.mark.usefixtures("shared_compilations")
def test_tensorboard_gets_every_step(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    (trial,) = run({"lr": [0.1]}, out=tmp_path, tensorboard=True).trials
    events = []
    for data in contents(trial.folder / "tensorboard").values():
        while data:
            size = int.from_bytes(data[:8], "little")
            events.append(Event.FromString(data[12 : 12 + size]))
            data = data[16 + size :]
    logged = [(e.step, x.simple_value) for e in events for x in e.summary.value if x.tag == "loss"]
    assert logged == list(enumerate(trial.losses, 1))


def test_random_search_covers_its_ranges():
    drawn = expand({"a": LogUniform(1e-5, 1e-1), "b": Uniform(0.999, 1), "c": ["x", "y"]}, samples=400)
    a, b, c = (np.array([settings[name] for settings in drawn]) for name in "abc")
    for shares in (np.log10(a) + 5) / 4, (b - 0.999) * 1000:
        np.testing.assert_allclose(np.quantile(shares, [0, 0.25, 0.5, 0.75, 1]), [0, 0.25, 0.5, 0.75, 1], atol=0.08)
    assert 150 < (c == "x").sum() < 250
    assert expand({"a": Uniform(0, 1)}, 3, search_seed=1) != expand({"a": Uniform(0, 1)}, 3)
    assert expand({"a": np.float32([0.1, 0.1]), "b": np.arange(1)}) == [{"a": 0.1, "b": 0}]


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"lrr": [0.1]}, {}, "unknown hyperparameter 'lrr'; did you mean lr"),
        ({}, {"seeds": 2}, "grid is empty"),
        ({"lr": []}, {}, "grid is empty"),
        ({"lr": [0.1]}, {"seeds": 0}, "seeds must be"),
        ({"lr": [0.1]}, {"steps": 0}, "steps must be"),
        ({"lr": [0.1, -1]}, {}, "lr must be"),
        ({"lr": 0.1}, {}, "list of values"),
        ({"lr": [jnp.sin]}, {}, "sweep a name"),
        ({"lr": Uniform(0, 1)}, {}, "samples must say"),
        ({"lr": range(10**9)}, {}, "at most 10000"),
        ({"lr": [0.1]}, {"seeds": 10**9}, "at most 10000"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, space, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(space, out=tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lr", "grid is empty"),
        ("", "grid is empty"),
        ("--lrr 1 2", "--lrr"),
        ("--lr 0.1 fast", "--lr"),
        ("--lr 0.1 -1", "lr must be"),
        ("--lr log:0:1 --samples 2", "bad range for lr"),
        ("--lr log:0.1:1", "samples must say"),
        ("--model.width 16 30", "width must be"),
        ("--eval-every 1 2", "not a hyperparameter"),
    ],
)
def test_the_commands_mistakes_get_one_line(tmp_path, capsys, options, message):
    assert message in refused(capsys, "sweep", "--out", tmp_path / "sweep", *options.split())
    assert not (tmp_path / "sweep").exists()


def test_the_command_reads_lists_ranges_and_seeds(monkeypatch):
    calls = []
    monkeypatch.setattr("sneppx_jax.train.sweep", lambda *args, **options: calls.append((*args, options)) or 1 / 0)
    words = (
        "--lr=log:1e-4:1e-2 --samples 5 --clip-norm 1 None --model.stages hss --model.stages attention hss --seed 4 7"
    )
    with pytest.raises(ZeroDivisionError):
        main(["sweep", *words.split(), "--optimizer", "sgd"])
    ((config, space, options),) = calls
    assert space == {
        "lr": LogUniform(1e-4, 1e-2),
        "clip_norm": [1, None],
        "model.stages": [("hss",), ("attention", "hss")],
    }
    assert (config.optimizer, str(config.out), options["seeds"], options["samples"]) == ("sgd", "runs/sweep", [4, 7], 5)


def test_a_trial_of_the_command_is_the_run_that_train_makes(text, tmp_path, capsys, compiled):
    arguments = [*TINY, "--data", str(text), "--out", str(tmp_path / "sweep"), "--checkpoint-every", "6"]
    del arguments[2:4]
    assert main(["sweep", *arguments, "--lr", "0.005", "1e30", "--seeds", "2"]) == 0
    assert compiled() == 1
    table = [line.split() for line in capsys.readouterr().out.splitlines()[1:4]]
    assert [(row[1], row[-1]) for row in table] == [("0.02", "0"), ("0.005", "0"), ("1e+30", "2")]

    trial = tmp_path / "sweep/lr=0.005,seed=1"
    alone = dataclasses.replace(tyro.cli(TrainConfig, args=arguments), lr=0.005, seed=1, out=tmp_path / "alone")
    model, _, bits, _ = fit(alone, progress=False)
    np.testing.assert_allclose([*losses(trial), records(trial)[-1]["val_bits_per_byte"]], [*losses(alone), bits], 1e-5)
    chex.assert_trees_all_close(sx.train.load_model(trial), model, atol=1e-4)
    copy = shutil.copytree(trial, tmp_path / "copy")
    assert fit(dataclasses.replace(alone, out=copy, steps=7), progress=False).step == 7


def test_the_kernels_take_all_of_a_devices_trials_in_one_call(text):
    trial = plan_run(tyro.cli(TrainConfig, args=[*TINY, "--data", str(text)]), Inputs())
    program = Loop([trial] * 6, StackedRuns.create(6, max_devices=2)).compile().as_text()
    for kernel in "attention", "scan", "grouped_matmul":
        calls = [line for line in program.splitlines() if f'custom_call_target="sneppx_{kernel}' in line]
        assert calls
        assert all("f32[3," in line.partition("custom-call(")[0] for line in calls)
    assert "all-" not in program
