"""The compiled side of the loop: the state of one run or of a stack of them, several steps in a call, and scores."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from sneppx_jax._trees import nbytes
from sneppx_jax.train.layout import Alone, Layout, on_host
from sneppx_jax.train.recipe import Job, Program, Recipe
from sneppx_jax.train.step import Metrics, TrainState, as_weighted, join_memory, split_memory, train_step

MAX_STEPS_A_CALL = 32
"""On a CPU each call faults in its temporary memory afresh, which costs as much as half a small step."""

_BATCH_BYTES_A_CALL = 1 << 24


class RunState(NamedTuple):
    """What a checkpoint holds. The data's position and all randomness but FM's privacy noise follow from the step."""

    train: TrainState
    average: PyTree  # The averaged weights with the latest memory, or None if the run does not average.

    @property
    def model(self) -> PyTree:
        """The one to score and to use."""
        return self.train.model if self.average is None else self.average


def create_state(recipe: Recipe, seed: int | Array, model: PyTree = None) -> RunState:
    # A raw key can be stored as it is, and its kind does not follow JAX's default.
    weights_key, key = jax.random.split(jax.random.PRNGKey(seed, impl="threefry2x32"))
    model = jax.tree.map(_strong, recipe.init(weights_key) if model is None else model)
    train = TrainState.create(model, recipe.optimizer, key)
    return RunState(train, None if recipe.average is None else train.model)


def _strong(leaf: Any) -> Array:
    """A Python number becomes an array whose type stays the same from step to step."""
    return jnp.asarray(leaf, jnp.result_type(leaf))


def next_state(recipe: Recipe, state: RunState, batch: PyTree) -> tuple[RunState, Metrics]:
    options = "optimizer", "loss_fn", "clip_norm", "micro_batches", "compute_dtype", "privacy_key"
    train, metrics = train_step(state.train, batch, **{name: getattr(recipe, name) for name in options})
    if recipe.average is None:
        return RunState(train, None), metrics
    # Polynomial-decay averaging (Shamir and Zhang 2013), which needs no horizon.
    rate = 1 / (1 + recipe.average * state.train.step.astype(jnp.float32))

    def blend(old: Array, new: Array) -> Array:
        return ((1 - rate) * old + rate * new).astype(new.dtype) if jnp.issubdtype(new.dtype, jnp.inexact) else new

    weights, memory = split_memory(train.model)
    return RunState(train, join_memory(jax.tree.map(blend, split_memory(state.average)[0], weights), memory)), metrics


def score(recipe: Recipe, model: PyTree, batch: PyTree) -> tuple[Array, Array]:
    result = recipe.score(model, batch) if recipe.score else recipe.loss_fn(model, batch, jax.random.key(0))
    mean, count, *_ = as_weighted(result)
    return jnp.asarray(mean, float), jnp.asarray(count, float)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=5)
def _start(program: Program, layout: Alone, frozen: PyTree, numbers: PyTree, seed: Array, model: PyTree) -> RunState:
    return layout.constrain(create_state(program(frozen, numbers), seed, model))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _advance(
    program: Program, layout: Layout, frozen: PyTree, state: RunState, numbers: PyTree, batches: PyTree, count: Array
) -> tuple[RunState, Metrics]:
    def run(shared: PyTree, state: RunState, numbers: PyTree, batches: PyTree) -> tuple[RunState, Metrics]:
        recipe, count = program(shared[0], numbers), shared[1]

        def step(i: Array, carry: tuple[RunState, Metrics]) -> tuple[RunState, Metrics]:
            state, metrics = next_state(recipe, carry[0], jax.tree.map(lambda x: x[i], batches))
            return layout.constrain(state), jax.tree.map(lambda xs, x: xs.at[i].set(x), carry[1], metrics)

        empty = jnp.zeros(MAX_STEPS_A_CALL, float)
        state, history = jax.lax.fori_loop(0, count, step, (state, Metrics(empty, empty)))
        return layout.constrain(state), history

    return layout.map(run, (frozen, count), state, numbers, batches)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score(program: Program, layout: Layout, frozen: PyTree, model: PyTree, numbers: PyTree, batch: PyTree) -> Any:
    def run(frozen: PyTree, model: PyTree, numbers: PyTree, batch: PyTree) -> tuple[None, PyTree]:
        return None, score(program(frozen, numbers), model, batch)

    return layout.map(run, frozen, model, numbers, batch)[1]


@functools.partial(jax.jit, static_argnums=0)
def _is_finite(layout: Layout, state: RunState) -> Array:
    def run(_: None, state: RunState) -> tuple[None, Array]:
        floats = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return None, jnp.array([jnp.isfinite(x).all() for x in floats]).all()

    return layout.map(run, None, state)[1]


def state_shapes(job: Job, layout: Alone, frozen: PyTree = None) -> RunState:
    """One run's state as shapes and shardings."""
    frozen = job.frozen() if frozen is None else frozen
    shapes = jax.eval_shape(functools.partial(_start, job.program, layout), frozen, job.numbers, np.int32(0), None)
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, layout.shardings(shapes)
    )


class Trainer:
    """Jobs of one program that step together. Lists have an entry, and results a row, for each job."""

    def __init__(self, jobs: Sequence[Job], layout: Layout) -> None:
        self.jobs, self.layout, self._program = jobs, layout, jobs[0].program
        self.frozen = layout.share(jobs[0].frozen())
        self._numbers = layout.join([job.numbers for job in jobs])
        self._example = jax.tree.map(functools.partial(on_host, np.asarray), jobs[0].batch(0))
        self.max_steps = min(max(1, _BATCH_BYTES_A_CALL // max(1, nbytes(self._example))), MAX_STEPS_A_CALL)
        self.shapes = state_shapes(jobs[0], layout.single, self.frozen)

    def start(self, restored: Iterable[RunState | None]) -> None:
        """Take up these states, and make a new one for each None. Those to stack wait in the host's memory."""
        single = self.layout.single
        frozen = self.frozen if single is self.layout else single.share(self.jobs[0].frozen())

        def take(job: Job, state: RunState | None) -> RunState:
            if state is None:
                model = single.share(job.initial())
                state = _start(self._program, single, frozen, job.numbers, np.int32(job.seed), model)
            return state if single is self.layout else jax.tree.map(functools.partial(on_host, np.asarray), state)

        self.state = self.layout.join(list(map(take, self.jobs, restored)))

    def compiled(self) -> jax.stages.Compiled:
        """The call that `advance` makes, compiled before there is a state. `advance` then reuses it."""
        batches, state = self._join([[self._example]] * len(self.jobs)), self.layout.join_shapes(self.shapes)
        return _advance.lower(
            self._program, self.layout, self.frozen, state, self._numbers, batches, np.int32(1)
        ).compile()

    def advance(self, batches: Sequence[Sequence[PyTree]]) -> Metrics:
        """Take a step for each of a job's batches. How steps are grouped into calls never changes a bit."""
        count = len(batches[0])
        arguments = self.frozen, self.state, self._numbers, self._join(batches), np.int32(count)
        self.state, metrics = _advance(self._program, self.layout, *arguments)
        return jax.tree.map(lambda x: np.asarray(x)[: len(self.jobs), :count], metrics)

    def evaluate(self) -> np.ndarray:
        """The mean score over the held-out batches."""
        held_out = zip(*(job.held_out() for job in self.jobs), strict=True)
        means, counts = np.array([self._score(self.state.model, x) for x in held_out], np.float64).swapaxes(0, 1)
        with np.errstate(all="ignore"):
            total = np.where(counts > 0, means * counts, 0).sum(0) / counts.sum(0)
        return total * [job.score_scale for job in self.jobs]

    def is_sound(self) -> np.ndarray:
        """A step's loss is from before its update, so the latest weights are untried. Try them."""
        tried, _ = self._score(self.state.train.model, [(job.held_out() or [job.batch(0)])[0] for job in self.jobs])
        return np.isfinite(tried) & np.asarray(_is_finite(self.layout, self.state))[: len(self.jobs)]

    def states(self) -> list[RunState]:
        return self.layout.split(self.state, len(self.jobs))

    def _score(self, model: PyTree, batches: Sequence[PyTree]) -> list[np.ndarray]:
        batch = self.layout.join_batches(batches, 0)
        results = _score(self._program, self.layout, self.frozen, model, self._numbers, batch)
        return [np.asarray(x)[: len(self.jobs)] for x in results]

    def _join(self, batches: Sequence[Sequence[PyTree]]) -> PyTree:
        def stack(*steps: Any) -> np.ndarray:
            if len(shapes := {np.shape(x) for x in steps}) > 1:
                raise ValueError(f"every batch must have the same shapes, got {' and '.join(map(str, shapes))}")
            return np.stack([*steps[1:], *[steps[0]] * (self.max_steps + 1 - len(steps))])

        stacked = [jax.tree.map(functools.partial(on_host, stack), self._example, *steps) for steps in batches]
        return self.layout.join_batches(stacked, 1)
