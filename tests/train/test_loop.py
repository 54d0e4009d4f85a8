"""Whole runs, through `fit` and the command line."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
import tyro

from sneppx_jax._core.trees import by_name
from sneppx_jax.cli import main
from sneppx_jax.model import SneppxConfig
from sneppx_jax.train import TrainConfig, fit, load_model
from sneppx_jax.train.files import locked
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.inputs import Inputs
from sneppx_jax.train.language import plan_run
from sneppx_jax.train.layout import OneRun
from sneppx_jax.train.loop import Loop
from tests.train.helpers import TINY, contents, default_handler, records, refused, stored


@pytest.fixture
def arguments(text, tmp_path):
    return [*TINY, "--data", str(text), "--out", str(tmp_path / "run")]


@pytest.fixture
def config(arguments):
    return tyro.cli(TrainConfig, args=arguments)


@pytest.fixture(scope="module")
def finished(text, tmp_path_factory):
    config = tyro.cli(TrainConfig, args=[*TINY, "--data", str(text), "--out", str(tmp_path_factory.mktemp("whole"))])
    fit(config, progress=False)
    return config


def assert_same_run(config, other):
    assert [(r["step"], r["loss"]) for r in records(config)] == [(r["step"], r["loss"]) for r in records(other)]
    chex.assert_trees_all_equal(*(stored(c, 6) for c in (config, other)))


def in_new_process(arguments, prelude=""):
    script = f"import os, signal, sys\n{prelude}\nfrom sneppx_jax.cli import main\nsys.exit(main(sys.argv[1:]))"
    return subprocess.run([sys.executable, "-c", script, "train", *arguments], capture_output=True, text=True)


def test_what_a_run_leaves(finished):
    lines = records(finished)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert all(line["tokens_per_second"] > 0 for line in lines)
    assert [line["step"] for line in lines if "val_bits_per_byte" in line] == [4, 6]
    assert lines[-1]["loss"] < lines[0]["loss"] - 1
    assert (finished.out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((finished.out / "run.json").read_text())["format_version"] == 1
    assert sorted(path.name for path in (finished.out / "checkpoints").iterdir()) == ["4", "6"]


def test_bits_per_byte_is_the_stored_models_likelihood(finished, text):
    model, data = load_model(finished.out), np.frombuffer(text.read_bytes(), np.uint8).astype(np.int32)
    held_out, bits = data[-103:], []
    forward = jax.jit(lambda model, x: model(x))
    for start in range(0, 102, 16):
        window = held_out[start : start + 17]
        logits = np.float64(forward(model, window[None, :-1]))[0]
        bits += list(np.log2(np.exp(logits).sum(-1) / np.exp(logits[np.arange(len(logits)), window[1:]])))
    assert records(finished)[-1]["val_bits_per_byte"] == pytest.approx(np.mean(bits), rel=1e-5)


def test_a_run_continued_in_a_new_process_is_bit_identical(finished, config, arguments):
    fit(dataclasses.replace(config, steps=3), progress=False)
    no_sample = "import sneppx_jax.cli._run_summary as command; command.continue_text = lambda *args, **options: ''"
    done = in_new_process(arguments, no_sample)
    assert "Resuming from step 3" in done.stderr
    assert_same_run(config, finished)


def test_a_run_killed_during_a_save_resumes_bit_identically(finished, config, arguments):
    kill_before_the_rename = """
def hook(event, args):
    if event == "os.rename" and str(args[1]).endswith("checkpoints/4"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
"""
    assert in_new_process(arguments, kill_before_the_rename).returncode == -signal.SIGKILL
    assert (RunFolder(config.out).checkpoints.steps(), len(records(config))) == ([2], 4)
    with (config.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    fit(config, progress=False)
    assert_same_run(config, finished)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1], ids=lambda x: x.name)
def test_a_signal_saves_and_exits(finished, config, arguments, monkeypatch, capsys, number):
    advance = Loop.advance
    with monkeypatch.context() as patch, default_handler(number):
        patch.setattr(Loop, "advance", lambda *args: os.kill(os.getpid(), number) or advance(*args))
        with pytest.raises(SystemExit, match=str(128 + number)):
            sys.exit(main(["train", *arguments]))
    assert "Saved step 1" in capsys.readouterr().err
    assert RunFolder(config.out).checkpoints.steps() == [1]
    fit(config, progress=False)
    assert_same_run(config, finished)


@pytest.mark.parametrize("spoiled", ["loss", "weights"])
def test_a_non_finite_run_stops_and_keeps_the_last_good_checkpoint(finished, config, monkeypatch, spoiled):
    fit(dataclasses.replace(config, steps=2), progress=False)
    good, advance = contents(config.out / "checkpoints"), Loop.advance

    def spoil(state):
        return state._replace(train=state.train._replace(model=jax.tree.map(lambda x: x * 1e30, state.train.model)))

    def faulty(loop, batches):
        loop.state = spoil(loop.state) if spoiled == "loss" else loop.state
        metrics = advance(loop, batches)
        loop.state = spoil(loop.state)
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "advance", faulty)
        with pytest.raises(FloatingPointError, match="not finite at step 3; the checkpoint of step 2 is kept"):
            fit(dataclasses.replace(config, checkpoint_every=1), progress=False)
    assert contents(config.out / "checkpoints") == good
    assert np.isfinite([record["loss"] for record in records(config)]).all()


def test_train_prints_a_sample_that_generate_repeats(finished, text, capsys):
    before = contents(finished.out / "checkpoints")
    assert main(["train", *TINY, "--data", str(text), "--out", str(finished.out)]) == 0
    summary, sample = capsys.readouterr().out.split("A sample:\n\n")
    assert f"{records(finished)[-1]['val_bits_per_byte']:.3f} bits per byte" in summary
    assert main(["generate", str(finished.out), "The "]) == 0
    assert capsys.readouterr().out == sample
    assert contents(finished.out / "checkpoints") == before


@pytest.mark.parametrize(
    ("saved", "message"),
    [(None, "No such file"), (b"", "is empty"), (b"short", "too short"), ("text".encode("utf-16"), "UTF-16")],
)
def test_unusable_data_gets_one_line(tmp_path, capsys, saved, message):
    if saved is not None:
        (tmp_path / "text").write_bytes(saved)
    assert message in refused(capsys, "train", "--data", tmp_path / "text", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_backend_that_cannot_run_is_refused_before_anything_is_written(arguments, config, capsys):
    assert "backend='triton' cannot run" in refused(capsys, "train", *arguments, "--backend", "triton")
    assert not config.out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lr 0", "lr must be"),
        ("--lr nan", "lr must be"),
        ("--model.width 30", "width must be"),
        ("--steps many", "--steps"),
        ("--steps", "--steps"),
        ("--optimizer lion", "lion"),
        ("--lrr 1", "--lrr"),
        ("--sharding data --batch-size 3", "multiple of 2 to divide over 2 devices, got 3"),
        ("--sharding full --micro-batches 4", "multiple of 8 to divide over 2 devices in 4 micro-batches"),
        ("--coordinator localhost", "HOST:PORT"),
        ("--process-id 1", "need coordinator"),
    ],
)
def test_bad_settings_get_one_line(arguments, config, capsys, options, message):
    line = refused(capsys, "train", *arguments, *options.split())
    assert message in line
    assert line.isascii()
    assert not config.out.exists()


def test_a_folder_that_holds_something_else_is_left_alone(finished, arguments, tmp_path, capsys):
    before, again = contents(finished.out), ["train", *arguments, "--out", finished.out]
    assert "lr was 0.02, not 0.03" in refused(capsys, *again, "--lr", 0.03)
    assert "model.ser.num_experts was 8, not 4" in refused(capsys, *again, "--model.ser.num-experts", 4)
    (other := tmp_path / "other.txt").write_text("other text " * 30)
    assert "its data was different" in refused(capsys, *again, "--data", other)
    with locked(finished.out):
        assert "another process is training" in refused(capsys, *again)
    assert contents(finished.out) == before

    assert "already holds other files" in refused(capsys, *again, "--out", tmp_path)
    assert "no run.json" in refused(capsys, "generate", tmp_path, "a")
    assert list(tmp_path.iterdir()) == [other]
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    assert "format version 99" in refused(capsys, *again, "--out", tmp_path)
    (tmp_path / "run.json").write_text("[]")
    assert "does not describe a sneppx run" in refused(capsys, *again, "--out", tmp_path)


def test_an_odd_folder_name_and_an_edited_log_lose_nothing(finished, config):
    config = dataclasses.replace(config, out=config.out / "a [1]* é")
    fit(dataclasses.replace(config, steps=4), progress=False)
    log = config.out / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n\r\n"))
    fit(config, progress=False)
    assert_same_run(config, finished)


def test_a_damaged_only_checkpoint_is_named_and_left_alone(config, arguments, capsys):
    fit(dataclasses.replace(config, steps=2), progress=False)
    for path in contents(config.out / "checkpoints/2/default"):
        path.write_bytes(b"")
    before = contents(config.out)
    assert "checkpoints/2 is damaged" in refused(capsys, "generate", config.out, "a")
    assert "checkpoints/2 is damaged" in refused(capsys, "train", *arguments)
    assert contents(config.out) == before


@pytest.mark.parametrize("damage", ["emptied", "one bit", "chunk gone", "all gone, and no sums"])
def test_a_damaged_latest_checkpoint_falls_back_and_is_kept(finished, config, caplog, damage):
    shutil.copytree(finished.out, config.out)
    chunk = next(
        path for path in (config.out / "checkpoints/6/default/average.embedding").iterdir() if path.name[0] != "."
    )
    if damage == "emptied":
        for path in contents(config.out / "checkpoints/6"):
            path.write_bytes(b"")
    elif damage == "one bit":
        (data := bytearray(chunk.read_bytes()))[len(data) // 2] ^= 1
        chunk.write_bytes(data)
    elif damage == "chunk gone":
        chunk.unlink()
    else:
        shutil.rmtree(config.out / "checkpoints/6/default")
        (config.out / "checkpoints/6/crc32-0.json").unlink()
    before, remains = contents(config.out), list(contents(config.out / "checkpoints/6").values())
    chex.assert_trees_all_equal(load_model(config.out), stored(finished, 4).average)
    assert "checkpoints/6 is damaged" in caplog.text
    assert contents(config.out) == before

    fit(config, progress=False)
    assert_same_run(config, finished)
    (aside,) = (config.out / "damaged").iterdir()
    assert sorted(contents(aside / "checkpoint").values()) == sorted(remains)
    assert (aside / "metrics.jsonl").read_bytes() == before[config.out / "metrics.jsonl"]


def test_the_names_in_a_version_1_checkpoint(finished):
    """Stored runs depend on these. A change needs a new format version and a migration."""
    stages = {
        "attention": "k.kernel norm.scale out.kernel q.kernel v.kernel",
        "hss": "b.kernel c.kernel d dt_bias gate.kernel log_rate norm.scale",
        "ser": "experts.w_in experts.w_out norm.scale router.kernel",
    }
    model = ["embedding", "head.kernel", "norm.scale"]
    model += [f"blocks.0.{stage}.{name}" for stage, names in stages.items() for name in names.split()]
    trees = "average", "train.model", "train.opt_state.0.mu", "train.opt_state.0.nu"
    counters = "train.key", "train.step", "train.opt_state.0.count", "train.opt_state.2.count"
    entries = json.loads((finished.out / "checkpoints/6/default/_METADATA").read_text())["tree_metadata"]
    names = {entry["key_metadata"][0]["key"] for entry in entries.values()}
    assert names == {f"{tree}.{name}" for tree in trees for name in model} | set(counters)


def test_the_names_in_a_checkpoint_of_muon(text):
    """Stored runs depend on these too. They show which weights Muon takes, and which it leaves to AdamW."""
    config = TrainConfig(data=text, context=8, model=SneppxConfig(width=8, num_layers=1))
    state = plan_run(config, Inputs()).state_shapes(OneRun.create(None)).train.opt_state
    hidden = [f"attention.{name}.kernel" for name in ("q", "k", "v", "out")] + ["ser.experts.w_in", "ser.experts.w_out"]
    others = ["embedding", "head.kernel", "ngrams.tables", "norm.scale", "blocks.0.ser.router.kernel"]
    others += ["blocks.0.attention.norm.scale", "blocks.0.ser.norm.scale"]
    expected = {f"0.inner_state.0.trace.blocks.0.{name}" for name in hidden}
    expected |= {f"1.inner_state.{moment}.{name}" for moment in ("mu", "nu") for name in others}
    assert set(by_name(state)) == expected | {"1.inner_state.count", "3.count"}
