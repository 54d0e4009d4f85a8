"""From a user's `Recipe` to a run, for `fit` and for a sweep's trials."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

import jax
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from sneppx_jax._core.checks import check_int, check_range, known
from sneppx_jax._core.trees import nbytes
from sneppx_jax._core.value_checks import check_takes
from sneppx_jax.train import compiled, fingerprints, parts, report, ties
from sneppx_jax.train.batches import check_holds_numbers
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.layout import OneRun, map_on_host
from sneppx_jax.train.manifest import Description
from sneppx_jax.train.recipe import Hyperparameters, MakeRecipe, Recipe
from sneppx_jax.train.run import Run, Unit

FORMAT_VERSION = 2
"""Version 1 scored a recipe in training mode."""

DEFAULT_INTERVAL = 250
_MAX_CONSTANT_BYTES = 1 << 24
_CALLED_WITH = {
    "init": ("key",),
    "loss_fn": ("model", "batch", "key"),
    "batch": ("seed", "step"),
    "score": ("model", "batch"),
}


class Timetable(TypedDict):
    """What may change when a recipe's run continues."""

    steps: int
    eval_every: int
    checkpoint_every: int
    tensorboard: bool


@dataclass(frozen=True, eq=False)
class UserRecipe:
    """A `MakeRecipe` that equals no other, so that each call traces what the user's function does at that time."""

    function: Callable[..., Recipe]
    static: Mapping[str, object]

    def __call__(self, frozen: None, hyperparameters: Hyperparameters) -> Recipe:
        return self.function(**self.static, **hyperparameters)


def check_recipe(recipe: Recipe) -> None:
    if isinstance(recipe.init, nnx.Module) or not callable(recipe.init):
        raise TypeError("init must be a function of a key; to start from a model that exists, give `lambda key: model`")
    if not (hasattr(recipe.optimizer, "init") and hasattr(recipe.optimizer, "update")):
        given = type(recipe.optimizer).__name__
        raise TypeError(f"optimizer must be an Optax optimizer, such as optax.adam(1e-3); got a {given}")
    if not callable(recipe.batch):
        given = type(recipe.batch).__name__
        raise TypeError(f"batch must be a function of the seed and the step, as shuffled_batches gives; got a {given}")
    is_one_batch = isinstance(recipe.held_out, tuple) and len(recipe.held_out) > 0
    if is_one_batch or not isinstance(recipe.held_out, Sequence):
        given = type(recipe.held_out).__name__
        raise TypeError(f"held_out must be a list of batches, such as [(x, y)]; got a {given}")
    if recipe.average is not None:
        check_range(0, **known(average=recipe.average))
    for name, parameters in _CALLED_WITH.items():
        if (function := getattr(recipe, name)) is not None:
            check_takes(name, function, parameters)


def first_batch_of(recipe: Recipe, seed: int) -> PyTree:
    """The batch of step 0, which must hold only numbers."""
    batch = recipe.batch(seed, 0)
    for path, leaf in jax.tree.leaves_with_path(batch):
        if not isinstance(leaf, jax.Array):
            check_holds_numbers(f"batch{jax.tree_util.keystr(path)}", np.asarray(leaf))
    return batch


def timetable(options: Mapping[str, object], *, has_folder: bool) -> Timetable:
    """The checked options, with a default for each that is absent."""
    if "steps" not in options:
        raise TypeError("a recipe needs steps")
    steps = options["steps"]
    counts = {
        "steps": steps,
        "eval_every": options.get("eval_every", steps),
        "checkpoint_every": options.get("checkpoint_every", DEFAULT_INTERVAL if has_folder else steps),
    }
    check_int(1, **counts)
    check_range(1, 2**31, open_low=False, **counts)
    tensorboard = bool(options.get("tensorboard"))
    if tensorboard:
        if not has_folder:
            raise ValueError("tensorboard needs a folder; pass out")
        report.check_tensorboard()
    plain_counts = {name: int(cast(int, count)) for name, count in counts.items()}  # JSON takes no NumPy integer.
    return cast(Timetable, plain_counts | {"tensorboard": tensorboard})


def plan_trial(
    recipe: Recipe,
    make_recipe: MakeRecipe,
    hyperparameters: dict[str, np.ndarray],
    *,
    settings: Mapping[str, object],
    seed: int,
    code_digest: Callable[[], str],
    folder: RunFolder | None,
    timetable: Timetable,
) -> Run:
    """The run of `recipe`, which is what `make_recipe` gives for these hyperparameters."""

    @functools.cache
    def describe() -> Description:
        return {
            "format_version": FORMAT_VERSION,
            "settings": {**settings, "seed": seed},
            "code_sha256": {fingerprints.libraries(): code_digest()},
            "data_sha256": fingerprints.digest((recipe.batch(seed, 0), list(recipe.held_out))),
        }

    return Run(
        make_recipe=make_recipe,
        hyperparameters=hyperparameters,
        seed=seed,
        batch=functools.partial(recipe.batch, seed),
        held_out=recipe.held_out,
        folder=folder,
        describe=describe,
        score_unit=Unit("val_score" if recipe.score else "val_loss"),
        **timetable,
    )


def plan_run(recipe: Recipe, seed: int, folder: RunFolder | None, timetable: Timetable, layout: OneRun) -> Run:
    """The one run of `fit`. Whatever is wrong with the settings or the data raises here, before anything is written."""
    check_recipe(recipe)
    check_int(0, seed=seed)
    check_range(0, 2**31, seed=seed)
    first_batch = first_batch_of(recipe, seed)
    _check_batch_divides(first_batch, layout.mesh.size)
    must_repeat = folder is not None or jax.process_count() > 1
    if must_repeat and fingerprints.digest(recipe.batch(seed, 0)) != fingerprints.digest(first_batch):
        raise ValueError(
            "batch gave two different batches for step 0, so the run could not resume where it stopped; "
            "let it depend only on the seed and the step, as shuffled_batches does, and not on an iterator"
        )

    make_recipe = UserRecipe(lambda: recipe, {})
    run = plan_trial(
        recipe,
        make_recipe,
        {},
        settings={},
        seed=int(seed),
        code_digest=functools.partial(fingerprints.code_digest, make_recipe, {}, first_batch),
        folder=folder,
        timetable=timetable,
    )
    run.pretrained = functools.partial(_existing_model, recipe, seed)
    return run


def _check_batch_divides(batch: PyTree, devices: int) -> None:
    rows = [len(x) for x in jax.tree.leaves(batch) if np.ndim(x)]
    if rows and all(count % devices for count in rows):
        raise ValueError(f"a batch must have a multiple of {devices} rows to divide over the devices, got {rows[0]}")


def _existing_model(recipe: Recipe, seed: int) -> PyTree:
    """What `init` gives, if it closes over large arrays, as of a pretrained model; or else None.

    Under `jit`, those arrays would become constants of the program, which compiles slowly and copies them many times.
    """
    jaxpr = jax.make_jaxpr(lambda: compiled.first_state(recipe, seed))()
    if nbytes(jaxpr.consts) <= _MAX_CONSTANT_BYTES:
        return None
    weights_key, _ = compiled.run_keys(seed)
    model = parts.as_arrays(ties.record(recipe.init(weights_key)))
    return map_on_host(np.array, model)  # Training overwrites its arrays, so it gets copies of the user's.
