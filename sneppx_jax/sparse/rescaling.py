"""Bring rows of very large or very small weights to a size that PageRank can divide by.

Only the ratios within a row matter. Unscaled, a row's sum could overflow, or a rank divided by it underflow.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from sneppx_jax._core.numerics import in_any_example
from sneppx_jax.sparse.matrix import SparseMatrix, matmul
from sneppx_kernels.runtime.dispatch import BackendName

MORE_THAN_ANY_ROW = 2.0**40
"""No row has this many entries."""


def can_be_extreme(dtype: DTypeLike) -> bool:
    """Integers and float16 cannot, because PageRank works in float32 at the least."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).maxexp >= jnp.finfo(jnp.float32).maxexp


def largest_moderate(dtype: DTypeLike) -> float:
    """Weights between this and its reciprocal need no scaling."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 3)


def with_moderate_rows(A: SparseMatrix, backend: BackendName | None) -> SparseMatrix:
    """Scale each row whose largest weight is not moderate by a power of two."""
    limit = largest_moderate(A.dtype)
    stored, _ = A.storage()
    extreme = (_bits(stored) > 0) & ((stored > limit) | (stored < 1 / limit))
    return lax.cond(in_any_example(extreme.any()), lambda A: _rescaled(A, limit, backend), lambda A: A, A)


def _bits(weights: Array) -> Array:
    """Arithmetic takes a subnormal number for zero, but its bits count multiples of the smallest one."""
    return lax.bitcast_convert_type(lax.stop_gradient(weights), f"int{8 * weights.dtype.itemsize}")


def _rescaled(A: SparseMatrix, limit: float, backend: BackendName | None) -> SparseMatrix:
    weights = A.values
    limits = jnp.finfo(weights.dtype)

    def row_sums(values: Array) -> Array:
        return matmul(A.with_values(values), jnp.ones(A.shape[1], weights.dtype), backend=backend)

    # One product tells the rows apart, in any layout: a huge weight outvotes all others, and a tiny one has no vote.
    votes = jnp.where(weights > limit, MORE_THAN_ANY_ROW, weights >= 1 / limit).astype(weights.dtype)
    totals, spread_over_rows = jax.vjp(row_sums, votes)
    row_scales = jnp.select([totals >= MORE_THAN_ANY_ROW, totals == 0], [limit**-2, limit**2], 1.0)
    (scales,) = spread_over_rows(row_scales.astype(totals.dtype))

    bits = _bits(weights)
    is_subnormal = (bits > 0) & (bits < 2**limits.nmant)
    # The barrier keeps XLA from multiplying the two constants first, which would give a subnormal.
    scaled_subnormals = bits.astype(weights.dtype) * lax.optimization_barrier(scales * limits.tiny) * limits.eps
    return A.with_values(jnp.where(is_subnormal, scaled_subnormals, weights * scales))
