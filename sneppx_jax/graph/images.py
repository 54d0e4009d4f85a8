"""The builder's operations on images, which are `[N, H, W, C]` and must have the layout NHWC.

Args:
    x: Images, as `[N, H, W, C]`.
    g: The windows' size, stride, dilation and padding.
    out_h: The number of windows down.
    out_w: The number of windows across.
    cols: One row for each window, as from `im2col`.
    image_shape: The shape of the result.
    dy: The gradient in the forward operation's output.
    input_shape: The shape of the forward operation's input.
    scale_h: The factor for the height.
    scale_w: The factor for the width.
    gamma: The scale of each channel.
    beta: The shift of each channel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from sneppx_jax import ops
from sneppx_jax.graph.batch import BatchShape
from sneppx_jax.graph.emitter import Emitter, Operands
from sneppx_jax.graph.ir import ComputeBackend, Value
from sneppx_jax.ops import BatchNormGrads, BatchNormResult, ConvGeometry, PoolResult, TensorLayout

NHWC = TensorLayout.NHWC


def concat_channels(*parts: Array) -> Array:
    return ops.concat_channels(parts)


class Images(Emitter):
    def layout_convert(self, x: Value, layout: TensorLayout) -> Value:
        """`x` with its four axes in the order of `layout`.

        Args:
            x: A value with four axes.
            layout: The layout of the result.
        """
        source = x.layout if isinstance(x, Value) else None  # `_emit` refuses what is not a value.
        return self._emit(ops.layout_convert, {"x": x}, result_layout=layout, layout=layout, source=source)

    def im2col(self, x: Value, g: ConvGeometry) -> Value:
        """One row for each window: `[N * out_h * out_w, kernel_h * kernel_w * C]`."""
        return self._on_images(ops.im2col, {"x": x}, g=g)

    def im2col_with_extents(self, x: Value, g: ConvGeometry, out_h: int, out_w: int) -> Value:
        """`im2col` with this many windows, which sets the padding at the bottom and the right."""
        return self._on_images(ops.im2col, {"x": x}, op="im2col_with_extents", g=g, out_h=out_h, out_w=out_w)

    def col2im(self, cols: Value, image_shape: BatchShape, g: ConvGeometry) -> Value:
        """The adjoint of `im2col`."""
        return self._on_images(ops.col2im, {"cols": cols}, image_shape=image_shape, g=g)

    def col2im_with_extents(
        self, cols: Value, image_shape: BatchShape, g: ConvGeometry, out_h: int, out_w: int
    ) -> Value:
        """The adjoint of `im2col_with_extents`."""
        options = {"image_shape": image_shape, "g": g, "out_h": out_h, "out_w": out_w}
        return self._on_images(ops.col2im, {"cols": cols}, op="col2im_with_extents", **options)

    def conv2d(
        self,
        x: Value,
        weight: Value,
        bias: Value | None,
        g: ConvGeometry,
        *,
        out_h: int | None = None,
        out_w: int | None = None,
        backend: ComputeBackend = ComputeBackend.CPU,
    ) -> Value:
        """The convolution with `[C_out, kernel_h, kernel_w, C]` filters, plus a `[C_out]` bias unless that is None.

        Args:
            weight: The filters, as `[out, kernel_h, kernel_w, C]`.
            bias: One for each output channel, or None.
            backend: `ComputeBackend.NPU` sends the node's products to the photonic emulator.
        """
        operands = {"x": x, "weight": weight, "bias": bias}
        return self._on_images(ops.conv2d, operands, optional=["bias"], backend=backend, g=g, out_h=out_h, out_w=out_w)

    def maxpool2d(self, x: Value, g: ConvGeometry) -> PoolResult[Value]:
        """The maximum of each window, and its index in the flattened `x`."""
        return PoolResult(*self._emit_all(ops.maxpool2d, {"x": x}, operand_layout=NHWC, g=g))

    def maxpool2d_with_extents(self, x: Value, g: ConvGeometry, out_h: int, out_w: int) -> PoolResult[Value]:
        """`maxpool2d` with this many windows, which sets the padding at the bottom and the right."""
        outputs = self._emit_all(
            ops.maxpool2d, {"x": x}, op="maxpool2d_with_extents", operand_layout=NHWC, g=g, out_h=out_h, out_w=out_w
        )
        return PoolResult(*outputs)

    def maxpool2d_backward(self, dy: Value, indices: Value, input_shape: BatchShape, g: ConvGeometry) -> Value:
        """Each entry of `dy` added to the input at its index.

        Args:
            indices: As `maxpool2d` returned them.
        """
        return self._on_images(ops.maxpool2d_backward, {"dy": dy, "indices": indices}, input_shape=input_shape, g=g)

    def avgpool2d(self, x: Value, g: ConvGeometry, *, out_h: int | None = None, out_w: int | None = None) -> Value:
        """The sum of each window over its full area."""
        return self._on_images(ops.avgpool2d, {"x": x}, g=g, out_h=out_h, out_w=out_w)

    def avgpool2d_backward(self, dy: Value, input_shape: BatchShape, g: ConvGeometry) -> Value:
        """Each entry of `dy` spread over its window."""
        return self._on_images(ops.avgpool2d_backward, {"dy": dy}, input_shape=input_shape, g=g)

    def upsample2d(self, x: Value, scale_h: int, scale_w: int) -> Value:
        """Each pixel repeated `scale_h` times down and `scale_w` times across."""
        return self._on_images(ops.upsample2d, {"x": x}, scale_h=scale_h, scale_w=scale_w)

    def upsample2d_backward(self, dy: Value, input_shape: BatchShape, scale_h: int, scale_w: int) -> Value:
        """The sum of the copies of each pixel."""
        options = {"input_shape": input_shape, "scale_h": scale_h, "scale_w": scale_w}
        return self._on_images(ops.upsample2d_backward, {"dy": dy}, **options)

    def spatial_mean(self, x: Value) -> Value:
        """The `[N, C]` mean over the pixels."""
        return self._on_images(ops.spatial_mean, {"x": x})

    def spatial_mean_backward(self, dy: Value, input_shape: BatchShape) -> Value:
        """`dy / (H * W)` at every pixel."""
        return self._on_images(ops.spatial_mean_backward, {"dy": dy}, input_shape=input_shape)

    def concat_channels(self, parts: Sequence[Value]) -> Value:
        """One or more images joined along their channels.

        Args:
            parts: Images that differ only in their number of channels.
        """
        if not isinstance(parts, Sequence):
            raise TypeError(f"concat_channels: parts must be a list of values, got {parts!r}")
        operands = {f"parts[{number}]": part for number, part in enumerate(parts)}
        return self._on_images(concat_channels, operands)

    def slice_channels(self, x: Value, offset: int, count: int) -> Value:
        """`count` channels from `offset` on.

        Args:
            offset: The first channel.
            count: The number of channels.
        """
        return self._on_images(ops.slice_channels, {"x": x}, offset=offset, count=count)

    def channel_affine(self, x: Value, gamma: Value, beta: Value) -> Value:
        """`gamma * x + beta` in each channel."""
        return self._on_images(ops.channel_affine, {"x": x, "gamma": gamma, "beta": beta})

    def sum_channels(self, x: Value) -> Value:
        """The `[C]` sum over the batch and the pixels."""
        return self._on_images(ops.sum_channels, {"x": x})

    def batchnorm2d(self, x: Value, gamma: Value, beta: Value, epsilon: float = 1e-5) -> BatchNormResult[Value]:
        """Batch normalisation, with the batch's mean and `1 / sqrt(biased variance + epsilon)`.

        Args:
            epsilon: Added to the variance.
        """
        operands = {"x": x, "gamma": gamma, "beta": beta}
        return BatchNormResult(*self._emit_all(ops.batchnorm2d, operands, operand_layout=NHWC, epsilon=epsilon))

    def batchnorm2d_backward(
        self, dy: Value, x: Value, gamma: Value, saved_mean: Value, saved_inv_std: Value
    ) -> BatchNormGrads[Value]:
        """The gradients of `batchnorm2d` in `x`, `gamma` and `beta`.

        Args:
            saved_mean: The mean that `batchnorm2d` returned.
            saved_inv_std: The inverse standard deviation that it returned.
        """
        operands = {"dy": dy, "x": x, "gamma": gamma, "saved_mean": saved_mean, "saved_inv_std": saved_inv_std}
        return BatchNormGrads(*self._emit_all(ops.batchnorm2d_backward, operands, operand_layout=NHWC))

    def _on_images(self, function: Callable[..., Array], operands: Operands, **settings: Any) -> Value:
        return self._emit(function, operands, operand_layout=NHWC, **settings)
