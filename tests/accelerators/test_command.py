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


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_a_rehearsal_times_every_triton_kernel_and_its_peers(command, triton, tmp_path):
    assert command.main(tmp_path / "gpu.md", rehearse=True) == 0
    page = (tmp_path / "gpu.md").read_text()
    assert "1 passed" in page
    assert len(re.findall(r"^\| ours, triton \| \d", page, re.MULTILINE)) == len(command.races(small=True))
    assert "mean of 3" in page
    absent = set(re.findall(r"^\| ([^|]+) \| \| \| `did not run", page, re.MULTILINE))
    assert absent == {"ours, cudnn", "JAX, cuDNN", "PyTorch, cuDNN", "PyTorch, efficient"}


def test_a_wrong_result_gets_no_time(command):
    x = jnp.ones(3)
    race = command.Race("", 1, "GB/s", 1e-3, {"right": lambda: x, "off": lambda: 1.01 * x, "nan": lambda: x * jnp.nan})
    right, *others = command.timing.run(race, 0).values()
    assert right > 0
    assert others == ["WRONG by 1.0e-02", "WRONG by nan"]


def test_without_a_gpu_the_command_says_so(command, tmp_path):
    with pytest.raises(SystemExit, match="must both see an NVIDIA GPU"):
        command.main(tmp_path / "gpu.md")


def test_doctor_checks_the_triton_kernels(triton, monkeypatch):
    probes = _probes.probes("cuda")
    monkeypatch.setitem(dispatch.PLATFORMS, "cpu", "elsewhere")
    monkeypatch.setattr(sx.devices, "probes", lambda _: probes)
    passed = {report.kernel: [check.passed for check in report.checks] for report in sx.devices.check_kernels()}
    assert {name: x for name, x in passed.items() if x} == {
        "attention": [True],
        "cached_attention": [True],
        "spmv": [True],
    }
