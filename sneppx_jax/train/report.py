"""What a person sees of a run: the progress bar and the loss plot."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

Records = Sequence[dict[str, float]]


@contextlib.contextmanager
def progress_bar(step: int, steps: int, *, enabled: bool) -> Iterator[Callable[[Records], None]]:
    """Yields a function that shows the latest records. Evaluations also get a line, which a log file keeps."""
    console = Console(stderr=True, quiet=not enabled or step >= steps, highlight=False)
    columns = BarColumn(bar_width=24), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("compiling", total=steps, completed=step)
        console.print(f"Resuming from step {step}." if step else "Starting a new run.")

        def show(records: Records) -> None:
            last = records[-1]
            status = f"loss {last['loss']:.3f}, {last['tokens_per_second']:,.0f} tokens/s"
            bar.update(task, completed=last["step"], description=status)
            if "val_bits_per_byte" in last:
                console.print(f"step {last['step']}: {status}, held-out {last['val_bits_per_byte']:.3f} bits/byte")

        yield show


def plot_losses(records: Records, path: Path) -> None:
    evaluated = [record for record in records if "val_bits_per_byte" in record]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([r["step"] for r in records], [r["loss"] / math.log(2) for r in records], lw=0.8, label="training")
    axes.plot([r["step"] for r in evaluated], [r["val_bits_per_byte"] for r in evaluated], "o-", label="held out")
    axes.set(xlabel="step", ylabel="bits per byte")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
