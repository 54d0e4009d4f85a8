"""Attacks that raise a loss within a ball: FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018).

Args:
    loss_fn: One loss for each example, which depends on that example alone.
    x: The clean examples, along the first axis.
    eps: The radius of the ball.
    norm: The ball's norm, "linf" or "l2".
    bounds: The lowest and highest valid values: numbers, or arrays that broadcast to `x`.
    logits: The model's score for each class.
    labels: The right class of each example.

>>> w = jnp.array([1.0, -2.0])
>>> pgd(lambda x: x @ w, jnp.zeros((1, 2)), eps=0.5, steps=5).tolist()
[[0.5, -0.5]]
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax._core.checks import check_array, check_choice, check_int, check_range, known
from sneppx_jax._core.numerics import widen
from sneppx_jax.arc._geometry import BALLS, Bounds, Box, Norm, check_examples, select
from sneppx_jax.rewrite.staging import stage

Examples = Float[Array, "batch *features"]
LossFn = Callable[[Examples], Float[Array, " batch"]]
LossAndGradient = Callable[[Examples], tuple[Float[Array, " batch"], Examples]]


def class_margins(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Float[Array, "batch others"]:
    """How far each wrong class's logit lies above the right one's."""
    batch, classes = check_array("logits", logits, "batch classes")
    check_array("labels", labels, "batch", jnp.integer, batch=batch)
    valid = check_labels(labels, classes)[:, None]
    labels = jnp.asarray(labels)[:, None]
    logits = widen(logits)
    is_label = jnp.arange(classes)[None] == labels
    right = jnp.where(is_label, logits, 0).sum(1, keepdims=True)
    before_label = jnp.arange(classes - 1)[None] < labels
    wrong = jnp.where(before_label, logits[:, :-1], logits[:, 1:])
    return jnp.where(valid, wrong - right, jnp.nan)


def check_labels(labels: Int[Array, " batch"], classes: int) -> Bool[Array, " batch"]:
    """Require labels of these classes. Traced labels cannot raise, so it also returns which are valid."""
    if classes < 2:
        raise ValueError(f"logits must have at least two classes, got {classes}; for one logit z, stack 0 and z")
    with jax.ensure_compile_time_eval():
        labels = jnp.asarray(labels)
        valid = (labels >= 0) & (labels < classes)
        if not known(valid=valid.all()).get("valid", True):
            raise ValueError(f"labels must be in [0, {classes}), got {labels[~valid][0]}")
    return valid


def margin_loss(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Float[Array, " batch"]:
    """Positive where the prediction is wrong. Unlike cross entropy's, its gradient survives a confident model."""
    return class_margins(logits, labels).max(1)


def fgsm(
    loss_fn: LossFn, x: Examples, *, eps: float | Array, norm: Norm = "linf", bounds: Bounds | None = None
) -> Examples:
    """One step of length `eps` up the gradient: along its sign for "linf", and along itself for "l2"."""
    box = check_attack(x, eps, norm, bounds)
    return _fgsm(_stage_loss(loss_fn, x), x, eps, box, norm=norm)


def pgd(
    loss_fn: LossFn,
    x: Examples,
    *,
    eps: float | Array,
    steps: int,
    norm: Norm = "linf",
    key: PRNGKeyArray | None = None,
    bounds: Bounds | None = None,
    step_size: float | None = None,
    restarts: int = 1,
) -> Examples:
    """For each example, the point of highest loss that projected gradient ascent visits, `x` included.

    The result is a constant to `jax.grad`, as adversarial training needs.

    Args:
        steps: Gradients to take in each restart.
        key: Start from a uniformly random point of the ball, and not from `x`.
        step_size: By default it falls along a cosine from `2 * eps`, which crosses the ball, towards 0.
        restarts: Random starts to try.
    """
    check_int(1, steps=steps, restarts=restarts)
    if step_size is not None:
        check_range(0, open_low=True, **known(step_size=step_size))
    if restarts > 1 and key is None:
        raise ValueError(f"restarts={restarts} needs a key, or every start would be the same")
    box = check_attack(x, eps, norm, bounds)
    return _pgd(_stage_loss(loss_fn, x), x, eps, box, key, step_size, steps=steps, restarts=restarts, norm=norm)


def with_gradient(loss_fn: LossFn, x: Examples) -> tuple[Float[Array, " batch"], Examples]:
    """Each example's loss, and its gradient in that example."""
    losses, pullback = jax.vjp(loss_fn, x)
    check_array("loss_fn(x)", losses, "batch", batch=len(x))
    (gradient,) = pullback(jnp.ones_like(losses))
    return widen(losses), gradient


def check_attack(x: Examples, eps: float | Array, norm: Norm, bounds: Bounds | None) -> Box | None:
    check_range(0, open_low=True, **known(eps=eps))
    check_choice(BALLS, norm=norm)
    return check_examples(x, bounds)


def _stage_loss(loss_fn: LossFn, x: Examples) -> LossAndGradient:
    return stage(functools.partial(with_gradient, loss_fn), x)


@functools.partial(jax.jit, static_argnames="norm")
def _fgsm(loss_and_gradient: LossAndGradient, x: Array, eps: Array, box: Box | None, *, norm: Norm) -> Array:
    eps = jnp.asarray(eps, widen(x).dtype)
    x, eps, box = jax.lax.stop_gradient((x, eps, box))
    ball = BALLS[norm](x, eps, box)
    _, gradient = loss_and_gradient(x)
    return _if_radius_is_positive(ball.ascend(x, gradient, eps), x, eps)


def _if_radius_is_positive(attacked: Array, x: Array, eps: Array) -> Array:
    """A traced radius cannot raise. At 0, where sweeps start, the ball is `x`; below that there is no right answer."""
    return jnp.where(eps > 0, attacked, jnp.where(eps == 0, x, jnp.nan))


class _Best(NamedTuple):
    """For each example, the highest loss so far and its point."""

    loss: Float[Array, " batch"]
    point: Examples

    def or_higher(self, loss: Array, point: Array) -> "_Best":
        higher = loss >= self.loss  # A saturated loss ties, and the later point has gone further. NaN never wins.
        return select(higher, _Best(loss, point), self)


@functools.partial(jax.jit, static_argnames=("steps", "restarts", "norm"))
def _pgd(
    loss_and_gradient: LossAndGradient,
    x: Array,
    eps: Array,
    box: Box | None,
    key: Array | None,
    step_size: Array | None,
    *,
    steps: int,
    restarts: int,
    norm: Norm,
) -> Array:
    eps = jnp.asarray(eps, widen(x).dtype)
    x, eps, box, step_size = jax.lax.stop_gradient((x, eps, box, step_size))
    ball = BALLS[norm](x, eps, box)
    if step_size is None:
        step_sizes = eps * (1 + jnp.cos(jnp.pi * jnp.arange(steps, dtype=eps.dtype) / steps))
    else:
        step_sizes = jnp.full(steps, step_size, eps.dtype)

    def visit(best: _Best, point: Array) -> _Best:
        losses, _ = loss_and_gradient(point)
        return best.or_higher(losses, point)

    def step(carry: tuple[Array, _Best], size: Array) -> tuple[tuple[Array, _Best], None]:
        point, best = carry
        losses, gradient = loss_and_gradient(point)
        next_point = ball.ascend(point, gradient, size)
        return (next_point, best.or_higher(losses, point)), None

    def climb(best: _Best, start: Array) -> _Best:
        (last_point, best), _ = jax.lax.scan(step, (start, best), step_sizes)
        return visit(best, last_point)

    def restart(best: _Best, key: Array) -> tuple[_Best, None]:
        return climb(best, ball.sample(key)), None

    losses, _ = jax.eval_shape(loss_and_gradient, x)
    best = _Best(jnp.full_like(losses, -jnp.inf), x)
    if key is None:
        best = climb(best, x)
    else:
        best, _ = jax.lax.scan(restart, visit(best, x), jax.random.split(key, restarts))
    return _if_radius_is_positive(best.point, x, eps)
