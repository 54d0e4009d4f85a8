"""The definitions, for arrays of any rank. Each computes in float32 or better."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Integer

from sneppx_kernels.rows.frame import safe_reciprocal
from sneppx_kernels.runtime.operands import Abstract

Rows = Float[Array, "*rows width"]
PerColumn = Float[Array, " width"]


def wide_type(x: Abstract) -> DTypeLike:
    return x.dtype if x.dtype.itemsize >= 4 else jnp.float32


def _wide(x: Array) -> Array:
    return x.astype(wide_type(x))


def softmax(x: Rows, *, log: bool) -> tuple[Rows]:
    function = jax.nn.log_softmax if log else jax.nn.softmax
    return (function(_wide(x)).astype(x.dtype),)


def _near_one(x: Rows, centered: bool, epsilon: float | Array) -> tuple[Rows, Array]:
    """Each row shifted and scaled so that its variance neither cancels, overflows nor underflows, and its scale.

    A normalised row does not depend on the shift or the scale, so derivatives treat both as constants.
    """
    constant = jax.lax.stop_gradient(x)
    low = constant.min(-1, keepdims=True, initial=jnp.inf)
    high = constant.max(-1, keepdims=True, initial=-jnp.inf)
    if centered:
        shift = jnp.clip(0, low, high)  # 0 unless the whole row has one sign, so no difference overflows.
        x = x - shift
        low = low - shift
        high = high - shift
    size = jnp.maximum(jnp.maximum(high, -low), jnp.sqrt(jax.lax.stop_gradient(epsilon)).astype(x.dtype))
    scale = safe_reciprocal(size)
    return x * scale, scale


def normalize(x: Rows, gain: PerColumn, bias: PerColumn, *, centered: bool, epsilon: float | Array) -> tuple[Rows]:
    """Layer norm if `centered`, and else RMS norm."""
    y, scale = _near_one(_wide(x), centered, epsilon)
    if centered:
        y -= y.mean(-1, keepdims=True)
    unit = y * jax.lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + epsilon * scale * scale)
    gain = jnp.expand_dims(gain, range(x.ndim - 1))
    bias = jnp.expand_dims(bias, range(x.ndim - 1))
    return ((unit * gain + bias).astype(x.dtype),)


def _gather_labels(logits: Rows, labels: Integer[Array, "*rows 1"]) -> Float[Array, "*rows 1"]:
    return jnp.take_along_axis(logits, labels, -1, mode="clip")


def _select_labels(logits: Rows, labels: Integer[Array, "*rows 1"]) -> Float[Array, "*rows 1"]:
    """The same, with a gradient that fuses. That of a gather is a scatter into zeros as large as the logits."""
    classes = jnp.expand_dims(jnp.arange(logits.shape[-1]), range(logits.ndim - 1))
    return jnp.where(classes == labels, logits, 0).sum(-1, keepdims=True)


def cross_entropy(
    logits: Rows, labels: Integer[Array, " *rows"], mask: Bool[Array, " *rows"]
) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, " *rows"], Float[Array, " *rows"]]:
    """The mean loss; then the number of rows that count, and each row's largest logit and sum of weights."""
    labels = jnp.where(mask, jnp.astype(labels, int), 0)
    logits = jnp.where(mask[..., None], _wide(logits), 0)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    chosen = jax.lax.platform_dependent(logits, labels[..., None], cpu=_gather_labels, default=_select_labels) - top
    sums = jnp.exp(logits - top).sum(-1)
    weights = jnp.where((labels < 0) | (labels >= logits.shape[-1]), jnp.nan, mask.astype(logits.dtype))
    losses = (jnp.log(sums) - chosen[..., 0]) * weights
    count = jnp.maximum(mask.sum(), 1).astype(logits.dtype)
    return losses.sum() / count, count, top[..., 0], sums


def row_losses(
    logits: Rows, labels: Integer[Array, " *rows"]
) -> tuple[Float[Array, " *rows"], Float[Array, " *rows"], Float[Array, " *rows"]]:
    """Each row's loss, largest logit and sum of weights."""
    logits = _wide(logits)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    chosen = jnp.where(is_label, logits, 0).sum(-1)
    sums = jnp.exp(logits - top).sum(-1)
    return jnp.log(sums) - (chosen - top[..., 0]), top[..., 0], sums


def squared_error(pred: Array, target: Array) -> tuple[Float[Array, ""]]:
    """The mean of `|pred - target| ** 2`. Huge errors are scaled down first, so that only a huge mean overflows."""
    error = _wide(pred) - _wide(target)
    largest = jnp.abs(jax.lax.stop_gradient(error)).max(initial=0)
    unit = jnp.where(largest > 2.0**32, 2.0**32, jnp.ones_like(largest))
    scaled = error * (1 / unit).astype(error.dtype)
    return (jnp.mean((scaled * scaled.conj()).real) * unit * unit,)
