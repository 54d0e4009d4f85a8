"""An engine at one precision, with its best settings and its perplexity."""

import functools
import math
import pkgutil
from typing import Literal

from experiments.benchmarks import isa
from experiments.benchmarks.llm import store, text
from experiments.benchmarks.llm.engine import WINDOW, Engine, Settings, Source, likeliest
from experiments.benchmarks.llm.works import Work

Peer = Literal["llama.cpp", "ik_llama.cpp", "openvino", "ctranslate2", "transformers"]

# Each is imported only when it is asked for, since that takes seconds.
_ENGINES = {
    "ours": "ours:Ours",
    "llama.cpp": "llamacpp:LlamaCpp",
    "ik_llama.cpp": "ik_llamacpp:IkLlamaCpp",
    "openvino": "openvino_genai:OpenVino",
    "ctranslate2": "ctranslate:CTranslate2",
    "transformers": "pytorch:Transformers",
}

WINDOWS = 8
_PREFILL_TRIAL = Work("prefill", prompt=1024)  # One search serves both lengths.

CLEAR_GAIN = 0.97
"""A setting replaces a likelier one if it takes at most this share of the time."""


def engine_class(name: str) -> type[Engine]:
    return pkgutil.resolve_name(f"{__package__}.{_ENGINES[name]}")


class Contender:
    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.source = source
        self.label = f"{name} {source.precision}"
        if source.compute_dtype:
            self.label += f"/{source.compute_dtype}"
        self._choices = engine_class(name).CHOICES
        self._likeliest = likeliest(self._choices)

    @functools.cached_property
    def engine(self) -> Engine:
        return engine_class(self.name)(self.source)

    @functools.cached_property
    def perplexity(self) -> float:
        """With the likeliest settings. A peer's is kept on disk."""

        def measure() -> float:
            windows = text.windows(self.source.model, WINDOWS, WINDOW)
            return math.exp(self.engine.loss(windows, self._likeliest))

        if self.name == "ours":
            return measure()
        key = f"{self.source.stem}-{isa.current()}-{self.name}-{self.source.precision}"
        return store.remembered(f"perplexities/{key}", measure)

    def best_settings(self, work: Work) -> Settings:
        """They are searched for once, and then serve the engine's other precisions and models too."""
        if not self._choices:
            return {}
        trial = work if work.steps else _PREFILL_TRIAL
        return store.remembered(f"settings/{isa.current()}-{self.name}-{trial.name}", lambda: self._search(trial))

    def _search(self, work: Work) -> Settings:
        """Change one setting at a time. A change stays if it is clearly faster, and is so again in a second race."""
        best = self._likeliest
        best_timer = self.engine.timer(work, best)
        best_seconds = best_timer()
        for setting, (_, *others) in self._choices.items():
            for value in others if _matters(setting, work) else ():
                tried = best | {setting: value}
                timer = self.engine.timer(work, tried)
                if timer() > CLEAR_GAIN * best_seconds:
                    continue
                best_seconds = best_timer()
                seconds = timer()
                if seconds <= CLEAR_GAIN * best_seconds:
                    best, best_timer, best_seconds = tried, timer, seconds
        print(f"    {self.label} is fastest at {work.name} with {best}", flush=True)
        return best


def _matters(setting: str, work: Work) -> bool:
    match setting:
        case "chunk":
            return not work.steps
        case "unified_cache":
            return work.sequences > 1
        case "run-time-repack" | "merge-qkv":  # Beside a long cache, they are not worth filling it again for.
            return not work.keeps_cache
    return True
