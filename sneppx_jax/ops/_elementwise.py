"""Elementwise operations. Operands agree in shape and dtype: nothing broadcasts or is promoted unasked.

Args:
    a: The first operand.
    b: The second operand, with the shape and dtype of `a`.
    x: An array of any shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sneppx_jax._core.checks import check_kind, check_range, check_same_dtype, known
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import widen
from sneppx_jax.ops._types import as_dtype


def check_alike(kind: type = jnp.number, /, **arrays: Array) -> None:
    """Require arrays with this kind of dtype, and all with the shape and the dtype of the first."""
    first_name, first = next(iter(arrays.items()))
    for name, x in arrays.items():
        check_kind(name, x, kind)
        if x.shape != first.shape:
            raise ValueError(
                f"{name} must have the shape of {first_name}, {first.shape}; got {x.shape}. Broadcast it explicitly"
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
    """`a` where `condition`, which has its shape and dtype, is not zero, and `b` elsewhere.

    Args:
        condition: A mask, such as `less_equal` gives.
    """
    check_alike(a=a, b=b, condition=condition)
    return jnp.where(condition != 0, a, b)


def scale(x: Array, alpha: float) -> Array:
    """`alpha * x`, in the dtype of `x`.

    Args:
        alpha: A finite number.
    """
    _check_finite(alpha=alpha)
    return in_float32(jnp.multiply, x, alpha)


def scalar_add(x: Array, value: float) -> Array:
    """`x + value`, in the dtype of `x`.

    Args:
        value: A finite number.
    """
    _check_finite(value=value)
    return in_float32(jnp.add, x, value)


def _check_finite(**numbers: float) -> None:
    check_range(-math.inf, math.inf, open_low=True, **known(**numbers))


@one_call("function")
def in_float32(function: Callable[..., Array], x: Array, number: float) -> Array:
    """`function(x, number)`, computed in float32 or better and rounded to the dtype of `x`."""
    check_kind("x", x, jnp.floating)
    return function(widen(x), number).astype(x.dtype)


@one_call()
def dynamic_scale(x: Array, factor: Array) -> Array:
    """`x` times the one element of `factor`.

    Args:
        factor: An array of one element, in the dtype of `x`.
    """
    check_kind("x", x, jnp.number)
    check_kind("factor", factor, jnp.number)
    check_same_dtype(x=x, factor=factor)
    if factor.size != 1:
        raise ValueError(f"factor must have one element, got shape {factor.shape}")
    return x * jnp.reshape(factor, ())


@one_call("dtype")
def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded from one real floating type to another.

    Args:
        dtype: The floating type of the result.
    """
    check_kind("x", x, jnp.floating)
    dtype = as_dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a real floating type, got {dtype}")
    return jnp.asarray(x).astype(dtype)
