"""From each trial's settings to its job, for a `TrainConfig` and for a recipe."""

import dataclasses
import functools
import hashlib
import inspect
import operator
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from sneppx_jax.train import report, trainer
from sneppx_jax.train.config import MAY_CHANGE, TrainConfig
from sneppx_jax.train.language import Jobs
from sneppx_jax.train.layout import on_host
from sneppx_jax.train.recipe import Job, Recipe
from sneppx_jax.train.sweeps.space import Settings, check_names

_NOT_SWEPT = ("out", "seed", "sharding", "tensorboard", "checkpoint_every", "eval_every")


def option_names(config: Any) -> Iterator[str]:
    """The dotted name of each setting of a config."""
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(value := getattr(config, field.name)):
            yield from (f"{field.name}.{name}" for name in option_names(value))
        else:
            yield field.name


def with_settings(config: Any, settings: Settings) -> Any:
    """All at once, since two settings may be valid only together."""
    inner: dict[str, Settings] = {}
    for name, value in settings.items():
        if "." in name:
            inner.setdefault(name.partition(".")[0], {})[name.partition(".")[2]] = value
    parts = {name: with_settings(getattr(config, name), values) for name, values in inner.items()}
    return dataclasses.replace(config, **parts, **{name: x for name, x in settings.items() if "." not in name})


def shared_settings(config: TrainConfig, swept: Collection[str]) -> Settings:
    """Those that tell one sweep from another: not swept, not at their defaults, and not free to change on resuming."""
    free, default = {*swept, *MAY_CHANGE, "seed", "pretrained"}, TrainConfig()
    values = {name: operator.attrgetter(name)(config) for name in option_names(config) if name not in free}
    return {name: value for name, value in values.items() if value != operator.attrgetter(name)(default)}


def config_jobs(config: TrainConfig, trials: Sequence[tuple[Settings, int]]) -> list[Job]:
    if fixed := [name for name in trials[0][0] if name in _NOT_SWEPT]:
        raise ValueError(f"{fixed[0]} is not a hyperparameter, and takes one value for the whole sweep")
    check_names(trials[0][0], [name for name in option_names(config) if name not in _NOT_SWEPT])
    configs, jobs = [with_settings(config, settings | {"seed": seed}) for settings, seed in trials], Jobs()
    return [jobs.create(each) for each in configs]


@dataclass(frozen=True, eq=False)
class _RecipeProgram:
    """Each sweep makes its own, so it sees what the user's function does now, and not what it did when first traced."""

    make: Callable[..., Recipe]
    fixed: Settings

    def __call__(self, frozen: None, numbers: dict[str, Array]) -> Recipe:
        return self.make(**self.fixed, **numbers)


def recipe_jobs(
    make: Callable[..., Recipe], trials: Sequence[tuple[Settings, int]], static: Collection[str], **timetable: Any
) -> list[Job]:
    """Floats are traced, unless they are `static`. Each other value gets its own program."""
    parameters = inspect.signature(make).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_names(trials[0][0], parameters)
    check_names(static, trials[0][0])
    if timetable.get("tensorboard"):
        report.check_tensorboard()
    programs: dict[str, tuple[_RecipeProgram, str]] = {}
    recipes: dict[str, Recipe] = {}

    def job(settings: Settings, seed: int) -> Job:
        if repr(settings) not in recipes:
            recipes[repr(settings)] = make(**settings)
        if not isinstance(recipe := recipes[repr(settings)], Recipe):
            raise TypeError(f"the function to sweep must return a Recipe, got {type(recipe).__name__}")
        traced = {name: x for name, x in settings.items() if isinstance(x, float) and name not in static}
        numbers = {name: np.asarray(x, jax.dtypes.canonicalize_dtype(float)) for name, x in traced.items()}
        fixed, batch = {name: x for name, x in settings.items() if name not in traced}, recipe.batch(seed, 0)
        if (key := repr((fixed, jax.tree.map(np.shape, batch)))) not in programs:
            programs[key] = (program := _RecipeProgram(make, fixed)), _code_digest(program, numbers, batch)
        held_out = _held_out(recipe.held_out)
        identity = {"settings": settings | {"seed": seed}, "code_sha256": {f"jax {jax.__version__}": programs[key][1]}}
        return Job(
            program=programs[key][0],
            numbers=numbers,
            seed=seed,
            batch=functools.partial(recipe.batch, seed),
            held_out=lambda: held_out,
            score_name="val_score" if recipe.score else "val_loss",
            manifest=functools.cache(
                lambda: identity | {"data_sha256": _digest("", (recipe.batch(seed, 0), held_out))}
            ),
            **timetable,
        )

    return [job(*trial) for trial in trials]


def _held_out(batches: Any) -> Sequence[PyTree]:
    if not isinstance(batches, list) and batches != ():
        raise TypeError(f"held_out must be a list of batches, such as [(x, y)]; got a {type(batches).__name__}")
    return batches


def _code_digest(program: _RecipeProgram, numbers: dict[str, Any], batch: PyTree) -> str:
    """Of what a run computes and of the arrays that it closes over, so an edited recipe never gets old results."""

    def one_step(numbers: dict[str, Array], seed: Array, batch: PyTree) -> Any:
        recipe = program(None, numbers)
        state, metrics = trainer.next_state(recipe, trainer.create_state(recipe, seed), batch)
        return state, metrics, [trainer.score(recipe, state.model, x) for x in _held_out(recipe.held_out)[:1]]

    try:
        jaxpr = jax.make_jaxpr(one_step)(numbers, np.int32(0), batch)
    except TypeError as error:
        if numbers:
            error.add_note(f"A sweep traces its floats. If Python needs one's value, pass static={list(numbers)}.")
        raise
    return _digest(re.sub(r"0x[0-9a-f]+", "", str(jaxpr)), jaxpr.consts)


def _digest(text: str, arrays: PyTree) -> str:
    digest = hashlib.sha256(text.encode())

    def add(x: Any) -> np.ndarray:
        digest.update(np.asarray(x).tobytes())
        return x

    for x in jax.tree.leaves(arrays):
        on_host(add, x)
    return digest.hexdigest()
