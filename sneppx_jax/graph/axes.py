"""The builder's operations that move, reduce or normalise elements along axes.

Args:
    x: The operand.
    input: The operand.
    shape: The shape of the result. None stands for the batch size.
    axis: An axis, where -1 is the last.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array

from sneppx_jax import ops
from sneppx_jax.graph.batch import BatchShape
from sneppx_jax.graph.emitter import Emitter
from sneppx_jax.graph.ir import ComputeBackend, Value


def concat(*parts: Array, axis: int) -> Array:
    return ops.concat(parts, axis)


class Axes(Emitter):
    def reshape(self, x: Value, shape: BatchShape) -> Value:
        """The same elements in row-major order, under other extents."""
        return self._emit(ops.reshape, {"x": x}, shape=shape)

    def broadcast(self, x: Value, shape: BatchShape) -> Value:
        """`x` repeated along new leading axes and along those of size 1."""
        return self._emit(ops.broadcast, {"x": x}, shape=shape)

    def transpose(self, input: Value, backend: ComputeBackend = ComputeBackend.CPU) -> Value:
        """The last two axes swapped. There is no product in it, so both backends give the same.

        Args:
            backend: Accepted as in Cactus.
        """
        return self._emit(ops.transpose, {"x": input}, backend=backend)

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        """`x` with its axes in another order. An image keeps the name of its layout; `layout_convert` changes both.

        Args:
            axes: For each axis of the result, the axis of `x` that it is.
        """
        return self._emit(ops.permute, {"x": x}, axes=axes)

    def slice(self, input: Value, axis: int, start: int, length: int) -> Value:
        """`length` elements from `start` along `axis`.

        Args:
            start: The first element.
            length: The number of elements.
        """
        return self._emit(ops.slice, {"x": input}, axis=axis, start=start, length=length)

    def concat(self, input1: Value, input2: Value, axis: int = 0) -> Value:
        """Two values joined along `axis`.

        Args:
            input1: The first value.
            input2: The second, whose shape may differ only along `axis`.
        """
        return self._emit(concat, {"parts[0]": input1, "parts[1]": input2}, axis=axis)

    def sum(self, input: Value, axis: int) -> Value:
        """The sum along `axis`, which the result lacks."""
        return self._emit(ops.sum, {"x": input}, dim=axis)

    def mean(self, input: Value, axis: int) -> Value:
        """The mean along `axis`, which the result lacks."""
        return self._emit(ops.mean, {"x": input}, dim=axis)

    def max(self, input: Value, axis: int) -> Value:
        """The maximum along `axis`, which the result lacks."""
        return self._emit(ops.max, {"x": input}, axis=axis)

    def bias_add(self, x: Value, bias: Value) -> Value:
        """A `[C]` bias added to every row of an `[N, C]` matrix.

        Args:
            bias: One number for each column.
        """
        return self._emit(ops.bias_add, {"x": x, "bias": bias})

    def sum_rows(self, x: Value) -> Value:
        """The `[C]` sum of the rows of an `[N, C]` matrix."""
        return self._emit(ops.sum_rows, {"x": x})

    def softmax(self, x: Value, axis: int = -1) -> Value:
        """`exp(x) / sum(exp(x))` along `axis`, computed in float32 or better."""
        return self._emit(ops.softmax, {"x": x}, dim=axis)

    def log_softmax(self, x: Value) -> Value:
        """The logarithm of the softmax of each row of an `[N, C]` matrix."""
        return self._emit(ops.log_softmax, {"x": x})

    def nll_loss(self, log_probs: Value, one_hot: Value) -> Value:
        """The mean negative log-likelihood of `[N, C]` targets, as a scalar.

        Args:
            log_probs: The log-probability of each class.
            one_hot: The target probabilities, in the same shape and dtype.
        """
        return self._emit(ops.nll_loss, {"log_probs": log_probs, "one_hot": one_hot})

    def embedding(self, ids: Value, table: Value) -> Value:
        """Row `id` of `table` for each id, and NaN for an id outside it.

        Args:
            ids: Integers, in any shape.
            table: A row for each id.
        """
        return self._emit(ops.embedding, {"ids": ids, "table": table})
