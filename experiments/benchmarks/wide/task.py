"""A task is a whole job, such as a sweep or an export, beside the tools that users would otherwise take for it."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from experiments.benchmarks.harness import Contender, race

Scale = Literal["small", "tenfold"]
T = TypeVar("T")

Timings = Iterator[tuple[str, dict[str, float]]]
"""What was done, and each contender's seconds, with ours first."""


class Setting(NamedTuple):
    scale: Scale
    folder: Path  # An empty one.

    def size(self, small: int, usual: int) -> int:
        return self.choose(small, 10 * usual)

    def choose(self, small: T, tenfold: T) -> T:
        return small if self.scale == "small" else tenfold

    def fresh(self, name: str) -> Path:
        """A path in the folder, cleared of what an earlier call wrote there."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name


Task = Callable[[Setting], Timings]


def timed(contenders: Mapping[str, Contender], tolerance: float | None = 2e-3) -> dict[str, float]:
    """Without a tolerance, comparing the results is left to the caller."""
    if tolerance is None:
        return race(contenders, unchecked=list(contenders), rounds=3, seconds=0.03)
    return race(contenders, rounds=3, seconds=0.03, tolerance=tolerance)
