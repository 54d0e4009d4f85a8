"""Transformers on PyTorch, the peer for float weights."""

from typing import ClassVar

import numpy as np
import torch
import transformers

from experiments.benchmarks import isa
from experiments.benchmarks.llm import works
from experiments.benchmarks.llm.engine import Choices, Settings, Source, scored_loss
from experiments.benchmarks.llm.works import Steps, Timer, Tokens, Work


class Transformers:
    PRECISIONS: ClassVar[tuple[str, ...]] = ("bfloat16", "float32")
    CHOICES: ClassVar[Choices] = {}

    def __init__(self, source: Source) -> None:
        isa.check_pytorch()
        transformers.logging.disable_progress_bar()
        self._source = source
        self._model = transformers.AutoModelForCausalLM.from_pretrained(source.model, dtype=source.precision)

    @torch.inference_mode()
    def _decode(self, prompts: list[Tokens], count: int) -> Steps:
        tokens = torch.tensor(prompts)
        cache = transformers.DynamicCache()
        for _ in range(count):
            tokens = self._model(tokens, cache=cache, logits_to_keep=1).logits.argmax(dim=-1)
            yield tokens[:, 0].tolist()

    def timer(self, work: Work, settings: Settings) -> Timer:
        return works.warmed(works.timer(self._source.model, work, self._decode))

    @torch.inference_mode()
    def loss(self, windows: np.ndarray, settings: Settings) -> float:
        def logits(row: np.ndarray) -> np.ndarray:
            return self._model(torch.tensor(row[None])).logits[0].float().numpy()

        return float(np.mean([scored_loss(logits(row), row) for row in windows]))
