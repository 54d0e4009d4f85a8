"""Activations, layers and losses."""

import math
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sneppx_jax._checks import check_array, check_int, check_kind, check_range, known
from sneppx_jax._eager import one_call
from sneppx_jax._norms import without_overflow
from sneppx_jax._numerics import abs_squared, by_rows, widen
from sneppx_jax.tensor._types import as_axis
from sneppx_kernels.convolution import rules as convolution
from sneppx_kernels.convolution.windows import Window
from sneppx_kernels.draws import rules as draws
from sneppx_kernels.rows import rules as rows
from sneppx_kernels.runtime.dispatch import BackendName

tanh = jnp.tanh
sigmoid = jax.nn.sigmoid
relu = jax.nn.relu
gelu = jax.nn.gelu  # The tanh form is JAX's default.
silu = jax.nn.silu


@one_call("dim", "backend")
def softmax(a: Array, dim: int = -1, *, backend: BackendName | None = None) -> Array:
    """exp(a) / sum(exp(a)) along `dim`, computed in float32 or better."""
    check_kind("a", a, jnp.floating)
    dim = as_axis(a, dim)
    return rows.softmax(a.swapaxes(dim, -1), backend=backend).swapaxes(dim, -1)


def layer_norm(
    a: Float[Array, "*batch features"],
    gamma: Float[Array, "features"] | None = None,
    beta: Float[Array, "features"] | None = None,
    eps: float | Array = 1e-5,
    *,
    backend: BackendName | None = None,
) -> Float[Array, "*batch features"]:
    """gamma * (a - mean) / sqrt(variance + eps) + beta over the last axis, computed in float32 or better.

    >>> print(layer_norm(jnp.array([1.0, 3.0]), beta=jnp.array([10.0, 10.0]), eps=0))
    [ 9. 11.]
    """
    check_range(0, math.inf, **known(eps=eps))
    return normalize(("a", "gamma", "beta"), a, gamma, beta, eps, centered=True, backend=backend)


def normalize(
    names: tuple[str, ...], x: Array, gain: Array | None, bias: Array | None, eps: float | Array, **options: Any
) -> Array:
    """Either norm, for arguments with these names."""
    fixed, traced = (float(eps), None) if isinstance(eps, Real) else (None, eps)
    return _normalize(x, gain, bias, traced, fixed, names, **options)


@one_call("fixed", "names", "centered", "backend")
def _normalize(
    x: Array,
    gain: Array | None,
    bias: Array | None,
    traced: Any,
    fixed: float | None,
    names: tuple[str, ...],
    centered: bool,
    backend: BackendName | None,
) -> Array:
    width = check_array(names[0], x, "*batch channels")[-1]
    for name, vector in zip(names[1:], (gain, bias), strict=False):
        if vector is not None:
            check_kind(name, vector, jnp.floating)
            _check_shape(name, vector, (width,), f"the last axis of {names[0]}")
    epsilon = traced if fixed is None else fixed
    return by_rows(lambda x: rows.normalize(x, gain, bias, centered=centered, epsilon=epsilon, backend=backend), x)


def dropout(
    a: Float[Array, "*shape"], rate: float | Array, key: PRNGKeyArray, *, backend: BackendName | None = None
) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate` and divide the rest by 1 - rate, which keeps the mean."""
    check_range(0, 1, **known(rate=rate))
    return _dropout(a, rate, key, backend)


@one_call("backend")
def _dropout(a: Array, rate: float | Array, key: Array, backend: BackendName | None) -> Array:
    check_kind("a", a, jnp.floating)
    keep = draws.uniform(key, a.shape, backend=backend) >= rate
    return jnp.where(keep, widen(a) / (1 - rate), 0).astype(jnp.result_type(a))


@one_call("stride", "pad")
def conv2d(
    input: Float[Array, "batch height width in"],
    kernel: Float[Array, "out kernel_h kernel_w in"],
    stride: int = 1,
    pad: int = 0,
) -> Float[Array, "batch out_h out_w out"]:
    """Channel-last cross-correlation, with `pad` zeros on every side of the image.

    out[n, y, x, o] = sum over i, j, c of padded[n, y * stride + i, x * stride + j, c] * kernel[o, i, j, c]

    >>> conv2d(jnp.ones((1, 8, 8, 3)), jnp.ones((16, 3, 3, 3)), stride=2, pad=1).shape
    (1, 4, 4, 16)
    """
    check_kind("input", input, jnp.floating)
    check_kind("kernel", kernel, jnp.floating)
    check_int(1, stride=stride)
    check_int(0, pad=pad)
    if input.ndim != 4 or kernel.ndim != 4 or input.shape[-1] != kernel.shape[-1]:
        raise ValueError(
            "input must be [batch, height, width, in] and kernel [out, kernel_h, kernel_w, in], "
            f"got {input.shape} and {kernel.shape}"
        )
    if any(kernel.shape[axis] > input.shape[axis] + 2 * pad for axis in (1, 2)):
        raise ValueError(f"kernel's window {kernel.shape[1:3]} must fit in the image {input.shape[1:3]} with pad={pad}")
    dtype = jnp.result_type(input, kernel)
    down, across = (Window.fitting(input.shape[axis], kernel.shape[axis], stride, 1, pad) for axis in (1, 2))
    return convolution.conv2d(jnp.asarray(input, dtype), jnp.asarray(kernel, dtype), (down, across), backend=None)


# Losses


@one_call()
def mse_loss(pred: Float[Array, "*shape"], target: Float[Array, "*shape"]) -> Float[Array, ""]:
    """mean(|pred - target|^2), in float32 or better. The shapes must be equal: nothing broadcasts."""
    _check_shape("target", target, jnp.shape(pred), "pred")
    return without_overflow(lambda error: jnp.mean(abs_squared(error)), widen(pred) - widen(target), degree=2)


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

    >>> loss = cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100]), mask=jnp.array([True, False]))
    >>> print(f"{loss:.4f} {math.log(4):.4f}")
    1.3863 1.3863
    """
    loss = _cross_entropy(logits, labels, mask, backend)
    if not isinstance(labels, jax.core.Tracer) and not isinstance(mask, jax.core.Tracer):
        given = np.asarray(labels) if mask is None else np.asarray(labels)[np.asarray(mask)]
        if (invalid := (given < 0) | (given >= logits.shape[-1])).any():
            raise ValueError(f"labels must be in [0, {logits.shape[-1]}) or masked out, got {given[invalid][0]}")
    return loss


@one_call("backend")
def _cross_entropy(logits: Array, labels: Array, mask: Array | None, backend: BackendName | None) -> Array:
    check_array("logits", logits, "*batch classes")
    labels = jnp.asarray(labels)
    mask = jnp.ones(labels.shape, bool) if mask is None else jnp.asarray(mask)
    _check_shape("labels", labels, logits.shape[:-1], "logits without the class axis")
    _check_shape("mask", mask, labels.shape, "labels")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integer class indices, got {labels.dtype}")
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask != 0")

    return rows.cross_entropy(logits, labels, mask, backend=backend)


def _check_shape(name: str, a: Array, shape: tuple[int, ...], like: str) -> None:
    if jnp.shape(a) != shape:
        raise ValueError(f"{name} must have shape {shape}, like {like}; got {jnp.shape(a)}")
