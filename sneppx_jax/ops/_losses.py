"""Losses, each the mean over its examples."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax._core.checks import check_array, check_shape
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import widen
from sneppx_jax.ops._elementwise import check_alike
from sneppx_jax.ops._matrices import Matrix
from sneppx_kernels.rows import rules as rows
from sneppx_kernels.runtime.dispatch import BackendName


@one_call("backend")
def mse_loss(
    pred: Float[Array, "*shape"], target: Float[Array, "*shape"], *, backend: BackendName | None = None
) -> Float[Array, ""]:
    """mean(|pred - target|^2), in float32 or better. The shapes must be equal: nothing broadcasts.

    Args:
        pred: The predictions.
        target: The right values.
    """
    check_shape("target", target, jnp.shape(pred), like="pred")
    dtype = jnp.result_type(pred)
    if dtype != jnp.result_type(target) or not jnp.issubdtype(dtype, jnp.floating):
        dtype = jnp.result_type(widen(pred), widen(target))
    return rows.squared_error(jnp.asarray(pred, dtype), jnp.asarray(target, dtype), backend=backend)


def cross_entropy(
    logits: Float[Array, "*batch classes"],
    labels: Int[Array, "*batch"],
    mask: Bool[Array, "*batch"] | None = None,
    *,
    backend: BackendName | None = None,
) -> Float[Array, ""]:
    """The mean of -log softmax(logits)[label] in nats, over the positions where `mask` is true.

    Masked positions may hold anything, and the loss is 0 if all are masked. A label outside [0, classes)
    raises; a traced one cannot, and makes the loss and its gradient NaN instead.

    Args:
        logits: Unnormalised scores, with the classes last.
        labels: The right class at each position.
        mask: True where a position counts. By default all do.

    >>> loss = cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100]), mask=jnp.array([True, False]))
    >>> print(f"{loss:.4f} {np.log(4):.4f}")
    1.3863 1.3863
    """
    loss = _cross_entropy(logits, labels, mask, backend)
    check_label_range(labels, mask, classes=logits.shape[-1])
    return loss


def check_label_range(labels: Array, mask: Array | None, classes: int) -> None:
    if isinstance(labels, jax.core.Tracer) or isinstance(mask, jax.core.Tracer):
        return
    counted = np.asarray(labels)
    if mask is not None:
        counted = counted[np.asarray(mask)]
    invalid = (counted < 0) | (counted >= classes)
    if invalid.any():
        raise ValueError(f"labels must be in [0, {classes}) or masked out, got {counted[invalid][0]}")


def labels_and_mask(labels: Array, mask: Array | None, shape: tuple[int, ...], like: str) -> tuple[Array, Array]:
    """Both as arrays of this shape, with the default mask filled in."""
    labels = jnp.asarray(labels)
    mask = jnp.ones(labels.shape, bool) if mask is None else jnp.asarray(mask)
    check_shape("labels", labels, shape, like=like)
    check_shape("mask", mask, labels.shape, like="labels")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integer class indices, got {labels.dtype}")
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask != 0")
    return labels, mask


@one_call("backend")
def _cross_entropy(logits: Array, labels: Array, mask: Array | None, backend: BackendName | None) -> Array:
    check_array("logits", logits, "*batch classes")
    labels, mask = labels_and_mask(labels, mask, logits.shape[:-1], like="logits without the class axis")
    return rows.cross_entropy(logits, labels, mask, backend=backend)


@one_call()
def nll_loss(log_probs: Matrix, one_hot: Matrix) -> Float[Array, ""]:
    """The mean over the rows of `-sum(one_hot * log_probs)`, in float32 or better.

    A class whose target is 0 adds nothing, even if its log-probability is minus infinity or NaN.

    Args:
        log_probs: Log-probabilities, as `[rows, classes]`.
        one_hot: The target probabilities, in the same shape and dtype.

    >>> nll_loss(jnp.array([[-2.0, -jnp.inf]]), jnp.array([[1.0, 0.0]])).item()
    2.0
    """
    check_array("log_probs", log_probs, "rows columns")
    check_alike(log_probs=log_probs, one_hot=one_hot)
    ignored = (one_hot == 0) & ~jnp.isfinite(log_probs)
    terms = widen(one_hot) * jnp.where(ignored, 0, widen(log_probs))
    return -terms.sum(axis=1).mean()
