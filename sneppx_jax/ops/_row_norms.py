"""Layer norm and RMS norm, which normalise each row along the last axis."""

from __future__ import annotations

from numbers import Real

import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array, check_kind, check_range, check_shape, known
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.numerics import by_rows
from sneppx_kernels.channels.xla import PerChannel
from sneppx_kernels.rows import rules as rows
from sneppx_kernels.runtime.dispatch import BackendName


def layer_norm(
    a: Float[Array, "*batch features"],
    gamma: Float[Array, "features"] | None = None,
    beta: Float[Array, "features"] | None = None,
    eps: float | Array = 1e-5,
    *,
    backend: BackendName | None = None,
) -> Float[Array, "*batch features"]:
    """gamma * (a - mean) / sqrt(variance + eps) + beta over the last axis, computed in float32 or better.

    Args:
        a: The rows to normalise.
        gamma: The scale of each feature. By default 1.
        beta: The shift of each feature. By default 0.
        eps: Added to the variance.

    >>> print(layer_norm(jnp.array([1.0, 3.0]), beta=jnp.array([10.0, 10.0]), eps=0))
    [ 9. 11.]
    """
    check_range(0, **known(eps=eps))
    return _normalize(a, gamma, beta, eps, names=("a", "gamma", "beta"), centered=True, backend=backend)


def rms_norm(
    x: Float[Array, "*batch channels"], weight: PerChannel, epsilon: float = 1e-5, *, backend: BackendName | None = None
) -> Float[Array, "*batch channels"]:
    """`weight * x / sqrt(mean(x ** 2) + epsilon)` over the last axis, computed in float32 or better.

    Args:
        x: The rows to normalise.
        weight: The scale of each channel.
        epsilon: Added to the mean square.
    """
    check_kind("weight", weight, jnp.floating)
    check_range(0, **known(epsilon=epsilon))
    return _normalize(x, weight, None, epsilon, names=("x", "weight", "bias"), centered=False, backend=backend)


def _normalize(
    x: Array,
    gain: Array | None,
    bias: Array | None,
    epsilon: float | Array,
    *,
    names: tuple[str, str, str],
    centered: bool,
    backend: BackendName | None,
) -> Array:
    """Either norm. `names` has the caller's names for `x`, `gain` and `bias`, which errors use."""
    # A Python number is compiled in. Any other epsilon is an operand, which may be traced.
    if isinstance(epsilon, Real):
        return _normalize_jit(x, gain, bias, None, float(epsilon), names, centered, backend)
    return _normalize_jit(x, gain, bias, epsilon, None, names, centered, backend)


@one_call("static_epsilon", "names", "centered", "backend")
def _normalize_jit(
    x: Array,
    gain: Array | None,
    bias: Array | None,
    traced_epsilon: float | Array | None,
    static_epsilon: float | None,
    names: tuple[str, str, str],
    centered: bool,
    backend: BackendName | None,
) -> Array:
    x_name, gain_name, bias_name = names
    width = check_array(x_name, x, "*batch channels")[-1]
    for name, vector in ((gain_name, gain), (bias_name, bias)):
        if vector is not None:
            check_kind(name, vector, jnp.floating)
            check_shape(name, vector, (width,), like=f"the last axis of {x_name}")
    epsilon = traced_epsilon if static_epsilon is None else static_epsilon
    assert epsilon is not None
    return by_rows(lambda x: rows.normalize(x, gain, bias, centered=centered, epsilon=epsilon, backend=backend), x)
