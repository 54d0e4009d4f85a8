"""Attacks that raise a loss within a ball: FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018).

>>> w = jnp.array([1.0, -2.0])
>>> pgd(lambda x: x @ w, jnp.zeros((1, 2)), eps=0.5, steps=5).tolist()
[[0.5, -0.5]]
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sneppx_jax._checks import check_array, check_choice, check_int, check_range, known
from sneppx_jax._numerics import widen
from sneppx_jax.arc._geometry import BALLS, Bounds, Norm, check_examples, per_example
from sneppx_jax.arc._staging import stage

Examples = Float[Array, "batch *features"]
LossFn = Callable[[Examples], Float[Array, " batch"]]


def class_margins(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Float[Array, "batch others"]:
    """How far each wrong class's logit lies above the right one's."""
    batch, classes = check_array("logits", logits, "batch classes")
    check_array("labels", labels, "batch", jnp.integer, batch=batch)
    if classes < 2:
        raise ValueError(f"logits must have at least two classes, got shape {logits.shape}")
    with jax.ensure_compile_time_eval():
        labels = jnp.asarray(labels)[:, None]
        valid = (labels >= 0) & (labels < classes)
        if not known(valid=valid.all()).get("valid", True):
            raise ValueError(f"labels must be in [0, {classes}), got {labels[~valid][0]}")
    logits = widen(logits)
    right = jnp.where(jnp.arange(classes)[None] == labels, logits, 0).sum(1, keepdims=True)
    others = jnp.where(jnp.arange(classes - 1)[None] < labels, logits[:, :-1], logits[:, 1:])
    return jnp.where(valid, others - right, jnp.nan)


def margin_loss(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Float[Array, " batch"]:
    """Positive where the prediction is wrong. Unlike cross entropy's, its gradient survives a confident model."""
    return class_margins(logits, labels).max(1)


def fgsm(
    loss_fn: LossFn, x: Examples, *, eps: float | Array, norm: Norm = "linf", bounds: Bounds | None = None
) -> Examples:
    """One step of length `eps` up the gradient: along its sign for "linf", and along itself for "l2"."""
    return _fgsm(*_prepare(loss_fn, x, eps, norm, bounds), norm=norm)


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
        loss_fn: One loss for each example, which depends on that example alone.
        eps: The radius of the ball.
        steps: Gradients to take in each restart.
        key: Start from a uniformly random point of the ball, and not from `x`.
        bounds: The lowest and highest valid values: numbers, or arrays that broadcast to `x`.
        step_size: By default it falls along a cosine from `2 * eps`, which crosses the ball, towards 0.
        restarts: Random starts to try.
    """
    check_int(1, steps=steps, restarts=restarts)
    if step_size is not None:
        check_range(0, open_low=True, **known(step_size=step_size))
    if restarts > 1 and key is None:
        raise ValueError(f"restarts={restarts} needs a key, or every start would be the same")
    return _pgd(*_prepare(loss_fn, x, eps, norm, bounds), key, step_size, steps=steps, restarts=restarts, norm=norm)


def with_gradient(loss_fn: LossFn, x: Examples) -> tuple[Float[Array, " batch"], Examples]:
    losses, pullback = jax.vjp(loss_fn, x)
    check_array("loss_fn(x)", losses, "batch", batch=len(x))
    return widen(losses), pullback(jnp.ones_like(losses))[0]


def _prepare(loss_fn: LossFn, x: Examples, eps: float | Array, norm: Norm, bounds: Bounds | None) -> tuple:
    check_range(0, open_low=True, **known(eps=eps))
    check_choice(BALLS, norm=norm)
    limits = check_examples(x, bounds)
    return stage(functools.partial(with_gradient, loss_fn), x), x, eps, limits


@functools.partial(jax.jit, static_argnames="norm")
def _fgsm(probe: Callable, x: Array, eps: Array, bounds: tuple | None, *, norm: Norm) -> Array:
    x, eps, bounds = jax.lax.stop_gradient((x, jnp.asarray(eps, widen(x).dtype), bounds))
    return _unless_empty(BALLS[norm](x, eps, bounds).ascend(x, probe(x)[1], eps), x, eps)


def _unless_empty(attacked: Array, x: Array, eps: Array) -> Array:
    """A traced radius cannot raise. At 0, where sweeps start, the ball is `x`; below that there is no right answer."""
    return jnp.where(eps > 0, attacked, jnp.where(eps == 0, x, jnp.nan))


@functools.partial(jax.jit, static_argnames=("steps", "restarts", "norm"))
def _pgd(
    probe: Callable,
    x: Array,
    eps: Array,
    bounds: tuple | None,
    key: Array | None,
    step_size: Array | None,
    *,
    steps: int,
    restarts: int,
    norm: Norm,
) -> Array:
    x, eps, bounds, step_size = jax.lax.stop_gradient((x, jnp.asarray(eps, widen(x).dtype), bounds, step_size))
    ball = BALLS[norm](x, eps, bounds)
    cosine = 1 + jnp.cos(jnp.pi * jnp.arange(steps, dtype=eps.dtype) / steps)
    sizes = eps * cosine if step_size is None else jnp.full(steps, step_size, eps.dtype)

    def keep(best: tuple[Array, Array], losses: Array, point: Array) -> tuple[Array, Array]:
        better = losses >= best[0]  # A saturated loss ties, and the later point has gone further. NaN never wins.
        return jnp.where(better, losses, best[0]), jnp.where(per_example(better, x), point, best[1])

    def step(carry: tuple, size: Array) -> tuple[tuple, None]:
        point, best = carry
        losses, gradient = probe(point)
        return (ball.ascend(point, gradient, size), keep(best, losses, point)), None

    def climb(best: tuple, start: Array) -> tuple:
        (point, best), _ = jax.lax.scan(step, (start, best), sizes)
        return keep(best, probe(point)[0], point)

    clean = jnp.full_like(jax.eval_shape(probe, x)[0], -jnp.inf), x
    if key is None:
        best = climb(clean, x)
    else:
        keys, clean = jax.random.split(key, restarts), keep(clean, probe(x)[0], x)
        best, _ = jax.lax.scan(lambda best, key: (climb(best, ball.start(key)), None), clean, keys)
    return _unless_empty(best[1], x, eps)
