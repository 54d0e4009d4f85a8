"""What users wait for before the first result: construction, reading files, and commands, cold and warm."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import scipy.io
import scipy.sparse
import transformers
from jax.experimental.sparse import BCSR

from experiments.benchmarks.harness import race
from experiments.benchmarks.matrices import power_law
from sneppx_jax import sparse, zoo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Timings = Iterator[tuple[str, dict[str, float]]]


def _edge_list(folder: Path, entries: int) -> tuple[scipy.sparse.csr_array, Path]:
    m = power_law(entries // 9, entries)
    np.savetxt(folder / "edges.txt", np.stack(m.nonzero(), 1), "%d")
    return m, folder / "edges.txt"


def _loadtxt(path: Path) -> BCSR:
    ids, ends = np.unique(np.loadtxt(path, np.int64), return_inverse=True)
    return BCSR.from_scipy_sparse(scipy.sparse.csr_array((np.ones(len(ends), np.float32), ends.T), (len(ids),) * 2))


def _matrix_files(folder: Path, entries: int) -> Timings:
    m, edges = _edge_list(folder, entries)
    scipy.io.mmwrite(market := folder / "matrix.mtx", m)
    pairs = {
        "CSR.from_scipy": (lambda: sparse.CSR.from_scipy(m), lambda: BCSR.from_scipy_sparse(m)),
        "read an edge list": (lambda: sparse.read(edges), lambda: _loadtxt(edges)),
        "read Matrix Market": (lambda: sparse.read(market), lambda: BCSR.from_scipy_sparse(scipy.io.mmread(market))),
    }
    for work, (ours, stock) in pairs.items():
        calls = {"ours": lambda f=ours: f().values.sum().item(), "JAX": lambda f=stock: f().data.sum().item()}
        yield f"{work}, {entries:,} entries", race(calls, rounds=3, seconds=0.05)


def construction(folder: Path) -> Timings:
    for entries in (1_001, 2_000_003):
        yield from _matrix_files(folder, entries)
    loaders = {
        "ours": lambda: jax.block_until_ready(zoo.load(MODEL, dtype="float32")),
        "Transformers": lambda: transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    }
    yield "load 135M weights as float32", race(loaders, unchecked=list(loaders), rounds=3, seconds=0.05)


def commands(folder: Path) -> Timings:
    """Cold means with empty caches, as on a new machine. The model is already downloaded."""
    edges = _edge_list(folder, 100_003)[1]
    lines: dict[str, list[str | Path]] = {
        "--help": ["--help"],
        "doctor": ["doctor"],
        "pagerank": ["pagerank", edges],
        "spmv": ["spmv", edges],
        "train, 20 steps": ["train", "--steps", "20", "--out", "{}/run"],
        "generate from a run": ["generate", "{}/run", "The "],
        "sweep, 4 trials": ["sweep", "--lr", "1e-3", "3e-3", "--seeds", "2", "--steps", "20", "--out", "{}/sweep"],
        "generate, INT8": ["generate", MODEL, "Hello", "--quantize", "int8", "--length", "20"],
    }
    for number, (work, line) in enumerate(lines.items()):
        seconds = {}
        for state in ("cold", "warm"):
            command = [sys.executable, "-m", "sneppx_jax", *(str(word).format(folder / state) for word in line)]
            environment, start = os.environ | {"SNEPPX_CACHE_DIR": str(folder / f"cache{number}")}, time.perf_counter()
            subprocess.run(command, env=environment, check=True, capture_output=True)
            seconds[state] = time.perf_counter() - start
        yield f"sneppx {work}", {"ours": seconds["warm"], "cold": seconds["cold"]}
