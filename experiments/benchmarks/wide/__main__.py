"""python -m experiments.benchmarks.wide"""

import importlib
import itertools
import re
import tempfile
import typing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import tyro

from experiments.benchmarks.accelerate.__main__ import keep_freed_memory
from experiments.benchmarks.harness import report, summarize
from experiments.benchmarks.wide import functions, fused, structures
from experiments.benchmarks.wide.case import MODES, SIZES, measure
from experiments.benchmarks.wide.task import Scale, Setting

Part = Literal["core", "fused", "training", "language_models", "graphs", "stages", "commands", "startup"]

FEATURES = {"core": functions.FEATURES + structures.FEATURES, "fused": fused.FEATURES}
"""Each other part is a module of tasks. It is imported only if it runs, since it needs its own peers."""

WORST = 20


class Ratio(NamedTuple):
    value: float  # The peer's time over ours.
    work: str
    group: str  # Those of one group share a mean.


def _features(part: Part, only: str, sizes: Sequence[str], modes: tuple[str, ...], seconds: float) -> Iterator[Ratio]:
    for feature, size in itertools.product(FEATURES[part], sizes):
        if not re.search(only, feature.__name__):
            continue
        for mode, times in measure(feature(SIZES[size]), SIZES[size], modes, seconds):
            work = f"{feature.__name__}, {size}, {mode}"
            report(work, times)
            ours = times.pop("ours")
            for peer, theirs in times.items():
                yield Ratio(theirs / ours, f"{work}, {peer}", f"{part}, {peer}, {mode}")


def _tasks(part: Part, only: str, scales: Sequence[Scale]) -> Iterator[Ratio]:
    for task, scale in itertools.product(importlib.import_module(f"{__package__}.{part}").TASKS, scales):
        if not re.search(only, task.__name__):
            continue
        with tempfile.TemporaryDirectory() as folder:
            for description, times in task(Setting(scale, Path(folder))):
                work = f"{task.__name__}: {description}"
                report(work, times)
                ours = times.pop("ours")
                times.pop("cold", None)  # Ours too, with empty caches.
                if times:
                    yield Ratio(min(times.values()) / ours, work, f"{part}, {scale}")


def main(
    parts: tuple[Part, ...] = typing.get_args(Part),
    only: str = "",
    sizes: tuple[str, ...] = tuple(SIZES),
    modes: tuple[str, ...] = MODES,
    seconds: float = 0.02,
    scales: tuple[Scale, ...] = typing.get_args(Scale),
) -> None:
    """Time everything, and rank the gaps.

    Args:
        parts: "core" and "fused" have functions and layers under JAX's transforms. The others have whole tasks.
        only: A regular expression for the names of the features and the tasks.
        sizes: Those of the arrays.
        modes: How their functions are called.
        seconds: The length of each contender's rounds on them.
        scales: Those of the tasks' inputs.
    """
    ratios: list[Ratio] = []
    for part in parts:
        if part != "core":  # It comes first, and is timed with each library's own allocator.
            keep_freed_memory()
        ratios += _features(part, only, sizes, modes, seconds) if part in FEATURES else _tasks(part, only, scales)

    groups = defaultdict(list)
    for ratio in ratios:
        groups[ratio.group].append(ratio.value)
    summarize(dict(sorted(groups.items())))
    print("\nThe worst:")
    for ratio in sorted(ratio for ratio in ratios if ratio.value < 1)[:WORST]:
        print(f"{ratio.value:5.2f}x  {ratio.work}")


if __name__ == "__main__":
    tyro.cli(main)
