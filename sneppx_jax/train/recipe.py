"""How to train one model, whatever the model and the loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import optax
from flax.nnx.filterlib import Filter
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from sneppx_jax._core.display import brief_repr
from sneppx_jax.data.batch import EitherArray
from sneppx_jax.train.losses import Loss, LossFn


@brief_repr
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train one model, for `fit`. A sweep takes a function from hyperparameters to this.

    Attributes:
        init: `key -> model`: an NNX or Equinox module, Linen's variables, or any other pytree.
        loss_fn: `(model, batch, key) -> loss`, as in `train_step`.
        optimizer: Any Optax optimizer.
        batch: `(seed, step) -> batch`, called in Python, as `shuffled_batches` gives. All must have one shape.
        held_out: Batches to score the model on, in evaluation mode. Without any, its score is its training loss.
        score: `(model, batch) -> score`, with a count and metrics as a loss may; lower is better. By default the loss.
        average: Score and keep a running mean of the weights over about this share of the steps.
        clip_norm: Gradient clipping: the largest global norm. By default nothing is clipped.
        micro_batches: Gradient accumulation: the parts into which each batch is cut.
        compute_dtype: "bfloat16" for mixed precision.
        privacy_key: Makes FM's privacy noise repeatable, as in `train_step`.
        wrt: An NNX filter of the variables that train, as in `train_step`.
    """

    init: Callable[[PRNGKeyArray], PyTree]
    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    batch: Callable[[int, int], PyTree] = lambda seed, step: None
    held_out: Sequence[PyTree] = field(default=(), repr=False)
    score: Callable[[PyTree, PyTree], Loss] | None = None
    average: float | Array | None = None
    clip_norm: float | Array | None = None
    micro_batches: int = 1
    compute_dtype: DTypeLike | None = None
    privacy_key: PRNGKeyArray | None = None
    wrt: Filter = None


Hyperparameters = dict[str, EitherArray]
MakeRecipe = Callable[[PyTree, Hyperparameters], Recipe]
"""`(frozen weights, traced hyperparameters) -> Recipe`. Runs whose functions are equal share their compiled code."""
