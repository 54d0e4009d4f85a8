"""`make gpu` and `sneppx doctor`, as far as they go on interpreted kernels."""

import importlib
import re

import jax.numpy as jnp
import pytest

import sneppx_jax as sx
from sneppx_jax import _probes
from sneppx_kernels.runtime import dispatch

pytestmark = pytest.mark.accelerators


@pytest.fixture
def command():
    return importlib.import_module("experiments.gpu.__main__")


@pytest.fixture
def benchmarks():
    return importlib.import_module("experiments.gpu.benchmarks")


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize(
    ("part", "absent"),
    [
        ("attention", {"ours, cudnn", "JAX, cuDNN", "PyTorch, cuDNN", "PyTorch, efficient"}),
        ("spmv", set()),
        ("training", set()),
        ("decoding", set()),
    ],
)
def test_a_rehearsal_measures_each_target(benchmarks, triton, monkeypatch, capsys, part, absent):
    monkeypatch.setitem(dispatch.PLATFORMS, "cpu", "elsewhere")  # As on a GPU, the automatic choice is then XLA.
    assert benchmarks.main(part, rehearse=True) == 0
    page = capsys.readouterr().out
    assert len(re.findall(r"^\| ours, automatic \| \d", page, re.MULTILINE)) == len(
        benchmarks.MODULES[part].races(True)
    )
    assert re.search(r"Target on an H100.*Measured: \d", page)
    assert set(re.findall(r"^\| ([^|]+) \| \| \| `did not run", page, re.MULTILINE)) == absent


def test_the_page_has_each_part_and_how_it_ended(command, monkeypatch, tmp_path):
    assert command.main(tmp_path / "gpu.md", parts=("conformance",), rehearse=True) == 0
    assert "1 passed" in (tmp_path / "gpu.md").read_text()

    scripts = {
        "spmv": "print('a table'); raise SystemExit(3)",
        "training": "import time; time.sleep(999)",
        "decoding": "pass",
    }
    monkeypatch.setattr(command, "command", lambda part, *_: ["-c", scripts[part]])
    assert command.main(tmp_path / "gpu.md", minutes=0.05, parts=tuple(scripts), rehearse=True) == 1
    page = (tmp_path / "gpu.md").read_text()
    assert "a table" in page
    assert re.findall(r"This part (\w+ ?\w*)", page) == ["FAILED with", "was stopped", "passed"]


def test_a_wrong_result_gets_no_time(benchmarks):
    x = jnp.ones(3)
    contenders = {"right": lambda: x, "off": lambda: 1.01 * x, "nan": lambda: x * jnp.nan}
    right, *others = benchmarks.timing.run(benchmarks.Race("", 1, "GB/s", 1e-3, contenders), 0).values()
    assert right > 0
    assert others == ["WRONG by 1.0e-02", "WRONG by nan"]


def test_without_a_gpu_the_command_says_so(command, tmp_path):
    with pytest.raises(SystemExit, match="must see an NVIDIA GPU or a TPU"):
        command.main(tmp_path / "gpu.md")


def test_doctor_checks_the_triton_kernels(triton, monkeypatch):
    probes = _probes.probes("cuda")
    monkeypatch.setitem(dispatch.PLATFORMS, "cpu", "elsewhere")
    monkeypatch.setattr(sx.devices, "probes", lambda _: probes)
    passed = {report.kernel: [check.passed for check in report.checks] for report in sx.devices.check_kernels()}
    with_triton = "attention", "cached_attention", "grouped_matmul", "quant_matmul", "scan", "spmv"
    assert {name: x for name, x in passed.items() if x} == {name: [True] for name in with_triton}
