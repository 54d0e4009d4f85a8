"""The commands tune on first use, and a run keeps to one verdict."""

import json
import socket
import subprocess
import sys

import pytest

import sneppx_jax as sx
from sneppx_jax._tuning import session
from sneppx_jax.cli import _first_use, main
from sneppx_jax.train import verdicts
from sneppx_kernels.runtime import dispatch, machine, store
from sneppx_kernels.runtime.kernel import Kernel
from tests.train.helpers import quadratic
from tests.tuning.planted import plant_wrong_scan, square
from tests.tuning.test_store import choice, trial

MODEL = ["--batch-size", "2", "--context", "16", "--model.width", "16", "--model.num-layers", "1"]
MODEL += ["--model.stages", "hss", "--model.hss.levels", "1", "--model.ngrams.orders", "--optimizer", "adamw"]
SQUARE = square("fast")
LOSES = trial(SQUARE, 8, "xla", 1.0), trial(SQUARE, 8, "fast", 2.0)
WINS = trial(SQUARE, 8, "xla", 1.0), trial(SQUARE, 8, "fast", 0.5)


def test_commands_tune_their_own_calls_once_and_avoid_a_wrong_default(accelerator, monkeypatch, tmp_path, capsys):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("from tests.tuning import planted\nplanted.plant_wrong_scan()")
    monkeypatch.syspath_prepend(tmp_path / "site")
    plant_wrong_scan(monkeypatch.setattr)
    monkeypatch.setitem(dispatch.PLATFORMS, "cpu", "elsewhere")  # The other kernels need not be compiled.
    (tmp_path / "text").write_text("the quick brown fox " * 100)

    scans = set()
    run_on = Kernel.run_on

    def note_backend(kernel, backend, *args, **params):
        if kernel.name.startswith("linear_scan"):
            scans.add(backend)
        return run_on(kernel, backend, *args, **params)

    monkeypatch.setattr(Kernel, "run_on", note_backend)
    monkeypatch.setattr("sneppx_jax.cli._run_summary.show", lambda *_: None)
    out = ["--out", str(tmp_path / "tuned")]
    assert main(["train", *MODEL, "--steps", "1", "--data", str(tmp_path / "text"), *out]) == 0
    assert "linear_scan on planted 'wrong' is recorded as wrong" in capsys.readouterr().err
    assert (16, True) in {(x.case.shapes[1][0], x.gradient) for x in store.stored()}

    assert main(["generate", str(tmp_path / "tuned"), "the", "--length", "2"]) == 0
    assert "Tuning kernels" in capsys.readouterr().err
    assert len(list((store.root() / "programs").iterdir())) == 2
    assert scans == {"xla"}

    monkeypatch.setattr(session, "Child", lambda platform: pytest.fail("it tuned again"))
    _first_use.tune_sweep(sx.train.folder.RunFolder(tmp_path / "tuned").stored_config(), {"lr": [0.1, 0.2]}, None, 0)
    _first_use.tune_training([sx.train.folder.RunFolder(tmp_path / "tuned").stored_config()])
    assert '"wrong"' in (tmp_path / "tuned/kernels.json").read_text()


def backend_in(folder, is_new=False):
    with verdicts.kept(folder, is_new=is_new):
        return choice(SQUARE).backend


def test_a_resumed_run_keeps_its_verdict_but_drops_what_has_since_failed(record, tmp_path, monkeypatch):
    (early := tmp_path / "early").mkdir()
    (late := tmp_path / "late").mkdir()
    record(*LOSES)
    assert backend_in(early, is_new=True) == "xla"
    record(*WINS)
    assert backend_in(late) == "planted"  # As for a folder from before there was tuning.
    assert [backend_in(early), choice(SQUARE).backend] == ["xla", "planted"]

    with monkeypatch.context() as patch:
        patch.setattr(machine, "card", lambda: "another")
        store.reload()
        assert backend_in(late) == "xla"
    with monkeypatch.context() as patch:
        patch.setattr(machine, "_libraries", lambda: "newer")
        store.reload()
        assert backend_in(late) == "planted"
        record(trial(SQUARE, 8, "fast", "wrong"))
        assert backend_in(late) == "xla"


def test_a_run_excludes_a_kernel_whose_results_vary(record, tmp_path):
    definition, winner = WINS
    record(definition, winner._replace(outcome="varies"))
    assert [choice(SQUARE).backend, backend_in(tmp_path)] == ["planted", "xla"]


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 9}', '{"format_version": 1, "cards": {"cpu": [1]}}'])
def test_a_damaged_file_is_set_aside_and_the_run_goes_on(record, tmp_path, capsys, content):
    record(*WINS)
    (tmp_path / "kernels.json").write_text(content)
    assert backend_in(tmp_path) == "planted"
    assert "cannot be read" in capsys.readouterr().err
    assert (tmp_path / "kernels.damaged").read_text() == content


def test_a_sweep_and_its_trials_keep_the_verdict(record, tmp_path):
    seen = []

    def stop():
        seen.append(choice(SQUARE).backend)
        return False

    record(*LOSES)
    sx.train.sweep(quadratic, {"lr": [0.1]}, steps=1, out=tmp_path / "sweep", progress=False, stop=stop)
    record(*WINS)
    seen.clear()
    sx.train.sweep(quadratic, steps=2, out=tmp_path / "sweep", progress=False, stop=stop)
    assert set(seen) == {"xla"}
    assert backend_in(tmp_path / "sweep/lr=0.1,seed=0") == "xla"


def test_on_a_cpu_a_run_stores_no_verdict(tmp_path):
    assert backend_in(tmp_path) == "xla"
    assert not any(tmp_path.iterdir())


HOST = """
import sys
from pathlib import Path
from sneppx_jax.train import Hosts, verdicts
from sneppx_kernels.runtime import machine, store
from tests.tuning.test_store import choice, square, trial

address, index, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
Hosts(coordinator=address, num_processes=2, process_id=index, connect_timeout=300).connect()
machine.accelerator = lambda: "cpu"
store.root = lambda: folder / f"store{index}"
f = square("fast")
for plant, seconds in ("xla", 1.0), ("fast", [0.5, 2.0][index]):
    store.write(store.own_folder(), trial(f, 8, plant, seconds))
with verdicts.kept(folder, is_new=True):
    inside = choice(f).backend
(folder / f"choices{index}").write_text(f"{inside} {choice(f).backend}")
"""


def test_all_hosts_take_the_first_ones_verdict_in_a_run_and_none_outside(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, address, index, tmp_path]) for index in "01"]
    try:
        assert [host.wait(600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert [(tmp_path / f"choices{index}").read_text() for index in "01"] == ["planted xla"] * 2
    assert list(json.loads((tmp_path / "kernels.json").read_text())["cards"]) == ["cpu"]
