"""OpenVINO GenAI, with weights that its own `optimum-cli` exports and compresses.

That program needs an older Transformers, so install `optimum-intel[openvino]` in an environment of its own.
"""

import functools
import itertools
import os
import subprocess
from pathlib import Path
from typing import ClassVar

import numpy as np
import openvino
import openvino.opset13 as ops
import openvino_genai as genai

from experiments.benchmarks import isa
from experiments.benchmarks.llm import store, works
from experiments.benchmarks.llm.engine import FIRST_SCORED, THREADS, Choices, Settings, Source
from experiments.benchmarks.llm.works import Steps, Timer, Tokens, Work
from sneppx_jax.zoo import loading

# Its default group of 128 does not divide SmolLM2's width.
_FORMATS = {
    "int8": ["--weight-format", "int8"],
    "int4": ["--weight-format", "int4", "--group-size", "64", "--ratio", "1"],
}

_CAPABILITIES = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _kernel_names() -> str:
    """Those that OpenVINO chooses for a small convolution. They name their instruction sets."""
    x = ops.parameter([1, 32, 16, 16], np.float32)
    y = ops.convolution(x, np.ones((32, 32, 3, 3), np.float32), [1, 1], [0, 0], [0, 0], [1, 1])
    compiled = openvino.Core().compile_model(openvino.Model([y], [x]), "CPU")
    return " ".join(node.get_rt_info()["primitiveType"].astype(str) for node in compiled.get_runtime_model().get_ops())


def _export(source: Source, path: Path) -> None:
    command = [source.programs or "optimum-cli", "export", "openvino", "--model", loading.locate(source.model)]
    command += ["--task", "text-generation-with-past", *_FORMATS[source.precision], path]
    subprocess.run(command, check=True, env=os.environ | {"CI": "true"})  # That keeps its telemetry off.


class OpenVino:
    """The pipeline with paged attention, which `LLMPipeline` runs on a CPU."""

    PRECISIONS: ClassVar[tuple[str, ...]] = ("int8", "int4")
    CHOICES: ClassVar[Choices] = {
        "threads": THREADS,
        "activations": ("bf16", "f32") if "BF16" in _CAPABILITIES else ("f32",),
        "cache": ("u8", "f16"),
        "group": (64, 32),
        "chunk": (256, 2048),
    }

    def __init__(self, source: Source) -> None:
        isa.check("OpenVINO", _kernel_names())
        self._source = source
        self._folder = store.kept(f"{source.stem}-openvino-{source.precision}", functools.partial(_export, source))
        self._requests = itertools.count()
        self._pipelines: dict[str, genai.ContinuousBatchingPipeline] = {}

    def _pipeline(self, settings: Settings) -> genai.ContinuousBatchingPipeline:
        key = repr(settings)
        if key not in self._pipelines:
            self._pipelines[key] = self._compile(settings)
        return self._pipelines[key]

    def _compile(self, settings: Settings) -> genai.ContinuousBatchingPipeline:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False  # Each round must read its prompt.
        scheduler.max_num_batched_tokens = settings["chunk"]
        scheduler.num_kv_blocks = 256
        properties = {
            "INFERENCE_NUM_THREADS": settings["threads"],
            "INFERENCE_PRECISION_HINT": settings["activations"],
            "KV_CACHE_PRECISION": settings["cache"],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": settings["group"],
        }
        return genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", properties)

    def _decode(self, pipeline: genai.ContinuousBatchingPipeline, prompts: list[Tokens], count: int) -> Steps:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        handles = [pipeline.add_request(next(self._requests), _tensor(prompt), config) for prompt in prompts]
        try:
            for _ in range(count):
                while not all(handle.can_read() for handle in handles):
                    pipeline.step()
                yield [handle.read()[0].generated_ids[0] for handle in handles]
        finally:
            for handle in handles:
                handle.cancel()
            while pipeline.has_non_finished_requests():  # A step frees their cache.
                pipeline.step()

    def timer(self, work: Work, settings: Settings) -> Timer:
        decode = functools.partial(self._decode, self._pipeline(settings))
        return works.warmed(works.timer(self._source.model, work, decode))

    def loss(self, windows: np.ndarray, settings: Settings) -> float:
        pipeline = self._pipeline(settings)
        config = genai.GenerationConfig(max_new_tokens=0, echo=True)
        log_probs = []
        for row in windows:
            handle = pipeline.add_request(next(self._requests), _tensor(row.tolist()), config)
            while pipeline.has_non_finished_requests():
                pipeline.step()
            echoed = [value for output in handle.read_all() for value in output.generated_log_probs]
            assert len(echoed) == len(row)
            log_probs.append(echoed[FIRST_SCORED:])
        return -float(np.mean(log_probs))


def _tensor(tokens: Tokens) -> openvino.Tensor:
    return openvino.Tensor(np.array([tokens], np.int64))
