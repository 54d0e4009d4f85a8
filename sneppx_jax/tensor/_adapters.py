"""The operations whose arguments or rules in the C API differ from those of `ops`. Each is one call of JAX or `ops`.

Args:
    a: A tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from sneppx_jax import ops
from sneppx_jax._core.checks import check_int, check_kind
from sneppx_jax._core.eager import one_call
from sneppx_jax.ops._types import Shape, as_axis, as_shape

# Shapes

reshape = jnp.reshape
transpose = jnp.transpose
permute = jnp.transpose
squeeze = jnp.squeeze
unsqueeze = jnp.expand_dims


def expand(a: ArrayLike, shape: Shape) -> Array:
    """Broadcast `a` to `shape`.

    Args:
        shape: The shape of the result.
    """
    return jnp.broadcast_to(a, as_shape(shape))


def slice(a: Array, dim: int, start: int, end: int) -> Array:
    """Elements start, ..., end - 1 along `dim`. Bounds outside the axis raise instead of being clamped.

    Args:
        dim: An axis, where -1 is the last.
        start: The first element.
        end: The element after the last.
    """
    dim = as_axis(a, dim)
    check_int(0, start=start, end=end)
    if not start <= end <= a.shape[dim]:
        raise ValueError(f"dim {dim} needs start <= end <= {a.shape[dim]}, got start={start}, end={end}")
    return jax.lax.slice_in_dim(a, start, end, axis=dim)


def pad(a: Array, pad_before: Shape, pad_after: Shape) -> Array:
    """Add `pad_before[i]` zeros before axis i and `pad_after[i]` after it.

    Args:
        pad_before: A count for each axis.
        pad_after: A count for each axis.
    """
    before = as_shape(pad_before, "pad_before")
    after = as_shape(pad_after, "pad_after")
    if not len(before) == len(after) == a.ndim:
        raise ValueError(f"pad_before and pad_after need {a.ndim} entries each, got {before} and {after}")
    return jnp.pad(a, list(zip(before, after, strict=True)))


def concat(vars: Sequence[Array], dim: int = 0) -> Array:
    """Join tensors along the existing axis `dim`.

    Args:
        vars: Tensors whose shapes differ only along `dim`.
        dim: An axis, where -1 is the last.
    """
    if len(vars) == 0:
        raise ValueError("vars must hold at least one tensor, got none")
    return jnp.concatenate(vars, as_axis(vars[0], dim))


# Arithmetic, which broadcasts and promotes

add = jnp.add
sub = jnp.subtract
mul = jnp.multiply
div = jnp.divide
matmul = jnp.matmul


@one_call()
def batch_matmul(a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"]) -> Float[Array, "*batch m n"]:
    """One matrix product per batch entry. Unlike in `matmul`, the batch axes must be equal.

    Args:
        a: The left matrices.
        b: The right matrices.
    """
    have_same_batch = a.ndim >= 3 and a.shape[:-2] == b.shape[:-2]
    if not have_same_batch or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a and b must be [*batch, m, k] and [*batch, k, n], got {a.shape} and {b.shape}")
    return jnp.matmul(a, b)


# Reductions

min = jnp.min
argmax = jnp.argmax
argmin = jnp.argmin


# Layers


@one_call("stride", "pad")
def conv2d(
    input: Float[Array, "batch height width in"],
    kernel: Float[Array, "out kernel_h kernel_w in"],
    stride: int = 1,
    pad: int = 0,
) -> Float[Array, "batch out_h out_w out"]:
    """Channel-last cross-correlation, with `pad` zeros on every side of the image.

    out[n, y, x, o] = sum over i, j, c of padded[n, y * stride + i, x * stride + j, c] * kernel[o, i, j, c]

    Args:
        input: Images, with their channels last.
        kernel: The filters, which are not flipped.
        stride: The pixels from one window to the next.
        pad: The zeros on every side.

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
    _, kernel_h, kernel_w, _ = kernel.shape
    geometry = ops.ConvGeometry(kernel_h, kernel_w, stride_h=stride, stride_w=stride, pad_top=pad, pad_left=pad)
    return ops.conv2d(jnp.asarray(input, dtype), jnp.asarray(kernel, dtype), None, geometry)
