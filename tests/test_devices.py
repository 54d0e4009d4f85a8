"""The device helpers and `sneppx doctor`."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import sneppx_jax as sx
import sneppx_kernels
from sneppx_jax import _probes, devices
from sneppx_jax.cli import main

PROBES = _probes.probes("cpu")


def test_every_kernel_has_a_probe():
    root = Path(sneppx_kernels.__file__).parent
    packages = {".".join(path.parent.relative_to(root).parts) for path in root.rglob("rules.py")}
    assert {probe.package or name for name, probe in PROBES.items()} == packages


@pytest.mark.parametrize("name", PROBES)
def test_untuned_accelerators_get_only_xla_and_what_jax_ships(name):
    function, arrays = jax.jit(functools.partial(PROBES[name].run, None)), PROBES[name].arrays()
    for platform in ("cuda", "tpu"):
        expected = {("attention", "tpu"): "splash", ("grouped_matmul", "tpu"): "ragged"}.get((name, platform), "xla")
        assert {choice.backend for choice in sx.ops.which_backend(function, *arrays, platform=platform)} == {expected}
        text = function.trace(*arrays).lower(lowering_platforms=(platform,)).as_text()
        assert ("custom_call" in text) == (expected == "splash")
        assert ("ragged_dot" in text) == (expected == "ragged")


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert f"jax {jax.__version__}" in printed
    assert printed.count("GiB in use") == 2
    assert re.findall(r"(\w+) +cpu: tuned for cpu\n +cpu passed: error", printed) == list(PROBES)


def raising(a, b, backend):
    if backend == "cpu":
        jax.debug.callback(lambda: 1 / 0)
    return sx.ops.linear_scan(a, b, backend=backend)


@pytest.mark.parametrize(
    ("function", "status", "line"),
    [
        (lambda a, b, backend: sx.ops.linear_scan(a, b + 0.01 * (backend == "cpu")), 1, "cpu FAILED: error"),
        (lambda a, b, backend: sx.ops.linear_scan(a, b) * (jnp.nan if backend == "cpu" else 1), 1, "error nan"),
        (raising, 1, "cpu FAILED: JaxRuntimeError"),
        (lambda a, b, backend: sx.ops.linear_scan(a * 1j, b * 1j, backend=backend), 0, "not complex64\n"),
    ],
)
def test_doctor_reports_a_backend_that_is_wrong_or_cannot_run(monkeypatch, capsys, function, status, line):
    probe = PROBES["scan"]._replace(function=function, differentiable=False)
    monkeypatch.setattr(devices, "probes", lambda _: {"scan": probe})
    assert main(["doctor"]) == status
    printed = capsys.readouterr()
    assert line in printed.out
    assert ("scan on cpu" in printed.err) == bool(status)
    assert main(["doctor", "--no-check"]) == 0


def test_memory_and_free():
    device = jax.devices()[1]
    before = devices.memory(device)
    x = jax.device_put(jnp.ones(1 << 20), device)
    assert [devices.memory(device).used - before.used for _ in range(2)] == pytest.approx([4 << 20] * 2, rel=0.1)
    assert before.limit > 1 << 30
    devices.free({"twice": [x, x], "not an array": 3})
    assert devices.memory(device).used <= before.used
    with pytest.raises(RuntimeError, match="deleted"):
        x + 1
    assert not devices.cuda_available()


def test_bad_input():
    with pytest.raises(TypeError, match="device must be one of"):
        devices.memory("gpu")
    with pytest.raises(TypeError, match="donate_argnums"):
        jax.jit(devices.free)(jnp.ones(2))
