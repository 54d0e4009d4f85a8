"""Activations, softmax and dropout."""

from __future__ import annotations

import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sneppx_jax._core.checks import check_array, check_choice, check_kind, check_range, known
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import widen
from sneppx_jax.ops._elementwise import check_alike, in_float32
from sneppx_jax.ops._matrices import Matrix
from sneppx_jax.ops._types import as_axis
from sneppx_kernels.random_numbers import rules as random_numbers
from sneppx_kernels.rows import rules as rows
from sneppx_kernels.runtime.dispatch import BackendName

tanh = jnp.tanh
sigmoid = jax.nn.sigmoid
relu = jax.nn.relu
gelu = jax.nn.gelu  # The tanh form is JAX's default.
silu = jax.nn.silu


class Activation(enum.StrEnum):
    """The functions that `activation_backward` differentiates."""

    RELU = "relu"
    LEAKY_RELU = "leaky_relu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    GELU = "gelu"
    SILU = "silu"


_FORWARD: dict[str, Callable[[Array], Array]] = {
    Activation.RELU: relu,
    Activation.SIGMOID: sigmoid,
    Activation.TANH: tanh,
    Activation.GELU: gelu,
    Activation.SILU: silu,
}

_INVERSES: dict[str, tuple[int, Callable[[Array], Array]]] = {
    Activation.SIGMOID: (0, jax.scipy.special.logit),
    Activation.TANH: (-1, jnp.arctanh),
}
"""For each activation that saturates, the lower limit of its output and its inverse. The upper limit is 1."""


def leaky_relu(x: Array, slope: float) -> Array:
    """`x` where it is positive and `slope * x` elsewhere, for a slope in (0, 1).

    Args:
        x: An array of floats.
        slope: The slope for negative inputs.
    """
    check_range(0, 1, open_low=True, **known(slope=slope))
    return in_float32(_leaky_relu, x, slope)


def _leaky_relu(x: Array, slope: float) -> Array:
    """The derivative at 0 is `slope`, as in PyTorch. That of `jax.nn.leaky_relu` is 1."""
    return jnp.where(x > 0, x, slope * x)


@one_call("axis")
def glu(x: Array, axis: int = -1) -> Array:
    """`a * sigmoid(b)`, for the two halves of `x` along `axis` (Dauphin et al. 2017).

    Args:
        x: Floats, with an even size along `axis`.
        axis: The axis to halve.
    """
    check_kind("x", x, jnp.floating)
    if x.shape[as_axis(x, axis, "axis")] % 2:
        raise ValueError(f"x must have an even size along axis {axis}, got shape {x.shape}")
    return jax.nn.glu(x, axis)


def activation_backward(op: Activation | str, dy: Array, primal: Array, slope: float | None = None) -> Array:
    """The gradient in an activation's input.

    Args:
        op: The activation, or its name.
        dy: The gradient in the activation's output.
        primal: The forward output for relu, leaky_relu, sigmoid and tanh, and the forward input for gelu and silu.
        slope: For leaky_relu, its slope.

    >>> activation_backward("sigmoid", jnp.ones(3), jnp.array([0.0, 0.5, 1.0])).tolist()
    [0.0, 0.25, 0.0]
    """
    check_choice([kind.value for kind in Activation], op=op)
    check_alike(jnp.floating, dy=dy, primal=primal)
    needs_slope = op == Activation.LEAKY_RELU
    if needs_slope != (slope is not None):
        raise ValueError(f"slope must be given for leaky_relu and for nothing else, got slope={slope} for {op}")
    forward = _FORWARD[op] if slope is None else lambda x: leaky_relu(x, slope)

    # JAX differentiates at the input. A rectifier's output can stand in for it, having the same sign and so the same
    # slope. Sigmoid and tanh are inverted, except where they have saturated and the gradient is 0.
    x = widen(primal)
    cotangent = widen(dy)
    if op in _INVERSES:
        lower_limit, inverse = _INVERSES[op]
        saturated = (x <= lower_limit) | (x >= 1)
        x = inverse(jnp.where(saturated, 0.5, x))
        cotangent = jnp.where(saturated, 0, cotangent)
    _, pullback = jax.vjp(forward, x)
    (dx,) = pullback(cotangent)
    return dx.astype(jnp.result_type(dy))


@one_call("dim", "backend")
def softmax(a: Array, dim: int = -1, *, backend: BackendName | None = None) -> Array:
    """exp(a) / sum(exp(a)) along `dim`, computed in float32 or better.

    Args:
        a: Scores, as floats.
        dim: The axis along which the result sums to 1.
    """
    check_kind("a", a, jnp.floating)
    dim = as_axis(a, dim)
    along_last_axis = rows.softmax(a.swapaxes(dim, -1), backend=backend)
    return along_last_axis.swapaxes(dim, -1)


@one_call("backend")
def log_softmax(x: Matrix, *, backend: BackendName | None = None) -> Matrix:
    """The logarithm of each row's softmax, computed in float32 or better.

    Args:
        x: Scores, as `[rows, columns]`.
    """
    check_array("x", x, "rows columns")
    return rows.softmax(widen(x), log=True, backend=backend).astype(x.dtype)


def dropout(
    a: Float[Array, "*shape"], rate: float | Array, key: PRNGKeyArray, *, backend: BackendName | None = None
) -> Float[Array, "*shape"]:
    """Zero each element with probability `rate` and divide the rest by 1 - rate, which keeps the mean.

    Args:
        a: An array of floats.
        rate: The probability of a zero, in [0, 1).
        key: Decides which elements are dropped.
    """
    check_range(0, 1, **known(rate=rate))
    return _dropout(a, rate, key, backend)


@one_call("backend")
def _dropout(a: Array, rate: float | Array, key: Array, backend: BackendName | None) -> Array:
    check_kind("a", a, jnp.floating)
    keep = random_numbers.uniform(key, a.shape, backend=backend) >= rate
    return jnp.where(keep, widen(a) / (1 - rate), 0).astype(jnp.result_type(a))
