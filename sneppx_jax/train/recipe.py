"""What the loop needs to know of a run, whatever the model and the loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optax
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from sneppx_jax.train.step import LossFn


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train one model. A sweep takes a function from hyperparameters to this.

    Attributes:
        init: `key -> model`, which may be any pytree.
        loss_fn: `(model, batch, key) -> loss`, as in `train_step`.
        batch: `(seed, step) -> batch`, called in Python. Every batch must have the same shapes.
        held_out: Batches to score the model on. Without any, its score is its training loss.
        score: `(model, batch) -> score`, or `(mean score, count)`; lower is better. By default the loss.
        average: Score and keep a running mean of the weights over about this share of the steps.

    The others go to `train_step`.
    """

    init: Callable[[PRNGKeyArray], PyTree]
    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    batch: Callable[[int, int], PyTree] = lambda seed, step: None
    held_out: Sequence[PyTree] = ()
    score: Callable[[PyTree, PyTree], Any] | None = None
    average: float | Array | None = None
    clip_norm: float | Array | None = None
    micro_batches: int = 1
    compute_dtype: DTypeLike | None = None
    privacy_key: PRNGKeyArray | None = None


Program = Callable[[PyTree, dict[str, Array]], Recipe]
"""`(frozen weights, traced hyperparameters) -> Recipe`. Equal programs share their compiled code."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """One run: its program, the values that the program is traced for, its data and its timetable."""

    program: Program
    numbers: dict[str, Any]
    seed: int
    batch: Callable[[int], PyTree]  # This process's rows of a step's batch.
    held_out: Callable[[], Sequence[PyTree]]
    steps: int
    eval_every: int
    checkpoint_every: int
    frozen: Callable[[], PyTree] = lambda: None  # Weights that are neither trained nor saved.
    initial: Callable[[], PyTree] = lambda: None  # A model to start from, with the shapes of the recipe's.
    score_name: str = "val_loss"
    score_scale: float = 1.0
    speed_name: str = "steps_per_second"
    speed_scale: int = 1
    tensorboard: bool = False
    manifest: Callable[[], dict[str, Any]]  # For run.json: all that decides the weights at each step.
