"""What a person sees of a run: the progress bar, the loss plot and TensorBoard's log."""

import contextlib
import importlib.util
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from sneppx_jax.train import files, hosts
from sneppx_jax.train.folder import Record
from sneppx_jax.train.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Show = Callable[[int, str, bool], None]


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


@contextlib.contextmanager
def progress_bar(done: int, total: int, opening: str, *, enabled: bool) -> Iterator[Show]:
    """Yields `show(done, status, keep)`. A status to keep also gets a line, which a log file keeps."""
    quiet = not enabled or not hosts.is_first() or done >= total
    console = Console(file=_Stderr(), quiet=quiet, highlight=False, markup=False)  # type: ignore[arg-type]
    columns = BarColumn(bar_width=24), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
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
    """Draw the run's loss.png. The training loss is in the unit of the held-out score."""
    if not (run.folder and run.records and hosts.is_first()):
        return
    score_name, scale = run.score_unit
    evaluated = [record for record in run.records if score_name in record]
    figure = new_figure(7, 4)
    axes = figure.subplots()
    axes.plot([r["step"] for r in run.records], [r["loss"] * scale for r in run.records], lw=0.8, label="training")
    axes.plot([r["step"] for r in evaluated], [r[score_name] for r in evaluated], "o-", label="held out")
    axes.set(xlabel="step", ylabel=label(score_name))
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, run.folder.plot)


def new_figure(width: float, height: float) -> "Figure":
    """In inches. Matplotlib's first import on a machine lists every font, which the first step need not wait for."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, dpi=120)
    files.replace_file(path, picture.getvalue())
