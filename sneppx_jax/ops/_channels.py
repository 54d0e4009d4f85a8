"""Operations along the channels: layouts, joins, affine maps and batch norm.

Args:
    x: Images, as `[batch, height, width, channels]`.
    gamma: The scale of each channel.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array

from sneppx_jax._core.checks import check_array, check_choice, check_int, check_range, known
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import widen
from sneppx_jax.ops._elementwise import check_alike
from sneppx_jax.ops._shapes import concat
from sneppx_jax.ops._windows import IMAGE, Image
from sneppx_kernels.channels import rules
from sneppx_kernels.channels.xla import PIXELS, PerChannel
from sneppx_kernels.rows.frame import Frame
from sneppx_kernels.runtime.dispatch import BackendName

T = TypeVar("T")


class TensorLayout(enum.StrEnum):
    """The order of an image's axes: batch (N), height, width and channels."""

    NHWC = "NHWC"
    NCHW = "NCHW"


class BatchNormResult(NamedTuple, Generic[T]):
    """The normalised images, and the statistics that the backward pass needs."""

    output: T
    saved_mean: T
    saved_inv_std: T  # 1 / sqrt(biased variance + epsilon)


class BatchNormGrads(NamedTuple, Generic[T]):
    """The gradients in batch norm's input, scale and shift."""

    dx: T
    dgamma: T
    dbeta: T


@one_call("layout", "source")
def layout_convert(x: Array, layout: TensorLayout, source: TensorLayout | None = None) -> Array:
    """Reorder the axes of `x` into `layout`, from `source`, which by default is the other layout.

    Args:
        x: An array with four axes.
        layout: The layout of the result.
        source: The layout of `x`.
    """
    check_array("x", x, "batch axis1 axis2 axis3", jnp.generic)
    if source is None:
        source = TensorLayout.NCHW if layout == TensorLayout.NHWC else TensorLayout.NHWC
    check_choice(TensorLayout.__members__, layout=layout, source=source)
    # A layout is a string with one letter for each axis.
    return jnp.transpose(x, [source.index(axis) for axis in layout])


@one_call()
def concat_channels(parts: Sequence[Image]) -> Image:
    """Join images that differ only in their number of channels.

    Args:
        parts: Channel-last images.
    """
    for number, part in enumerate(parts):
        check_array(f"parts[{number}]", part, IMAGE)
    return concat(parts, -1)


def slice_channels(x: Image, offset: int, count: int) -> Image:
    """Channels `offset` to `offset + count - 1`.

    Args:
        offset: The first channel.
        count: The number of channels.
    """
    channels = check_array("x", x, IMAGE)[-1]
    check_int(0, offset=offset, count=count)
    if offset + count > channels:
        raise ValueError(f"offset + count must be at most the {channels} channels of x, got {offset} + {count}")
    return jax.lax.slice_in_dim(x, offset, offset + count, axis=-1)


@one_call()
def sum_channels(x: Image) -> PerChannel:
    """The sum of each channel over the batch and the pixels."""
    check_array("x", x, IMAGE)
    return jnp.sum(x, PIXELS)


@one_call()
def channel_affine(x: Image, gamma: PerChannel, beta: PerChannel) -> Image:
    """`gamma * x + beta` in each channel, in the dtype of `x`.

    Args:
        beta: The shift of each channel.
    """
    _check_channels(x, gamma=gamma, beta=beta)
    wide = widen(x)
    ones = jnp.ones(len(gamma), wide.dtype)
    identity = Frame(center=0 * ones, scale=ones)
    return _affine(wide, identity, gamma, beta, backend=None).astype(x.dtype)


def batchnorm2d(
    x: Image, gamma: PerChannel, beta: PerChannel, epsilon: float = 1e-5, *, backend: BackendName | None = None
) -> BatchNormResult[Array]:
    """Standardise each channel over the batch and the pixels, then scale and shift it (Ioffe and Szegedy 2015).

    The statistics are computed and returned in float32 or better.

    Args:
        beta: The shift of each channel.
        epsilon: Added to the variance, inside the square root.

    >>> y, mean, inv_std = batchnorm2d(jnp.array([1.0, 5.0]).reshape(2, 1, 1, 1), jnp.ones(1), jnp.zeros(1), 1e-12)
    >>> y.ravel().tolist(), mean.item(), inv_std.item()
    ([-1.0, 1.0], 3.0, 0.5)
    """
    check_range(0, open_low=True, **known(epsilon=epsilon))
    return _batchnorm(x, gamma, beta, epsilon, backend)


@one_call("backend")
def _batchnorm(
    x: Image, gamma: PerChannel, beta: PerChannel, epsilon: float | Array, backend: BackendName | None
) -> BatchNormResult[Array]:
    _check_channels(x, gamma=gamma, beta=beta)
    frame = rules.frame_of(widen(x), epsilon, backend=backend)
    return _standardize(x, gamma, beta, frame, frame.squared(epsilon), backend)


def _standardize(
    x: Image, gamma: PerChannel, beta: PerChannel, frame: Frame, framed_epsilon: PerChannel, backend: BackendName | None
) -> BatchNormResult[Array]:
    """Batch norm, computed on `(x - frame.center) * frame.scale`, whose moments neither overflow nor cancel.

    `framed_epsilon` is in those units too. The saved statistics are converted back to the units of `x`.
    """
    wide = widen(x)  # Once, so that the terms of its gradient cancel before they are rounded.
    mean, variance = rules.moments(wide, frame, backend=backend)
    chex.assert_equal_shape([mean, variance, gamma, beta])
    inv_std = jax.lax.rsqrt(variance + framed_epsilon)
    gain = gamma * inv_std
    output = _affine(wide, frame, gain, beta - mean * gain, backend).astype(jnp.result_type(x))
    return BatchNormResult(output, saved_mean=frame.center + mean / frame.scale, saved_inv_std=inv_std * frame.scale)


def _affine(x: Image, frame: Frame, gain: PerChannel, shift: PerChannel, backend: BackendName | None) -> Image:
    return rules.affine(x, frame, jnp.asarray(gain, x.dtype), jnp.asarray(shift, x.dtype), backend=backend)


def batchnorm2d_backward(
    dy: Image, x: Image, gamma: PerChannel, saved_mean: PerChannel, saved_inv_std: PerChannel
) -> BatchNormGrads[Array]:
    """The gradients of `batchnorm2d`, at the epsilon that gave these statistics.

    Args:
        dy: The gradient in the output.
        saved_mean: The mean that `batchnorm2d` returned.
        saved_inv_std: The inverse standard deviation that it returned.
    """
    _check_channels(x, gamma=gamma, saved_mean=saved_mean, saved_inv_std=saved_inv_std)
    check_alike(x=x, dy=dy)
    wide = widen(x)
    frame = Frame(center=jnp.asarray(saved_mean, wide.dtype), scale=jnp.asarray(saved_inv_std, wide.dtype))
    frame = jax.lax.stop_gradient(frame)
    # Recover the forward pass's epsilon from inv_std = 1 / sqrt(variance + epsilon).
    _, variance = rules.moments(wide, frame, backend=None)
    framed_epsilon = (frame.scale / saved_inv_std) ** 2 - variance

    def forward(x: Image, gamma: PerChannel, beta: PerChannel) -> Image:
        return _standardize(x, gamma, beta, frame, framed_epsilon, backend=None).output

    _, pullback = jax.vjp(forward, x, gamma, jnp.zeros_like(gamma))
    return BatchNormGrads(*pullback(jnp.asarray(dy)))


def _check_channels(x: Image, **vectors: PerChannel) -> None:
    channels = check_array("x", x, IMAGE)[-1]
    for name, vector in vectors.items():
        check_array(name, vector, "channels", channels=channels)
