"""One optimisation step as a pure function, for any model and any loss.

>>> from sneppx_jax import optim
>>> def loss_fn(w, batch, key):
...     return jnp.mean((w - batch) ** 2), len(batch)
>>> optimizer = optim.sgd(lr=0.5)
>>> state = TrainState.create(jnp.float32(0), optimizer, jax.random.key(0))
>>> state, metrics = train_step(state, jnp.array([1.0, 3.0]), loss_fn=loss_fn, optimizer=optimizer)
>>> print(state.model, metrics.loss)
2.0 5.0
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax.nnx.filterlib import Filter
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from sneppx_jax import autodiff, tensor
from sneppx_jax._checks import check_choice, check_int, check_range, known
from sneppx_jax._numerics import widen
from sneppx_jax._trees import differentiable
from sneppx_jax.train import memory, ties
from sneppx_jax.train.losses import LossFn, LossResult, language_model_loss
from sneppx_jax.train.parts import Parts, split


class TrainState(NamedTuple):
    """All that `train_step` carries from one update to the next."""

    model: PyTree  # With what evolves in it, such as running statistics or a SNEPPX model's memory.
    opt_state: optax.OptState  # For what trains.
    step: Int[Array, ""]  # Updates so far.
    key: PRNGKeyArray  # Never changes: each step's key derives from it and the step.

    @classmethod
    def create(
        cls, model: PyTree, optimizer: optax.GradientTransformation, key: PRNGKeyArray, *, wrt: Filter = None
    ) -> Self:
        """A SNEPPX model that has no memory yet gets its initial one. `wrt` must be that of `train_step`."""
        model = memory.with_initial_memory(ties.record(model))
        return cls(model, optimizer.init(_split_for_training(model, wrt).trained), jnp.int32(0), key)


class Metrics(NamedTuple):
    """What one update measured."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]  # Before clipping.


class MetricsWithAux(NamedTuple):
    """`Metrics` of a loss that returns a dict, which is `aux`."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    aux: dict[str, Float[Array, ""]]


class _Pass(NamedTuple):
    """What a forward and a backward pass give."""

    result: LossResult
    grads: PyTree
    evolving: PyTree


def train_step(
    state: TrainState,
    batch: PyTree,
    *,
    optimizer: optax.GradientTransformation,
    loss_fn: LossFn = language_model_loss,
    clip_norm: float | Array | None = None,
    micro_batches: int = 1,
    compute_dtype: DTypeLike | None = None,
    privacy_key: PRNGKeyArray | None = None,
    wrt: Filter = None,
) -> tuple[TrainState, Metrics | MetricsWithAux]:
    """Update the model on one batch. Wrap it in `jax.jit`, `jax.vmap` or `jax.lax.scan` as you like.

    Only parameters train. `loss_fn` gets a copy of the model, and what it leaves in the rest of that copy, such as
    running statistics and random streams, is carried to the next step.

    Args:
        clip_norm: Scale the gradient down to at most this norm.
        micro_batches: Cut the batch's first axis into this many parts and take them in turn, to save memory.
            Each counts by the weight that `loss_fn` returns, so the result is that of the whole batch.
        compute_dtype: "bfloat16" for mixed precision: the loss sees the parameters in it, while the stored
            parameters, the summed gradients and the optimizer keep theirs.
        privacy_key: Makes FM's privacy noise repeatable. Without it the noise never derives from `state.key`.
        wrt: An NNX filter of the variables that train. By default `nnx.LoRAParam` if there are any, else `nnx.Param`.
    """
    check_int(1, micro_batches=micro_batches)
    if clip_norm is not None:
        check_range(0, open_low=True, **known(clip_norm=clip_norm))
    if compute_dtype is not None:  # float16 is absent because it would need loss scaling.
        check_choice(("bfloat16", "float32"), compute_dtype=tensor.as_dtype(compute_dtype).name)

    parts = _split_for_training(state.model, wrt)
    key = jax.random.fold_in(state.key, state.step)

    def pass_over_batch(trained: PyTree) -> _Pass:
        def differentiate(evolving: PyTree, batch: PyTree, key: PRNGKeyArray) -> _Pass:
            return _differentiate(loss_fn, Parts(trained, parts.frozen, evolving), batch, key, compute_dtype)

        if micro_batches == 1:
            return differentiate(parts.evolving, batch, key)
        return _accumulate(differentiate, parts.evolving, batch, jax.random.split(key, micro_batches))

    result, grads, evolving = pass_over_batch(parts.trained)
    grad_norm = autodiff.global_norm(grads)
    if clip_norm is not None:
        grads = autodiff.clip_grad_norm(grads, clip_norm)

    updates, opt_state = optax.with_extra_args_support(optimizer).update(
        grads,
        state.opt_state,
        parts.trained,
        # Line searches and schedules that follow the loss ask for these.
        value=result.mean,
        grad=grads,
        value_fn=lambda trained: pass_over_batch(trained).result.mean,
    )
    model = Parts(optax.apply_updates(parts.trained, updates), parts.frozen, evolving).model()
    model = jax.tree.unflatten(jax.tree.structure(state.model), jax.tree.leaves(model))
    if result.seen is not None:
        model = memory.join_memory(model, memory.after_seeing(state.model, result.seen, privacy_key))

    next_state = TrainState(model, opt_state, state.step + 1, state.key)
    if result.metrics:
        return next_state, MetricsWithAux(result.mean, grad_norm, result.metrics)
    return next_state, Metrics(result.mean, grad_norm)


def _split_for_training(model: PyTree, wrt: Filter) -> Parts:
    parts = split(model, wrt)
    if not jax.tree.leaves(parts.trained):
        raise ValueError("the model has nothing to train: no floating-point array or, in an NNX module, no nnx.Param")
    return parts


def _differentiate(
    loss_fn: LossFn, parts: Parts, batch: PyTree, key: PRNGKeyArray, compute_dtype: DTypeLike | None
) -> _Pass:
    def cast(leaf: Array) -> Array:
        is_float_array = hasattr(leaf, "astype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(compute_dtype) if is_float_array and compute_dtype is not None else leaf

    def loss(trained: PyTree) -> tuple[Array, tuple[LossResult, PyTree]]:
        model = Parts(jax.tree.map(cast, trained), jax.tree.map(cast, parts.frozen), parts.evolving).model()
        result = LossResult.parse(loss_fn(model, batch, key))
        return result.mean, (result, parts.evolving_of(model))

    (mean, (result, evolving)), grads = jax.value_and_grad(loss, has_aux=True)(parts.trained)
    return _Pass(result._replace(mean=widen(mean)), grads, evolving)


def _accumulate(
    differentiate: Callable[[PyTree, PyTree, PRNGKeyArray], _Pass], evolving: PyTree, batch: PyTree, keys: PRNGKeyArray
) -> _Pass:
    """One pass over the batch from a pass over each micro-batch, weighted by their counts."""
    micro_batches = jax.tree.map(lambda x: _to_micro_batches(x, len(keys)), batch)

    def averaged(one: _Pass) -> PyTree:
        return one.result.mean, one.result.metrics, one.grads

    def add(carry: tuple[PyTree, PyTree], inputs: tuple[PyTree, PRNGKeyArray]) -> tuple[PyTree, PyTree]:
        sums, evolving = carry
        one = differentiate(evolving, *inputs)
        weight = widen(1.0 if one.result.count is None else jnp.asarray(one.result.count, float))

        # A mean over a micro-batch with no tokens may well be 0 / 0, so such a one changes nothing.
        def add_weighted(total: Array, value: Array) -> Array:
            return total + jnp.where(weight > 0, weight * value, 0).astype(total.dtype)

        def unless_empty(old: Array, new: Array) -> Array:
            return jnp.where(weight > 0, new, old) if differentiable(old) and new is not old else new

        sums = jax.tree.map(add_weighted, sums, averaged(one))
        evolving = jax.tree.map(unless_empty, evolving, one.evolving)
        return (sums, evolving), (weight, one.result.seen)

    first = jax.tree.map(lambda x: x[0], micro_batches)
    shapes = jax.eval_shape(differentiate, evolving, first, keys[0])
    zeros = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), averaged(shapes))
    (sums, evolving), (weights, seen) = jax.lax.scan(add, (zeros, evolving), (micro_batches, keys))
    total_weight = jnp.where(weights.any(), weights.sum(), 1)
    mean, metrics, grads = jax.tree.map(lambda x: x / total_weight.astype(x.dtype), sums)
    seen = jax.tree.map(_from_micro_batches, seen)
    return _Pass(LossResult(mean, total_weight, seen, metrics), grads, evolving)


def _to_micro_batches(x: Array, count: int) -> Array:
    """Micro-batch i takes rows i, i + count and so on, so that each spans every shard of the batch."""
    if jnp.ndim(x) == 0 or len(x) % count:
        raise ValueError(f"micro_batches={count} must divide the first axis of the batch, got shape {jnp.shape(x)}")
    return x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)


def _from_micro_batches(x: Array) -> Array:
    return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])
