"""Operations on matrices whose rows are examples."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Num

from sneppx_jax._core.checks import check_array, check_same_dtype
from sneppx_jax._core.eager import one_call
from sneppx_jax.ops._products import linear
from sneppx_kernels.runtime.dispatch import BackendName

Matrix = Float[Array, "rows columns"]


@one_call("transpose_a", "transpose_b", "backend")
def matmul(
    a: Num[Array, "*batch _ _"],
    b: Num[Array, "*#batch _ _"],
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    backend: BackendName | None = None,
) -> Num[Array, "*batch rows columns"]:
    """`a @ b`, after swapping the last two axes of either. `b` is one matrix, or has the batch axes of `a`.

    Integers narrower than 32 bits give an int32 product.

    Args:
        a: A matrix, or a batch of them.
        b: The right operand.
        transpose_a: Swap the last two axes of `a` first.
        transpose_b: Swap those of `b` first.

    >>> matmul(jnp.full((1, 2), 100, jnp.int8), jnp.full((1, 2), 100, jnp.int8), transpose_b=True).item()
    20000
    """
    for name, x, flag in (("a", a, transpose_a), ("b", b, transpose_b)):
        check_array(name, x, "*batch rows columns", jnp.number)
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"transpose_{name} must be a bool, got {flag!r}")
    check_same_dtype(a=a, b=b)
    if transpose_a:
        a = a.mT
    if transpose_b:
        b = b.mT
    if a.shape[-1] != b.shape[-2] or b.shape[:-2] not in ((), a.shape[:-2]):
        raise ValueError(
            f"after any transposes, a and b must be [..., m, k] and [k, n] or [..., k, n]; got {a.shape} and {b.shape}"
        )
    has_integers = jnp.issubdtype(a.dtype, jnp.integer)
    if has_integers and a.dtype.itemsize < 4:
        return jnp.matmul(a.astype(jnp.int32), b.astype(jnp.int32))
    if b.ndim == 2 and not has_integers:
        return linear(a, b, backend=backend)
    return jnp.matmul(a, b)


@one_call()
def bias_add(x: Matrix, bias: Float[Array, " columns"]) -> Matrix:
    """Add `bias` to every row.

    Args:
        x: A matrix with a row for each example.
        bias: One number for each column.
    """
    _, columns = check_array("x", x, "rows columns", jnp.number)
    check_array("bias", bias, "columns", jnp.number, columns=columns)
    check_same_dtype(x=x, bias=bias)
    return jnp.add(x, bias[None])


@one_call()
def sum_rows(x: Matrix) -> Float[Array, " columns"]:
    """The sum of the rows, which is the gradient of `bias_add` in its bias.

    Args:
        x: A matrix with a row for each example.
    """
    check_array("x", x, "rows columns", jnp.number)
    return jnp.sum(x, 0)
