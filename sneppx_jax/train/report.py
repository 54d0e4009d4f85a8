"""What a person sees of a run: the progress bar, the loss plot and TensorBoard's log."""

import contextlib
import importlib.util
import io
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from sneppx_jax._core import writing
from sneppx_jax._core.text import printable
from sneppx_jax.train import hosts
from sneppx_jax.train.folder import Record
from sneppx_jax.train.run import VAL_LOSS, Run, Unit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Show = Callable[[int, str, bool], None]

_NOT_PLOTTED = ("step", "grad_norm", "steps_per_second", "tokens_per_second")
_MAX_PANELS = 12
_MAX_METRICS_IN_STATUS = 4


class _Stderr(io.TextIOBase):
    """Standard error, for as long as it works. A closed terminal or pipe must not keep a run from saving."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # The progress bar redirects `sys.stderr` to itself.

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
            self._stream.flush()
        return len(text)


def say(line: str) -> None:
    if hosts.is_first():
        _Stderr().write(f"{line}\n")


def label(score_name: str) -> str:
    return score_name.removeprefix("val_").replace("_", " ")


def status(record: Record, run: Run) -> str:
    """A step's line, with the first few of the loss's own metrics."""
    speed = run.speed_unit.name
    in_training = [name for name in record if name not in _NOT_PLOTTED and not name.startswith("val_")]
    on_held_out = [name for name in record if name.startswith("val_")]

    def listed(names: list[str]) -> str:
        return ", ".join(f"{printable(label(name))} {record[name]:#.4g}" for name in names[:_MAX_METRICS_IN_STATUS])

    rate = f"{record[speed]:,.{0 if record[speed] >= 10 else 1}f} {speed.replace('_per_second', '/s')}"
    line = f"step {record['step']}: {listed(in_training)}, {rate}"
    return f"{line}; held-out {listed(on_held_out)}" if on_held_out else line


@contextlib.contextmanager
def progress_bar(done: int, total: int, opening: str, *, enabled: bool) -> Iterator[Show]:
    """Yields `show(done, status, keep)`. A status to keep also gets a line, which a log file keeps."""
    quiet = not enabled or not hosts.is_first() or done >= total
    console = Console(file=_Stderr(), quiet=quiet, highlight=False, markup=False)  # type: ignore[arg-type]
    description = TextColumn("{task.description}", markup=False)
    columns = BarColumn(bar_width=24), MofNCompleteColumn(), TimeRemainingColumn(), description
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=quiet) as bar:
        task = bar.add_task("compiling", total=total, completed=done)
        console.print(opening)

        def show(done: int, status: str, keep: bool) -> None:
            bar.update(task, completed=done, description=status)
            if keep:
                console.print(status, soft_wrap=True)

        yield show


def check_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise ValueError("tensorboard needs the package tensorboardX; install sneppx-jax[tensorboard]")


@contextlib.contextmanager
def tensorboard(run: Run) -> Iterator[Callable[[Sequence[Record]], None]]:
    """Yields a function that logs records for TensorBoard, which forgets any earlier ones after the run's step."""
    if not (run.tensorboard and run.folder and hosts.is_first()):
        yield lambda records: None
        return
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(run.folder.path.absolute() / "tensorboard"), purge_step=run.step + 1) as writer:

        def write(records: Sequence[Record]) -> None:
            for record in records:
                for name in record.keys() - {"step"}:
                    writer.add_scalar(name, record[name], record["step"])
            writer.flush()

        yield write


def plot_losses(run: Run) -> None:
    """Draw the run's loss.png."""
    if run.folder and run.records and hosts.is_first():
        save_figure(metrics_figure(run.records, run.score_unit), run.folder.plot)


def metrics_figure(records: Sequence[Record], score_unit: Unit = VAL_LOSS) -> "Figure":
    """A panel for the loss, and one for each other quantity that was logged in training or on held-out data."""
    names = dict.fromkeys(name.removeprefix("val_") for record in records for name in record)
    quantities = [name for name in names if name not in _NOT_PLOTTED]
    converted = score_unit.name.removeprefix("val_")
    if converted == "bits_per_byte":  # That is the loss in another unit, so the two share a panel.
        records = [record | {converted: record["loss"] * score_unit.scale} for record in records]
        quantities = [converted, *(name for name in quantities if name not in ("loss", converted))]
    quantities = quantities[:_MAX_PANELS] or ["loss"]

    columns = math.ceil(math.sqrt(len(quantities)))
    rows = math.ceil(len(quantities) / columns)
    figure = new_figure(3 + 4 * columns, 1 + 3 * rows)
    for number, name in enumerate(quantities, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.plot(*_curve(records, name), lw=0.8, label="training")
        axes.plot(*_curve(records, f"val_{name}"), "o-", label="held out")
        axes.set_xlabel("step")
        axes.set_ylabel(printable(label(name)), parse_math=False)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure


def _curve(records: Sequence[Record], name: str) -> tuple[list[float], list[float]]:
    logged = [record for record in records if name in record]
    return [record["step"] for record in logged], [record[name] for record in logged]


def new_figure(width: float, height: float) -> "Figure":
    """In inches. Matplotlib's first import on a machine lists every font, which the first step need not wait for."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, dpi=120)
    writing.replace_file(path, picture.getvalue())
