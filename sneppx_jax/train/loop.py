"""The training loop: resume, step, evaluate, log and save. It drives one run, or a sweep's runs side by side."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from sneppx_jax.train import hosts, report
from sneppx_jax.train.folder import Record, RunFolder
from sneppx_jax.train.recipe import Job
from sneppx_jax.train.trainer import RunState, Trainer

SECONDS_A_CALL = 1.0


@dataclass(eq=False)
class Run:
    """How far a job has come. Without a folder it is kept in memory alone."""

    job: Job
    folder: RunFolder | None
    step: int = 0
    saved_step: int = 0
    records: list[Record] = field(default_factory=list)
    failure: str | None = None  # What was not finite, and when.

    @property
    def active(self) -> bool:
        return self.step < self.job.steps and self.failure is None

    @property
    def steps_to_event(self) -> int:
        intervals = self.job.eval_every, self.job.checkpoint_every
        return min(self.job.steps - self.step, *(every - self.step % every for every in intervals))

    def is_due(self, every: int, stopping: bool) -> bool:
        return self.failure is None and (stopping or self.step == self.job.steps or self.step % every == 0)

    def require(self, finite: bool, what: str, step: int) -> None:
        if not finite and self.failure is None:
            self.failure = f"{what} is not finite at step {step}"

    @contextlib.contextmanager
    def opened(self, shapes: RunState) -> Iterator[list[RunState | None]]:
        """Hold the folder, and yield a list from which to pop the state to resume."""
        if self.folder is None:
            yield [None]
            return
        with self.folder.manifest.claim(self.job.manifest()):
            self.step, *restored = self.folder.latest(shapes)
            self.folder.rewind(self.step)
            self.saved_step, self.records = self.step, self.folder.records(self.step)
            try:
                yield restored
            finally:
                if hosts.is_first():
                    report.plot_losses(self.records, self.job, self.folder.path / "loss.png")


class Loop:
    """Runs that one trainer steps together. One that has ended or diverged rides along, and is ignored."""

    def __init__(self, runs: Sequence[Run], trainer: Trainer) -> None:
        self.runs, self.trainer = runs, trainer
        self._steps_a_call, self._stopping = 1, False

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.trainer.start(stack.enter_context(run.opened(self.trainer.shapes)).pop() for run in self.runs)
            self._boards = {run: stack.enter_context(report.board(run.job, run.folder, run.step)) for run in self.runs}
            yield

    def calls(self, stop: Callable[[], bool]) -> Iterator[None]:
        """Train, yielding about once a second. When `stop()` turns true, every run is evaluated and saved first."""
        while not self._stopping and (active := [run for run in self.runs if run.active]):
            records = self._advance(active, stop)
            try:
                self._evaluate(records)
            finally:
                for run, new in records.items():
                    run.records += new
                    self._boards[run](new)
                    if run.folder:
                        run.folder.log(new)
            self._save([run for run in active if run.is_due(run.job.checkpoint_every, self._stopping)])
            yield

    def _advance(self, active: list[Run], stop: Callable[[], bool]) -> dict[Run, list[Record]]:
        count, start = min(self._steps_a_call, *(run.steps_to_event for run in active)), time.perf_counter()
        batches = {run: [run.job.batch(run.step + i) for i in range(count)] for run in active}
        metrics = self.trainer.advance([batches.get(run, batches[active[0]]) for run in self.runs])
        seconds = (time.perf_counter() - start) / count
        wanted = min(math.ceil(SECONDS_A_CALL / seconds), self.trainer.max_steps)
        self._steps_a_call, stopping = hosts.largest(wanted, bool(stop()))
        self._stopping, records = bool(stopping), {}
        for run, losses, norms in zip(self.runs, *(x.tolist() for x in metrics), strict=True):
            if run in batches:
                speed = {run.job.speed_name: round(run.job.speed_scale / seconds, 1)}
                finite = itertools.takewhile(lambda pair: math.isfinite(sum(pair)), zip(losses, norms, strict=True))
                records[run] = [
                    {"step": step, "loss": loss, "grad_norm": norm} | speed
                    for step, (loss, norm) in enumerate(finite, run.step + 1)
                ]
                run.step += len(records[run])
                run.require(len(records[run]) == count, "the loss or its gradient", run.step + 1)
        return records

    def _evaluate(self, records: dict[Run, list[Record]]) -> None:
        if due := [run for run in records if run.is_due(run.job.eval_every, self._stopping) and run.job.held_out()]:
            for run, score in zip(self.runs, self.trainer.evaluate().tolist(), strict=True):
                if run in due:
                    run.require(math.isfinite(score), "the held-out loss", run.step)
                    records[run][-1] |= {} if run.failure else {run.job.score_name: score}

    def _save(self, due: list[Run]) -> None:
        if due:
            sound = self.trainer.is_sound()
            for run, good, state in zip(self.runs, sound, self.trainer.states(), strict=True):
                if run in due:
                    run.require(good, "the model", run.step)
                    if good and run.folder:
                        run.folder.checkpoints.save(run.step, self.trainer.layout.single.share(state))
                        run.saved_step = run.step
