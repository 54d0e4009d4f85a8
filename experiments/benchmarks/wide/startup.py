"""How long a command takes on a new machine, and then with its kernels and programs in the cache."""

import os
from pathlib import Path
from unittest import mock

from experiments.benchmarks.wide import graphs
from experiments.benchmarks.wide.commands import Words, run_module
from experiments.benchmarks.wide.task import Setting, Timings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""It is already downloaded."""


def _cold_and_warm(s: Setting, words: Words) -> dict[str, float]:
    with mock.patch.dict(os.environ, SNEPPX_CACHE_DIR=str(s.fresh("cache"))):
        seconds = []
        for _ in range(2):
            s.fresh("out")
            seconds.append(run_module("sneppx_jax", words).seconds)
    cold, warm = seconds
    return {"ours": warm, "cold": cold}


def first_use(s: Setting) -> Timings:
    """Larger inputs would only add the work that `commands` times."""
    if s.scale != "small":
        return
    _, edges = graphs.edge_list(s)
    out = s.folder / "out"
    run = s.folder / "run"
    run_module("sneppx_jax", ["train", "--steps", 2, "--out", run])
    lines: dict[str, list[str | int | Path]] = {
        "--help": ["--help"],
        "doctor": ["doctor"],
        "pagerank": ["pagerank", edges],
        "spmv": ["spmv", edges],
        "train, 20 steps": ["train", "--steps", 20, "--out", out],
        "generate from a run": ["generate", run, "The "],
        "sweep, 4 trials": ["sweep", "--lr", "1e-3", "3e-3", "--seeds", 2, "--steps", 20, "--out", out],
        "generate, INT8": ["generate", MODEL, "Hello", "--quantize", "int8", "--length", 20],
    }
    for work, words in lines.items():
        yield f"sneppx {work}", _cold_and_warm(s, words)


TASKS = (first_use,)
