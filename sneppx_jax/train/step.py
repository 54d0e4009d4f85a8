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

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.nnx.filterlib import Filter
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from sneppx_jax import autodiff, tensor
from sneppx_jax._core.checks import check_choice, check_int, check_range, known
from sneppx_jax._core.display import brief_repr
from sneppx_jax._core.numerics import widen
from sneppx_jax._core.trees import differentiable, is_variable
from sneppx_jax.train import equinox_models, linen_models, memory, optimizers, ties
from sneppx_jax.train.losses import LossFn, LossResult, language_model_loss
from sneppx_jax.train.parts import Parts, split, with_structure


@brief_repr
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
        """The state before the first update. A SNEPPX model that has no memory yet gets its initial one.

        Args:
            model: An NNX or Equinox module, Linen's variables, or any other pytree.
            optimizer: Any Optax optimizer.
            key: The random key from which each step's key is derived.
            wrt: An NNX filter of the variables that train. Give `train_step` the same one.
        """
        model = memory.with_initial_memory(ties.record(model))
        trained = _split_for_training(model, wrt).trained
        return cls(model, optimizers.init(optimizer, _as_params(trained)), jnp.int32(0), key)


class Metrics(NamedTuple):
    """What one update measured."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]  # Before clipping.


class MetricsWithAux(NamedTuple):
    """`Metrics` of a loss that returns a dict, which is `aux`."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    aux: dict[str, Float[Array, ""]]


class _Carried(NamedTuple):
    """The parts of the model that one call of the loss hands to the next."""

    trained: PyTree
    evolving: PyTree


class _Pass(NamedTuple):
    """What a forward and a backward pass give."""

    result: LossResult
    grads: PyTree
    carried: _Carried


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
        state: From `TrainState.create` or an earlier step.
        batch: Any pytree. It is passed to `loss_fn`.
        optimizer: The Optax optimizer that the state was created with.
        loss_fn: `(model, batch, key) -> loss`, the mean over the batch. It may return a tuple instead, with the integer
            number of tokens or examples behind the mean next, and a dict of scalar metrics last. That dict comes back
            as `metrics.aux`.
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

    def differentiate(carried: _Carried, batch: PyTree, key: PRNGKeyArray) -> _Pass:
        return _differentiate(
            loss_fn, Parts(carried.trained, parts.frozen, carried.evolving), batch, key, compute_dtype
        )

    def pass_over_batch(trained: PyTree) -> _Pass:
        carried = _Carried(trained, parts.evolving)
        if micro_batches == 1:
            return differentiate(carried, batch, key)
        return _accumulate(differentiate, carried, batch, jax.random.split(key, micro_batches))

    def pass_at(params: PyTree) -> _Pass:
        return pass_over_batch(with_structure(parts.trained, params))

    def clipped(grads: PyTree) -> PyTree:
        return grads if clip_norm is None else autodiff.clip_grad_norm(grads, clip_norm)

    result, grads, carried = pass_over_batch(parts.trained)
    grad_norm = autodiff.global_norm(grads)
    params = _as_params(carried.trained)
    objective = optimizers.Objective(
        value=result.mean,
        grad=with_structure(params, clipped(grads)),
        value_fn=lambda at: pass_at(at).result.mean,
        grad_fn=lambda at: with_structure(params, clipped(pass_at(at).grads)),
    )
    updated, opt_state = optimizers.update(optimizer, state.opt_state, params, objective)
    trained = with_structure(parts.trained, updated)
    model = with_structure(state.model, Parts(trained, parts.frozen, carried.evolving).model())
    if result.seen is not None:
        model = memory.join_memory(model, memory.after_seeing(state.model, result.seen, privacy_key))

    next_state = TrainState(model, opt_state, state.step + 1, state.key)
    if result.metrics:
        return next_state, MetricsWithAux(result.mean, grad_norm, result.metrics)
    return next_state, Metrics(result.mean, grad_norm)


def evaluation_model(state: TrainState, wrt: Filter) -> PyTree:
    """The model with the parameters that its optimizer means to be used."""
    parts = split(state.model, wrt)
    params = optimizers.evaluation_params(state.opt_state, _as_params(parts.trained))
    return with_structure(state.model, parts._replace(trained=with_structure(parts.trained, params)).model())


def _split_for_training(model: PyTree, wrt: Filter) -> Parts:
    parts = split(model, wrt)
    if not jax.tree.leaves(parts.trained):
        raise ValueError("the model has nothing to train: no floating-point array or, in an NNX module, no nnx.Param")
    return parts


def _as_params(trained: PyTree) -> PyTree:
    """`wrt` may choose any kind of variable, but the optimizers of `sx.optim` move only an `nnx.Param`."""

    def as_param(node: PyTree) -> PyTree:
        if is_variable(node) and not isinstance(node, nnx.Param) and jax.tree.leaves(node):
            return nnx.Param(node.get_raw_value())
        return node

    return jax.tree.map(as_param, trained, is_leaf=is_variable)


def _differentiate(
    loss_fn: LossFn, parts: Parts, batch: PyTree, key: PRNGKeyArray, compute_dtype: DTypeLike | None
) -> _Pass:
    def cast(leaf: Array) -> Array:
        is_float_array = hasattr(leaf, "astype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(compute_dtype) if is_float_array and compute_dtype is not None else leaf

    def loss(trained: PyTree) -> tuple[Array, tuple[LossResult, PyTree, PyTree]]:
        given = Parts(jax.tree.map(cast, trained), jax.tree.map(cast, parts.frozen), parts.evolving)
        model = given.model()
        with linen_models.checked(model), equinox_models.checked(model):
            result = LossResult.parse(loss_fn(model, batch, key))
        return result.mean, (result, given.overwritten_in(model), given.evolving_of(model))

    def overwrite(stored: Array, written: Array | None) -> Array:
        if written is None:
            return stored
        rounded_off = stored - jnp.asarray(cast(stored), jnp.result_type(stored))  # Mixed precision must keep it.
        return jnp.asarray(written, jnp.result_type(stored)) + rounded_off

    (mean, (result, written, evolving)), grads = jax.value_and_grad(loss, has_aux=True)(parts.trained)
    # For a complex parameter, JAX gives the conjugate of the direction of steepest ascent.
    grads = jax.tree.map(lambda grad: grad.conj() if jnp.iscomplexobj(grad) else grad, grads)
    carried = _Carried(jax.tree.map(overwrite, parts.trained, written), evolving)
    return _Pass(result._replace(mean=widen(mean)), grads, carried)


def _accumulate(
    differentiate: Callable[[_Carried, PyTree, PRNGKeyArray], _Pass],
    carried: _Carried,
    batch: PyTree,
    keys: PRNGKeyArray,
) -> _Pass:
    """One pass over the batch from a pass over each micro-batch, weighted by their counts."""
    micro_batches = jax.tree.map(lambda x: _to_micro_batches(x, len(keys)), batch)

    def averaged(one: _Pass) -> PyTree:
        return one.result.mean, one.result.metrics, one.grads

    def add(carry: tuple[PyTree, PyTree], inputs: tuple[PyTree, PRNGKeyArray]) -> tuple[PyTree, PyTree]:
        sums, carried = carry
        one = differentiate(carried, *inputs)
        weight = widen(1.0 if one.result.count is None else jnp.asarray(one.result.count, float))

        # A mean over a micro-batch with no tokens may well be 0 / 0, so such a one changes nothing.
        def add_weighted(total: Array, value: Array) -> Array:
            return total + jnp.where(weight > 0, weight * value, 0).astype(total.dtype)

        def unless_empty(old: Array, new: Array) -> Array:
            return jnp.where(weight > 0, new, old) if differentiable(old) and new is not old else new

        sums = jax.tree.map(add_weighted, sums, averaged(one))
        carried = jax.tree.map(unless_empty, carried, one.carried)
        return (sums, carried), (weight, one.result.seen)

    first = jax.tree.map(lambda x: x[0], micro_batches)
    shapes = jax.eval_shape(differentiate, carried, first, keys[0])
    zeros = jax.tree.map(lambda x: widen(jnp.zeros_like(x)), averaged(shapes))
    (sums, carried), (weights, seen) = jax.lax.scan(add, (zeros, carried), (micro_batches, keys))
    total_weight = jnp.where(weights.any(), weights.sum(), 1)
    mean, metrics, grads = jax.tree.map(lambda x: x / total_weight.astype(x.dtype), sums)
    seen = jax.tree.map(_from_micro_batches, seen)
    return _Pass(LossResult(mean, total_weight, seen, metrics), grads, carried)


def _to_micro_batches(x: Array, count: int) -> Array:
    """Micro-batch i takes rows i, i + count and so on, so that each spans every shard of the batch."""
    if jnp.ndim(x) == 0 or len(x) % count:
        raise ValueError(f"micro_batches={count} must divide the first axis of the batch, got shape {jnp.shape(x)}")
    return x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1)


def _from_micro_batches(x: Array) -> Array:
    return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])
