"""A sweep's trials: how far their folders have come, training the rest, and what each gave."""

import math
from collections.abc import Sequence

import jax
from jaxtyping import PyTree

from sneppx_jax._core import writing
from sneppx_jax.train import fingerprints, parts, report, signals
from sneppx_jax.train.evaluation import in_evaluation_mode
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.layout import OneRun, Sharding
from sneppx_jax.train.loading import load_model
from sneppx_jax.train.loop import Stop
from sneppx_jax.train.manifest import Description
from sneppx_jax.train.recipe import MakeRecipe
from sneppx_jax.train.run import Run
from sneppx_jax.train.sweeps import chunks
from sneppx_jax.train.sweeps.folder import DIVERGED, FORMAT_VERSION, Planned
from sneppx_jax.train.sweeps.results import Trial


def describe(trial: Planned, run: Run) -> Description:
    """For the trial's run.json."""
    description = run.describe() | {"format_version": FORMAT_VERSION, "trial": trial.settings | {"seed": trial.seed}}
    if step := _version_1_step(run):
        description["version_1_step"] = step
    return description


def _version_1_step(run: Run) -> int:
    """How far version 1 trained a recipe. It scored in training mode, and never updated running statistics."""
    if run.folder is None or "config" in run.describe() or not run.folder.holds_work():
        return 0
    stored = run.folder.manifest.read()
    return run.saved_step if stored["format_version"] == 1 else stored.get("version_1_step", 0)


def read_progress(run: Run, replayed: set[MakeRecipe]) -> None:
    """Bring a run to where its folder is. Raises if that holds another run.

    Args:
        replayed: Recipes that have been found to match their folders by `fingerprints.check_replays`. It is added to.
    """
    if run.folder is None:
        return
    run.folder.check(run.describe())
    if not run.folder.holds_work():
        return
    run.step = run.saved_step = max(run.folder.checkpoints.steps(), default=0)
    run.records = run.folder.records()

    if run.make_recipe not in replayed and fingerprints.needs_replay(run):
        fingerprints.check_replays(run, OneRun.create(None))
        replayed.add(run.make_recipe)

    if run.step != run.steps:
        run.failure = _failure(run.folder)
    if run.failure is None:
        run.records = [record for record in run.records if record["step"] <= run.step]


def take_as_it_stands(run: Run) -> None:
    """For the table: a trial of an earlier call ends where its folder does, whatever this call's steps are."""
    assert run.folder is not None
    run.failure = _failure(run.folder)
    saved = run.folder.checkpoints.steps()
    # The checkpoints may have been removed to save space. The log still has the score.
    run.records = run.folder.records(saved[0] if saved and not run.failure else math.inf)
    run.step = run.steps = int(run.records[-1]["step"]) if run.records else 0


def _failure(folder: RunFolder) -> str | None:
    marker = folder.path / DIVERGED
    return (marker.read_text(errors="replace").strip() or "it diverged") if marker.exists() else None


def train(
    runs: Sequence[Run], *, memory: int | None, sharding: Sharding | None, progress: bool, stop: Stop, as_rung: bool
) -> None:
    """Take each run to its `steps`. One that has no folder keeps its model in `state`.

    Args:
        as_rung: The runs may go on after this, as in halving. They keep their whole state, and their places in chunks.
    """

    def steps_done() -> int:
        return sum(run.step if run.active else run.steps for run in runs)

    pending = [run for run in runs if run.active]
    if not pending:
        return
    pending.sort(key=lambda run: run.steps - run.step)  # So that the runs of a chunk end together.
    has_folders = runs[0].folder is not None
    opening = f"Training {len(pending)} of {len(runs)} trials to step {max(run.steps for run in pending)}."
    with (
        signals.deferred(enabled=has_folders) as signal,
        report.progress_bar(steps_done(), sum(run.steps for run in runs), opening, enabled=progress) as show,
    ):
        for loop in chunks.loops(runs if as_rung else pending, memory, sharding):
            if signal():
                break
            loop.resume()
            for run in loop.runs:
                if run.folder:  # These are about to be out of date.
                    run.folder.plot.unlink(missing_ok=True)
                    (run.folder.path / DIVERGED).unlink(missing_ok=True)
            for _ in loop.train(stop, signal):
                show(steps_done(), f"{len(loop.runs)} trials at a time", False)
            for run in loop.runs:
                if run.failure and run.folder:
                    writing.replace_file(run.folder.path / DIVERGED, f"{run.failure}\n".encode())
            if not has_folders:
                for run, state in zip(loop.runs, loop.states(), strict=True):
                    run.state = state if as_rung else state.model_only()
            del loop  # The next chunk needs its memory.
            if signal() or stop():
                break
        if signal() and runs[0].folder:
            report.say(f"Saved the trials in {runs[0].folder.path.parent}; the same command resumes.")


def score(run: Run) -> float:
    """At its last step. NaN if it diverged or was stopped."""
    return math.nan if run.failure else run.score_at(run.steps)


def outcome(trial: Planned, run: Run) -> Trial:
    def load() -> PyTree:
        if run.failure or run.active:
            raise ValueError(f"this trial has no final model: {run.failure or 'it was stopped'}")
        if run.folder is None:
            assert run.state is not None
            return in_evaluation_mode(parts.from_arrays(jax.device_put(run.state.model)))
        recipe = None if "config" in run.describe() else run.make_recipe(None, run.hyperparameters)
        return load_model(run.folder.path, recipe=recipe, step=run.steps)

    return Trial(trial.settings, trial.seed, score(run), run.failure, trial.path, run.records, load, run.steps)
