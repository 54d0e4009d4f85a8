"""kernels.json: the results of tuning that a run or a sweep goes by, on every host and after every restart.

It has the trials for each kind of card that the run has been on. A run on CPUs has no such file.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from sneppx_jax._core import writing
from sneppx_jax.train import hosts, report
from sneppx_jax.train.manifest import Manifest
from sneppx_kernels.runtime import dispatch, machine, store
from sneppx_kernels.runtime.trials import FAILURES, XLA, Trial

NAME = "kernels.json"
FORMAT_VERSION = 1


@contextlib.contextmanager
def kept(folder: Path | None, *, is_new: bool) -> Iterator[None]:
    """Choose backends as the folder's run always has. The first host holds the folder's lock.

    Args:
        is_new: No step has been taken there, so that any file is from an attempt that came to nothing.
    """
    if folder is None or dispatch.is_on_cpu():
        yield
        return
    with hosts.together():
        if hosts.is_first():
            _settle(folder, is_new)
    with hosts.together():
        trials = _read(folder / NAME).get(machine.card())
        if trials is None:
            raise ValueError(f"this host's card, {machine.card()}, is not the first host's; use hosts of one kind")
    with store.pinned(trials):
        yield


def _settle(folder: Path, is_new: bool) -> None:
    """Write the trials for this card, if the run has none yet. A failure that was found since is added to them."""
    path = folder / NAME
    sweep = folder.resolve().parent
    is_trial = not path.exists() and Manifest(sweep, "sweep").path.exists()
    try:
        by_card = {} if is_new else _read(sweep / NAME if is_trial else path)
    except ValueError as error:
        report.say(f"{error}; it is set aside, and the run goes on with this machine's tuning.")
        by_card = {}
        if path.exists():
            path.replace(path.with_suffix(".damaged"))

    stored = store.stored()
    failures = {trial for trial in stored if trial.outcome in FAILURES}
    trials = by_card.get(machine.card(), frozenset(map(_for_a_run, stored))) | failures
    if not path.exists() or is_new or trials != by_card.get(machine.card()):
        cards = {card: sorted(its_trials) for card, its_trials in (by_card | {machine.card(): trials}).items()}
        writing.replace_file(path, json.dumps({"format_version": FORMAT_VERSION, "cards": cards}).encode())


def _for_a_run(trial: Trial) -> Trial:
    """A resumed run must equal an unbroken one, bit for bit."""
    return trial._replace(outcome="excluded") if trial.outcome == "varies" and trial.contender != XLA else trial


def _read(path: Path) -> dict[str, store.Trials]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {content['format_version']!r}")
        return {card: frozenset(map(Trial.from_json, trials)) for card, trials in content["cards"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read ({error})") from None
