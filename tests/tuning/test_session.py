"""Tuning from end to end, in real child processes, with planted contenders."""

import functools
import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest

import sneppx_jax as sx
from sneppx_jax._tuning import bench, calls, catalogue, examples, session
from sneppx_jax.cli import main
from sneppx_kernels.runtime import dispatch, kernel, machine, store
from tests.tuning.planted import square

X = np.linspace(1, 2, 64, dtype=np.float32)


def outcomes(trials):
    return {trial.contender.blocks.strip("'"): trial.outcome for trial in trials}


def backend(function, x=X):
    return sx.ops.which_backend(function, x)[0].backend


def no_child(monkeypatch):
    monkeypatch.setattr(session, "Child", lambda platform: pytest.fail("a child was started"))


def test_bad_contenders_are_recorded_and_the_fastest_right_one_wins(accelerator, monkeypatch, capsys):
    monkeypatch.setattr(session, "SECONDS_TO_RUN", 5)
    function = square("wrong", "crashes", "hangs", "raises", "bad gradient", "slower", "fast")
    assert backend(function) == "xla"
    before = set(psutil.Process().children())
    trials = sx.devices.tune(function, X, seconds=600)
    assert set(psutil.Process().children()) <= before
    assert outcomes(trials) == {
        "None": "passed",
        "wrong": "wrong",
        "crashes": "crashed",
        "hangs": "hung",
        "raises": "crashed",
        "bad gradient": "wrong",
        "slower": "passed",
        "fast": "passed",
    }
    assert "'raises' is recorded as crashed: RuntimeError: out of shared memory\n" in capsys.readouterr().err

    for x in (X, np.tile(X, (3, 5))):  # The verdict also serves other sizes.
        gradient = jax.grad(lambda x: function(x).sum())
        assert [choice.backend for choice in sx.ops.which_backend(gradient, x)] == ["planted", "planted"]
        np.testing.assert_allclose(jax.jit(function)(x), x * x, rtol=1e-6)
        np.testing.assert_allclose(gradient(x), 2 * x, rtol=1e-6)

    no_child(monkeypatch)
    assert sx.devices.tune(function, X, seconds=600) == trials
    assert main(["doctor", "--no-check"]) == 0
    printed = capsys.readouterr().out
    assert "square, 64: planted" in printed
    assert all(f"planted '{plant}'" in printed for plant in outcomes(trials).keys() - {"None"})


def test_xla_beats_a_slow_default_and_only_lost_trials_are_repeated(accelerator):
    slow = square("slower", xla="fast", default=True)
    varying = square("varies")

    def both(x):
        return slow(x), varying(x)

    assert backend(slow) == "planted"
    trials = sx.devices.tune(both, X, seconds=600, progress=False)
    assert outcomes(trials) == {"None": "passed", "slower": "passed", "varies": "varies"}
    assert [backend(slow), backend(varying)] == ["xla", "planted"]

    damaged, *intact = trials
    path = store.path(store.own_folder(), damaged)
    path.write_bytes(path.read_bytes()[:-9])
    mended = sx.devices.tune(both, X, seconds=600, progress=False)
    assert [trial[:3] for trial in mended] == [trial[:3] for trial in trials]
    assert set(intact) < set(mended)


def test_the_command_stops_in_time_and_goes_on_later(accelerator, monkeypatch, capsys):
    found = calls.calls_in(square("fast", "slow"), X)
    monkeypatch.setattr(catalogue, "survey", functools.partial(list, found))
    with monkeypatch.context() as patch:
        clock = iter([0, 0, 0, 99])
        patch.setattr(session, "time", type("Clock", (), {"monotonic": clock.__next__}))
        assert main(["tune", "--seconds", "9"]) == 0
    assert "1 of 3 trials were left" in capsys.readouterr().err
    first = store.read(store.own_folder())
    assert main(["tune"]) == 0
    assert len(store.read(store.own_folder()) - first) == 1
    assert "planted 'slow'" in capsys.readouterr().out
    assert main(["tune", "--again"]) == 0
    again = store.read(store.own_folder())
    assert len(again) == 3
    assert not again & first


def test_a_device_that_the_child_cannot_open_changes_nothing(accelerator, monkeypatch, capsys):
    monkeypatch.setattr(machine, "accelerator", lambda: "taken")
    assert sx.devices.tune(progress=False) == []
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot open the device" in line
    assert "restart" in line
    assert not (store.root() / "programs").exists()


def test_a_store_that_cannot_be_written_fails_nothing(accelerator, monkeypatch, capsys):
    no_child(monkeypatch)
    store.root().write_text("a file")
    assert sx.devices.tune(progress=False) == []
    assert "tuning stopped" in capsys.readouterr().err
    assert backend(square("fast")) == "xla"


def test_the_time_allowed(accelerator, monkeypatch):
    no_child(monkeypatch)
    monkeypatch.setenv("SNEPPX_TUNE_SECONDS", "0")
    assert sx.devices.tune() == []
    for text in ("soon", "-1", "nan"):
        monkeypatch.setenv("SNEPPX_TUNE_SECONDS", text)
        with pytest.raises(ValueError, match="SNEPPX_TUNE_SECONDS must be"):
            sx.devices.tune()
    with pytest.raises(TypeError, match="seconds by name"):
        sx.devices.tune(30)


def test_a_cpu_has_nothing_to_tune(monkeypatch, capsys):
    no_child(monkeypatch)
    assert sx.devices.tune() == []
    assert main(["tune"]) == 0
    assert "need no tuning" in capsys.readouterr().out


def test_the_commands_reach_tuning_without_the_device_and_without_its_modules(tmp_path):
    """JAX cannot start on this platform, so any use of a device before tuning would raise."""
    script = f"""
import sys, jax
jax.config.update("jax_platforms", "absent")
from sneppx_jax._tuning import first_use
from sneppx_jax.cli import main
import sneppx_jax as sx

def stop(program, *_, **__):
    print(program.split()[0])
    raise OSError("far enough")

first_use.machine.accelerator = lambda: "tpu"
first_use.tune_once = stop
out = ["--out", {str(tmp_path)!r}]
for arguments in ["train", *out], ["sweep", "--model.width", "16", "32", *out], ["generate", "some/model", "Hi"]:
    main(arguments)
assert "sneppx_jax._tuning.session" not in sys.modules

def layer(x, weights, q):
    integers, scales = sx.quant.quantize_cache(q)
    attended = sx.quant.attention_int8_hybrid(q, q, q, integers, integers, scales, scales)
    return sx.quant.matmul(x, sx.quant.quantize(weights, "int4"), gated=True), attended

first_use.tune_once = lambda program, survey, *_, **__: print(*(call.kernel.name for call in survey())) or []
sx.devices.tune(layer, *(jax.ShapeDtypeStruct(x, "float32") for x in [(1, 64), (64, 64), (1, 16, 1, 32)]))
first_use.tune_once = stop
sx.devices.tune()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["train", "train", "generate", "attention", "quant_matmul", "typical"], done.stderr


@pytest.mark.parametrize("result", [[1, 2, np.nan], [1, 2, np.inf], [1, 2, 3.3], [1, -np.inf, 3]])
def test_an_error_is_noticed(result):
    assert not bench.error([np.float32(result)], [np.float32([1, 2, 3])]) < 0.05


def test_an_error_in_many_small_elements_is_noticed():
    expected = np.float32([1, -np.inf, *[0.005] * 10_000])
    assert bench.error([expected], [expected]) == 0
    assert bench.error([np.where(expected == 0.005, 0, expected)], [expected]) > 0.4


def test_every_kernel_with_a_candidate_has_typical_calls_and_sensible_arrays():
    small = [*catalogue._training("float32", batch=1, length=32, heads=1, dim=8), *catalogue._sparse(64, 300)]
    small += catalogue._decoding("float16", width=128, prompt=16)
    with_candidates = {
        x.primal.name
        for x in kernel._tunable.values()
        if any(dispatch.candidates(x.tuned, platform) for platform in ("cuda", "tpu"))
    }
    assert with_candidates <= {call.kernel.name for call in small}
    for call in {call.kernel.name: call for call in small}.values():
        result, *_ = jax.jit(functools.partial(bench._outputs, call, True))(examples.arrays(call))
        assert np.isfinite(result).all(), call.case
        assert np.mean(np.asarray(result) != 0) > 0.9, call.case
