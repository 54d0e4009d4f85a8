"""What the dispatcher makes of stored trials, and what the store survives."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_jax._tuning.calls import calls_in
from sneppx_kernels.runtime import machine, store
from sneppx_kernels.runtime.trials import XLA, Contender, Trial
from tests.tuning.planted import square


def trial(function, size, plant, seconds, gradient=False):
    """`seconds` may be a failure instead."""
    (call,) = calls_in(function, np.ones(size, np.float32))
    contender = XLA if plant == "xla" else Contender("planted", repr(plant))
    outcome = (seconds,) if isinstance(seconds, str) else ("passed", seconds)
    return Trial(call.case, gradient, contender, *outcome)


def choice(function, size=8, dtype="float32"):
    return sx.ops.which_backend(function, jax.ShapeDtypeStruct((size,), dtype))[0]


def test_the_nearest_call_decides_and_a_close_race_goes_to_xla(record):
    f = square("fast")
    record(trial(f, 8, "xla", 1.0), trial(f, 8, "fast", 0.97), trial(f, 512, "xla", 1.0), trial(f, 512, "fast", 0.5))
    assert [choice(f, size).backend for size in (1, 8, 60, 70, 9999)] == ["xla"] * 3 + ["planted"] * 2
    assert choice(f, 512, "float16").backend == "xla"
    assert choice(square("fast", xla="fast"), 512).backend == "xla"
    record(trial(f, 512, "xla", 2.0, gradient=True), trial(f, 512, "fast", 3.0, gradient=True))
    assert choice(f, 512).backend == "xla"


def test_the_winning_block_sizes_are_the_ones_that_run(record):
    f = square("fast", "wrong", xla="fast")
    x = np.ones(8, np.float32)
    assert f(x)[0] == 1
    record(trial(f, 8, "xla", 1.0), trial(f, 8, "fast", 0.5), trial(f, 8, "wrong", 0.1))
    assert f(x)[0] == pytest.approx(1.01)


@pytest.mark.parametrize("failure", ["wrong", "crashed", "hung"])
def test_one_failure_bars_a_contender_at_every_size_even_as_a_default_or_preferred(record, monkeypatch, failure):
    f = square("fast", default=True)
    assert choice(f).reason == "the default on cpu"
    record(trial(f, 8, "xla", 1.0), trial(f, 8, "fast", 0.1), trial(f, 4096, "fast", failure))
    assert choice(f)[1:] == ("xla", f"tuning recorded backend='planted' as {failure}")
    monkeypatch.setenv("SNEPPX_PREFER", "planted")
    assert choice(f).backend == "xla"


@pytest.mark.parametrize("changed", ["card", "_nvidia_cards", "_libraries", "_sources", "cudnn_version"])
def test_a_verdict_does_not_outlive_what_it_was_made_under(record, monkeypatch, changed):
    f = square("fast")
    record(trial(f, 8, "xla", 1.0), trial(f, 8, "fast", 0.5))
    assert choice(f).backend == "planted"
    monkeypatch.setattr(machine, changed, lambda: ["another"])
    store.reload()
    assert choice(f).backend == "xla"


def test_damage_costs_only_the_damaged_trials(record):
    first = trial(square("fast"), 8, "fast", 0.25)
    trials = [first._replace(detail=str(number)) for number in range(6)]
    record(*trials)
    folder = store.own_folder()
    flipped, cut, emptied, replaced = (store.path(folder, x) for x in trials[:4])
    flipped.write_text(flipped.read_text().replace("0.25", "0.75"))
    cut.write_bytes(cut.read_bytes()[:20])
    emptied.write_bytes(b"")
    replaced.unlink()
    replaced.mkdir()
    for content in (b"\xff\x00", b"7", json.dumps([*first[:3], "new", 0, ""]).encode()):
        (folder / f"{store.digest(content)}.json").write_bytes(content)
    assert store.read(folder) == set(trials[4:])
    record(*trials[:3])
    assert store.read(folder) == {*trials[:3], *trials[4:]}


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    first = trial(square("fast"), 8, "fast", 0.0)
    trials = [first._replace(seconds=float(number % 50)) for number in range(200)]

    def write_and_read(trial):
        store.write(tmp_path / "new", trial)
        return store.read(tmp_path / "new")

    with ThreadPoolExecutor(8) as pool:
        assert all(seen <= set(trials) for seen in pool.map(write_and_read, trials))
    assert store.read(tmp_path / "new") == set(trials)


@pytest.mark.parametrize(
    ("platforms", "visible", "listing", "found"),
    [
        ("", "0", "echo NVIDIA H100, 580.1", "cuda"),
        ("cpu", "0", "echo NVIDIA H100, 580.1", None),
        ("", "", "echo NVIDIA H100, 580.1", None),
        ("", "0", "echo NVIDIA-SMI has failed; exit 9", None),
    ],
)
def test_a_gpu_is_found_without_opening_it(monkeypatch, tmp_path, platforms, visible, listing, found):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(machine, "_CUDA_PLUGINS", ["json"])
    monkeypatch.setattr(machine, "_nvidia_cards", machine._nvidia_cards.__wrapped__)
    monkeypatch.setattr(machine, "jax", type("Jax", (), {"config": type("Config", (), {"values": {}})}))
    machine.jax.config.values["jax_platforms"] = platforms
    assert machine.accelerator() == found
