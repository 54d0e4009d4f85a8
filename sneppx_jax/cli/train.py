"""`sneppx train`"""

import signal
import sys
import threading
from collections.abc import Sequence

import tyro

from sneppx_jax.model import continue_text
from sneppx_jax.train import TrainConfig, fit


def run(arguments: Sequence[str]) -> None:
    config = tyro.cli(TrainConfig, args=arguments, prog="sneppx train")
    interrupted = threading.Event()

    def finish_soon(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)  # A second Ctrl-C does not wait.

    previous = signal.signal(signal.SIGINT, finish_soon)
    try:
        model, step, bits, corpus = fit(config, stop=interrupted.is_set)
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupted.is_set():
        print(f"Saved step {step} in {config.out}; the same command resumes.", file=sys.stderr)
        raise KeyboardInterrupt
    if step > config.steps:
        print(f"The run is already past --steps {config.steps}, so nothing was trained.", file=sys.stderr)
    print(
        f"After {step} steps: {bits:.3f} bits per byte on held-out text; xz -9 needs {corpus.xz_bits_per_byte():.3f}."
    )
    if model.memory and "fm" in config.model.stages:
        spent = model.memory[0]["fm"].budget.epsilon_spent()
        print(f"Each block's memory syncs have spent epsilon {spent:.3g}. The weights and checkpoints are not private.")
    print(f"Metrics, a loss plot and checkpoints are in {config.out}. A sample:\n")
    print(continue_text(model, "The ", seed=config.seed))
