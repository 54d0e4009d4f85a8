"""Tell whether a recipe is the one that a folder was trained by, so that an edited one never gets old results."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import re
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, PyTree

import sneppx_kernels
from sneppx_jax.train import compiled, evaluation, parts, ties
from sneppx_jax.train.layout import OneRun, to_numpy
from sneppx_jax.train.loop import Loop
from sneppx_jax.train.recipe import Hyperparameters, MakeRecipe, Recipe
from sneppx_jax.train.run import Run

_REPLAYED_STEPS = 3


@functools.cache
def libraries() -> str:
    """What decides a traced program beside the recipe. Only digests that were taken under the same ones compare."""
    sources = hashlib.sha256()
    for package in Path(__file__).parents[2], Path(sneppx_kernels.__file__).parent:
        for source in sorted(package.rglob("*.py")):
            sources.update(source.read_bytes())
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax")]
    return ", ".join([*versions, f"sneppx-jax {sources.hexdigest()[:12]}"])


def code_digest(make_recipe: MakeRecipe, hyperparameters: dict[str, np.ndarray], batch: PyTree) -> str:
    """Of what a run computes, and of the arrays that it closes over."""

    def one_step(hyperparameters: Hyperparameters, seed: Array, batch: PyTree) -> PyTree:
        recipe = make_recipe(None, hyperparameters)
        state, metrics = compiled.next_state(recipe, compiled.first_state(recipe, seed), batch)
        model = parts.from_arrays(state.model)
        return state, metrics, evaluation.score(recipe, model, recipe.held_out[0]) if recipe.held_out else None

    try:
        jaxpr = jax.make_jaxpr(one_step)(hyperparameters, np.int32(0), batch)
    except TypeError as error:
        if hyperparameters:
            names = list(hyperparameters)
            error.add_note(f"A sweep traces its floats. If Python needs one's value, pass static={names}.")
        raise
    without_addresses = re.sub(r"0x[0-9a-f]+", "", str(jaxpr))
    return digest(jaxpr.consts, without_addresses)


def digest(arrays: PyTree, text: str = "") -> str:
    sha256 = hashlib.sha256(text.encode())
    for x in jax.tree.leaves(arrays):
        sha256.update(to_numpy(x).tobytes())
    return sha256.hexdigest()


def needs_replay(run: Run) -> bool:
    """Whether the run's folder knows its recipe only by a digest from other libraries."""
    if run.folder is None:
        return False
    code_digests = run.folder.stored_description().get("code_sha256", {})
    return bool(code_digests) and libraries() not in code_digests


def check_replays(run: Run, layout: OneRun) -> None:
    """The run's first steps must give the logged losses again. That holds under any libraries, to rounding."""
    assert run.folder is not None
    loop = Loop([dataclasses.replace(run, folder=None)], layout)
    recipe = run.make_recipe(None, run.hyperparameters)
    steps = _REPLAYED_STEPS
    if run.folder.manifest.read()["format_version"] == 1:
        steps = _comparable_steps_of_version_1(run.folder.path, loop.shapes.model, recipe)
    tolerance = 1e-3 if recipe.compute_dtype is None else 3e-2

    loop.resume()
    for step, record in enumerate(run.folder.records(steps)):
        loss = loop.advance([[run.batch(step)]])["loss"].item()
        if record["step"] == step + 1 and not np.isclose(loss, record["loss"], rtol=tolerance, atol=1e-6):
            raise ValueError(
                f"{run.folder.path} holds a different run (its code was different, and gave other losses); "
                "choose another --out"
            )


def _comparable_steps_of_version_1(folder: Path, model: PyTree, recipe: Recipe) -> int:
    """Its later steps may have trained what is frozen, or failed to update what evolves."""
    if ties.has_tied_weights(model):
        raise ValueError(
            f"{folder} holds tied weights that were trained as separate copies; to open it, "
            "let init untie them with jax.tree.map(jnp.copy, model), or else choose another --out"
        )
    trained = parts.split(model, recipe.wrt).trained
    all_train = len(jax.tree.leaves(trained)) == len(jax.tree.leaves(model))
    return _REPLAYED_STEPS if all_train else 1
