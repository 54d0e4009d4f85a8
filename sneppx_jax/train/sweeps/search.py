"""Run a sweep: plan its trials, train those that are not done, and rank them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.train import recipe_runs, report, verdicts
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.recipe import MakeRecipe, Recipe
from sneppx_jax.train.run import Run
from sneppx_jax.train.sweeps import plans, rungs, trials
from sneppx_jax.train.sweeps.folder import Planned, SweepFolder
from sneppx_jax.train.sweeps.results import SweepResult, Trial
from sneppx_jax.train.sweeps.space import Space, check_trials, distinct, expand, folder_name

PLOTTED_TRIALS = 16
"""A plot takes longer than a tiny trial, so only the best trials get a loss.png."""


def sweep(
    what: Callable[..., Recipe] | TrainConfig,
    space: Space | None = None,
    *,
    seeds: int | Sequence[int] | None = None,
    samples: int | None = None,
    search_seed: int = 0,
    steps: int | None = None,
    halving: int | None = None,
    cuts: Sequence[int] | None = None,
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

    What is not given, the space and the seeds included, takes the value of the sweep that `out` already holds.

    Args:
        what: A function from hyperparameters, as keyword arguments, to a `Recipe`. Or a config, whose settings have
            names such as "lr" and "model.width", and whose own `steps`, `out` and so on are the defaults here.
        space: A list of values for each name, or for random search a `Uniform` or `LogUniform`. None varies only seeds.
        seeds: How many, counted from 0 or from the config's; or which. By default one.
        samples: Draw this many different settings with `search_seed`, and not the whole grid.
        search_seed: Decides which settings random search draws.
        steps: The updates in each trial.
        halving: Stop poor settings early: at each cut, one in so many goes on. 3 is usual, and 1 turns it off.
        cuts: After how many steps that happens, counted over a setting's seeds, which are trained in turn.
            By default from a tenth of them to nine tenths, until one setting is left.
        out: Gets a run's folder for each trial, the CSV and the plot. The same call then resumes.
        eval_every: Steps between scores. By default a recipe is scored only at the end.
        checkpoint_every: Steps between checkpoints.
        tensorboard: Also log each trial for TensorBoard. `tensorboard --logdir OUT` then shows them all.
        static: Names of floats whose values a recipe needs in Python. Each of their values compiles apart.
        memory: Bytes that a chunk of trials may take on each device.
        progress: Show a progress bar.
        stop: When it turns true, the trials save and the sweep returns early.
    """
    if jax.process_count() > 1:
        raise ValueError("a sweep runs in one process; give each host a part of the grid and a folder of its own")
    if memory is not None:
        check_int(1, memory=memory)
    given = {"steps": steps, "eval_every": eval_every, "checkpoint_every": checkpoint_every, "tensorboard": tensorboard}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}

    if isinstance(what, TrainConfig):
        folder = SweepFolder(out or what.out)
        config = dataclasses.replace(what.continuing(folder.stored_config()), **options)
        planned = _planned(folder, space, seeds, samples, search_seed, config.seed)
        swept = sorted(planned[0].settings)
        plan = plans.config_planner(config, swept, progress)
        shared = plans.shared_settings(config, swept)
        options = config.options()
    else:
        folder = SweepFolder(out) if out else None  # type: ignore[assignment]
        if folder and folder.description:
            stored = folder.description.get("options", {})
            options = {name: stored[name] for name in given if name in stored} | options
        planned = _planned(folder, space, seeds, samples, search_seed, None)
        swept = sorted(planned[0].settings)
        static = [static] if isinstance(static, str) else static
        plan = plans.recipe_planner(what, swept, static, recipe_runs.timetable(options, has_folder=bool(folder)))
        shared = {}
    runs = [plan(*trial) for trial in planned]
    score_name = runs[0].score_unit.name if runs[0].held_out else "loss"
    by_setting = _by_setting(planned, runs)
    stored_halving = folder.halving if folder else None
    full = rungs.Rung(steps=max(run.steps for run in runs), seeds=max(map(len, by_setting)))
    schedule = rungs.choose(halving, cuts, stored_halving, num_settings=len(by_setting), full=full)
    halved = schedule is not None
    if halved and "steps" in swept:
        raise ValueError("halving decides each trial's steps, so they cannot be swept too")

    with folder.claim(swept) if folder else contextlib.nullcontext():
        earlier = _take_up(folder, planned, runs, plan) if folder else []
        if folder:
            options["steps"] = max(run.steps for run in runs)  # Trials that are past `steps` keep their length.
            folder.describe(shared | {"swept": swept}, options, schedule)
            for trial, run in zip(planned, runs, strict=True):
                assert run.folder is not None
                run.folder.describe(trials.describe(trial, run), run.attachments)

        train = functools.partial(
            trials.train, memory=memory, sharding=options.get("sharding"), progress=progress, stop=stop, as_rung=halved
        )
        with verdicts.kept(folder.path if folder else None, is_new=not (folder and folder.description)):
            if schedule:
                rungs.train(schedule, by_setting, full, train)
            else:
                train(runs)
        begun = {run: trial for trial, run in zip(planned, runs, strict=True) if run.steps}  # Halving skips seeds.
        outcomes = [trials.outcome(trial, run) for run, trial in begun.items()]
        result = SweepResult(outcomes, score_name, halved=halved)
        if folder and not any(run.active for run in runs):
            folder.write_results(SweepResult(outcomes + earlier, score_name, halved=halved))
            _plot_best(begun)
    return result


def _planned(
    folder: SweepFolder | None,
    space: Space | None,
    seeds: int | Sequence[int] | None,
    samples: int | None,
    search_seed: int,
    first_seed: int | None,
) -> list[Planned]:
    """The trials of this call. `first_seed` is a config's."""
    stored = folder.trials if folder else []
    if stored and samples is not None and space is None:
        raise ValueError("the folder keeps its trials but not their ranges; give the ranges again to draw samples")
    stored_seeds = sorted({trial.seed for trial in stored})
    keeps_seeds = seeds is None and bool(stored) and first_seed in (None, stored_seeds[0])
    if keeps_seeds and space is None:
        return stored
    chosen_seeds = stored_seeds if keeps_seeds else _seeds(1 if seeds is None else seeds, first_seed or 0)

    if space is None and stored:
        grid = distinct(trial.settings for trial in stored)
    elif space or (space is None and len(chosen_seeds) > 1):
        grid = expand(space or {}, samples, search_seed)
    else:
        raise ValueError("the grid is empty: give values for a hyperparameter, or more than one seed")
    check_trials(len(grid) * len(chosen_seeds))
    if "seed" in grid[0]:
        raise ValueError("seed is not a hyperparameter; pass seeds")

    stored_paths = {folder_name(trial.settings, trial.seed): trial.path for trial in stored}

    def path(name: str) -> Path | None:
        return stored_paths.get(name, folder.path / name) if folder else None

    return [Planned(settings, seed, path(folder_name(settings, seed))) for settings in grid for seed in chosen_seeds]


def _seeds(seeds: int | Sequence[int], first: int) -> list[int]:
    if not isinstance(seeds, Collection):
        check_int(1, seeds=seeds)
        check_trials(seeds)
        seeds = range(first, first + seeds)
    if len(seeds) == 0:
        raise ValueError("the grid is empty: seeds has no values")
    for seed in seeds:
        check_int(0, seeds=seed)
        check_range(0, 2**31, seeds=seed)
    return distinct(map(int, seeds))


def _by_setting(planned: list[Planned], runs: list[Run]) -> list[list[Run]]:
    """Each setting's runs, in an order that does not depend on how the grid was given, or on whether it was."""
    groups: dict[str, list[Run]] = {}
    for trial, run in zip(planned, runs, strict=True):
        groups.setdefault(folder_name(trial.settings, 0), []).append(run)
    return [sorted(groups[name], key=lambda run: run.seed) for name in sorted(groups)]


def _take_up(folder: SweepFolder, planned: list[Planned], runs: list[Run], plan: plans.PlanTrial) -> list[Trial]:
    """Bring this call's runs to where their folders are. Returns the folder's other trials that have ended."""
    replayed: set[MakeRecipe] = set()
    for run in runs:
        trials.read_progress(run, replayed)
    _accept_longer_runs(runs)

    own_paths = {trial.path for trial in planned}
    earlier = []
    for trial in folder.trials:
        if trial.path not in own_paths and (other := _earlier_run(trial, runs, plan, replayed)):
            trials.take_as_it_stands(other)
            if other.failure or math.isfinite(trials.score(other)):
                earlier.append(trials.outcome(trial, other))
    return earlier


def _earlier_run(trial: Planned, runs: list[Run], plan: plans.PlanTrial, replayed: set[MakeRecipe]) -> Run | None:
    """Unless one of this call's `runs` has shown that it belongs here, a trial that is unlike them is an error."""
    assert trial.path is not None
    continues = any(run.records for run in runs)
    try:
        run = plan(*trial)
    except ValueError:
        if continues:  # Its data or its base model is gone, but its log still has its score.
            return dataclasses.replace(runs[0], folder=RunFolder(trial.path))
        raise
    try:
        trials.read_progress(run, replayed)
    except ValueError:
        if continues:  # Version 1 let unlike trials share a folder.
            return None
        raise
    return run


def _accept_longer_runs(runs: list[Run]) -> None:
    """A folder keeps no model of an earlier step, so trials that are past `steps` are reported as they stand."""
    longer = [run for run in runs if run.step > run.steps and not run.failure]
    if longer and any(run.step <= run.steps and not run.failure for run in runs):
        raise ValueError(
            f"{_path(longer[0])} is already at step {longer[0].step}, so it cannot be ranked at step "
            f"{longer[0].steps}; raise steps, or choose another --out"
        )
    for run in longer:
        run.steps = run.step
    for run in runs:
        if run.step == run.steps and math.isnan(trials.score(run)):
            raise ValueError(f"{_path(run)} has reached step {run.step}, but has no score there; raise steps")
    if longer:
        report.say("The trials are already past that many steps, and are ranked as they stand.")


def _path(run: Run) -> Path | None:
    return run.folder.path if run.folder else None


def _plot_best(runs: Collection[Run]) -> None:
    def rank(run: Run) -> float:
        return math.inf if run.failure else trials.score(run)

    for run in sorted(runs, key=rank)[:PLOTTED_TRIALS]:
        if run.folder and not run.folder.plot.exists():
            report.plot_losses(run)
