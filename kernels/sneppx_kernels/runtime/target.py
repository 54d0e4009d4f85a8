"""The processor that Numba compiles for, and the compiler options of every kernel.

Numba's `NUMBA_CPU_NAME`, `NUMBA_CPU_FEATURES` and `NUMBA_ENABLE_AVX` select another processor than the host.
"""

import platform
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numba
from numba.core.codegen import get_host_cpu_features

from sneppx_kernels.runtime import arm, frontend, processors


def _host_features() -> str:
    listed = get_host_cpu_features()
    if platform.machine() not in ("aarch64", "arm64"):
        return listed
    return ",".join(filter(None, [listed, *arm.features()]))


CPU: str = numba.config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = _host_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES

_X86 = platform.machine() == "x86_64"
_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

ISA = processors.best_for(_ENABLED)
LANES = ISA.lanes
"""float32 values in one vector register."""

CACHE_LINE = 64
"""In bytes."""
LINE_FLOATS = CACHE_LINE // 4

CONVERTS_FLOAT16 = not _X86 or "f16c" in _ENABLED
MULTIPLIES_PAIRS = "avx512bf16" in _ENABLED and LANES == 16 and CPU.startswith("znver")
"""Whether to use the instruction that adds two products of bfloat16s to each float32. It was measured on AMD alone."""
ADDS_BESIDE_MULTIPLYING = CPU == "znver5" and "fma" in _ENABLED and LANES >= 8
"""Whether additions run beside multiply-adds freely enough for Winograd's product to gain. On Zen 3 it loses."""

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile a function, on first use, for calls from other compiled code."""
    return frontend.jit(function, inline=False)


def inlined(function: Function) -> Function:
    """Like `compiled`, and merged into each caller."""
    return frontend.jit(function, inline=True)
