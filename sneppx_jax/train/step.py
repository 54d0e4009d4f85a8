"""One optimisation step as a pure function, for any pytree of parameters and any loss.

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
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from sneppx_jax import autodiff, optim, tensor
from sneppx_jax._checks import check_choice, check_int, check_range, known
from sneppx_jax._numerics import widen
from sneppx_jax.model import Seen, Sneppx
from sneppx_kernels.runtime.dispatch import BackendName

Loss = tuple[Float[Array, ""], ArrayLike] | tuple[Float[Array, ""], ArrayLike, Seen]
LossFn = Callable[[Any, Any, PRNGKeyArray], Loss | Float[Array, ""]]
"""`(model, batch, key) -> (mean loss, how many tokens or examples it is the mean of)`, or the loss alone.

A SNEPPX model's memory learns from a third result, the `Seen` of `model.observe`.
"""


class TrainState(NamedTuple):
    """All that `train_step` carries from one update to the next."""

    model: PyTree  # The weights and, in a SNEPPX model with ARC or FM, `model.memory`.
    opt_state: optax.OptState  # For the weights alone.
    step: Int[Array, ""]  # Updates so far.
    key: PRNGKeyArray  # Never changes: each step's key derives from it and the step.

    @classmethod
    def create(cls, model: PyTree, optimizer: optax.GradientTransformation, key: PRNGKeyArray) -> Self:
        """A SNEPPX model that has no memory yet gets its initial one."""
        weights, memory = split_memory(model)
        if isinstance(model, Sneppx) and memory is None:
            model = model.with_memory(model.init_memory())
        return cls(model, optimizer.init(weights), jnp.int32(0), key)


def split_memory(model: PyTree) -> tuple[PyTree, PyTree]:
    """What gradients train, and what evolves by rules of its own, which for most models is None."""
    return (model.with_memory(None), model.memory) if isinstance(model, Sneppx) else (model, None)


def join_memory(weights: PyTree, memory: PyTree) -> PyTree:
    """The inverse of `split_memory`."""
    return weights if memory is None else weights.with_memory(memory)


def as_weighted(loss: Loss | Array) -> Loss:
    return loss if isinstance(loss, tuple) else (loss, 1)


class Metrics(NamedTuple):
    """What one update measured."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]  # Before clipping.


class Batch(NamedTuple):
    """JAX or NumPy arrays."""

    inputs: Int[Any, "batch time"]
    targets: Int[Any, "batch time"]  # The token after each input.
    mask: Bool[Any, "batch time"] | None = None  # False for padding.


def language_model_loss(
    model: Sneppx, batch: Batch, key: PRNGKeyArray | None, *, backend: BackendName | None = None
) -> Loss:
    """A `LossFn`: cross entropy in nats plus the model's auxiliary loss, the number of tokens, and any `Seen`."""
    (logits, aux_loss, _), seen = model.observe(batch.inputs, mask=batch.mask, key=key, backend=backend)
    count = batch.targets.size if batch.mask is None else batch.mask.sum()
    loss = tensor.cross_entropy(logits, batch.targets, batch.mask, backend=backend) + aux_loss
    return (loss, count) if seen is None else (loss, count, seen)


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
) -> tuple[TrainState, Metrics]:
    """Update the model on one batch. Wrap it in `jax.jit`, `jax.vmap` or `jax.lax.scan` as you like.

    Args:
        clip_norm: Scale the gradient down to at most this norm.
        micro_batches: Cut the batch's first axis into this many parts and take them in turn, to save memory.
            Each counts by the weight that `loss_fn` returns, so the result is that of the whole batch.
        compute_dtype: "bfloat16" for mixed precision: the loss sees the model in it, while the parameters,
            the summed gradients and the optimizer keep theirs.
        privacy_key: Makes FM's privacy noise repeatable. Without it the noise never derives from `state.key`.
    """
    check_int(1, micro_batches=micro_batches)
    if clip_norm is not None:
        check_range(0, open_low=True, **known(clip_norm=clip_norm))
    if compute_dtype is not None:  # float16 is absent because it would need loss scaling.
        check_choice(("bfloat16", "float32"), compute_dtype=tensor.as_dtype(compute_dtype).name)

    weights, memory = split_memory(state.model)

    def cast(leaf: Array) -> Array:
        return leaf.astype(compute_dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    def loss(weights: PyTree, batch: PyTree, key: Array) -> tuple[Array, tuple[Any, ...]]:
        model = join_memory(weights if compute_dtype is None else jax.tree.map(cast, weights), memory)
        result = as_weighted(loss_fn(model, batch, key))
        return result[0], result[1:]

    def differentiate(batch: PyTree, key: Array) -> tuple[tuple[Array, PyTree], ArrayLike, list[Seen]]:
        (value, (count, *seen)), grads = autodiff.value_and_grad(loss, has_aux=True)(weights, batch, key)
        return (widen(value), grads), count, seen

    key = jax.random.fold_in(state.key, state.step)
    if micro_batches == 1:
        (value, grads), _, seen = differentiate(batch, key)
    else:
        parts = _split(batch, micro_batches), jax.random.split(key, micro_batches)
        (value, grads), seen = _weighted_mean(differentiate, *parts)
        seen = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), seen)
    metrics = Metrics(value, autodiff.global_norm(grads))
    if clip_norm is not None:
        grads = autodiff.clip_grad_norm(grads, clip_norm)
    weights, opt_state = optim.step(optimizer, weights, grads, state.opt_state)
    if seen:
        memory = state.model.remember(*seen, key=privacy_key)
    return TrainState(join_memory(weights, memory), opt_state, state.step + 1, state.key), metrics


def _split(batch: PyTree, parts: int) -> PyTree:
    def split(x: Array) -> Array:
        if x.ndim == 0 or len(x) % parts:
            raise ValueError(f"micro_batches={parts} must divide the first axis of the batch, got shape {x.shape}")
        return x.reshape(len(x) // parts, parts, *x.shape[1:]).swapaxes(0, 1)  # Each part spans every shard.

    return jax.tree.map(split, batch)


def _weighted_mean(
    function: Callable[..., tuple[PyTree, ArrayLike, PyTree]], *stacked: PyTree
) -> tuple[PyTree, PyTree]:
    """The mean of `function`'s first result over the leading axis, weighted by its second; and its third, stacked."""

    def add(sums: PyTree, args: tuple[PyTree, ...]) -> tuple[PyTree, tuple[Array, PyTree]]:
        values, weight, rest = function(*args)
        weight = widen(weight)
        # The mean over a part with no tokens may well be 0 / 0.
        return jax.tree.map(lambda s, x: s + jnp.where(weight > 0, weight * x, 0), sums, values), (weight, rest)

    shapes, *_ = jax.eval_shape(function, *jax.tree.map(lambda x: x[0], stacked))
    sums, kept = jax.lax.scan(add, jax.tree.map(lambda x: widen(jnp.zeros_like(x)), shapes), stacked)
    weights, rest = kept
    return jax.tree.map(lambda s: s / jnp.where(weights.any(), weights.sum(), 1), sums), rest
