"""The definitions, for arrays of any rank. Each computes in float32 or better."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

Rows = Float[Array, "*rows width"]
PerColumn = Float[Array, " width"]


def wide_type(x: Any) -> Any:
    return x.dtype if x.dtype.itemsize >= 4 else jnp.float32


def _wide(x: Array) -> Array:
    return x.astype(wide_type(x))


def softmax(x: Rows, *, log: bool) -> tuple[Rows]:
    return ((jax.nn.log_softmax if log else jax.nn.softmax)(_wide(x)).astype(x.dtype),)


def normalize(x: Rows, gain: PerColumn, bias: PerColumn, *, centered: bool, epsilon: float | Array) -> tuple[Rows]:
    """Layer norm if `centered`, and else RMS norm."""
    y = _wide(x)
    y = y - y.mean(-1, keepdims=True) if centered else y
    gain, bias = (jnp.expand_dims(vector, range(x.ndim - 1)) for vector in (gain, bias))
    return ((y * jax.lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + epsilon) * gain + bias).astype(x.dtype),)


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
