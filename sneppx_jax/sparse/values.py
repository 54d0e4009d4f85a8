"""Bring a matrix's values to JAX's dtypes and add up duplicates. A value that would be lost on the way is refused."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

Values = ArrayLike | Sequence[complex]
Coordinates = tuple[ArrayLike, ArrayLike]
AnyArray = TypeVar("AnyArray", np.ndarray, Array)


def as_array(given: Values) -> np.ndarray | Array:
    """An array in its own dtype, which may be wider than JAX's."""
    if isinstance(given, Array):
        return given
    if isinstance(given, Sequence) and any(isinstance(value, jax.core.Tracer) for value in given):
        return jnp.asarray(given)
    return np.asarray(given)


def known_to_numpy(x: np.ndarray | Array) -> np.ndarray | Array:
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


def constant(x: np.ndarray) -> Array:
    """A copy on the device that stays known even when it is made under `jit`."""
    with jax.ensure_compile_time_eval():
        return jnp.array(x)  # Even with `may_alias=False`, `device_put` shares an aligned array.


def at_least_float32(values: AnyArray) -> AnyArray:
    """Narrower floats as float32, and every other dtype as it is."""
    narrow = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4
    return values.astype(np.float32) if narrow else values


def to_device(values: np.ndarray | Array, coordinates: Callable[[], Coordinates]) -> Array:
    """`values` in JAX's dtype. Their rows and columns are asked for only if some are too small for it."""
    if isinstance(values, Array):
        return values
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype or not jnp.issubdtype(dtype, jnp.inexact):
        return constant(_narrowed(values, dtype))
    try:
        with np.errstate(over="raise", under="raise"):
            return constant(values.astype(dtype))
    except FloatingPointError:
        _check_underflow(values, dtype, coordinates())
        return constant(_narrowed(values, dtype))


def _refuse_lost(values: np.ndarray, lost: np.ndarray, dtype: np.dtype) -> None:
    if lost.any():
        raise ValueError(
            f"an entry is {values[lost][0]}, which {dtype} cannot hold; "
            "scale the values, give them a dtype that can, or turn on x64 mode (JAX_ENABLE_X64=1)"
        )


def _narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype)
    lost = np.isfinite(values) & ~np.isfinite(narrow) if jnp.issubdtype(dtype, jnp.inexact) else narrow != values
    _refuse_lost(values, lost, dtype)
    return narrow


def _check_underflow(values: np.ndarray, dtype: np.dtype, coordinates: Coordinates) -> None:
    """A value may round to zero only if its row and its column each hold one that dwarfs it."""
    limits = jnp.finfo(dtype)
    sizes = np.abs(values)
    lost = (sizes > 0) & (sizes < limits.tiny)
    if not any(isinstance(indices, jax.core.Tracer) for indices in coordinates):
        negligible = np.ones(values.shape, bool)
        for indices in coordinates:
            _, lines = np.unique(np.asarray(indices), return_inverse=True)
            largest = np.zeros(lines.max() + 1, sizes.dtype)
            np.fmax.at(largest, lines, sizes)
            negligible &= sizes <= limits.eps * largest[lines]
        lost &= ~negligible
    _refuse_lost(values, lost, dtype)


def sum_duplicates(
    rows: np.ndarray, columns: np.ndarray, known: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, columns and row pointers of these entries. Those at one place add up, and booleans by `or`."""
    wide = known.astype(_widest(known.dtype), copy=False)
    m = scipy.sparse.csr_array((wide, (rows, columns)), shape)  # A counting sort, which also adds duplicates.
    if m.nnz < len(wide) and not _surely_adds_up(wide):
        halves = scipy.sparse.csr_array((wide / 2, (rows, columns)), shape).data
        with np.errstate(invalid="ignore"):
            overflowed = np.abs(halves - m.data / 2) > (2**62 if wide.dtype.kind in "iu" else np.finfo(float).max)
        if overflowed.any():
            raise ValueError(f"the values at one place add up to more than {wide.dtype} can hold; scale them down")
    return _narrowed(m.data, known.dtype), m.indices, m.indptr


def _widest(dtype: np.dtype) -> np.dtype:
    """The dtype in which duplicates are added."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64)
    return np.dtype({"i": np.int64, "u": np.uint64, "c": np.complex128}.get(dtype.kind, dtype))


def _surely_adds_up(wide: np.ndarray) -> bool:
    """Whether even the sum of all the values fits their dtype."""
    if wide.dtype.kind not in "iuf":
        return True
    limit = np.finfo(wide.dtype).max if wide.dtype.kind == "f" else np.iinfo(wide.dtype).max
    return max(-float(wide.min()), float(wide.max())) < limit / len(wide)
