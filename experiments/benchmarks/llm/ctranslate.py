"""CTranslate2. On a CPU its only integers are INT8, with one scale for each row."""

import functools
import json
from pathlib import Path
from typing import ClassVar

import ctranslate2
import numpy as np

from experiments.benchmarks import isa
from experiments.benchmarks.llm import callbacks, store, works
from experiments.benchmarks.llm.engine import FIRST_SCORED, THREADS, Choices, Settings, Source
from experiments.benchmarks.llm.works import Steps, Timer, Tokens, Work
from sneppx_jax.zoo import loading


def _convert(model: str, path: Path) -> None:
    converter = ctranslate2.converters.TransformersConverter(str(loading.locate(model)))
    converter.convert(str(path), quantization="int8_float32")


class CTranslate2:
    PRECISIONS: ClassVar[tuple[str, ...]] = ("int8",)
    CHOICES: ClassVar[Choices] = {"threads": THREADS}

    def __init__(self, source: Source) -> None:
        self._source = source
        self._folder = store.kept(f"{source.stem}-ctranslate2", functools.partial(_convert, source.model))
        self._vocabulary = json.loads((self._folder / "vocabulary.json").read_text())
        probe = f"import ctranslate2; ctranslate2.Generator({str(self._folder)!r}).score_batch([['1', '2']])"
        isa.check_log("CTranslate2", probe)

    def _generator(self, settings: Settings) -> ctranslate2.Generator:
        return ctranslate2.Generator(str(self._folder), compute_type="int8", intra_threads=settings["threads"])

    def _spelled(self, rows: list[Tokens]) -> list[list[str]]:
        return [[self._vocabulary[token] for token in row] for row in rows]

    def timer(self, work: Work, settings: Settings) -> Timer:
        generator = self._generator(settings)

        def generate(prompts: list[Tokens], count: int, on_step: callbacks.OnStep) -> None:
            step: dict[int, int] = {}
            stop = False

            def on_token(result: ctranslate2.GenerationStepResult) -> bool:
                nonlocal stop
                step[result.batch_id] = result.token_id
                if len(step) == len(prompts):
                    stop = on_step([step.pop(row) for row in range(len(prompts))])
                return stop

            # Without the prompt in the result, it is read in one pass.
            rows = self._spelled(prompts)
            generator.generate_batch(rows, max_length=count, include_prompt_in_result=False, callback=on_token)

        def decode(prompts: list[Tokens], count: int) -> Steps:
            return callbacks.steps_of(functools.partial(generate, prompts, count))

        return works.timer(self._source.model, work, decode)

    def loss(self, windows: np.ndarray, settings: Settings) -> float:
        results = self._generator(settings).score_batch(self._spelled(windows.tolist()), max_batch_size=1)
        return -float(np.mean([result.log_probs[FIRST_SCORED - 1 :] for result in results]))
