"""Elementwise operations. Operands agree in shape and dtype: nothing broadcasts or is promoted unasked."""

import enum
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sneppx_jax import tensor
from sneppx_jax._checks import check_array, check_choice, check_range, check_same_dtype, known
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import widen


class Activation(enum.StrEnum):
    """The functions that `activation_backward` differentiates."""

    RELU = "relu"
    LEAKY_RELU = "leaky_relu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    GELU = "gelu"
    SILU = "silu"


def check_alike(kind: type = jnp.number, /, **arrays: Array) -> None:
    """Require arrays with this kind of dtype, and all with the shape and the dtype of the first."""
    first = next(iter(arrays))
    for name, x in arrays.items():
        check_array(name, x, "axis " * getattr(x, "ndim", 0), kind)
        if x.shape != arrays[first].shape:
            raise ValueError(
                f"{name} must have the shape of {first}, {arrays[first].shape}; got {x.shape}. Broadcast it explicitly"
            )
    check_same_dtype(**arrays)


@one_call()
def add(a: Array, b: Array) -> Array:
    """`a + b`."""
    check_alike(a=a, b=b)
    return jnp.add(a, b)


@one_call()
def sub(a: Array, b: Array) -> Array:
    """`a - b`."""
    check_alike(a=a, b=b)
    return jnp.subtract(a, b)


@one_call()
def mul(a: Array, b: Array) -> Array:
    """`a * b`."""
    check_alike(a=a, b=b)
    return jnp.multiply(a, b)


@one_call()
def div(a: Array, b: Array) -> Array:
    """`a / b`, for floats."""
    check_alike(jnp.inexact, a=a, b=b)
    return jnp.divide(a, b)


@one_call()
def minimum(a: Array, b: Array) -> Array:
    """The smaller of each pair."""
    check_alike(a=a, b=b)
    return jnp.minimum(a, b)


@one_call()
def maximum(a: Array, b: Array) -> Array:
    """The larger of each pair."""
    check_alike(a=a, b=b)
    return jnp.maximum(a, b)


@one_call()
def less_equal(a: Array, b: Array) -> Array:
    """1 where `a <= b` and 0 elsewhere, in the dtype of `a`."""
    check_alike(a=a, b=b)
    return jnp.less_equal(a, b).astype(jnp.result_type(a))


@one_call()
def select(condition: Array, a: Array, b: Array) -> Array:
    """`a` where `condition`, which has its shape and dtype, is not zero, and `b` elsewhere."""
    check_alike(a=a, b=b, condition=condition)
    return jnp.where(condition != 0, a, b)


def scale(x: Array, alpha: float) -> Array:
    """`alpha * x`, in the dtype of `x`."""
    return _with_number(jnp.multiply, x, alpha=alpha)


def scalar_add(x: Array, value: float) -> Array:
    """`x + value`, in the dtype of `x`."""
    return _with_number(jnp.add, x, value=value)


def _with_number(function: Callable[..., Array], x: Array, **number: float) -> Array:
    check_range(-math.inf, open_low=True, **known(**number))
    return _widened(function, x, *number.values())


@one_call("function")
def _widened(function: Callable[..., Array], x: Array, number: float) -> Array:
    check_alike(jnp.floating, x=x)
    return function(widen(x), number).astype(x.dtype)


@one_call()
def dynamic_scale(x: Array, factor: Array) -> Array:
    """`x` times the one element of `factor`."""
    check_alike(x=x)
    check_alike(factor=factor)
    check_same_dtype(x=x, factor=factor)
    if factor.size != 1:
        raise ValueError(f"factor must have one element, got shape {factor.shape}")
    return x * jnp.reshape(factor, ())


@one_call("dtype")
def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded from one real floating type to another."""
    check_alike(jnp.floating, x=x)
    if not jnp.issubdtype(dtype := tensor.as_dtype(dtype), jnp.floating):
        raise TypeError(f"dtype must be a real floating type, got {dtype}")
    return jnp.asarray(x).astype(dtype)


def leaky_relu(x: Array, slope: float) -> Array:
    """`x` where it is positive and `slope * x` elsewhere, for a slope in (0, 1)."""
    check_range(0, 1, open_low=True, **known(slope=slope))
    return _widened(_leak, x, slope)


def _leak(x: Array, slope: float) -> Array:
    """At 0 its derivative is the slope, as in PyTorch; that of JAX's own is 1."""
    return jnp.where(x > 0, x, slope * x)


@one_call("axis")
def glu(x: Array, axis: int = -1) -> Array:
    """`a * sigmoid(b)`, for the two halves of `x` along `axis` (Dauphin et al. 2017)."""
    check_alike(jnp.floating, x=x)
    if x.shape[tensor.as_axis(x, axis, "axis")] % 2:
        raise ValueError(f"x must have an even size along axis {axis}, got shape {x.shape}")
    return jax.nn.glu(x, axis)


def activation_backward(op: Activation | str, dy: Array, primal: Array, slope: float | None = None) -> Array:
    """The gradient in an activation's input.

    `primal` is the forward output for relu, leaky_relu (which needs its `slope`), sigmoid and tanh, and the forward
    input for gelu and silu.

    >>> activation_backward("sigmoid", jnp.ones(3), jnp.array([0.0, 0.5, 1.0])).tolist()
    [0.0, 0.25, 0.0]
    """
    check_choice([kind.value for kind in Activation], op=op)
    check_alike(jnp.floating, dy=dy, primal=primal)
    if (slope is None) == (op == Activation.LEAKY_RELU):
        raise ValueError(f"slope must be given for leaky_relu and for nothing else, got slope={slope} for {op}")
    forward = getattr(tensor, op) if slope is None else lambda x: leaky_relu(x, slope)
    x, cotangent = widen(primal), widen(dy)  # A rectifier's output has the sign, and so the slope, of its input.
    if op in (Activation.SIGMOID, Activation.TANH):
        low, inverse = (0, jax.scipy.special.logit) if op == Activation.SIGMOID else (-1, jnp.arctanh)
        saturated = (x <= low) | (x >= 1)
        x, cotangent = inverse(jnp.where(saturated, 0.5, x)), jnp.where(saturated, 0, cotangent)
    return jax.vjp(forward, x)[1](cotangent)[0].astype(jnp.result_type(dy))
