"""Tell whether a recipe is the one that a folder was trained by, so that an edited one never gets old results."""

import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, PyTree

import sneppx_kernels
from sneppx_jax.train import compiled, evaluation, parts
from sneppx_jax.train.folder import Record
from sneppx_jax.train.layout import to_numpy
from sneppx_jax.train.recipe import Hyperparameters, MakeRecipe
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
        return state, metrics, [evaluation.score(recipe, model, held_out) for held_out in recipe.held_out[:1]]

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


def replays(run: Run, records: Sequence[Record]) -> bool:
    """Whether the run's first steps give the logged losses again. That holds under any libraries, to rounding."""
    recipe = run.make_recipe(None, run.hyperparameters)
    state = compiled.first_state(recipe, run.seed)
    take_step = jax.jit(functools.partial(compiled.next_state, recipe))
    tolerance = 1e-3 if recipe.compute_dtype is None else 3e-2

    # A version 1 folder's later steps may have trained what is frozen, or failed to update what evolves.
    trained = parts.split(state.model, recipe.wrt).trained
    all_train = len(jax.tree.leaves(trained)) == len(jax.tree.leaves(state.model))
    for step, record in enumerate(records[: _REPLAYED_STEPS if all_train else 1]):
        state, metrics = take_step(state, run.batch(step))
        if record["step"] == step + 1 and not np.isclose(metrics["loss"], record["loss"], rtol=tolerance, atol=1e-6):
            return False
    return True
