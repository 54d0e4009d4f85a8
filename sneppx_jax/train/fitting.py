"""Train one model: the one that a `TrainConfig` describes, or that of any `Recipe`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import overload

from sneppx_jax._core.checks import check_choice
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.train import fingerprints, hosts, parts, recipe_runs, report, signals, verdicts
from sneppx_jax.train.evaluation import in_evaluation_mode
from sneppx_jax.train.folder import Record, RunFolder
from sneppx_jax.train.inputs import Inputs, ready_for_text
from sneppx_jax.train.language import BITS_PER_BYTE, plan_run
from sneppx_jax.train.layout import OneRun, Sharding
from sneppx_jax.train.loop import Loop, Stop
from sneppx_jax.train.manifest import Description
from sneppx_jax.train.pretrained import with_adapters
from sneppx_jax.train.recipe import Recipe
from sneppx_jax.train.results import RecipeResult, Result
from sneppx_jax.train.run import Run


@overload
def fit(config: TrainConfig, **options: object) -> Result: ...
@overload
def fit(config: Recipe, **options: object) -> RecipeResult: ...
def fit(  # type: ignore[misc]
    config: TrainConfig | Recipe,
    *,
    steps: int | None = None,
    out: Path | str | None = None,
    seed: int | None = None,
    eval_every: int | None = None,
    checkpoint_every: int | None = None,
    sharding: Sharding | EllipsisType | None = ...,
    tensorboard: bool | None = None,
    progress: bool = True,
    stop: Stop = lambda: False,
) -> Result | RecipeResult:
    """Train until `steps`, from the last checkpoint in `out` if there is one.

    What is not given, here or to a `TrainConfig`, takes the value of the run in that folder. On Ctrl-C, SIGTERM or
    SIGHUP the run saves, then raises KeyboardInterrupt or SystemExit.

    Args:
        config: A `Recipe`. Or a `TrainConfig`, whose own `steps`, `out` and so on are the defaults here.
        steps: The updates in all. A higher number continues a finished run.
        out: The run's folder. Without one, a recipe is trained in memory.
        seed: Decides the keys that `init` and `loss_fn` get, and is passed to `batch`. By default 0.
        eval_every: Steps between scores on the held-out data. By default 250. The last step is always scored.
        checkpoint_every: Steps between checkpoints. By default 250. The last step is always saved.
        sharding: "data" divides each batch among all devices, and "full" also the weights and the optimizer's state.
        tensorboard: Also log to `tensorboard/` in the folder. It needs the `tensorboard` extra.
        progress: Show a progress bar.
        stop: When it turns true, the run saves and returns early.

    Raises:
        ValueError: The data or the pretrained model is unusable, or the folder holds something else.
        FloatingPointError: The loss is no longer finite. The last good checkpoint is kept.
    """
    given = {
        "steps": steps,
        "seed": seed,
        "eval_every": eval_every,
        "checkpoint_every": checkpoint_every,
        "tensorboard": tensorboard,
    }
    options: Description = {name: value for name, value in given.items() if value is not None}
    if sharding is not ...:
        check_choice((None, "data", "full"), sharding=sharding)
        options["sharding"] = sharding

    if isinstance(config, TrainConfig):
        return _fit_config(config, RunFolder(out or config.out), options, progress, stop)
    if isinstance(config, Recipe):
        return _fit_recipe(config, RunFolder(out) if out else None, options, progress, stop)
    raise TypeError(f"fit takes a Recipe or a TrainConfig, got a {type(config).__name__}")


def _fit_config(config: TrainConfig, folder: RunFolder, options: Description, progress: bool, stop: Stop) -> Result:
    inputs = Inputs(progress and hosts.is_first())
    hosts.open_channels()  # One host may have the tokens in its cache while another still makes them.
    with hosts.together():
        config = dataclasses.replace(config.continuing(folder.stored_config()), out=folder.path, **options)
        run = plan_run(config, inputs)
    loop = Loop([run], OneRun.create(config.sharding))
    _train(loop, progress, stop)

    model = with_adapters(loop.frozen, loop.state.model, config) if config.lora_rank else loop.state.model
    bits = _last_metrics(loop).get(BITS_PER_BYTE, math.nan)
    return Result(ready_for_text(model, folder, run.describe()), run.step, bits, inputs.corpus(config))


def _fit_recipe(
    recipe: Recipe, folder: RunFolder | None, options: Description, progress: bool, stop: Stop
) -> RecipeResult:
    with hosts.together():
        defaults = {"seed": 0, "sharding": None, "eval_every": recipe_runs.DEFAULT_INTERVAL}
        options = defaults | _stored_options(folder) | options
        layout = OneRun.create(options["sharding"], whole_batches=True)
        timetable = recipe_runs.timetable(options, has_folder=folder is not None)
        run = recipe_runs.plan_run(recipe, options["seed"], folder, timetable, layout)
        if folder:
            description = run.describe() | {"options": {**timetable, "sharding": options["sharding"]}}
            run.describe = lambda: description
    loop = Loop([run], layout)
    _train(loop, progress, stop)

    model = in_evaluation_mode(parts.from_arrays(loop.state.model))
    return RecipeResult(model, run.step, _last_metrics(loop), run.records, folder.path if folder else None)


def _stored_options(folder: RunFolder | None) -> Description:
    """What the recipe's run in this folder was last started with."""
    description = folder.stored_description() if folder else {}
    if not description or "config" in description:
        return {}
    return description.get("options", {}) | {"seed": description["settings"]["seed"]}


def _train(loop: Loop, progress: bool, stop: Stop) -> None:
    (run,) = loop.runs
    with _claimed(run), signals.deferred(enabled=run.folder is not None) as signal:
        if fingerprints.needs_replay(run):
            fingerprints.check_replays(run, loop.layout.single)
        loop.resume(prepare_step=run.active)
        with hosts.together():
            if run.folder and hosts.is_first():
                run.folder.describe(run.describe(), run.attachments)

        opening = f"Resuming from step {run.step}." if run.step else "Starting a new run."
        with report.progress_bar(run.step, run.steps, opening, enabled=progress) as show:
            for _ in loop.train(stop, signal):
                if run.failure is None:
                    record = run.records[-1]
                    show(run.step, report.status(record, run), run.score_unit.name in record)
        report.plot_losses(run)

        if run.failure:
            kept = f"the checkpoint of step {run.saved_step} is kept" if run.saved_step else "nothing was saved"
            raise FloatingPointError(f"{run.failure}; {kept}. Try a lower learning rate in a new folder")
        if loop.signal and run.folder:
            report.say(f"Saved step {run.step} in {run.folder.path}; the same command resumes.")
            signals.end_with(loop.signal)


@contextlib.contextmanager
def _claimed(run: Run) -> Iterator[None]:
    """Hold the run's folder, if it has one, and choose kernels as that run always has."""
    folder = run.folder
    if folder is None:
        yield
        return
    with folder.claim(run.describe()), verdicts.kept(folder.path, is_new=not folder.holds_work()):
        yield


def _last_metrics(loop: Loop) -> Record:
    """The last step's. A run that a signal ended has no held-out scores there, so they are taken now."""
    (run,) = loop.runs
    is_logged = bool(run.records) and run.records[-1]["step"] == run.step
    metrics = dict(run.records[-1]) if is_logged else {}
    if run.held_out and run.score_unit.name not in metrics:
        metrics |= loop.evaluate()[0]
    return {name: value for name, value in metrics.items() if name != "step"}
