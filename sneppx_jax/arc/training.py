"""Adversarial training (Madry et al. 2018), as a transform of a loss.

>>> import jax, jax.numpy as jnp
>>> robust = adversarial_loss(lambda w, x: x @ w, eps=0.5)
>>> jax.grad(lambda w: robust(w, jnp.ones((1, 2))).mean())(jnp.array([1.0, -1.0])).tolist()
[1.5, 0.5]
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict, Unpack

import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from sneppx_jax._core.checks import check_range, known
from sneppx_jax.arc._geometry import Bounds, Norm
from sneppx_jax.arc.attacks import Examples, pgd

Losses = Callable[..., Float[Array, " batch"]]


class _PGDOptions(TypedDict, total=False):
    norm: Norm
    bounds: Bounds | None
    step_size: float | None
    restarts: int


def adversarial_loss(
    loss_fn: Losses, *, eps: float, steps: int = 7, clean_weight: float = 0.0, **options: Unpack[_PGDOptions]
) -> Losses:
    """Turn `loss_fn(params, x, *args)`, one loss for each example, into the same loss at the worst `x` that PGD finds.

    The result also takes `key=`, for a random start. Gradients reach `params` through the loss at that point, and not
    through the search for it, which by Danskin's theorem is the gradient of the worst case.

    Args:
        loss_fn: The loss on clean examples.
        eps: The radius of the attack.
        steps: The gradient steps of PGD in each call.
        clean_weight: The share of the loss at `x` itself.
        options: `norm`, `bounds`, `step_size` and `restarts`, as for `pgd`.
    """
    check_range(0, open_low=True, **known(eps=eps))
    check_range(0, 1, clean_weight=clean_weight)

    def robust(params: PyTree, x: Examples, *args: PyTree, key: PRNGKeyArray | None = None) -> Float[Array, " batch"]:
        def loss_of_copy(x: Examples) -> Float[Array, " batch"]:
            """The search runs on a copy of the model, so that its batch statistics and dropout masks do not advance."""
            params_copy, args_copy = jax.tree.map(lambda leaf: leaf, (params, args))
            return loss_fn(params_copy, x, *args_copy)

        worst = pgd(loss_of_copy, x, eps=eps, steps=steps, key=key, **options)
        attacked_loss = loss_fn(params, with_gradient_of(x, worst), *args)
        if not clean_weight:
            return attacked_loss
        clean_loss = loss_fn(params, x, *args)
        return (1 - clean_weight) * attacked_loss + clean_weight * clean_loss

    return robust


def with_gradient_of(x: Examples, attacked: Examples) -> Examples:
    """`attacked`, differentiated as `x` plus a constant, so that whatever computed `x` still trains."""
    return attacked + (x - jax.lax.stop_gradient(x))
