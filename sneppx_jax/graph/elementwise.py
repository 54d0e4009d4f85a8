"""The builder's elementwise operations. Nothing broadcasts or is promoted: `broadcast` and `cast` are nodes.

Args:
    x: The operand.
    input: The operand.
    a: The first operand.
    b: The second operand, with the shape, dtype and layout of the first.
    input1: The first operand.
    input2: The second operand, with the shape, dtype and layout of the first.
    alpha: A finite number.
    value: A finite number.
    slope: The slope of `leaky_relu` for negative inputs.
"""

from __future__ import annotations

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from sneppx_jax import ops
from sneppx_jax._core.checks import check_kind, check_range
from sneppx_jax.graph.emitter import Emitter, error_context
from sneppx_jax.graph.ir import Value


def activation_backward(dy: Array, primal: Array, activation: str, slope: float | None) -> Array:
    return ops.activation_backward(activation, dy, primal, slope)


def dropout(x: Array, rate: float, key: Array | None = None) -> Array:
    """A plan passes the key in training. Building passes none, so the checks cannot be left to `ops.dropout`."""
    check_kind("x", x, jnp.floating)
    check_range(0, 1, rate=rate)
    return x if key is None or rate == 0 else ops.dropout(x, rate, key)


class Elementwise(Emitter):
    def add(self, a: Value, b: Value) -> Value:
        """`a + b`, for operands of one shape, dtype and layout."""
        return self._emit(ops.add, {"a": a, "b": b})

    def sub(self, a: Value, b: Value) -> Value:
        """`a - b`."""
        return self._emit(ops.sub, {"a": a, "b": b})

    def mul(self, a: Value, b: Value) -> Value:
        """`a * b`."""
        return self._emit(ops.mul, {"a": a, "b": b})

    def div(self, a: Value, b: Value) -> Value:
        """`a / b`."""
        return self._emit(ops.div, {"a": a, "b": b})

    def minimum(self, a: Value, b: Value) -> Value:
        """The smaller of each pair."""
        return self._emit(ops.minimum, {"a": a, "b": b})

    def maximum(self, a: Value, b: Value) -> Value:
        """The larger of each pair."""
        return self._emit(ops.maximum, {"a": a, "b": b})

    def less_equal(self, a: Value, b: Value) -> Value:
        """1 where `a <= b` and 0 elsewhere, in the dtype of `a`."""
        return self._emit(ops.less_equal, {"a": a, "b": b})

    def subtract(self, input1: Value, input2: Value) -> Value:
        """Cactus's name for `sub`."""
        return self._emit(ops.sub, {"a": input1, "b": input2}, op="subtract")

    def multiply(self, input1: Value, input2: Value) -> Value:
        """Cactus's name for `mul`."""
        return self._emit(ops.mul, {"a": input1, "b": input2}, op="multiply")

    def divide(self, input1: Value, input2: Value) -> Value:
        """Cactus's name for `div`."""
        return self._emit(ops.div, {"a": input1, "b": input2}, op="divide")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        """`a` where `condition`, which has its shape and dtype, is not zero, and `b` elsewhere.

        Args:
            condition: A mask, such as `less_equal` gives.
        """
        return self._emit(ops.select, {"condition": condition, "a": a, "b": b})

    def scale(self, x: Value, alpha: float) -> Value:
        """`alpha * x`."""
        return self._emit(ops.scale, {"x": x}, alpha=alpha)

    def dynamic_scale(self, x: Value, factor: Value, debug_name: str | None = None) -> Value:
        """`x` times the one element of `factor`.

        Args:
            factor: A value with one element, in the dtype of `x`.
            debug_name: A label for the result.
        """
        return self._emit(ops.dynamic_scale, {"x": x, "factor": factor}, name=debug_name)

    def scalar_add(self, input: Value, value: float) -> Value:
        """`input + value`."""
        return self._emit(ops.scalar_add, {"x": input}, value=value)

    def scalar_multiply(self, input: Value, value: float) -> Value:
        """Cactus's name for `scale`."""
        return self._emit(ops.scale, {"x": input}, op="scalar_multiply", alpha=value)

    def scalar_exp(self, input: Value) -> Value:
        """Cactus's name for `exp`."""
        return self._emit(ops.exp, {"x": input}, op="scalar_exp")

    def scalar_sqrt(self, input: Value) -> Value:
        """The square root of each element."""
        return self._emit(ops.sqrt, {"x": input}, op="scalar_sqrt")

    def scalar_log(self, input: Value) -> Value:
        """The natural logarithm of each element."""
        return self._emit(ops.log, {"x": input}, op="scalar_log")

    def exp(self, x: Value) -> Value:
        """`e ** x`."""
        return self._emit(ops.exp, {"x": x})

    def abs(self, x: Value) -> Value:
        """`|x|`."""
        return self._emit(ops.abs, {"x": x})

    def atan(self, x: Value) -> Value:
        """The arctangent of each element."""
        return self._emit(ops.atan, {"x": x})

    def softplus(self, x: Value) -> Value:
        """`log(1 + exp(x))`."""
        return self._emit(ops.softplus, {"x": x})

    def relu(self, x: Value) -> Value:
        """`max(x, 0)`."""
        return self._emit(ops.relu, {"x": x})

    def gelu(self, x: Value) -> Value:
        """GELU in its tanh form."""
        return self._emit(ops.gelu, {"x": x})

    def sigmoid(self, x: Value) -> Value:
        """`1 / (1 + exp(-x))`."""
        return self._emit(ops.sigmoid, {"x": x})

    def tanh(self, x: Value) -> Value:
        """The hyperbolic tangent of each element."""
        return self._emit(ops.tanh, {"x": x})

    def silu(self, x: Value) -> Value:
        """`x * sigmoid(x)`."""
        return self._emit(ops.silu, {"x": x})

    def leaky_relu(self, x: Value, slope: float) -> Value:
        """`x` where it is positive and `slope * x` elsewhere, for a slope in (0, 1)."""
        return self._emit(ops.leaky_relu, {"x": x}, slope=slope)

    def glu(self, input: Value, axis: int = -1) -> Value:
        """`a * sigmoid(b)`, for the two halves along `axis`.

        Args:
            axis: The axis to halve.
        """
        return self._emit(ops.glu, {"x": input}, axis=axis)

    def dropout(self, x: Value, rate: float) -> Value:
        """In training, zero each element with probability `rate` and divide the rest by `1 - rate`. Otherwise `x`.

        A run that is given a key is training. Each dropout node draws a mask of its own from that key.

        Args:
            rate: The probability of a zero, in [0, 1).
        """
        return self._emit(dropout, {"x": x}, rate=rate)

    def activation_backward(
        self,
        op: ops.Activation | str,
        dy: Value,
        primal: Value,
        attributes: Mapping[str, float] | None = None,
        *,
        slope: float | None = None,
    ) -> Value:
        """The gradient in an activation's input.

        Args:
            op: The activation, or its name.
            dy: The gradient in its output.
            primal: The forward output for relu, leaky_relu, sigmoid and tanh, and the forward input for gelu and silu.
            attributes: SushiAI's way to give the slope, as `{"slope": ...}`.
        """
        operands = {"dy": dy, "primal": primal}
        attributes = attributes or {}
        with error_context("activation_backward", operands):
            if not isinstance(attributes, Mapping) or set(attributes) - {"slope"}:
                raise ValueError(f"attributes must be a dict that has at most a slope, got {attributes!r}")
        return self._emit(activation_backward, operands, activation=op, slope=attributes.get("slope", slope))
