"""From a trial's settings and seed to its run, for a `TrainConfig` and for a recipe."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path

import jax
import numpy as np

from sneppx_jax._core.options import settings as settings_of
from sneppx_jax._core.options import with_settings
from sneppx_jax._settings.training import MAY_CHANGE, TrainConfig
from sneppx_jax.train import fingerprints
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.inputs import Inputs
from sneppx_jax.train.language import plan_run
from sneppx_jax.train.recipe import Recipe
from sneppx_jax.train.recipe_runs import Timetable, UserRecipe, check_recipe, first_batch_of, plan_trial
from sneppx_jax.train.run import Run
from sneppx_jax.train.sweeps.space import Settings, check_names

_NOT_SWEPT = ("out", "seed", "held_out", "sharding", "tensorboard", "checkpoint_every", "eval_every")

PlanTrial = Callable[[Settings, int, Path | None], Run]
"""`(settings, seed, folder) -> Run`"""


def shared_settings(config: TrainConfig, swept: Collection[str]) -> Settings:
    """Those that are not swept, not at their defaults, and not free to change on resuming."""
    left_out = {*swept, *MAY_CHANGE, "seed", "pretrained"}
    defaults = settings_of(TrainConfig())
    return {name: x for name, x in settings_of(config).items() if name not in left_out and x != defaults[name]}


def config_planner(config: TrainConfig, swept: Collection[str], progress: bool = False) -> PlanTrial:
    for name in swept:
        if name in _NOT_SWEPT:
            raise ValueError(f"{name} is not a hyperparameter, and takes one value for the whole sweep")
    check_names(swept, [name for name in settings_of(config) if name not in _NOT_SWEPT])
    inputs = Inputs(progress)

    def plan(settings: Settings, seed: int, folder: Path | None) -> Run:
        return plan_run(with_settings(config, settings | {"seed": seed, "out": folder}), inputs)

    return plan


def recipe_planner(
    function: Callable[..., Recipe], swept: Collection[str], static: Collection[str], timetable: Timetable
) -> PlanTrial:
    """Floats are traced, unless they are `static`. Each other value compiles apart."""
    if isinstance(function, Recipe):
        raise TypeError("sweep takes a function from hyperparameters to a Recipe; train a single Recipe with fit")
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_names(swept, parameters)
    check_names(static, swept)
    recipes: dict[str, Recipe] = {}
    traced_functions: dict[str, tuple[UserRecipe, str]] = {}

    def plan(settings: Settings, seed: int, folder: Path | None) -> Run:
        if repr(settings) not in recipes:
            recipes[repr(settings)] = _checked(function(**settings))
        recipe = recipes[repr(settings)]
        first_batch = first_batch_of(recipe, seed)

        traced = [name for name, value in settings.items() if isinstance(value, float) and name not in static]
        hyperparameters = {name: np.asarray(settings[name], jax.dtypes.canonicalize_dtype(float)) for name in traced}
        untraced = {name: value for name, value in settings.items() if name not in traced}
        key = repr((sorted(untraced.items()), jax.tree.map(np.shape, first_batch)))
        if key not in traced_functions:
            make_recipe = UserRecipe(function, untraced)
            traced_functions[key] = make_recipe, fingerprints.code_digest(make_recipe, hyperparameters, first_batch)
        make_recipe, code_digest = traced_functions[key]

        return plan_trial(
            recipe,
            make_recipe,
            hyperparameters,
            settings=settings,
            seed=seed,
            code_digest=lambda: code_digest,
            folder=RunFolder(folder) if folder else None,
            timetable=timetable,
        )

    return plan


def _checked(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"the function to sweep must return a Recipe, got {type(recipe).__name__}")
    check_recipe(recipe)
    return recipe
