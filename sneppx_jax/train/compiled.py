"""What the loop runs on the devices: a run's first state, several steps in one call, and its score."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from sneppx_jax._core.trees import differentiable
from sneppx_jax.train import evaluation, optimizers, parts
from sneppx_jax.train.layout import Layout, OneRun
from sneppx_jax.train.recipe import Hyperparameters, MakeRecipe, Recipe
from sneppx_jax.train.step import MetricsWithAux, TrainState, evaluation_model, train_step

MAX_STEPS_A_CALL = 32
"""On a CPU a call may have to fault in its temporary memory, which costs as much as half a small step."""

_OUR_METRICS = ("step", "loss", "grad_norm", "steps_per_second", "val_loss", "val_score")


class RunState(NamedTuple):
    """What a checkpoint holds. The data's position and all randomness but FM's privacy noise follow from the step.

    Its models are in the form of `parts.as_arrays`.
    """

    train: TrainState
    average: PyTree  # The model with the recipe's or a schedule-free optimizer's averaged parameters, or else None.

    @property
    def model(self) -> PyTree:
        """The one to score and to use."""
        return self.train.model if self.average is None else self.average

    def model_only(self) -> "RunState":
        """With None in place of every array that `model` does not need."""
        nothing = jax.tree.map(lambda _: None, self)
        if self.average is None:
            return nothing._replace(train=nothing.train._replace(model=self.train.model))
        return nothing._replace(average=self.average)


def run_keys(seed: int | Array) -> PRNGKeyArray:
    """One for the first weights, and one for the steps."""
    # A raw key can be stored as it is, and its kind does not follow JAX's default.
    return jax.random.split(jax.random.PRNGKey(seed, impl="threefry2x32"))


def first_state(recipe: Recipe, seed: int | Array, model: PyTree = None) -> RunState:
    """Of `model`, in the form of `parts.as_arrays`, or without one of what the recipe's `init` gives."""
    weights_key, key = run_keys(seed)
    if model is None:
        model = recipe.init(weights_key)
        parts.adopt_traced_arrays(model)
    else:
        model = parts.from_arrays(model)
    train = TrainState.create(model, recipe.optimizer, key, wrt=recipe.wrt)
    train = _as_arrays(train)
    has_average = recipe.average is not None or optimizers.is_schedule_free(train.opt_state)
    return RunState(train, train.model if has_average else None)


def _as_arrays(train: TrainState) -> TrainState:
    return train._replace(model=parts.as_arrays(train.model), opt_state=parts.as_arrays(train.opt_state))


def next_state(recipe: Recipe, state: RunState, batch: PyTree) -> tuple[RunState, dict[str, Float[Array, ""]]]:
    """The state after one step, and what to log of it."""
    train, metrics = train_step(
        parts.from_arrays(state.train),
        batch,
        optimizer=recipe.optimizer,
        loss_fn=recipe.loss_fn,
        clip_norm=recipe.clip_norm,
        micro_batches=recipe.micro_batches,
        compute_dtype=recipe.compute_dtype,
        privacy_key=recipe.privacy_key,
        wrt=recipe.wrt,
    )
    average = None
    if recipe.average is not None:
        average = _updated_average(recipe, state, parts.as_arrays(train.model))
    elif optimizers.is_schedule_free(train.opt_state):
        average = parts.as_arrays(evaluation_model(train, recipe.wrt))

    aux = metrics.aux if isinstance(metrics, MetricsWithAux) else {}
    if taken := [name for name in aux if name in _OUR_METRICS]:
        raise ValueError(f"the log has its own {taken[0]!r}; give the loss's metric another name")
    return RunState(_as_arrays(train), average), {"loss": metrics.loss, "grad_norm": metrics.grad_norm} | aux


def _updated_average(recipe: Recipe, state: RunState, model: PyTree) -> PyTree:
    """Polynomial-decay averaging (Shamir and Zhang 2013), which needs no horizon. What evolves is the latest."""
    assert recipe.average is not None
    rate = 1 / (1 + recipe.average * state.train.step.astype(jnp.float32))

    def blend(old: Array, new: Array) -> Array:
        return ((1 - rate) * old + rate * new).astype(new.dtype)

    latest = parts.split(model, recipe.wrt)
    blended = jax.tree.map(blend, parts.split(state.average, recipe.wrt).trained, latest.trained)
    return parts.with_structure(model, latest._replace(trained=blended).model())


@functools.partial(jax.jit, static_argnames=("make_recipe", "layout"), donate_argnames="model")
def start(
    make_recipe: MakeRecipe,
    layout: OneRun,
    frozen: PyTree,
    hyperparameters: Hyperparameters,
    seed: Array,
    model: PyTree,
) -> RunState:
    return layout.constrain(first_state(make_recipe(frozen, hyperparameters), seed, model))


@functools.partial(jax.jit, static_argnames=("make_recipe", "layout", "in_a_loop"), donate_argnames="state")
def advance(
    make_recipe: MakeRecipe,
    layout: Layout,
    frozen: PyTree,
    hyperparameters: Hyperparameters,
    state: RunState,
    batches: PyTree,
    count: Array,
    in_a_loop: bool,
) -> tuple[RunState, dict[str, Float[Array, "runs steps"]]]:
    """Take a step for each of the first `count` batches, so that any number of steps shares one compilation.

    Unless it is `in_a_loop`, there is only one.
    """

    def one_run(shared: PyTree, hyperparameters: Hyperparameters, state: RunState, batches: PyTree) -> PyTree:
        frozen, count = shared
        # `jit` makes the metrics' names and the loop share one trace of the step.
        take_step = jax.jit(functools.partial(next_state, make_recipe(frozen, hyperparameters)), inline=True)

        def batch_at(index: int | Array) -> PyTree:
            return jax.tree.map(lambda x: x[index], batches)

        def step(index: int | Array, carry: tuple[RunState, PyTree]) -> tuple[RunState, PyTree]:
            state, history = carry
            state, metrics = take_step(state, batch_at(index))
            history = {name: values.at[index].set(metrics[name]) for name, values in history.items()}
            return layout.constrain(state), history

        _, metrics = jax.eval_shape(take_step, state, batch_at(0))
        history = {name: jnp.zeros(MAX_STEPS_A_CALL, float) for name in metrics}
        state, history = jax.lax.fori_loop(0, count, step, (state, history)) if in_a_loop else step(0, (state, history))
        return layout.constrain(state), history

    return layout.map(one_run, (frozen, count), hyperparameters, state, batches)


@functools.partial(jax.jit, static_argnames=("make_recipe", "layout"))
def score(
    make_recipe: MakeRecipe,
    layout: Layout,
    frozen: PyTree,
    hyperparameters: Hyperparameters,
    model: PyTree,
    batch: PyTree,
) -> evaluation.Score:
    """Each run's score on its batch, along a leading axis of runs."""

    def one_run(frozen: PyTree, hyperparameters: Hyperparameters, model: PyTree, batch: PyTree) -> tuple[None, PyTree]:
        return None, evaluation.score(make_recipe(frozen, hyperparameters), parts.from_arrays(model), batch)

    _, scores = layout.map(one_run, frozen, hyperparameters, model, batch)
    return scores


@functools.partial(jax.jit, static_argnames="layout")
def is_finite(layout: Layout, state: RunState) -> Bool[Array, " runs"]:
    """Parameters must be finite. The rest may hold infinities, as an attention mask does, but no NaN."""

    def one_run(_: None, state: RunState) -> tuple[None, Array]:
        checks = [jnp.isfinite(x) for x in jax.tree.leaves(parts.split(state.train.model).trained)]
        checks += [~jnp.isnan(x) for x in jax.tree.leaves(state) if differentiable(x)]
        by_shape: dict[tuple[int, ...], Array] = {}  # A reduction for each array would take seconds to compile.
        for check in checks:
            by_shape[check.shape] = by_shape.get(check.shape, True) & check
        return None, jnp.array([check.all() for check in by_shape.values()]).all()

    _, finite = layout.map(one_run, None, state)
    return finite
