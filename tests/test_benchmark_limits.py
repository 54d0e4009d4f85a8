"""A benchmark that is limited to AVX2 must refuse a peer that is not."""

import pytest

from experiments.benchmarks import isa


@pytest.fixture
def limited(monkeypatch):
    monkeypatch.setattr(isa, "current", lambda: "avx2")


def test_only_the_flags_that_are_set_count(limited):
    isa.check_ggml("ggml", "AVX = 1 | AVX_VNNI = 0 | AVX2 = 1 | AVX512 = 0")
    with pytest.raises(RuntimeError, match="reports VNNI"):
        isa.check_ggml("ggml", "AVX = 1 | AVX_VNNI = 1 | AVX2 = 1 | AVX512 = 0")
    with pytest.raises(RuntimeError, match="does not report AVX2"):
        isa.check_ggml("ggml", "AVX = 1 | AVX2 = 0")


@pytest.mark.parametrize(
    "description", ["AVX2 VNNI", "+avx2 +avx512f", "brgemm_avx512", "Intel AVX2 with Intel DL Boost"]
)
def test_later_instructions_are_refused(limited, description):
    with pytest.raises(RuntimeError, match="not limited to AVX2"):
        isa.check("peer", description)
