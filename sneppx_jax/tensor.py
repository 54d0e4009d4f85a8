"""The SNEPPX tensor operations as pure functions. A tensor is a `jax.Array`.

Where JAX already has the operation, the name here is JAX's own function.

>>> from sneppx_jax import tensor
>>> a = tensor.reshape(tensor.arange(0, 1, 6, tensor.DType.FLOAT32), (2, 3))
>>> print(tensor.sum(tensor.slice(a, dim=1, start=1, end=3), dim=-1))
[3. 9.]
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpy.lib.array_utils import normalize_axis_index

from sneppx_jax._checks import check_int, check_kind, check_range, known
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import abs_squared, by_rows, per_column, widen
from sneppx_kernels.convolution import rules as convolution
from sneppx_kernels.convolution.windows import Window

Shape = int | Sequence[int]


class DType(enum.StrEnum):
    """The element types. A member is a string that JAX and NumPy also accept as `dtype=`."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    FLOAT8 = "float8_e4m3fn"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """Resolve a `DType`, a name or a type, refusing a 64-bit one that JAX would narrow to 32 bits."""
    if dtype is int or dtype is float or dtype is complex:  # These name no width.
        return jax.dtypes.canonicalize_dtype(dtype)
    try:
        resolved = np.dtype(DType.FLOAT8 if isinstance(dtype, str) and dtype == "float8" else dtype)
    except (TypeError, ValueError):
        resolved = None
    if dtype is None or resolved is None or not (jnp.issubdtype(resolved, jnp.number) or resolved == np.bool):
        raise TypeError(f"dtype must be a numeric type such as {', '.join(DType)}; got {dtype!r}")
    if (narrow := jax.dtypes.canonicalize_dtype(resolved)) != resolved:
        raise ValueError(
            f"dtype {resolved} needs JAX's 64-bit mode, which is off: use {narrow}, or call "
            "jax.config.update('jax_enable_x64', True) at start-up"
        )
    return resolved


def as_shape(sizes: Shape, name: str = "shape") -> tuple[int, ...]:
    """Resolve one size or a sequence of them, refusing a negative one. Errors call the argument `name`."""
    entries: tuple[Any, ...] = tuple(sizes) if isinstance(sizes, Sequence | np.ndarray) else (sizes,)
    check_int(0, **{f"{name}[{i}]": size for i, size in enumerate(entries)})
    return tuple(map(int, entries))


def as_axis(a: Array, dim: int, name: str = "dim") -> int:
    """Resolve an axis of `a`, where -1 is the last. Errors call the argument `name`."""
    return normalize_axis_index(dim, jnp.ndim(a), name)


# Creation


def zeros(shape: Shape, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """A tensor of zeros."""
    return full(shape, dtype, 0)


create = zeros


def ones(shape: Shape, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """A tensor of ones."""
    return full(shape, dtype, 1)


def full(shape: Shape, dtype: DTypeLike, value: ArrayLike) -> Array:
    """A tensor filled with `value`, which `dtype` must be able to hold."""
    return jnp.full(as_shape(shape), _convert("value", value, dtype))


def randn(shape: Shape, dtype: DTypeLike = DType.FLOAT32, *, key: PRNGKeyArray) -> Array:
    """Standard normal samples."""
    dtype = as_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating or complex type, got {dtype}")
    # Drawn directly in a narrow type, the samples would be biased and have no tails.
    wide = dtype if dtype.itemsize >= 4 else jnp.float32
    return jax.random.normal(key, as_shape(shape), wide).astype(dtype)


def from_buffer(data: Any, shape: Shape, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """Copy `data` in row-major order. Raw bytes are read as `dtype`; arrays and lists are converted to it."""
    shape, dtype = as_shape(shape), as_dtype(dtype)
    size = math.prod(shape)
    if isinstance(data, bytes | bytearray | memoryview):
        data, needed = bytes(data), size * dtype.itemsize
        if len(data) != needed:
            raise ValueError(f"data has {len(data)} bytes, but shape {shape} of {dtype} needs {needed}")
        data = np.frombuffer(data, dtype)
    values = _convert("data", data, dtype)
    if values.size != size:
        raise ValueError(f"data has {values.size} elements, but shape {shape} needs {size}")
    return values.reshape(shape)


def arange(start: float | Array, step: float | Array, n: int, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """The `n` values start + i * step. Unlike NumPy's, this takes a count and no end point."""
    check_int(0, n=n)
    return _convert("start + i * step", start + np.arange(n) * step, dtype)


def identity(n: int, dtype: DTypeLike = DType.FLOAT32) -> Array:
    """The n x n identity matrix."""
    check_int(0, n=n)
    return jnp.identity(n, as_dtype(dtype))


def copy(src: ArrayLike) -> Array:
    """The same values in a new buffer, which survives the donation of `src`."""
    return jnp.copy(src)


# Shapes

reshape = jnp.reshape
transpose = jnp.transpose
permute = jnp.transpose
squeeze = jnp.squeeze
unsqueeze = jnp.expand_dims


def expand(a: ArrayLike, shape: Shape) -> Array:
    """Broadcast `a` to `shape`."""
    return jnp.broadcast_to(a, as_shape(shape))


def slice(a: Array, dim: int, start: int, end: int) -> Array:
    """Elements start, ..., end - 1 along `dim`. Bounds outside the axis raise instead of being clamped."""
    dim = as_axis(a, dim)
    check_int(0, start=start, end=end)
    if not start <= end <= a.shape[dim]:
        raise ValueError(f"dim {dim} needs start <= end <= {a.shape[dim]}, got start={start}, end={end}")
    return jax.lax.slice_in_dim(a, start, end, axis=dim)


def pad(a: Array, pad_before: Shape, pad_after: Shape) -> Array:
    """Add `pad_before[i]` zeros before axis i and `pad_after[i]` after it."""
    before, after = as_shape(pad_before, "pad_before"), as_shape(pad_after, "pad_after")
    if not len(before) == len(after) == a.ndim:
        raise ValueError(f"pad_before and pad_after need {a.ndim} entries each, got {before} and {after}")
    return jnp.pad(a, list(zip(before, after, strict=True)))


def concat(vars: Sequence[Array], dim: int = 0) -> Array:
    """Join tensors along the existing axis `dim`."""
    if len(vars) == 0:
        raise ValueError("vars must hold at least one tensor, got none")
    return jnp.concatenate(vars, as_axis(vars[0], dim))


# Arithmetic

add = jnp.add
sub = jnp.subtract
mul = jnp.multiply
div = jnp.divide
pow = jnp.power
neg = jnp.negative
sqrt = jnp.sqrt
exp = jnp.exp
log = jnp.log
matmul = jnp.matmul


@one_call()
def batch_matmul(a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"]) -> Float[Array, "*batch m n"]:
    """One matrix product per batch entry. Unlike in `matmul`, the batch axes must be equal."""
    if not a.ndim == b.ndim >= 3 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a and b must be [*batch, m, k] and [*batch, k, n], got {a.shape} and {b.shape}")
    return jnp.matmul(a, b)


# Reductions

max = jnp.max
min = jnp.min
argmax = jnp.argmax
argmin = jnp.argmin


@one_call("dim", "keepdims")
def sum(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The sum along `dim`, or of everything."""
    return jnp.sum(a, None if dim is None else as_axis(a, dim), keepdims=keepdims)


@one_call("dim", "keepdims")
def mean(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The mean along `dim`, or of everything."""
    return jnp.mean(a, None if dim is None else as_axis(a, dim), keepdims=keepdims)


@one_call("dim", "keepdims")
def var(a: Array, dim: int | None = None, *, keepdims: bool = False) -> Array:
    """The biased variance, mean(|a - mean(a)|^2), along `dim` or of everything."""
    return jnp.var(a, None if dim is None else as_axis(a, dim), keepdims=keepdims)


# Layers

tanh = jnp.tanh
sigmoid = jax.nn.sigmoid
relu = jax.nn.relu
gelu = jax.nn.gelu  # The tanh form is JAX's default.
silu = jax.nn.silu


@one_call("dim")
def softmax(a: Array, dim: int = -1) -> Array:
    """exp(a) / sum(exp(a)) along `dim`, computed in float32 or better."""
    _check_floating(a=a)
    return jax.nn.softmax(widen(a), as_axis(a, dim)).astype(jnp.result_type(a))


def layer_norm(
    a: Float[Array, "*batch features"],
    gamma: Float[Array, "features"] | None = None,
    beta: Float[Array, "features"] | None = None,
    eps: float | Array = 1e-5,
) -> Float[Array, "*batch features"]:
    """gamma * (a - mean) / sqrt(variance + eps) + beta over the last axis, computed in float32 or better.

    >>> print(layer_norm(jnp.array([1.0, 3.0]), beta=jnp.array([10.0, 10.0]), eps=0))
    [ 9. 11.]
    """
    check_range(0, math.inf, **known(eps=eps))
    return _layer_norm(a, gamma, beta, eps)


@one_call()
def _layer_norm(a: Array, gamma: Array | None, beta: Array | None, eps: float | Array) -> Array:
    _check_floating(a=a)
    for name, weight in {"gamma": gamma, "beta": beta}.items():
        if weight is not None:
            _check_shape(name, weight, a.shape[-1:], "the last axis of a")

    def normalize(x: Array) -> Array:
        x -= mean(x, -1, keepdims=True)
        x *= jax.lax.rsqrt(mean(x**2, -1, keepdims=True) + eps)
        x = x if gamma is None else x * per_column(widen(gamma), x)
        return x if beta is None else x + per_column(widen(beta), x)

    return by_rows(normalize, widen(a)).astype(a.dtype)


def dropout(a: Float[Array, "*shape"], rate: float | Array, key: PRNGKeyArray) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate` and divide the rest by 1 - rate, which keeps the mean."""
    check_range(0, 1, **known(rate=rate))
    return _dropout(a, rate, key)


@one_call()
def _dropout(a: Array, rate: float | Array, key: Array) -> Array:
    _check_floating(a=a)
    keep = jax.random.uniform(key, a.shape) >= rate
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
    _check_floating(input=input, kernel=kernel)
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
    rows, columns = (Window.fitting(input.shape[axis], kernel.shape[axis], stride, 1, pad) for axis in (1, 2))
    return convolution.conv2d(jnp.asarray(input, dtype), jnp.asarray(kernel, dtype), (rows, columns), backend=None)


# Losses


@one_call()
def mse_loss(pred: Float[Array, "*shape"], target: Float[Array, "*shape"]) -> Float[Array, ""]:
    """mean(|pred - target|^2), in float32 or better. The shapes must be equal: nothing broadcasts."""
    _check_shape("target", target, jnp.shape(pred), "pred")
    return jnp.mean(abs_squared(widen(pred) - widen(target)))


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"], mask: Bool[Array, "*batch"] | None = None
) -> Float[Array, ""]:
    """The mean of -log softmax(logits)[label] in nats, over the positions where `mask` is true.

    Masked positions may hold anything, and the loss is 0 if all are masked. A label outside [0, classes)
    raises; a traced one cannot, and makes the loss and its gradient NaN instead.

    >>> loss = cross_entropy(jnp.zeros((2, 4)), jnp.array([3, -100]), mask=jnp.array([True, False]))
    >>> print(f"{loss:.4f} {math.log(4):.4f}")
    1.3863 1.3863
    """
    loss = _cross_entropy(logits, labels, mask)
    if not isinstance(labels, jax.core.Tracer) and not isinstance(mask, jax.core.Tracer):
        given = np.ma.masked_array(labels, False if mask is None else ~np.asarray(mask)).compressed()
        if (invalid := (given < 0) | (given >= logits.shape[-1])).any():
            raise ValueError(f"labels must be in [0, {logits.shape[-1]}) or masked out, got {given[invalid][0]}")
    return loss


@one_call()
def _cross_entropy(logits: Array, labels: Array, mask: Array | None) -> Array:
    _check_floating(logits=logits)
    classes = logits.shape[as_axis(logits, -1)]
    labels = jnp.asarray(labels)
    mask = jnp.ones(labels.shape, bool) if mask is None else jnp.asarray(mask)
    _check_shape("labels", labels, logits.shape[:-1], "logits without the class axis")
    _check_shape("mask", mask, labels.shape, "labels")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integer class indices, got {labels.dtype}")
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask != 0")

    labels = jnp.where(mask, labels.astype(int), 0)
    invalid = (labels < 0) | (labels >= classes)
    logits = jnp.where(mask[..., None], widen(logits), 0)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip") - top
    losses = jnp.log(jnp.exp(logits - top).sum(-1)) - chosen[..., 0]
    losses *= jnp.where(invalid, jnp.nan, mask)
    return losses.sum() / jnp.maximum(mask.sum(), 1)


# Helpers


def _convert(name: str, values: Any, dtype: DTypeLike) -> Array:
    """Copy `values` into `dtype`. Floats may round, but nothing known may wrap, truncate or overflow."""
    dtype = as_dtype(dtype)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return jnp.array(values, dtype)
    values = np.asarray(values)
    if np.iscomplexobj(values) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex, so dtype must be too; got {dtype}")
    with np.errstate(all="ignore"):
        out = values.astype(dtype)
    lost = out != values
    if jnp.issubdtype(dtype, jnp.inexact):
        lost &= ~np.isfinite(out) & ~np.isnan(values)
    if lost.any():
        raise ValueError(f"{name} has {values[lost][0]}, which {dtype} cannot hold; use a dtype that can")
    return jnp.array(out)


def _check_floating(**arrays: Array) -> None:
    for name, a in arrays.items():
        check_kind(name, a, jnp.floating)


def _check_shape(name: str, a: Array, shape: tuple[int, ...], like: str) -> None:
    if jnp.shape(a) != shape:
        raise ValueError(f"{name} must have shape {shape}, like {like}; got {jnp.shape(a)}")
