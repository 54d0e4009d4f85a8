"""The product with stored weights in plain JAX for a GPU.

Decoding is bound by memory, and a matrix product would have XLA write out the float matrix first. For few rows the
product is therefore a sum over the stored blocks, into which XLA fuses the unpacking.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from sneppx_kernels.grouped_matmul import xla_gpu as grouped
from sneppx_kernels.quant_matmul import layout, xla
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.quant_matmul.layout import COLUMNS, GROUP, QUAD

FEW_ROWS = 16
"""Up to this many rows are summed from the stored blocks. The sum does not use the tensor cores."""

FEW_ROWS_FOR_EACH_MATRIX = 4
"""The same for float weights, and for a stack of experts. There each row reads its matrix by itself."""

BUSY_SUMS = 1 << 15
"""With far fewer sums than this to share among a card's threads, XLA first writes out all their terms."""


def product(
    x: Float[Array, "rows inner"],
    values: Array,
    scales: Array | None,
    ends: Int[Array, " groups"],
    first: Int[Array, ""],
    *,
    format: WeightFormat | None,
    columns: int,
) -> tuple[Float[Array, "rows columns"]]:
    if format is None and len(ends) == 1 and len(x) <= FEW_ROWS_FOR_EACH_MATRIX:
        (w,) = xla.matrices(x, values, scales, ends, first, format, columns)
        return (_sum_over_floats(x, w),)
    few_rows = FEW_ROWS if len(ends) == 1 else FEW_ROWS_FOR_EACH_MATRIX * len(ends)
    if format is None or scales is None or len(x) > few_rows or 0 in (*x.shape, columns):
        return xla.product(x, values, scales, ends, first, format=format, columns=columns, by_groups=grouped.product)
    rounded = layout.pad(layout.scaled(*xla.round_to_int8(x)), GROUP)

    def times_matrix(rows: Array, matrix: Array) -> Array:
        return _sum_over_blocks(rows, values[matrix], scales[matrix], format)[:, :columns].astype(x.dtype)

    if len(ends) == 1:
        return (times_matrix(rounded, first),)
    row = jnp.arange(len(x), dtype=ends.dtype)
    y = jax.vmap(times_matrix)(rounded[:, None], first + grouped.group_of(ends, row))[:, 0]
    return (jnp.where((row < ends[-1])[:, None], y, 0),)


def _sum_over_floats(x: Float[Array, "rows inner"], w: Float[Array, "columns inner"]) -> Float[Array, "rows columns"]:
    """A sum reads a layer of a stack in place. For a matrix product, XLA would copy the layer first."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return (x[:, None].astype(wide) * w[None].astype(wide)).sum(-1).astype(x.dtype)


def _codes(values: Int[Array, "tiles groups bytes"], bits: int) -> Int[Array, "tiles groups shifts bytes"]:
    """A format's `to_codes` by shifts alone. XLA would write out the parts of a concatenation."""
    shifts = jnp.arange(0, 8, bits, dtype=values.dtype).reshape(1, 1, -1, 1)
    return (values[:, :, None] >> shifts) & (2**bits - 1)


def _parts(groups: int, sums: int) -> int:
    """The fewest equal parts of the inner axis that turn these sums into `BUSY_SUMS`. None is less than a group."""
    quads = groups * GROUP // QUAD
    enough = (parts for parts in range(1, groups) if quads % parts == 0 and parts * sums >= BUSY_SUMS)
    return next(enough, groups)


def _sum_over_blocks(
    x: Float[Array, "rows inner"],
    values: Int[Array, "tiles groups bytes"],
    scales: Float[Array, "tiles groups columns"],
    format: WeightFormat,
) -> Float[Array, "rows columns"]:
    tiles, groups, _ = values.shape
    parts = _parts(groups, sums=len(x) * tiles * COLUMNS * QUAD)
    quads = groups * GROUP // QUAD // parts
    codes = _codes(values, format.bits).reshape(tiles, groups, GROUP // QUAD, COLUMNS, QUAD)
    weights = (codes.astype(jnp.float32) - format.zero_point) * scales[:, :, None, :, None].astype(jnp.float32)
    terms = weights.reshape(1, tiles, parts, quads, COLUMNS, QUAD) * x.reshape(len(x), 1, parts, quads, 1, QUAD)
    # Neighbouring threads read neighbouring bytes only if a quad's four sums are joined in a step of their own.
    return lax.optimization_barrier(terms.sum(3)).sum((2, 4)).reshape(len(x), tiles * COLUMNS)
