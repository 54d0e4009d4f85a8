"""The CPU kernels, compiled for older processors than this one."""

import platform

import pytest

from sneppx_kernels.runtime.target import FEATURES
from tests.kernels.test_runtime import python

pytestmark = pytest.mark.processors

# A dot product, a register tile, a gather, `exp` and the integer product.
GENERIC_CASES = ["attention-decode", "grouped-ragged", "sparse-vector", "softmax-ragged", "stored-extreme-int8"]


@pytest.mark.parametrize(
    ("cpu", "features", "lanes", "cases"),
    [
        ("haswell", "+avx,+avx2,+fma,+f16c", 8, "SMALL + TYPICAL"),
        ("generic", "", 4, f"map(NAMED.get, {GENERIC_CASES})"),
    ],
    ids=["avx2", "generic"],
)
def test_other_processors(cpu, features, lanes, cases):
    if cpu == "haswell" and not (platform.machine() == "x86_64" and "+avx2" in FEATURES):
        pytest.skip("this processor cannot run AVX2")
    script = f"""
import jax.numpy as jnp
from sneppx_kernels.runtime.target import LANES
from tests.kernels.cases import NAMED, SMALL, TYPICAL
from tests.kernels.test_conformance import check, with_derivatives
assert LANES == {lanes}
for case in {cases}:
    check(with_derivatives, case, "cpu", case.arrays())
for dtype in (jnp.bfloat16, jnp.float16):
    check(with_derivatives, NAMED["scan-ragged"], None, NAMED["scan-ragged"].arrays(dtype))
"""
    python("-c", script, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    if cpu == "haswell":  # The only one of the two that multiplies 16-bit integers.
        python("-m", "pytest", "tests/kernels/test_photonic_tiles.py", NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
