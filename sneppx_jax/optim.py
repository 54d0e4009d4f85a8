"""Optimizers that follow `torch.optim` step for step, as Optax gradient transformations.

In the formulas p is a parameter, t counts steps from 1, and m and v start at 0. Except in AdamW and Muon, g is
the gradient plus weight_decay * p. Any hyperparameter may be traced, and `lr` may also be a schedule.

Args:
    lr: The learning rate, or a schedule from the step count to it.
    momentum: The decay of the momentum m.
    weight_decay: The strength of weight decay.
    beta1: The decay of the gradient's running mean.
    beta2: The decay of its running mean square.
    eps: Added to the denominator, outside the square root.

>>> optimizer = sgd(lr=0.5, momentum=0.5)
>>> params = jnp.array([4.0])
>>> state = optimizer.init(params)
>>> for _ in range(2):
...     params, state = step(optimizer, params, jnp.array([1.0]), state)
>>> print(params)
[2.75]
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from sneppx_jax._core.checks import check_choice, check_int, check_range, known
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.newton_schulz import orthogonalize
from sneppx_jax._core.numerics import widen
from sneppx_jax._core.parameters import check_untied, parameters
from sneppx_jax._core.trees import Mask, differentiable, floating, merge
from sneppx_kernels.runtime.dispatch import BackendName, check_backend

Scalar = float | Array
Schedule = Callable[[Any], Scalar]

# Added under square roots. It vanishes beside eps, but keeps derivatives through a step finite where v is 0.
_TINY = float(jnp.finfo(jnp.float32).tiny)
_apply_updates = one_call()(optax.apply_updates)


def sgd(
    lr: Scalar | Schedule = 1e-3, momentum: Scalar = 0.0, weight_decay: Scalar = 0.0
) -> optax.GradientTransformation:
    """Gradient descent with momentum: m = momentum * m + g; p -= lr * m."""
    _check(momentum=momentum, weight_decay=weight_decay)
    return _optimizer(lr, optax.add_decayed_weights(weight_decay), _momentum(momentum))


def adam(
    lr: Scalar | Schedule = 1e-3,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
) -> optax.GradientTransformation:
    """Adam (Kingma and Ba, 2015).

    Each step computes:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p -= lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
    """
    _check(beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
    return _optimizer(lr, optax.add_decayed_weights(weight_decay), _scale_by_adam(beta1, beta2, eps))


def adamw(
    lr: Scalar | Schedule = 1e-3,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    *,
    mask: Mask = None,
) -> optax.GradientTransformation:
    """AdamW (Loshchilov and Hutter, 2019): p -= lr * weight_decay * p, then Adam on the plain gradient.

    Args:
        mask: The leaves that decay: a pytree of bools, or a function from the parameters to one. By default all.
    """
    _check(beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
    return _optimizer(lr, _scale_by_adam(beta1, beta2, eps), optax.add_decayed_weights(weight_decay, mask))


def muon(
    lr: Scalar | Schedule = 1e-3,
    momentum: Scalar = 0.95,
    beta1: Scalar = 0.9,
    beta2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.1,
    *,
    matrices: Mask = None,
    mask: Mask = None,
    ns_steps: int = 5,
    backend: BackendName | None = None,
) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for matrices, and AdamW for the other leaves, at one learning rate.

        p -= lr * weight_decay * p
        m = momentum * m + g
        p -= lr * 0.2 * sqrt(max(rows, columns)) * orthogonalize(g + momentum * m)

    `ns_steps` of the Newton-Schulz iteration bring the singular values near 1. The factor makes an update about as
    large as AdamW's (Liu et al., 2025), as `adjust_lr_fn="match_rms_adamw"` does in PyTorch.

    Args:
        matrices: The leaves for Muon, by default those with two axes: a pytree of bools, or a function from the
            parameters to one. More axes make a stack of matrices. Embeddings and the output head learn better without.
        mask: The leaves that decay, in the same form.
        ns_steps: The number of Newton-Schulz steps.
    """
    _check(momentum=momentum, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
    check_int(1, ns_steps=ns_steps)
    check_backend(backend)

    def is_matrix(params: PyTree) -> PyTree:
        if matrices is None:
            return jax.tree.map(lambda p: p.ndim == 2, params)
        return matrices(params) if callable(matrices) else matrices

    def is_other(params: PyTree) -> PyTree:
        return jax.tree.map(operator.not_, is_matrix(params))

    for_matrices = optax.chain(optax.trace(momentum, nesterov=True), _scale_by_orthogonalizing(ns_steps, backend))
    return _optimizer(
        lr,
        optax.masked(for_matrices, is_matrix),
        optax.masked(_scale_by_adam(beta1, beta2, eps), is_other),
        optax.add_decayed_weights(weight_decay, mask),
    )


def rmsprop(
    lr: Scalar | Schedule = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    momentum: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
) -> optax.GradientTransformation:
    """RMSprop: v = alpha * v + (1 - alpha) * g^2; m = momentum * m + g / (sqrt(v) + eps); p -= lr * m.

    Args:
        alpha: The decay of the gradient's running mean square.
    """
    _check(alpha=alpha, eps=eps, momentum=momentum, weight_decay=weight_decay)
    return _optimizer(
        lr, optax.add_decayed_weights(weight_decay), _scale_by_root(alpha, 1 - alpha, eps), _momentum(momentum)
    )


def adagrad(
    lr: Scalar | Schedule = 1e-2, eps: Scalar = 1e-10, weight_decay: Scalar = 0.0
) -> optax.GradientTransformation:
    """Adagrad (Duchi et al., 2011): v += g^2; p -= lr * g / (sqrt(v) + eps)."""
    _check(eps=eps, weight_decay=weight_decay)
    return _optimizer(lr, optax.add_decayed_weights(weight_decay), _scale_by_root(decay=1, gain=1, eps=eps))


def step(
    optimizer: optax.GradientTransformation, params: PyTree, grads: PyTree, state: optax.OptState
) -> tuple[PyTree, optax.OptState]:
    """The parameters and state after one update. The first state is `optimizer.init(params)`.

    Under any optimizer, only parameters move: running statistics and other NNX variables stay as they are.

    Args:
        optimizer: Any Optax optimizer.
        params: The model, or any pytree of parameters.
        grads: Its gradient. A leaf whose gradient is None does not move.
        state: The optimizer's state.
    """
    trained = parameters(params)

    def gradient(leaf: Any, parameter: Array | None, g: Array | None) -> Array | None:
        """Optax keeps statistics for every leaf that `init` saw, so a model's floating state gets a gradient of 0."""
        if parameter is not None:
            return g
        return jnp.zeros_like(leaf) if differentiable(leaf) else None

    grads = jax.tree.map(gradient, params, trained, grads)
    if all(map(differentiable, jax.tree.leaves(params))):
        updates, state = optimizer.update(grads, state, params)
    else:
        updates, new_state = optimizer.update(grads, _floating_statistics(state, params), params)
        state = merge(state, new_state)
    updates = jax.tree.map(lambda _, p, update: None if p is None else update, params, trained, updates)
    return merge(params, _apply_updates(trained, updates)), state


def step_lr(lr: Scalar, gamma: Scalar, step_size: int) -> Schedule:
    """The schedule lr * gamma^floor(t / step_size), with t = 0 at the first update.

    Args:
        lr: The first learning rate.
        gamma: The factor for each drop.
        step_size: The updates between drops.
    """
    _check(lr=lr, gamma=gamma)
    check_int(1, **known(step_size=step_size))
    return lambda t: lr * gamma ** (t // step_size)


def cosine(min_lr: Scalar, max_lr: Scalar, total_steps: int) -> Schedule:
    """The schedule min_lr + (max_lr - min_lr) * (1 + cos(pi * t / total_steps)) / 2, then min_lr.

    Args:
        min_lr: The last learning rate.
        max_lr: The first learning rate.
        total_steps: The updates from one to the other.

    >>> schedule = cosine(min_lr=1.0, max_lr=3.0, total_steps=10)
    >>> print(schedule(jnp.array([0, 5, 10, 99])))
    [3. 2. 1. 1.]
    """
    _check(min_lr=min_lr, max_lr=max_lr)
    check_int(1, **known(total_steps=total_steps))
    bounds = known(min_lr=min_lr, max_lr=max_lr)
    if bounds.get("min_lr", 0) > bounds.get("max_lr", jnp.inf):
        raise ValueError(f"min_lr must be at most max_lr, got min_lr={min_lr}, max_lr={max_lr}")

    def schedule(t: int | Array) -> Array:
        progress = jnp.minimum(jnp.asarray(t, float) / total_steps, 1)
        return min_lr + (max_lr - min_lr) * (1 + jnp.cos(jnp.pi * progress)) / 2

    return schedule


class OptimizerType(enum.StrEnum):
    """The optimizers, by the names of their functions."""

    SGD = "sgd"
    ADAM = "adam"
    ADAMW = "adamw"
    RMSPROP = "rmsprop"
    ADAGRAD = "adagrad"
    MUON = "muon"


_FACTORIES: dict[str, Callable[..., optax.GradientTransformation]] = {
    factory.__name__: factory for factory in (sgd, adam, adamw, rmsprop, adagrad, muon)
}


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """An optimizer as plain data. Each type reads the fields that its function takes as arguments.

    Attributes:
        type: The update rule.
        lr: The learning rate.
        momentum: For SGD, RMSprop and Muon.
        weight_decay: The strength of weight decay.
        beta1: For Adam, AdamW and Muon, the decay of the gradient's running mean.
        beta2: The decay of their running mean square.
        alpha: The decay of RMSprop's running mean square.
        eps: Added to the denominator. None leaves each optimizer its own default.

    >>> optimizer = OptimizerConfig(OptimizerType.ADAMW, lr=3e-4).build()
    """

    type: OptimizerType = OptimizerType.SGD
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.999
    alpha: float = 0.99
    eps: float | None = None

    def __post_init__(self) -> None:
        check_choice(list(_FACTORIES), type=self.type)
        object.__setattr__(self, "type", OptimizerType(self.type))
        _check(**self._hyperparameters())

    def build(self, **overrides: Any) -> optax.GradientTransformation:
        """The optimizer.

        Args:
            **overrides: Arguments for its function, such as those that are not data: `build(lr=schedule)`.
        """
        factory = _FACTORIES[self.type]
        accepted = inspect.signature(factory).parameters
        arguments = {name: value for name, value in self._hyperparameters().items() if name in accepted}
        return factory(**arguments | overrides)

    def _hyperparameters(self) -> dict[str, float]:
        fields = dict(vars(self))
        del fields["type"]
        if self.eps is None:
            del fields["eps"]
        return fields


def _check(**hyperparameters: Any) -> None:
    for name, value in known(**hyperparameters).items():
        is_decay = name in ("momentum", "beta1", "beta2", "alpha")
        check_range(0, 1 if is_decay else math.inf, **{name: value})


def _floating_statistics(state: optax.OptState, params: PyTree) -> optax.OptState:
    """`state` without the statistics that Optax's `init` makes for integers and PRNG keys, but cannot update."""
    structure: object = jax.tree.structure(params)

    def is_statistic(node: PyTree) -> bool:
        return structure == jax.tree.structure(node)

    return jax.tree.map(lambda node: floating(node) if is_statistic(node) else node, state, is_leaf=is_statistic)


def _momentum(momentum: Scalar) -> optax.GradientTransformation:
    """Momentum, with no buffer where it is known to be 0."""
    return optax.identity() if isinstance(momentum, int | float) and momentum == 0 else optax.trace(momentum)


def _scale_by_adam(beta1: Scalar, beta2: Scalar, eps: Scalar) -> optax.GradientTransformation:
    """Optax's, in one compiled call if its betas and eps are plain numbers. Eagerly it takes a dozen for each leaf."""
    settings = beta1, beta2, eps
    are_numbers = all(isinstance(setting, int | float) for setting in settings)
    update = _compiled_adam_update if are_numbers else _adam_update
    init = optax.scale_by_adam(*settings).init
    return optax.GradientTransformation(init, lambda grads, state, _=None: update(settings, grads, state))


def _adam_update(settings: tuple[Scalar, ...], grads: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
    beta1, beta2, eps = settings
    return optax.scale_by_adam(beta1, beta2, eps, eps_root=_TINY).update(jax.tree.map(_squarable, grads), state)


_compiled_adam_update = one_call("settings")(_adam_update)


def _scale_by_orthogonalizing(steps: int, backend: BackendName | None) -> optax.GradientTransformation:
    """Each matrix with equal singular values, and entries whose root mean square is about 0.2."""

    def update(updates: PyTree, _: PyTree) -> PyTree:
        for path, leaf in jax.tree.leaves_with_path(updates):
            if leaf.ndim < 2:
                raise ValueError(f"matrices chose params{jax.tree_util.keystr(path)}, which has shape {leaf.shape}")
        orthogonal = orthogonalize(updates, steps, backend)
        return jax.tree.map(lambda x: 0.2 * math.sqrt(max(x.shape[-2:])) * x, orthogonal)

    return optax.stateless(update)


def _squarable(g: Array) -> Array:
    """`g`, with finite values capped so that their squares are finite. An infinite v would stop a weight for good."""
    limit = math.sqrt(jnp.finfo(g.dtype).max) / 2
    return jnp.where(jnp.isinf(g), g, jnp.clip(g, -limit, limit))


def _scale_by_root(decay: Scalar, gain: Scalar, eps: Scalar) -> optax.GradientTransformation:
    """v = decay * v + gain * g^2, then g / (sqrt(v) + eps). Optax's Adagrad has eps inside the root."""

    def update(grads: PyTree, squares: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        grads = jax.tree.map(_squarable, grads)
        squares = jax.tree.map(
            lambda g, v: jnp.minimum(decay * v + gain * g**2, jnp.finfo(v.dtype).max), grads, squares
        )
        return jax.tree.map(lambda g, v: g / (jnp.sqrt(v + _TINY) + eps), grads, squares), squares

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def _optimizer(lr: Scalar | Schedule, *transforms: optax.GradientTransformation) -> optax.GradientTransformation:
    """Chain `transforms` and `lr`, in float32 or better, over the leaves that can be trained.

    As in PyTorch, a leaf whose gradient is None stays where it is, even under weight decay.
    """
    if not callable(lr):
        _check(lr=lr)
    chain = optax.chain(*transforms, optax.scale_by_learning_rate(lr))

    def init(params: PyTree) -> optax.OptState:
        check_untied(params)  # Under `jit`, `update` cannot see a tie.
        return chain.init(jax.tree.map(_weight, floating(params)))

    def update(grads: PyTree, state: optax.OptState, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise ValueError("params is required: call optimizer.update(grads, state, params)")
        grads = jax.tree.map(lambda _, p, g: None if p is None else g, params, parameters(params), grads)

        def or_zero(path: jax.tree_util.KeyPath, p: Any, g: Any, value: Any) -> Array | None:
            """`value` where there is a gradient and zeros where not, so the state keeps its structure."""
            if not differentiable(p):
                return None
            if g is not None and jnp.shape(g) != jnp.shape(p):
                name = jax.tree_util.keystr(path)
                raise ValueError(f"grads{name} must have shape {jnp.shape(p)}, like params; got {jnp.shape(g)}")
            weight = _weight(p)
            if g is None:
                return jnp.zeros_like(weight)
            return value if jax.typeof(value).dtype == weight.dtype else jnp.asarray(value, weight.dtype)

        def masked(tree: PyTree) -> PyTree:
            return jax.tree.map_with_path(or_zero, params, grads, tree)

        updates, state = chain.update(masked(grads), state, masked(params))
        # Integer leaves get an update of 0, which `optax.apply_updates` can add.
        return merge(jax.tree.map(lambda _: 0, params), masked(updates)), state

    return optax.GradientTransformation(init, update)


def _weight(p: Array) -> Array:
    if jnp.iscomplexobj(p):  # JAX's gradient is the conjugate of PyTorch's: the imaginary part would ascend.
        raise TypeError("params must be real, got a complex leaf; store its real and imaginary parts instead")
    return widen(p)
