"""From a trial's settings and seed to its run, for a `TrainConfig` and for a recipe."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from sneppx_jax._core.options import settings as settings_of
from sneppx_jax._core.options import with_settings
from sneppx_jax.train import report
from sneppx_jax.train.config import MAY_CHANGE, TrainConfig
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.language import Inputs, plan_run
from sneppx_jax.train.manifest import Description
from sneppx_jax.train.recipe import Hyperparameters, Recipe
from sneppx_jax.train.run import Run, Unit
from sneppx_jax.train.sweeps import fingerprints
from sneppx_jax.train.sweeps.space import Settings, check_names

_NOT_SWEPT = ("out", "seed", "sharding", "tensorboard", "checkpoint_every", "eval_every")

PlanTrial = Callable[[Settings, int, Path | None], Run]
"""`(settings, seed, folder) -> Run`"""


def shared_settings(config: TrainConfig, swept: Collection[str]) -> Settings:
    """Those that are not swept, not at their defaults, and not free to change on resuming."""
    left_out = {*swept, *MAY_CHANGE, "seed", "pretrained"}
    defaults = settings_of(TrainConfig())
    return {name: x for name, x in settings_of(config).items() if name not in left_out and x != defaults[name]}


def config_planner(config: TrainConfig, swept: Collection[str]) -> PlanTrial:
    for name in swept:
        if name in _NOT_SWEPT:
            raise ValueError(f"{name} is not a hyperparameter, and takes one value for the whole sweep")
    check_names(swept, [name for name in settings_of(config) if name not in _NOT_SWEPT])
    inputs = Inputs()

    def plan(settings: Settings, seed: int, folder: Path | None) -> Run:
        return plan_run(with_settings(config, settings | {"seed": seed, "out": folder}), inputs)

    return plan


@dataclass(frozen=True, eq=False)
class _UserRecipe:
    """A `MakeRecipe` that equals no other, so that each sweep traces what the user's function does at that time."""

    function: Callable[..., Recipe]
    static: Settings

    def __call__(self, frozen: None, hyperparameters: Hyperparameters) -> Recipe:
        return self.function(**self.static, **hyperparameters)


def recipe_planner(
    function: Callable[..., Recipe],
    swept: Collection[str],
    static: Collection[str],
    *,
    steps: int,
    eval_every: int,
    checkpoint_every: int,
    tensorboard: bool = False,
) -> PlanTrial:
    """Floats are traced, unless they are `static`. Each other value compiles apart."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_names(swept, parameters)
    check_names(static, swept)
    if tensorboard:
        report.check_tensorboard()
    recipes: dict[str, Recipe] = {}
    traced_functions: dict[str, tuple[_UserRecipe, str]] = {}

    def plan(settings: Settings, seed: int, folder: Path | None) -> Run:
        if repr(settings) not in recipes:
            recipes[repr(settings)] = _checked(function(**settings))
        recipe = recipes[repr(settings)]
        first_batch = recipe.batch(seed, 0)

        traced = [name for name, value in settings.items() if isinstance(value, float) and name not in static]
        hyperparameters = {name: np.asarray(settings[name], jax.dtypes.canonicalize_dtype(float)) for name in traced}
        untraced = {name: value for name, value in settings.items() if name not in traced}
        key = repr((sorted(untraced.items()), jax.tree.map(np.shape, first_batch)))
        if key not in traced_functions:
            make_recipe = _UserRecipe(function, untraced)
            traced_functions[key] = make_recipe, fingerprints.code_digest(make_recipe, hyperparameters, first_batch)
        make_recipe, code_digest = traced_functions[key]

        @functools.cache
        def describe() -> Description:
            return {
                "settings": settings | {"seed": seed},
                "code_sha256": {fingerprints.libraries(): code_digest},
                "data_sha256": fingerprints.digest((recipe.batch(seed, 0), recipe.held_out)),
            }

        return Run(
            make_recipe=make_recipe,
            hyperparameters=hyperparameters,
            seed=seed,
            batch=functools.partial(recipe.batch, seed),
            held_out=recipe.held_out,
            steps=steps,
            eval_every=eval_every,
            checkpoint_every=checkpoint_every,
            folder=RunFolder(folder) if folder else None,
            describe=describe,
            tensorboard=tensorboard,
            score_unit=Unit("val_score" if recipe.score else "val_loss"),
        )

    return plan


def _checked(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"the function to sweep must return a Recipe, got {type(recipe).__name__}")
    if not isinstance(recipe.held_out, list) and recipe.held_out != ():
        given = type(recipe.held_out).__name__
        raise TypeError(f"held_out must be a list of batches, such as [(x, y)]; got a {given}")
    return recipe
