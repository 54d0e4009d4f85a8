"""Limit our kernels and every peer to one instruction set, and check that each limit took effect.

Libraries read their limits from the environment as they load, so `limit` starts the process again.
"""

import os
import re
import subprocess
import sys
from typing import Literal

import platformdirs

InstructionSet = Literal["host", "avx2"]

_MARK = "SNEPPX_BENCHMARK_ISA"
_AVX2 = {
    _MARK: "avx2",
    "NUMBA_CPU_NAME": "znver3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2,+popcnt,+lzcnt",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    # `torch.compile` gives wrong results under the limit if its cache holds code for the host.
    "TORCHINDUCTOR_CACHE_DIR": str(platformdirs.user_cache_path("sneppx-jax-benchmarks") / "inductor-avx2"),
}
_BEYOND_AVX2 = re.compile(r"avx[-_ ]?(512|10)|vnni|amx|DL Boost", re.IGNORECASE)

_PYTORCH_PROBE = """
import torch
print(torch.backends.cpu.get_cpu_capability())
x = torch.ones(8, 64, 64, 64)
x @ x
torch.nn.functional.conv2d(x, x[:, :, :3, :3])
"""


def current() -> InstructionSet:
    return "avx2" if os.environ.get(_MARK) == "avx2" else "host"


def limit(wanted: InstructionSet) -> None:
    """Call this first. It returns in a process that has the limits, once our kernels and XLA are checked."""
    if wanted == "host":
        return
    if current() != wanted:
        xla_flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2"
        os.execve(sys.executable, sys.orig_argv, os.environ | _AVX2 | {"XLA_FLAGS": xla_flags})

    from sneppx_kernels.runtime import target

    check("Numba", target.ISA.name)
    check("XLA", _xla_features())


def check(library: str, description: str) -> None:
    """Under a limit, a library's own account of its instructions must name AVX2 and nothing later."""
    if current() == "host":
        return
    if beyond := _BEYOND_AVX2.search(description):
        raise RuntimeError(f"{library} is not limited to AVX2: it reports {beyond[0]}. Use a build for AVX2 alone")
    if "avx2" not in description.lower():
        raise RuntimeError(f"{library} does not report AVX2, so it may be slower than it should be")


def check_log(library: str, program: str) -> None:
    """`check` what the library, oneDNN and MKL log while a Python program runs."""
    if current() == "host":
        return
    verbose = os.environ | {"ONEDNN_VERBOSE": "1", "MKL_VERBOSE": "1", "CT2_VERBOSE": "1"}
    result = subprocess.run([sys.executable, "-c", program], env=verbose, capture_output=True, text=True, check=True)
    # CTranslate2 also lists what the processor has, used or not.
    lines = [line for line in (result.stdout + result.stderr).splitlines() if "CPU: " not in line]
    check(library, "\n".join(lines))


def check_ggml(library: str, info: str) -> None:
    """`check` ggml's system information, which has a flag such as `AVX2 = 1` for each feature of the build."""
    check(library, " ".join(re.findall(r"(\w+) = 1", info)))


def check_pytorch() -> None:
    check_log("PyTorch", _PYTORCH_PROBE)


def _xla_features() -> str:
    """The vector extensions that XLA compiles for. Its limit leaves AVX-VNNI on, which no float code uses."""
    import jax
    from jax.experimental import serialize_executable

    program, *_ = serialize_executable.serialize(jax.jit(lambda x: x * x).lower(1.0).compile())
    return b" ".join(re.findall(rb"\+avx\d\w*", program)).decode()
