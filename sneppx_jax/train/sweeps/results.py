"""What a sweep found: a ranked table, its CSV and a plot of the curves."""

import csv
import io
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PyTree
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sneppx_jax._text import printable
from sneppx_jax.train import report
from sneppx_jax.train.files import replace_file
from sneppx_jax.train.folder import Record
from sneppx_jax.train.sweeps.space import Settings, text

_PLOTTED = 10


@dataclass(frozen=True)
class Trial:
    """One setting of a sweep, trained with one seed."""

    settings: Settings
    seed: int
    score: float  # NaN if it diverged or was stopped.
    diverged: str | None  # What was not finite, and when.
    folder: Path | None
    records: list[Record] = field(repr=False)  # As in metrics.jsonl.
    load_model: Callable[[], PyTree] = field(repr=False)

    @property
    def losses(self) -> np.ndarray:
        return np.array([record["loss"] for record in self.records])


@dataclass(frozen=True)
class Row:
    """One setting, over its seeds. The mean and the sample standard deviation leave out trials without a score."""

    settings: Settings
    trials: list[Trial] = field(repr=False)

    @property
    def scores(self) -> list[float]:
        return [trial.score for trial in self.trials if math.isfinite(trial.score)]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores) if self.scores else math.nan

    @property
    def std(self) -> float:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else math.nan

    @property
    def diverged(self) -> int:
        return sum(trial.diverged is not None for trial in self.trials)


class SweepResult:
    """`rows` are the settings, best first; one that diverged on any seed follows all that never did."""

    def __init__(self, trials: Sequence[Trial], score_name: str) -> None:
        self.trials, self.score_name = list(trials), score_name
        seeds: dict[str, list[Trial]] = {}
        for trial in trials:
            seeds.setdefault(repr(trial.settings), []).append(trial)
        rows = (Row(group[0].settings, group) for group in seeds.values())
        self.rows = sorted(rows, key=lambda row: (row.diverged, row.mean if row.scores else math.inf))

    @property
    def best(self) -> Row:
        return self.rows[0]

    def _cells(self, rounded: Callable[[float], Any]) -> list[list[Any]]:
        names = f"{self.score_name}_mean", f"{self.score_name}_std", "seeds", "diverged"
        lines: list[list[Any]] = [["rank", *self.best.settings, *names]]
        for rank, row in enumerate(self.rows, 1):
            scores = ("" if math.isnan(x) else rounded(x) for x in (row.mean, row.std))
            lines.append([rank, *row.settings.values(), *scores, len(row.trials), row.diverged])
        return lines

    def __repr__(self) -> str:
        lines = [[_shown(cell) for cell in line] for line in self._cells("{:#.4g}".format)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def to_csv(self, path: Path | str) -> None:
        """The table at full precision. A text that a spreadsheet could take for anything else gets a leading `'`."""
        csv.writer(file := io.StringIO()).writerows([map(_inert, line) for line in self._cells(float)])
        replace_file(Path(path), file.getvalue().encode("ascii" if file.getvalue().isascii() else "utf-8-sig"))

    def plot(self, axes: Axes | None = None) -> Any:
        """The training loss of the ten best settings: the mean and the range over seeds. Returns the figure."""
        axes = axes or Figure(figsize=(8, 4.5), layout="constrained").subplots()
        lines, labels = [], []
        for row in self.rows[:_PLOTTED]:
            sound = [trial for trial in row.trials if not trial.diverged] or row.trials
            length = min(len(trial.records) for trial in sound)
            steps, losses = [x["step"] for x in sound[0].records[:length]], np.array([x.losses[:length] for x in sound])
            lines += axes.plot(steps, losses.mean(0), ":" if row.diverged else "-", lw=1)
            axes.fill_between(steps, losses.min(0), losses.max(0), color=lines[-1].get_color(), alpha=0.15, lw=0)
            name = ", ".join(f"{_shown(name)}={_shown(value)}" for name, value in row.settings.items())
            labels.append(f" {name[:60]}: " + ("diverged" if row.diverged else f"{row.mean:#.4g}"))
        axes.set(xlabel="step", ylabel="training loss")
        if curves := [trial.losses for row in self.rows[:_PLOTTED] for trial in row.trials if trial.records]:
            # A loss that has run away must not flatten the others.
            low, high = min(map(min, curves)), max(losses[0] for losses in curves)
            if high > low:
                axes.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
        axes.grid(alpha=0.3)
        for label in axes.legend(
            lines, labels, title=f"settings: final {report.label(self.score_name)}", fontsize="small"
        ).get_texts():
            label.set_parse_math(False)
        return axes.figure


def _shown(value: Any) -> str:
    return printable(text(value))


def _inert(value: Any) -> Any:
    """Some spreadsheets also start a cell after a semicolon."""
    if isinstance(value, int | float) or value == "":
        return value
    cell = re.sub(r";(?=[\s\"]*[=+@-])", ";'", _shown(value))
    return cell if cell[:1].isalpha() else f"'{cell}"
