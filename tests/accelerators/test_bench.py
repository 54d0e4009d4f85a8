"""Tuning's check must pass the real kernels, on its own arrays and with its own tolerances."""

import functools

import pytest

from sneppx_jax._tuning import bench, catalogue
from sneppx_kernels.runtime import dispatch

pytestmark = pytest.mark.accelerators

SURVEYS = {
    "training": functools.partial(catalogue._training, "bfloat16", batch=1, length=16, heads=1, dim=16),
    "decoding": functools.partial(catalogue._decoding, "float16", width=64, prompt=4),
    "sparse": functools.partial(catalogue._sparse, 16, 60),
}


@pytest.mark.parametrize("name", SURVEYS)
def test_the_triton_kernels_pass(triton, monkeypatch, name):
    monkeypatch.setitem(dispatch.PLATFORMS, "cpu", "elsewhere")
    monkeypatch.setattr(bench, "_REPEATS", 1)
    monkeypatch.setattr(bench.Bench, "_seconds", lambda _: 1.0)
    worker = bench.Bench()
    contests = {contest.call.kernel.name: contest for contest in worker.survey(SURVEYS[name])}
    assert contests
    for contest in contests.values():
        worker.prepare(contest)
        worker.compile(contest.challengers[-1][-1])
        trial = worker.run()
        assert trial.outcome == "passed", trial
