"""Commands from their start to their end, beside scripts that do the same. Each is timed once, with warm caches."""

import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.benchmarks.fine_tuning.data import text_batches
from experiments.benchmarks.fine_tuning.work import SMALL
from experiments.benchmarks.llm import gguf_files
from experiments.benchmarks.wide import graphs, language_models, scripts
from experiments.benchmarks.wide.task import Setting, Timings
from sneppx_jax.data.corpus import python_reference
from sneppx_jax.zoo import hub

Words = Sequence[str | int | Path]


class Run(NamedTuple):
    seconds: float
    output: str


def run_module(module: str, words: Words) -> Run:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", module, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Run(time.perf_counter() - start, done.stdout)


def _command(s: Setting, *words: str | int | Path) -> Run:
    """The second of two runs, since the first may compile. A command may write to `out` in the folder."""
    for _ in range(2):
        s.fresh("out")
        run = run_module("sneppx_jax", words)
    return run


def _script(*words: str | Path) -> Run:
    return run_module(scripts.__name__, words)


def sneppx_generate(s: Setting) -> Timings:
    model = hub.locate(SMALL)
    prompt = " ".join(python_reference().decode().split()[: s.size(3, 100)])
    ours = _command(s, "generate", model, "--no-chat", "--temperature", 0, "--length", scripts.NEW_TOKENS, prompt)
    theirs = _script("generate", model, prompt)
    assert ours.output.strip().endswith(theirs.output.strip()), (ours.output, theirs.output)
    yield f"{len(prompt.split()):,} words", {"ours": ours.seconds, "Transformers": theirs.seconds}


def sneppx_eval(s: Setting) -> Timings:
    model = hub.locate(SMALL)
    ids = np.asarray(text_batches(model, s.size(1, 1), s.choose(17, 501))[0].inputs)
    np.save(s.folder / "ids.npy", ids)
    ours = _command(s, "eval", model, "--data", s.folder / "ids.npy")
    theirs = _script("evaluate", model, s.folder / "ids.npy")
    our_loss, their_loss = (float(re.findall(r"loss +(\S+)", run.output)[0]) for run in (ours, theirs))
    np.testing.assert_allclose(our_loss, their_loss, rtol=2e-3)
    yield f"{ids.size:,} tokens", {"ours": ours.seconds, "Transformers": theirs.seconds}


def sneppx_export(s: Setting) -> Timings:
    name, model = language_models.model_files(s)
    np.save(s.folder / "ids.npy", np.arange(500) % 100 + 10)
    run = s.folder / "run"
    sizes = "--steps", 2, "--context", 16, "--batch-size", 1, "--lora-rank", 8, "--lora-targets", "all-linear"
    run_module("sneppx_jax", ["train", "--pretrained", model, "--data", s.folder / "ids.npy", *sizes, "--out", run])
    run_module("sneppx_jax", ["export", run, s.folder / "adapters", "--adapters"])
    ours = _command(s, "export", run, s.folder / "out")
    theirs = _script("export", model, s.folder / "adapters", s.folder / "theirs")
    language_models.check_same_weights(s.folder / "out", s.folder / "theirs")
    yield name, {"ours": ours.seconds, "PEFT": theirs.seconds}


def sneppx_quantize(s: Setting) -> Timings:
    name, model = language_models.model_files(s)
    gguf_files.write_floats(model, s.folder / "floats.gguf")
    ours = _command(s, "quantize", model, s.folder / "out", "--precision", "int8")
    theirs = _script("quantize", s.folder / "floats.gguf", s.folder / "integers.gguf", "Q8_0")
    language_models.check_as_exact(model, s.folder / "out", s.folder / "integers.gguf")
    yield f"{name}, to int8", {"ours": ours.seconds, "llama.cpp": theirs.seconds}


def sneppx_pagerank(s: Setting) -> Timings:
    m, edges = graphs.edge_list(s)
    ours = _command(s, "pagerank", edges)
    theirs = _script("pagerank", edges)
    our_table, their_table = (np.loadtxt(run.output.splitlines()[-10:]) for run in (ours, theirs))
    np.testing.assert_allclose(our_table, their_table, rtol=0, atol=1e-5)
    yield f"{m.nnz:,} edges", {"ours": ours.seconds, "NetworKit": theirs.seconds}


def sneppx_train(s: Setting) -> Timings:
    """No other tool trains this model, so these have no peer."""
    text = s.folder / "text.txt"
    text.write_bytes(s.choose(python_reference()[:20_000], 25 * python_reference()))
    options = "--data", text, "--steps", 20, "--out", s.folder / "out"
    size = f"{text.stat().st_size / 1e6:.2g} MB"
    yield f"20 steps on {size}", {"ours": _command(s, "train", *options).seconds}
    yield f"a sweep of 2 such runs on {size}", {"ours": _command(s, "sweep", "--seeds", 2, *options).seconds}


TASKS = sneppx_generate, sneppx_eval, sneppx_export, sneppx_quantize, sneppx_pagerank, sneppx_train
