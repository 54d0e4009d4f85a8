"""What the benchmark needs from each contender."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import psutil
import scipy.special

from experiments.benchmarks.llm.works import Timer, Work

Setting = bool | int | str
Settings = Mapping[str, Setting]
Choices = Mapping[str, tuple[Setting, ...]]
"""The values to try for each setting, the likeliest best first."""

CORES = len(os.sched_getaffinity(0))
THREADS = tuple({CORES, min(CORES, psutil.cpu_count(logical=False))})
"""The numbers of threads worth trying: one for each logical core, and one for each physical core."""

WINDOW = 512
FIRST_SCORED = WINDOW // 2 + 1
"""Perplexity is over the second half of each window, which is all that ik_llama.cpp's program can score."""


class Source(NamedTuple):
    """What an engine runs."""

    model: str  # On the Hugging Face hub.
    precision: str
    programs: Path | None = None  # What the user built or installed for this engine.
    compute_dtype: str | None = None  # That of our activations beside integer weights.

    @property
    def stem(self) -> str:
        return Path(self.model).name


class Engine(Protocol):
    PRECISIONS: ClassVar[tuple[str, ...]]
    CHOICES: ClassVar[Choices]

    def __init__(self, source: Source) -> None: ...

    def timer(self, work: Work, settings: Settings) -> Timer: ...

    def loss(self, windows: np.ndarray, settings: Settings) -> float:
        """The mean cross-entropy of each window's tokens from `FIRST_SCORED` on."""


def likeliest(choices: Choices) -> dict[str, Setting]:
    return {setting: values[0] for setting, values in choices.items()}


def scored_loss(logits: np.ndarray, window: np.ndarray) -> float:
    """`Engine.loss` of one window, given the logits after each of its tokens."""
    log_probs = scipy.special.log_softmax(logits[FIRST_SCORED - 1 : -1], axis=-1)
    targets = window[FIRST_SCORED:]
    return -float(log_probs[np.arange(len(targets)), targets].mean())
