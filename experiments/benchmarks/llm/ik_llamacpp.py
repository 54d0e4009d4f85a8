"""ik_llama.cpp, through its own `llama-batched-bench` and `llama-perplexity`.

The first gives no tokens and chooses none, so only perplexity checks this peer.
"""

import functools
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import ClassVar

import numpy as np

from experiments.benchmarks import isa
from experiments.benchmarks.llm import gguf_files
from experiments.benchmarks.llm.engine import FIRST_SCORED, THREADS, Choices, Settings, Source
from experiments.benchmarks.llm.works import LEAD_IN, Timer, Work
from sneppx_jax.zoo import loading

_SWITCHES = ("run-time-repack", "merge-qkv")


def _write_tokens(path: Path, windows: np.ndarray, vocabulary: int) -> None:
    """Token ids reach `llama-perplexity` only in a file of `--kl-divergence-base`.

    The base model's 16-bit log-probabilities follow them. They do not enter the perplexity, and are left as zeros.
    """
    count, length = windows.shape
    row_bytes = 2 * (vocabulary + vocabulary % 2 + 4)
    with path.open("wb") as file:
        file.write(b"_logits_")
        file.write(np.array([length, vocabulary, count, *windows.ravel()], np.int32).tobytes())
        file.truncate(file.tell() + count * (length - FIRST_SCORED) * row_bytes)


class IkLlamaCpp:
    PRECISIONS: ClassVar[tuple[str, ...]] = ("int8", "int4")
    CHOICES: ClassVar[Choices] = {
        "threads": THREADS,
        "flash": (True, False),
        "cache": ("f16", "q8_0"),
        "chunk": (512, 128),
        **dict.fromkeys(_SWITCHES, (True, False)),
    }

    def __init__(self, source: Source) -> None:
        assert source.programs
        self._source = source
        self._programs = source.programs
        self._file = gguf_files.converted(source)
        if isa.current() != "host":
            # Given nothing to score, the program describes its build and stops.
            output = self._output("llama-perplexity", "--model", self._file, "--kl-divergence")
            isa.check_ggml("ik_llama.cpp", output.partition("system_info")[2])

    def _output(self, program: str, *arguments: object) -> str:
        command = [str(self._programs.resolve() / program), *map(str, arguments)]
        with tempfile.TemporaryDirectory() as folder:  # The programs leave logs in their working folder.
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"{program} failed: {result.stderr[-500:]}")
        return result.stdout + result.stderr

    def _options(self, settings: Settings) -> list[object]:
        values = {
            "--model": self._file,
            "--threads": settings["threads"],
            "--flash-attn": "on" if settings["flash"] else "off",
            "--ubatch-size": settings["chunk"],
            "--cache-type-k": settings["cache"],
            "--cache-type-v": settings["cache"] if settings["flash"] else "f16",
        }
        switches = [f"--{name}" for name in _SWITCHES if settings[name]]
        return [*(word for pair in values.items() for word in pair), *switches]

    def _one_round(self, work: Work, settings: Settings) -> float:
        # The program runs each length of prompt in turn, so a short one warms prefill up.
        prompts = work.prompt + LEAD_IN if work.steps else f"{settings['chunk']},{work.prompt}"
        capacity = work.sequences * (work.prompt + LEAD_IN + work.steps)
        sizes = ["-npp", prompts, "-ntg", work.steps, "-npl", work.sequences, "--ctx-size", capacity]
        output = self._output("llama-batched-bench", *self._options(settings), *sizes)
        table = [[cell.strip() for cell in line.split("|")] for line in output.splitlines() if line.startswith("|")]
        result = dict(zip(table[0], table[-1], strict=True))
        return work.timed_tokens / float(result["S_TG t/s" if work.steps else "S_PP t/s"])

    def timer(self, work: Work, settings: Settings) -> Timer:
        return functools.partial(self._one_round, work, settings)

    def loss(self, windows: np.ndarray, settings: Settings) -> float:
        vocabulary = loading.read_config(loading.locate(self._source.model)).vocab_size
        with tempfile.TemporaryDirectory() as folder:
            tokens = Path(folder, "tokens")
            _write_tokens(tokens, windows, vocabulary)
            task = ["--ctx-size", windows.shape[1], "--kl-divergence", "--kl-divergence-base", tokens]
            output = self._output("llama-perplexity", *self._options(settings), *task)
        (perplexity,) = re.findall(r"Mean PPL\(Q\) +: +([\d.]+)", output)
        return math.log(float(perplexity))
