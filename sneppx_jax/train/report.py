"""What a person sees of a run: the progress bar, the loss plot and TensorBoard's log."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from sneppx_jax.train import hosts
from sneppx_jax.train.folder import Record, RunFolder
from sneppx_jax.train.recipe import Job

Records = Sequence[Record]
Show = Callable[[int, str, bool], None]


def label(score_name: str) -> str:
    return score_name.removeprefix("val_").replace("_", " ")


@contextlib.contextmanager
def progress_bar(done: int, total: int, opening: str, *, enabled: bool) -> Iterator[Show]:
    """Yields `show(done, status, keep)`. A status to keep also gets a line, which a log file keeps."""
    quiet = not (enabled and hosts.is_first()) or done >= total
    console = Console(stderr=True, quiet=quiet, highlight=False, markup=False)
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
def board(job: Job, folder: RunFolder | None, step: int) -> Iterator[Callable[[Records], None]]:
    """Yields a function that logs records for TensorBoard, which forgets any earlier ones after `step`."""
    if not (job.tensorboard and folder and hosts.is_first()):
        yield lambda records: None
        return
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder.path.absolute() / "tensorboard"), purge_step=step + 1) as writer:

        def write(records: Records) -> None:
            for record in records:
                for name in record.keys() - {"step"}:
                    writer.add_scalar(name, record[name], record["step"])
            writer.flush()

        yield write


def plot_losses(records: Records, job: Job, path: Path) -> None:
    """The training loss is drawn in the unit of the held-out score."""
    evaluated = [record for record in records if job.score_name in record]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([r["step"] for r in records], [r["loss"] * job.score_scale for r in records], lw=0.8, label="training")
    axes.plot([r["step"] for r in evaluated], [r[job.score_name] for r in evaluated], "o-", label="held out")
    axes.set(xlabel="step", ylabel=label(job.score_name))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
