"""Robust accuracy under a fixed series of attacks, after AutoAttack (Croce and Hein 2020).

>>> x, labels = jnp.array([[0.9, 0.1], [0.4, 0.5]]), jnp.array([0, 1])
>>> result = evaluate(lambda x: x, x, labels, eps=0.1, key=jax.random.key(0))
>>> result.accuracy, jnp.isfinite(result.distances).tolist()
(0.5, [False, True])
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sneppx_jax._core.checks import check_array, check_int, check_int32
from sneppx_jax._core.value_checks import check_takes
from sneppx_jax.arc._apgd import Loss
from sneppx_jax.arc._geometry import Bounds, Norm
from sneppx_jax.arc._notices import MaskingCheck, classifier_notices
from sneppx_jax.arc._scores import Classifier, Logits
from sneppx_jax.arc._search import Problem, Search
from sneppx_jax.arc._series import Attacks
from sneppx_jax.arc._straight_through import with_straight_through_rounding
from sneppx_jax.arc.attacks import Examples, check_attack, check_labels


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` found. For a randomised model, an accuracy is the mean over its noise.

    Attributes:
        accuracy: The share of examples that are still right after every attack.
        clean_accuracy: The share that are right before any.
        by_attack: The accuracy left after each attack and those before it.
        gradients_masked: Whether gradients seem to mislead the attacks, so that `accuracy` may be too high.
        notices: Reasons to doubt the figure, in words. Each is also given as a warning.
        adversarial: For each example, the point that broke it, or else the one that came nearest.
        distances: From each example to that point, in the norm of the attack. It is 0 where the clean example is
            wrong, and infinite where no attack succeeded. It is an upper bound on the least distance.
    """

    accuracy: float
    clean_accuracy: float
    by_attack: dict[str, float]
    gradients_masked: bool
    notices: tuple[str, ...]
    adversarial: Float[np.ndarray, "batch *features"] = field(repr=False)
    distances: Float[np.ndarray, " batch"] = field(repr=False)


def evaluate(
    logits_fn: Callable[[Examples], Logits] | Classifier,
    x: Examples,
    labels: Int[Array, " batch"],
    *,
    eps: float,
    norm: Norm = "linf",
    key: PRNGKeyArray,
    bounds: Bounds | None = None,
    draws: int | None = None,
    steps: int = 100,
    queries: int = 5000,
    exhaustive: bool = False,
    batch_size: int = 32,
) -> Evaluation:
    """A classifier's accuracy under APGD on cross entropy, APGD on the DLR loss, targeted APGD and the Square attack.

    Each attack takes the examples that the ones before it left. The last two give each of them a short run. Their
    full runs start with the examples nearest to falling, and stop at a group in which none falls. If gradients are
    missing, APGD runs again with gradients that pass straight through rounding. If they still look masked, Square
    runs in full on all. The work is chosen as results arrive, so call this outside `jit`.

    Args:
        logits_fn: From a batch of examples to their logits. It must score each example by itself.
        x: The examples, of any number and in any layout.
        labels: Each example's class.
        eps: The radius of the ball around each example, in the units of `x`.
        norm: "linf" or "l2".
        key: For the attacks' random choices and the model's noise.
        bounds: The lowest and highest valid values, such as `(0, 1)`: numbers, or arrays that broadcast to `x`.
        draws: For a randomised model, which is then called as `logits_fn(x, key)`: the draws of its noise that each
            gradient and score is averaged over. 20 is usual.
        steps: Of each full run of APGD.
        queries: Of each full run of Square.
        exhaustive: Give every standing example every full run.
        batch_size: Examples in each call of `logits_fn`. Raise it on a GPU or TPU.
    """
    result_of_any_operation = jax.random.fold_in(key, 0)  # Under `jit` it is traced, even if no argument is.
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((x, eps, bounds, result_of_any_operation))):
        raise TypeError("evaluate chooses its work as results arrive: call it outside jit, vmap and grad")
    check_int(1, steps=steps, queries=queries, batch_size=batch_size)
    if draws is not None:
        check_int(2, draws=draws)
    problem = _check_problem(x, labels, eps, norm, bounds)
    classifier = _checked_classifier(logits_fn, labels, is_randomised=draws is not None)
    batch_size = min(batch_size, len(x))
    search = Search(classifier, problem, key, norm=norm, draws=draws or 1, batch_size=batch_size)
    clean_accuracy = search.held_out_accuracy().mean()

    attacks = Attacks(search, steps=steps, queries=queries, exhaustive=exhaustive)
    by_attack = {}

    def record(name: str) -> None:
        by_attack[name] = float(search.held_out_accuracy().mean())

    attacks.untargeted(Loss.CROSS_ENTROPY)
    record("apgd-ce")
    attacks.untargeted(Loss.DLR)
    record("apgd-dlr")
    attacks.targeted()
    record("apgd-targeted")

    masking = MaskingCheck(search)
    if masking.signs():  # So far the only sign can be that gradients are missing.
        search.differentiate(with_straight_through_rounding(classifier))
        attacks.untargeted(Loss.CROSS_ENTROPY)
        attacks.targeted()
        record("apgd-straight-through")
    attacks.square()
    record("square")

    notices = (*masking.notices(), *classifier_notices(search))
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return Evaluation(
        accuracy=by_attack["square"],
        clean_accuracy=float(clean_accuracy),
        by_attack=by_attack,
        gradients_masked=bool(masking.signs()),
        notices=notices,
        adversarial=search.points,
        distances=np.where(search.held_out_accuracy() < 0.5, _distances(search, norm), np.inf),
    )


def _distances(search: Search, norm: Norm) -> Float[np.ndarray, " batch"]:
    order = np.inf if norm == "linf" else 2
    pairs = zip(search.points, search.problem.x, strict=True)
    return np.array([np.linalg.norm(np.ravel(point.astype(float) - x.astype(float)), order) for point, x in pairs])


def _check_problem(x: Examples, labels: Array, eps: float, norm: Norm, bounds: Bounds | None) -> Problem:
    """The arguments as NumPy arrays, in the dtypes that JAX computes with."""
    if np.ndim(eps):
        raise ValueError(f"eps must be a scalar, got shape {np.shape(eps)}; call evaluate once for each radius")
    box = check_attack(x, eps, norm, bounds)
    if x.ndim < 2 or x.size == 0:
        raise ValueError(f"x must hold at least one example along its first axis, got shape {x.shape}")
    check_array("labels", labels, "batch", jnp.integer, batch=len(x))
    points = np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
    if not np.isfinite(points).all():
        raise ValueError("x must be finite, but holds NaN or infinity")
    radius = np.asarray(eps, jnp.promote_types(points.dtype, jnp.float32))
    return Problem(points, np.asarray(check_int32("labels", labels), np.int32), radius, jax.device_get(box))


def _checked_classifier(logits_fn: Callable[..., Logits], labels: Array, *, is_randomised: bool) -> Classifier:
    """`logits_fn` as a function of examples and a key, which checks its logits when it is traced."""
    try:
        check_takes("logits_fn", logits_fn, ("x", "key") if is_randomised else ("x",))
    except TypeError as error:
        raise TypeError(f"{error}. It gets a key only if draws is given, for a randomised model") from None

    def classifier(x: Examples, key: PRNGKeyArray) -> Logits:
        logits = logits_fn(x, key) if is_randomised else logits_fn(x)
        _, classes = check_array("logits_fn(x)", logits, "batch classes", batch=len(x))
        check_labels(labels, classes)
        return logits

    return classifier
