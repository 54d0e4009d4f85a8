"""The linear recurrence and the matrix products."""

from __future__ import annotations

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Inexact, Integer

from sneppx_jax._core.checks import check_array, check_broadcast, check_choice, check_int32, check_same_dtype
from sneppx_jax._core.eager import one_call
from sneppx_kernels.grouped_matmul import rules as grouped
from sneppx_kernels.grouped_matmul.affine import ACTIVATIONS
from sneppx_kernels.runtime.dispatch import BackendName
from sneppx_kernels.scan import rules as scan


@one_call("backend")
def linear_scan(
    a: Inexact[Array, "#batch #time #width"],
    b: Inexact[Array, "batch time width"],
    h0: Inexact[Array, "batch width"] | None = None,
    *,
    backend: BackendName | None = None,
) -> Inexact[Array, "batch time width"]:
    """Every `h[t] = a[t] * h[t - 1] + b[t]`, starting from `h0` or zero. The running state is at least float32.

    Args:
        a: The decay at each step. It broadcasts to the shape of `b`.
        b: The input at each step.
        h0: The state before the first step.

    >>> linear_scan(jnp.array(0.5), jnp.ones((1, 3, 1)), jnp.array([[4.0]])).ravel().tolist()
    [3.0, 2.5, 2.25]
    """
    batch, time, width = check_array("b", b, "batch time width", jnp.inexact)
    a = check_broadcast("a", a, b.shape, jnp.inexact)
    if h0 is None:
        h0 = jnp.zeros((1, width), b.dtype)
    check_array("h0", h0, "batch width", jnp.inexact, width=width)
    check_broadcast("h0", h0, (batch, width), jnp.inexact)
    if a.weak_type:  # A Python number takes the dtype of `b`.
        a = a.astype(jnp.result_type(a, b))
    check_same_dtype(b=b, a=a, h0=h0)
    a = jnp.broadcast_to(a, (a.shape[0], time, width))  # The kernel broadcasts along the batch only.
    return scan.linear_scan(a, b, h0, backend=backend)


def grouped_matmul(
    x: Inexact[Array, "rows inner"],
    w: Inexact[Array, "groups inner columns"],
    group_sizes: Integer[Array, " groups"],
    *,
    backend: BackendName | None = None,
) -> Inexact[Array, "rows columns"]:
    """Multiply the first `group_sizes[0]` rows of `x` by `w[0]`, the next `group_sizes[1]` by `w[1]`, and so on.

    As in `jax.lax.ragged_dot`, rows after the last group give zeros. The sizes may be traced: a negative one
    counts as 0, and groups stop at the last row.

    Args:
        x: The rows, sorted by group.
        w: A matrix for each group.
        group_sizes: The number of rows in each group.

    >>> grouped_matmul(jnp.ones((4, 1)), jnp.array([[[2.0]], [[3.0]]]), jnp.array([1, 2])).ravel().tolist()
    [2.0, 3.0, 3.0, 0.0]
    """
    return _grouped_matmul(x, w, check_int32("group_sizes", group_sizes), backend)


@one_call("backend")
def _grouped_matmul(x: Array, w: Array, group_sizes: Array, backend: BackendName | None) -> Array:
    _, inner = check_array("x", x, "rows inner", jnp.inexact)
    groups, _, _ = check_array("w", w, "groups inner columns", jnp.inexact, inner=inner)
    check_array("group_sizes", group_sizes, "groups", jnp.integer, groups=groups)
    check_same_dtype(x=x, w=w)
    return grouped.grouped_matmul(x, w, group_sizes, backend=backend)


@one_call("activation", "backend")
def linear(
    x: Inexact[Array, "*batch inner"],
    w: Inexact[Array, "inner columns"],
    bias: Inexact[Array, " columns"] | None = None,
    *,
    activation: Literal["relu", "relu6", "gelu", "exact_gelu", "silu"] | None = None,
    backend: BackendName | None = None,
) -> Inexact[Array, "*batch columns"]:
    """`activation(x @ w + bias)`, where "gelu" is the tanh form.

    On one CPU device it is one call of `grouped_matmul`'s kernel, and elsewhere XLA's own product.

    Args:
        x: The input, with its features last.
        w: The weights, as `[inner, columns]`.
        bias: One number for each column.
        activation: Applied last, if given.

    >>> linear(jnp.ones(2), jnp.eye(2), jnp.array([1.0, -3.0]), activation="relu").tolist()
    [2.0, 0.0]
    """
    check_choice(tuple(ACTIVATIONS), activation=activation)
    inner = check_array("x", x, "*batch inner", jnp.floating if activation else jnp.inexact)[-1]
    _, columns = check_array("w", w, "inner columns", jnp.inexact, inner=inner)
    check_same_dtype(x=x, w=w)
    if bias is not None:
        check_array("bias", bias, "columns", jnp.inexact, columns=columns)
        check_same_dtype(x=x, bias=bias)
    return grouped.linear(x, w, bias, activation=activation, backend=backend)
