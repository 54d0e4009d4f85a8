"""Run a sweep: plan its trials, train those that are not done, and rank them."""

import contextlib
import dataclasses
import io
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from sneppx_jax._checks import check_int, check_range
from sneppx_jax.train import report
from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.files import replace_file
from sneppx_jax.train.folder import Manifest, RunFolder
from sneppx_jax.train.layout import Alone, Sharding
from sneppx_jax.train.loop import Run
from sneppx_jax.train.recipe import Job, Recipe
from sneppx_jax.train.runs import load_model
from sneppx_jax.train.sweeps import chunks, plans
from sneppx_jax.train.sweeps.results import SweepResult, Trial
from sneppx_jax.train.sweeps.space import Settings, Space, check_trials, expand, folder_name
from sneppx_jax.train.trainer import state_shapes

DIVERGED = "diverged.txt"


def sweep(
    what: Callable[..., Recipe] | TrainConfig,
    space: Space | None = None,
    *,
    seeds: int | Sequence[int] = 1,
    samples: int | None = None,
    search_seed: int = 0,
    steps: int | None = None,
    out: Path | str | None = None,
    eval_every: int | None = None,
    checkpoint_every: int | None = None,
    tensorboard: bool | None = None,
    static: Collection[str] = (),
    memory: int | None = None,
    progress: bool = True,
    stop: Callable[[], bool] = lambda: False,
) -> SweepResult:
    """Train every setting of `space` with every seed, side by side, and rank the settings.

    Args:
        what: A function from hyperparameters, as keyword arguments, to a `Recipe`. Or a config, whose settings have
            names such as "lr" and "model.width", and whose own `steps`, `out` and so on are the defaults here.
        space: A list of values for each name, or for random search a `Uniform` or `LogUniform`. None varies only seeds.
        seeds: How many, counted from 0 or from the config's; or which.
        samples: Draw this many settings with `search_seed`, and not the whole grid.
        out: Gets a run's folder for each trial, the CSV and the plot. The same call then resumes.
        eval_every: Steps between scores. By default a recipe is scored only at the end.
        static: Names of floats whose values a recipe needs in Python. Each of their values compiles apart.
        memory: Bytes that a chunk of trials may take on each device.
        stop: When it turns true, the trials save and the sweep returns early.
    """
    if jax.process_count() > 1:
        raise ValueError("a sweep runs in one process; give each host a part of the grid and a folder of its own")
    if memory is not None:
        check_int(1, memory=memory)
    trials = _trials(space, seeds, samples, search_seed, what.seed if isinstance(what, TrainConfig) else 0)
    given = {"steps": steps, "eval_every": eval_every, "checkpoint_every": checkpoint_every, "tensorboard": tensorboard}
    timetable: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    names, shared, sharding = sorted(trials[0][0]), {}, None
    if isinstance(what, TrainConfig):
        out, sharding = out or what.out, what.sharding
        jobs = plans.config_jobs(dataclasses.replace(what, **timetable), trials)
        shared = plans.shared_settings(what, names)
    else:
        if steps is None:
            raise TypeError("a sweep of a recipe needs steps")
        if tensorboard and out is None:
            raise ValueError("tensorboard needs a folder; pass out")
        timetable = {"steps": steps, "eval_every": steps, "checkpoint_every": 250 if out else steps} | timetable
        check_int(1, **{name: value for name, value in timetable.items() if name != "tensorboard"})
        jobs = plans.recipe_jobs(what, trials, [static] if isinstance(static, str) else static, **timetable)
    folders = [RunFolder(Path(out, folder_name(*trial))) if out else None for trial in trials]

    with (
        Manifest(Path(out), "sweep").claim({"settings": shared | {"swept": names}}) if out else contextlib.nullcontext()
    ):
        runs = [_found(job, folder) for job, folder in zip(jobs, folders, strict=True)]
        models = _train(runs, memory, sharding, progress, stop)
        results = [_trial(*trial, run, models.get(run)) for trial, run in zip(trials, runs, strict=True)]
        result = SweepResult(results, jobs[0].score_name if jobs[0].held_out() else "loss")
        if out and not any(run.active for run in runs):
            result.to_csv(Path(out, "results.csv"))
            result.plot().savefig(picture := io.BytesIO(), dpi=120)
            replace_file(Path(out, "curves.png"), picture.getvalue())
    return result


def _trials(
    space: Space | None, seeds: int | Sequence[int], samples: int | None, search_seed: int, first_seed: int
) -> list[tuple[Settings, int]]:
    if not isinstance(seeds, Collection):
        check_int(1, seeds=seeds)
        check_trials(seeds)
        seeds = range(first_seed, first_seed + seeds)
    if len(seeds) == 0 or (not space and (space is not None or len(seeds) == 1)):
        raise ValueError("the grid is empty: give values for a hyperparameter, or more than one seed")
    settings = expand(space or {}, samples, search_seed)
    check_trials(len(settings) * len(seeds))
    if "seed" in settings[0]:
        raise ValueError("seed is not a hyperparameter; pass seeds")
    for seed in seeds:
        check_int(0, seeds=seed)
        check_range(0, 2**31, seeds=seed)
    return [(each, seed) for each in settings for seed in dict.fromkeys(map(int, seeds))]


def _found(job: Job, folder: RunFolder | None) -> Run:
    """A trial as its folder has it."""
    if folder is None:
        return Run(job, None)
    folder.manifest.check(job.manifest())
    step = min(max(folder.checkpoints.steps(), default=0), job.steps)
    marker = folder.path / DIVERGED
    failure = marker.read_text(errors="replace").strip() if step < job.steps and marker.exists() else None
    run = Run(job, folder, step, step, folder.records(job.steps), failure)
    if step == job.steps and math.isnan(_score(run)):
        raise ValueError(f"{folder.path} has reached step {step}, but has no score there; raise steps")
    return run


def _train(
    runs: list[Run], memory: int | None, sharding: Sharding | None, progress: bool, stop: Callable[[], bool]
) -> dict[Run, PyTree]:
    """Returns the models of the runs that have no folder to keep them."""

    def done() -> int:
        return sum(run.step if run.active else run.job.steps for run in runs)

    pending, models = [run for run in runs if run.active], dict[Run, PyTree]()
    opening = f"Training {len(pending)} of {len(runs)} trials."
    with report.progress_bar(done(), sum(run.job.steps for run in runs), opening, enabled=progress) as show:
        for loop in chunks.loops(pending, memory, sharding):
            with loop.resumed():
                for _ in loop.calls(stop):
                    show(done(), f"{len(loop.runs)} trials at a time", False)
                for run in loop.runs:
                    if run.failure and run.folder:
                        replace_file(run.folder.path / DIVERGED, f"{run.failure}\n".encode())
            if loop.runs[0].folder is None:
                models |= {run: state.model for run, state in zip(loop.runs, loop.trainer.states(), strict=True)}
            del loop  # The next chunk needs its memory.
            if stop():
                break
    return models


def _score(run: Run) -> float:
    """The last held-out score or, without held-out batches, the mean loss over the last tenth of the steps."""
    if run.failure or not run.records or run.records[-1]["step"] != run.job.steps:
        return math.nan
    if run.job.held_out():
        return run.records[-1].get(run.job.score_name, math.nan)
    return statistics.fmean(record["loss"] for record in run.records[-math.ceil(run.job.steps / 10) :])


def _trial(settings: Settings, seed: int, run: Run, model: PyTree) -> Trial:
    def load() -> PyTree:
        if run.failure or run.active:
            raise ValueError(f"this trial has no final model: {run.failure or 'it was stopped'}")
        if run.folder is None:
            return jax.device_put(model)
        if "config" in run.job.manifest():
            return load_model(run.folder.path)
        return run.folder.model(state_shapes(run.job, Alone.create(None)))

    return Trial(settings, seed, _score(run), run.failure, run.folder.path if run.folder else None, run.records, load)
