"""Try every contender for some calls, the likeliest first, until the time is up."""

import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sneppx_jax._tuning.bench import Bench, Contest
from sneppx_jax._tuning.calls import Survey
from sneppx_jax._tuning.child import Child, Failure
from sneppx_kernels.runtime import store
from sneppx_kernels.runtime.trials import FAILURES, XLA, Contender, Trial, Verdict

SECONDS_TO_COMPILE = 90
SECONDS_TO_RUN = 20
"""A contender that takes longer than these has hung. It also gets twenty times as long as XLA needs for the call."""

_SECONDS_TO_OPEN = 120

Job = tuple[Contest, Contender]
Show = Callable[[str, int, int | None], None]
"""`(what is happening, trials done, trials in all)`"""


class NotTuned(ValueError):
    """Tuning could not start."""


def run(platform: str, survey: Survey, seconds: float, *, again: bool, progress: bool) -> Path:
    """Returns the folder of the trials. The seconds count from the end of the survey, and no trial starts after them.

    Raises:
        NotTuned: The device or the store cannot be opened.
        Failure: The survey failed.
    """
    console = Console(stderr=True, quiet=not progress, highlight=False, markup=False, soft_wrap=True)
    console.print(f"Tuning kernels for this device, for up to about {seconds:g} s. The results are kept.")
    with _progress_bar(console) as show, _alone(seconds), contextlib.closing(_Session(platform)) as session:
        child = session.child()
        show("finding the kernels that are needed", 0, None)
        contests = child.ask(Bench.survey, survey, limit=None)  # It may have a model to download.
        if again:
            session.forget(contests)
        deadline = time.monotonic() + seconds
        jobs = [job for job in _in_order(contests) if session.is_needed(*job)]
        for done, (contest, contender) in enumerate(jobs):
            if time.monotonic() > deadline:
                break
            if session.is_needed(contest, contender):
                show(f"{contest.call.kernel.name} on {contender.backend}", done, len(jobs))
                trial = session.try_out(contest, contender)
                if trial.outcome in FAILURES:
                    console.print(f"{trial.case.kernel} on {contender} is recorded as {trial.outcome}: {trial.detail}")
        untried = sum(session.is_needed(*job) for job in jobs)
    if untried:
        console.print(f"{untried} of {len(jobs)} trials were left for lack of time; SNEPPX_TUNE_SECONDS allows more.")
    return session.folder


def _in_order(contests: list[Contest]) -> Iterator[Job]:
    """Every backend gets its first block sizes on every call, before any gets its second."""
    for contest in contests:
        yield contest, XLA
        yield from ((contest, sizes[0]) for sizes in contest.challengers)
    for contest in contests:
        later = itertools.zip_longest(*(sizes[1:] for sizes in contest.challengers))
        yield from ((contest, contender) for rank in later for contender in rank if contender)


class _Session:
    """The trials so far, and a child that is replaced whenever a contender may have harmed it."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._child: Child | None = None
        self._prepared: Contest | None = None
        self._trials: set[Trial] = set()

    def child(self) -> Child:
        if self._child is None:
            self._child = Child(self._platform)
            try:
                self.folder = store.root() / self._child.ask(Bench.open, limit=_SECONDS_TO_OPEN)
            except Failure as failure:
                self.close()
                raise NotTuned(
                    f"a second process cannot open the device ({failure.detail}); "
                    "tune before any program uses JAX on it, in a notebook after a restart"
                ) from None
            self._trials |= store.read(self.folder)
        return self._child

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None
        self._prepared = None

    def forget(self, contests: list[Contest]) -> None:
        kinds = {(contest.call.case.kernel, contest.call.case.kind) for contest in contests}
        for trial in list(self._trials):
            if (trial.case.kernel, trial.case.kind) in kinds:
                store.path(self.folder, trial).unlink(missing_ok=True)
                self._trials.remove(trial)

    def _trials_of(self, contest: Contest, contender: Contender) -> list[Trial]:
        wanted = contest.call.case, contender
        return [x for x in self._trials if (x.case, x.contender) == wanted and x.gradient >= contest.call.gradient]

    def is_needed(self, contest: Contest, contender: Contender) -> bool:
        has_no_definition = any(not trial.is_usable for trial in self._trials_of(contest, XLA))
        is_barred = contender in Verdict.on(contest.call.case, self._trials).barred
        return not (has_no_definition or is_barred or self._trials_of(contest, contender))

    def try_out(self, contest: Contest, contender: Contender) -> Trial:
        child = self.child()
        suspect = XLA  # Preparing runs only the definition.
        xla_seconds = sum(trial.seconds for trial in self._trials_of(contest, XLA))
        try:
            if self._prepared is not contest:
                child.ask(Bench.prepare, contest, limit=2 * SECONDS_TO_COMPILE)
                self._prepared = contest
            suspect = contender
            child.ask(Bench.compile, contender, limit=SECONDS_TO_COMPILE)
            trial = child.ask(Bench.run, limit=SECONDS_TO_RUN + 20 * xla_seconds)
        except Failure as failure:
            trial = Trial(contest.call.case, contest.call.gradient, suspect, failure.outcome, detail=failure.detail)
        if trial.outcome in FAILURES:
            self.close()  # It may have written anywhere, and after some errors a GPU refuses all further work.
        self._trials.add(trial)
        store.write(self.folder, trial)
        return trial


@contextlib.contextmanager
def _alone(seconds: float) -> Iterator[None]:
    """Two sessions on one machine would spoil each other's times."""
    store.root().mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(store.root() / f"{socket.gethostname()}.lock")
    try:
        lock.acquire(timeout=seconds + _SECONDS_TO_OPEN)
    except filelock.Timeout:
        raise NotTuned("another process on this machine is still tuning; try again when it has ended") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _progress_bar(console: Console) -> Iterator[Show]:
    status = TextColumn("{task.description}", markup=False)
    columns = BarColumn(bar_width=24), MofNCompleteColumn(), TimeElapsedColumn(), status
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=console.quiet) as bar:
        task = bar.add_task("opening the device", total=None)
        yield lambda status, done, total: bar.update(task, description=status, completed=done, total=total)
