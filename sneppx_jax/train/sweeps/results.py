"""What a sweep found: a ranked table, its CSV and a plot of the curves."""

from __future__ import annotations

import csv
import io
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import PyTree

from sneppx_jax._core.text import printable
from sneppx_jax._core.writing import replace_users_file
from sneppx_jax.train import report
from sneppx_jax.train.folder import Record
from sneppx_jax.train.sweeps.space import Settings, distinct, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_PLOTTED = 10
_SHOWN = 20


@dataclass(frozen=True)
class Trial:
    """One setting of a sweep, trained with one seed.

    Attributes:
        settings: The value of each hyperparameter.
        seed: The trial's seed.
        folder: Its run's folder, or None if the sweep had no `out`.
    """

    settings: Settings
    seed: int
    score: float  # NaN if it diverged or was stopped.
    diverged: str | None  # What was not finite, and when.
    folder: Path | None
    records: list[Record] = field(repr=False)  # As in metrics.jsonl.
    load_model: Callable[[], PyTree] = field(repr=False)  # The model that has this score, in evaluation mode.
    steps: int | None = None  # Those that it was to be trained for, or after which halving stopped it.

    @property
    def losses(self) -> np.ndarray:
        return np.array([record["loss"] for record in self.records])


@dataclass(frozen=True)
class Row:
    """One setting, over its seeds. The mean and the sample standard deviation leave out trials without a score.

    Attributes:
        settings: The value of each hyperparameter.
        trials: One for each seed.
    """

    settings: Settings
    trials: list[Trial]

    @property
    def steps(self) -> int | None:
        """None if every trial diverged."""
        return next((trial.steps for trial in self.trials if not trial.diverged), None)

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

    def __repr__(self) -> str:
        return f"Row(settings={self.settings}, mean={self.mean:.4g}, std={self.std:.4g}, seeds={len(self.trials)})"


def _rows_by_length(trials: list[Trial]) -> list[Row]:
    """A row for each length that one setting was trained for. A seed that diverged counts against them all."""
    lengths = distinct(trial.steps for trial in trials if not trial.diverged) or [None]
    settings = trials[0].settings
    return [Row(settings, [trial for trial in trials if trial.diverged or trial.steps == steps]) for steps in lengths]


class SweepResult:
    """`rows` are the settings, best first; one that diverged on any seed follows all that never did.

    If the sweep was `halved`, a setting that was trained longer, or with more seeds, comes first.

    Args:
        trials: All the trials to rank.
        score_name: The title of the table's column of scores.
        halved: Whether successive halving stopped some trials early.
    """

    def __init__(self, trials: Sequence[Trial], score_name: str, *, halved: bool = False) -> None:
        self.trials = list(trials)
        self.score_name = score_name
        self.halved = halved
        groups: dict[str, list[Trial]] = {}
        for trial in trials:
            groups.setdefault(repr(sorted(trial.settings.items())), []).append(trial)
        rows = [row for group in groups.values() for row in _rows_by_length(group)]

        def rank(row: Row) -> tuple[float, ...]:
            if not row.scores:
                return row.diverged, math.inf
            trained = (row.steps or 0) * len(row.trials) if halved else 0
            return row.diverged, -trained, row.mean

        self.rows = sorted(rows, key=rank)

    @property
    def best(self) -> Row:
        return self.rows[0]

    @property
    def total_steps(self) -> int:
        """That all the trials have taken."""
        return sum(len(trial.records) for trial in self.trials)

    def _cells(self, rounded: Callable[[float], object]) -> list[list[object]]:
        """A header and a line for each row. Rows of unequal length also say their steps."""
        names = list(self.trials[0].settings)
        ended = [row for row in self.rows if row.steps is not None]
        if "steps" in names:  # A trial may have been continued past the steps in its name.
            steps_title = "trained_steps"
            show_steps = any(row.steps != row.settings["steps"] for row in ended)
        else:
            steps_title = "steps"
            show_steps = len({row.steps for row in ended}) > 1
        header: list[object] = [
            "rank",
            *names,
            f"{self.score_name}_mean",
            f"{self.score_name}_std",
            "seeds",
            "diverged",
        ]
        lines = [[*header, steps_title] if show_steps else header]
        for rank, row in enumerate(self.rows, 1):
            values = [row.settings[name] for name in names]
            scores = ["" if math.isnan(x) else rounded(x) for x in (row.mean, row.std)]
            line = [rank, *values, *scores, len(row.trials), row.diverged]
            lines.append([*line, row.steps or ""] if show_steps else line)
        return lines

    def __repr__(self) -> str:
        """The table's first rows, for a notebook."""
        header, *rows = str(self).splitlines()
        more = [f"... and {len(rows) - _SHOWN} more; print the result to see all"] if len(rows) > _SHOWN else []
        return "\n".join([header, *rows[:_SHOWN], *more])

    def __str__(self) -> str:
        lines = [[_shown(cell) for cell in line] for line in self._cells("{:#.4g}".format)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def to_csv(self, path: Path | str) -> None:
        """The table at full precision. A text that a spreadsheet could take for anything else gets a leading `'`.

        Args:
            path: The file to write.
        """
        file = io.StringIO()
        csv.writer(file).writerows([map(_inert, line) for line in self._cells(float)])
        table = file.getvalue()
        replace_users_file(path, table.encode("ascii" if table.isascii() else "utf-8-sig"))

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """The training loss of the ten best settings: the mean and the range over seeds. Returns the figure.

        Args:
            axes: The Matplotlib axes to draw on. By default those of a new figure.
        """
        axes = axes or report.new_figure(8, 4.5).subplots()
        rows = self.rows[:_PLOTTED]
        lines = [_plot_row(axes, row) for row in rows]
        axes.set(xlabel="step", ylabel="training loss")
        axes.grid(alpha=0.3)

        if curves := [trial.losses for row in rows for trial in row.trials if trial.records]:
            low = min(losses.min() for losses in curves)
            high = max(losses[0] for losses in curves)  # A loss that has run away must not flatten the others.
            if high > low:
                axes.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))

        title = f"settings: final {report.label(self.score_name)}"
        legend = axes.legend(lines, [_legend_entry(row) for row in rows], title=title, fontsize="small")
        for entry in legend.get_texts():
            entry.set_parse_math(False)
        return cast("Figure", axes.figure)


def _plot_row(axes: "Axes", row: Row) -> "Line2D":
    trials = [trial for trial in row.trials if not trial.diverged] or row.trials
    length = min(len(trial.records) for trial in trials)
    steps = [record["step"] for record in trials[0].records[:length]]
    losses = np.array([trial.losses[:length] for trial in trials])
    (line,) = axes.plot(steps, losses.mean(0), ":" if row.diverged else "-", lw=1)
    axes.fill_between(steps, losses.min(0), losses.max(0), color=line.get_color(), alpha=0.15, lw=0)
    return line


def _legend_entry(row: Row) -> str:
    settings = ", ".join(f"{_shown(name)}={_shown(value)}" for name, value in row.settings.items())
    outcome = "diverged" if row.diverged else f"{row.mean:#.4g}"
    return f" {settings[:60]}: {outcome}"  # Matplotlib hides an entry that starts with an underscore.


def _shown(value: object) -> str:
    return printable(text(value))


def _inert(value: object) -> object:
    """Some spreadsheets also start a cell after a semicolon."""
    if isinstance(value, int | float) or value == "":
        return value
    cell = re.sub(r";(?=[\s\"]*[=+@-])", ";'", _shown(value))
    return cell if cell[:1].isalpha() else f"'{cell}"
