"""The parts of elementwise operations that concern only arrays: broadcasting, and matching two sets of entries."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sneppx_jax.sparse.assembly import Compressed, Entries, Shape, Vector, concatenate, library_for, locate
from sneppx_jax.sparse.structure import check_result
from sneppx_kernels.runtime.host import aligned_zeros
from sneppx_kernels.scatter.rows import take_rows

Operation = Callable[..., Array]


def broadcast_shape(shape: tuple[int, int], other: tuple[int, ...]) -> tuple[int, int]:
    try:
        rows, columns = np.broadcast_shapes(shape, other)
    except ValueError:
        raise ValueError(
            f"multiply is elementwise, and shape {other} does not broadcast with {shape}; the matrix product is A @ x"
        ) from None
    return rows, columns


def broadcast_entries(entries: Entries, shape: tuple[int, int], wanted: tuple[int, int]) -> Entries:
    """Repeat the entries of a single row, or of a single column, to fill the `wanted` shape."""
    indices = [np.asarray(entries.rows), np.asarray(entries.columns)]
    values = entries.values
    for axis, copies in enumerate(wanted):
        if shape[axis] == copies:
            continue
        check_result(f"broadcasting to {wanted}", copies * len(values), "the matrix product is A @ x")
        indices[axis] = np.arange(copies, dtype=np.int32).repeat(len(values))
        indices[1 - axis] = np.tile(indices[1 - axis], copies)
        values = jnp.tile(values, copies)
    rows, columns = indices
    return Entries(rows, columns, values)


def dense_factors(dense: Array, rows: Array, columns: Array) -> Array:
    """The elements of a scalar, row, column or matrix that meet these entries. Padding meets 1, which also divides."""
    dense = jnp.atleast_2d(dense)
    if dense.size == 0:
        return jnp.ones(rows.shape, dense.dtype)
    if 1 in dense.shape:  # Many entries meet one element, and their gradients add up.
        places = rows if dense.shape[1] == 1 else columns
        factors = take_rows(dense.reshape(-1, 1), jnp.clip(places, 0, dense.size - 1))[..., 0]
    else:
        factors = dense.at[rows, columns].get(mode="clip")
    return jnp.where((rows >= 0) & (columns >= 0), factors, jnp.ones_like(factors))


def check_stays_sparse(operation: Operation, scalar: ArrayLike) -> None:
    """Refuse an operation that makes something else of an absent entry than zero."""
    with jax.ensure_compile_time_eval():
        if isinstance(scalar, jax.core.Tracer) or operation(0, scalar) != 0:
            raise NotImplementedError(
                f"{operation.__name__} with this operand could fill every absent entry; use A.todense(), "
                "or A.with_values(...) to change only those that are stored"
            )


def at_all_entries(operation: Operation, first: Entries, second: Entries, shape: Shape) -> Compressed:
    """`operation` at each place where either has an entry. The other counts as 0 there."""
    rows, columns, values = concatenate([first, second])
    col_indices, row_ptrs, slots = locate(rows, columns, shape)
    count = len(first.values)
    left = _spread(values[:count], slots[:count], len(col_indices))
    right = _spread(values[count:], slots[count:], len(col_indices))
    return Compressed(operation(left, right), col_indices, row_ptrs, shape)


def at_all_exact_entries(operation: Operation, first: Compressed, second: Compressed) -> Compressed:
    """The same for two exact structures, whose sorted rows SciPy merges."""
    only_first, only_second = np.int8(1), np.int8(2)
    union = first.marked(only_first) + second.marked(only_second)
    dtype = jnp.result_type(first.values, second.values)
    left = _spread(first.values.astype(dtype), np.flatnonzero(union.data != only_second), union.nnz)
    right = _spread(second.values.astype(dtype), np.flatnonzero(union.data != only_first), union.nnz)
    return Compressed(operation(left, right), union.indices, union.indptr, first.shape)


def _spread(values: Vector, slots: Vector, size: int) -> Array:
    if library_for(values, slots) is jnp:
        return jnp.zeros(size, values.dtype).at[slots].set(values, mode="drop")
    spread = aligned_zeros(size, values.dtype)
    spread[slots] = values
    return jax.device_put(spread)


def common_entries(first: Compressed, second: Compressed) -> Compressed:
    """The products at the places that both have. Both structures are exact."""
    in_first = first.numbered(start=1).multiply(second.marked(True))  # From 1, because SciPy drops zeros.
    in_second = second.numbered(start=1).multiply(in_first.astype(bool))
    values = jnp.multiply(first.values[in_first.data - 1], second.values[in_second.data - 1])
    return Compressed(values, in_first.indices, in_first.indptr, first.shape)


def sparse_products(first: Entries, second: Entries) -> Array:
    """Each value of `first` times the one of `second` at its place, or 0 if there is none. All may be traced."""
    chex.assert_equal_shape(first)
    chex.assert_rank(second, 1)
    count = len(second.values)
    if count == 0:
        return jnp.zeros(first.values.shape, jnp.result_type(first.values, second.values))
    # Sorted together, an entry of `first` comes straight after its partner.
    rows = jnp.concatenate([second.rows, first.rows.ravel()])
    columns = jnp.concatenate([second.columns, first.columns.ravel()])
    rows, columns, order = lax.sort((rows, columns, jnp.arange(len(rows), dtype=jnp.int32)), num_keys=3)
    follows_partner = (rows[1:] == rows[:-1]) & (columns[1:] == columns[:-1])
    partners = jnp.full_like(order, count).at[order[1:]].set(jnp.where(follows_partner, order[:-1], count))
    partners = partners[count:].reshape(first.values.shape)

    has_partner = jnp.ones_like(first.values, bool) & (partners < count)  # Sharded as the values are.
    own = jnp.where(has_partner, first.values, jnp.zeros_like(first.values))
    return own * jnp.asarray(second.values).at[partners].get(mode="fill", fill_value=0)
