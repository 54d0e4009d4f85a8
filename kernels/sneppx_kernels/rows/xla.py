"""The definitions, for arrays of any rank. Each computes in float32 or better."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from sneppx_kernels.rows.frame import Frame

Rows = Float[Array, "*rows width"]
PerColumn = Float[Array, " width"]


def wide_type(x: Any) -> Any:
    return x.dtype if x.dtype.itemsize >= 4 else jnp.float32


def _wide(x: Array) -> Array:
    return x.astype(wide_type(x))


def softmax(x: Rows, *, log: bool) -> tuple[Rows]:
    return ((jax.nn.log_softmax if log else jax.nn.softmax)(_wide(x)).astype(x.dtype),)


def _frame_of(x: Rows, centered: bool, epsilon: float | Array) -> Frame:
    if not centered:
        top = jnp.abs(x).max(-1, keepdims=True, initial=0)
        return Frame.of(-top, jnp.zeros_like(top), top, epsilon)
    low = x.min(-1, keepdims=True, initial=jnp.inf)
    high = x.max(-1, keepdims=True, initial=-jnp.inf)
    return Frame.of(low, x.mean(-1, keepdims=True), high, epsilon)


def normalize(x: Rows, gain: PerColumn, bias: PerColumn, *, centered: bool, epsilon: float | Array) -> tuple[Rows]:
    """Layer norm if `centered`, and else RMS norm."""
    y = _wide(x)
    frame = _frame_of(jax.lax.stop_gradient(y), centered, epsilon)
    y = frame.apply(y)
    if centered:
        y -= y.mean(-1, keepdims=True)
    unit = y * jax.lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + frame.squared(epsilon))
    gain, bias = (jnp.expand_dims(vector, range(x.ndim - 1)) for vector in (gain, bias))
    return ((unit * gain + bias).astype(x.dtype),)


def cross_entropy(
    logits: Rows, labels: Integer[Array, " *rows"], mask: Bool[Array, " *rows"]
) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, " *rows"], Float[Array, " *rows"]]:
    """The mean loss; then the number of rows that count, and each row's largest logit and sum of weights."""
    labels = jnp.where(mask, jnp.astype(labels, int), 0)
    logits = jnp.where(mask[..., None], _wide(logits), 0)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip") - top
    sums = jnp.exp(logits - top).sum(-1)
    weights = jnp.where((labels < 0) | (labels >= logits.shape[-1]), jnp.nan, mask.astype(logits.dtype))
    losses = (jnp.log(sums) - chosen[..., 0]) * weights
    count = jnp.maximum(mask.sum(), 1).astype(logits.dtype)
    return losses.sum() / count, count, top[..., 0], sums
