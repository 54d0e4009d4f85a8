"""The training loop: resume, step, evaluate, log and save."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from sneppx_jax.model import Sneppx
from sneppx_jax.train import report, trainer
from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.data import Corpus, python_reference, read_text
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.step import Batch
from sneppx_jax.train.trainer import RunState

SECONDS_A_CALL = 1.0


class Result(NamedTuple):
    model: Sneppx  # The averaged weights, with the memory.
    step: int
    val_bits_per_byte: float
    corpus: Corpus


def fit(config: TrainConfig, *, progress: bool = True, stop: Callable[[], bool] = lambda: False) -> Result:
    """Train until `config.steps`, from the last checkpoint in `config.out` if there is one.

    When `stop()` turns true, the run saves and returns early.

    Raises:
        ValueError: The data is unusable, or the folder holds something else.
        FloatingPointError: The loss is no longer finite. The last good checkpoint is kept.
    """
    corpus = Corpus(python_reference() if config.data is None else read_text(Path(config.data)), config.context)
    folder = RunFolder(config.out)
    trainer.check_backend(config, corpus.training_batch(config.seed, 0, config.batch_size))
    with folder.claim(config, corpus.digest()):
        run = _Run(config, corpus, folder)
        try:
            with report.progress_bar(run.step, config.steps, enabled=progress) as show:
                while run.step < config.steps and not run.stopped:
                    show(run.advance(stop))
        finally:
            report.plot_losses(run.records, folder.path / "loss.png")
        return Result(run.state.average, run.step, run.validate(), corpus)


def load_model(path: Path | str) -> Sneppx:
    """The averaged weights and the memory of a run's latest checkpoint."""
    folder = RunFolder(path)
    config, _ = folder.manifest()
    step = folder.latest_step()
    if step is None:
        raise ValueError(f"{path} has no checkpoint yet")
    return folder.restore(step, {"average": trainer.state_shapes(config).average})["average"]


class _Run:
    def __init__(self, config: TrainConfig, corpus: Corpus, folder: RunFolder) -> None:
        self.config, self.corpus, self.folder = config, corpus, folder
        self.step = self.saved_step = folder.latest_step() or 0
        self.state: RunState = (
            folder.restore(self.step, trainer.state_shapes(config)) if self.step else trainer.initial_state(config)
        )
        self.records = folder.rewind_log(self.step)
        self.steps_a_call, self.stopped = 1, False

    def validate(self) -> float:
        if self.records and self.records[-1]["step"] == self.step and "val_bits_per_byte" in self.records[-1]:
            return self.records[-1]["val_bits_per_byte"]
        return trainer.bits_per_byte(self.config, self.state.average, self._held_out())

    def advance(self, stop: Callable[[], bool]) -> list[dict[str, float]]:
        """Take about a second of steps, no further than the next evaluation or checkpoint. Returns their records."""
        config = self.config
        to_event = [every - self.step % every for every in (config.eval_every, config.checkpoint_every)]
        steps = range(self.step, min(config.steps, self.step + min(self.steps_a_call, *to_event)))
        start = time.perf_counter()
        batches = [self.corpus.training_batch(config.seed, step, config.batch_size) for step in steps]
        self.state, metrics = trainer.advance(config, self.state, batches)
        seconds = (time.perf_counter() - start) / len(steps)
        self.steps_a_call = min(math.ceil(SECONDS_A_CALL / seconds), trainer.MAX_STEPS_A_CALL)
        self.step, self.stopped = steps.stop, stop()

        speed = round(config.batch_size * config.context / seconds, 1)
        everything = [
            {"step": step + 1, "loss": float(loss), "grad_norm": float(norm), "tokens_per_second": speed}
            for step, loss, norm in zip(steps, *metrics, strict=True)
        ]
        records = list(itertools.takewhile(lambda record: np.isfinite(list(record.values())).all(), everything))
        last = self.stopped or self.step == config.steps
        try:
            self._require(len(records) == len(steps), "the loss or its gradient", steps.start + len(records) + 1)
            if last or self.step % config.eval_every == 0:
                bits = self.validate()
                self._require(math.isfinite(bits), "the held-out loss", self.step)
                records[-1]["val_bits_per_byte"] = bits
        finally:
            self.folder.log(records)
            self.records += records
        if last or self.step % config.checkpoint_every == 0:
            self._save()
        return records

    def _held_out(self) -> Iterator[Batch]:
        return self.corpus.held_out_batches(self.config.batch_size // self.config.micro_batches)

    def _save(self) -> None:
        # A step's loss is from before its update, so the weights that would be saved are still untried.
        trial = trainer.bits_per_byte(self.config, self.state.train.model, itertools.islice(self._held_out(), 1))
        finite = all(np.isfinite(x).all() for x in jax.tree.leaves(self.state))
        self._require(finite and math.isfinite(trial), "the model", self.step)
        self.folder.save(self.step, self.state)
        self.saved_step = self.step

    def _require(self, finite: bool, what: str, step: int) -> None:
        if not finite:
            kept = f"the checkpoint of step {self.saved_step} is kept" if self.saved_step else "nothing was saved"
            raise FloatingPointError(f"{what} is not finite at step {step}; {kept}. Try a lower --lr in a new --out")
