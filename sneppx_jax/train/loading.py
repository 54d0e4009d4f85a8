"""Open the model that a run has trained."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import jax
from jaxtyping import PyTree

from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.model import Sneppx
from sneppx_jax.train.compiled import first_state
from sneppx_jax.train.evaluation import in_evaluation_mode
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.inputs import ready_for_text, with_vocabulary
from sneppx_jax.train.language import LanguageRecipe, traced_hyperparameters
from sneppx_jax.train.manifest import Description, config_of
from sneppx_jax.train.pretrained import Base, with_adapters
from sneppx_jax.train.recipe import Recipe
from sneppx_jax.zoo import Decoder


def load_model(
    path: Path | str, *, recipe: Recipe | None = None, pretrained: str | Path | None = None, step: int | None = None
) -> PyTree:
    """The model of a run's latest readable checkpoint, on the default device.

    For a config's run, that is a `Sneppx` with its averaged weights and its memory or, after fine-tuning, a
    `zoo.Decoder`. For a recipe's, it is what `init` gives, with the trained weights and in evaluation mode.

    Args:
        path: The run's folder.
        recipe: The one that the run was trained by. A folder holds no code, so its `init` must build the model.
        pretrained: Where the base model is now, if it has moved.
        step: Take this checkpoint, and no other.
    """
    folder = RunFolder(path)
    description = folder.manifest.read()
    if config := config_of(description):
        if recipe is not None:
            raise ValueError(f"{path} was trained from a config, and loads without a recipe")
        return _model_of_config(folder, description, config, pretrained, step)
    if recipe is None:
        raise ValueError(
            f"{path} was trained by a recipe, so open it with load_model(folder, recipe=recipe); "
            "a command takes FILE.py:FUNCTION for a function that returns that"
        )
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe, got a {type(recipe).__name__}")
    return _model_of_recipe(folder, description, recipe, step)


def _model_of_recipe(folder: RunFolder, description: Description, recipe: Recipe, step: int | None) -> PyTree:
    shapes = jax.eval_shape(lambda: first_state(recipe, 0))
    model = folder.model(folder.matching(shapes), step)

    # Format version 1 scored in training mode, and never updated running statistics.
    loaded_step = step or folder.checkpoints.steps()[0]
    is_of_version_1 = description["format_version"] == 1 or description.get("version_1_step") == loaded_step
    return model if is_of_version_1 else in_evaluation_mode(model)


def _model_of_config(
    folder: RunFolder, description: Description, config: TrainConfig, pretrained: str | Path | None, step: int | None
) -> Sneppx | Decoder:
    config = with_vocabulary(config, description)
    make_recipe = LanguageRecipe.create(config)
    frozen = None
    if config.pretrained is not None:
        base = Base.of_run(description, pretrained)
        base.check_is_base_of(folder.path, description.get("base_sha256", {}), with_weights=bool(config.lora_rank))
        architecture = dataclasses.replace(base.config, tie_word_embeddings=description.get("base_tied", False))
        make_recipe = LanguageRecipe.create(config, architecture, str(base.folder))
        if config.lora_rank:
            frozen = base.frozen(config.quantize, False)
    hyperparameters = traced_hyperparameters(config)
    shapes = jax.eval_shape(lambda frozen: first_state(make_recipe(frozen, hyperparameters), 0), frozen)
    model = folder.model(shapes, step)
    if frozen is not None:
        model = with_adapters(frozen, model, config)
    return ready_for_text(model, folder, description)
