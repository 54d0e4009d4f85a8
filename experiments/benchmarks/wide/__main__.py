"""python -m experiments.benchmarks.wide"""

import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tyro

from experiments.benchmarks.harness import report, summarize
from experiments.benchmarks.wide import functions, startup, structures
from experiments.benchmarks.wide.case import MODES, SIZES, measure

WORST = 20


def _timings(only: str, sizes: tuple[str, ...], modes: tuple[str, ...], seconds: float) -> Iterator[tuple]:
    for feature, size in itertools.product(functions.FEATURES + structures.FEATURES, sizes):
        if re.search(only, feature.__name__):
            for mode, times in measure(feature(SIZES[size]), SIZES[size], modes, seconds):
                yield f"{feature.__name__}, {size}, {mode}", mode, times
    for part in (startup.construction, startup.commands):
        if re.search(only, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                yield from ((work, part.__name__, times) for work, times in part(Path(folder)))


def main(
    only: str = "", sizes: tuple[str, ...] = tuple(SIZES), modes: tuple[str, ...] = MODES, seconds: float = 0.02
) -> None:
    """Time everything, and rank the gaps.

    Args:
        only: A regular expression for the features' names, "construction" and "commands".
        seconds: The length of each contender's rounds.
    """
    gaps: list[tuple[float, str, str, float]] = []
    ratios: dict[str, list[float]] = {}
    for work, mode, times in _timings(only, sizes, modes, seconds):
        report(work, times)
        for peer in times.keys() - {"ours", "cold"}:
            ratios.setdefault(f"{peer}, {mode}", []).append(times[peer] / times["ours"])
            if mode != "compile":
                gaps.append((times[peer] / times["ours"], work, peer, times["ours"] - times[peer]))
    summarize(dict(sorted(ratios.items())))
    for peer in sorted({gap[2] for gap in gaps}):
        print(f"\nThe worst against {peer}:")
        for ratio, work, _, lost in sorted(gap for gap in gaps if gap[2] == peer and gap[0] < 1)[:WORST]:
            print(f"{ratio:5.2f}x  {work:<52} {lost * 1e3:9.3f} ms lost")


if __name__ == "__main__":
    tyro.cli(main)
