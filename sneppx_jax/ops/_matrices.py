"""Operations on matrices whose rows are examples."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Num

from sneppx_jax._checks import check_array, check_same_dtype
from sneppx_jax._eager import one_call
from sneppx_jax._numerics import widen
from sneppx_jax.ops._elementwise import check_alike
from sneppx_jax.ops._products import linear
from sneppx_kernels.rows import rules as rows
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

    >>> matmul(jnp.full((1, 2), 100, jnp.int8), jnp.full((1, 2), 100, jnp.int8), transpose_b=True).item()
    20000
    """
    for name, x, flag in (("a", a, transpose_a), ("b", b, transpose_b)):
        check_array(name, x, "*batch rows columns", jnp.number)
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"transpose_{name} must be a bool, got {flag!r}")
    check_same_dtype(a=a, b=b)
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    if a.shape[-1] != b.shape[-2] or b.shape[:-2] not in ((), a.shape[:-2]):
        raise ValueError(
            f"after any transposes, a and b must be [..., m, k] and [k, n] or [..., k, n]; got {a.shape} and {b.shape}"
        )
    if jnp.issubdtype(a.dtype, jnp.integer):
        return jnp.matmul(*(x.astype(jnp.int32) if x.dtype.itemsize < 4 else x for x in (a, b)))
    return linear(a, b, backend=backend) if b.ndim == 2 else jnp.matmul(a, b)


@one_call()
def bias_add(x: Matrix, bias: Float[Array, " columns"]) -> Matrix:
    """Add `bias` to every row."""
    check_array("bias", bias, "columns", jnp.number, columns=check_array("x", x, "rows columns", jnp.number)[1])
    check_same_dtype(x=x, bias=bias)
    return jnp.add(x, bias[None])


@one_call()
def sum_rows(x: Matrix) -> Float[Array, " columns"]:
    """The sum of the rows, which is the gradient of `bias_add` in its bias."""
    check_array("x", x, "rows columns", jnp.number)
    return jnp.sum(x, 0)


@one_call("backend")
def log_softmax(x: Matrix, *, backend: BackendName | None = None) -> Matrix:
    """The logarithm of each row's softmax, computed in float32 or better."""
    check_array("x", x, "rows columns")
    return rows.softmax(widen(x), log=True, backend=backend).astype(x.dtype)


@one_call()
def nll_loss(log_probs: Matrix, one_hot: Matrix) -> Float[Array, ""]:
    """The mean over the rows of `-sum(one_hot * log_probs)`, in float32 or better.

    A class whose target is 0 adds nothing, even if its log-probability is minus infinity or NaN.

    >>> nll_loss(jnp.array([[-2.0, -jnp.inf]]), jnp.array([[1.0, 0.0]])).item()
    2.0
    """
    check_array("log_probs", log_probs, "rows columns")
    check_alike(log_probs=log_probs, one_hot=one_hot)
    ignored = (one_hot == 0) & ~jnp.isfinite(log_probs)
    return -jnp.sum(widen(one_hot) * jnp.where(ignored, 0, widen(log_probs)), 1).mean()
