"""Element types, shapes and axes, as users may spell them."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array
from numpy.lib.array_utils import normalize_axis_index

from sneppx_jax._core.checks import check_int

Shape = int | Sequence[int]


class DType(enum.StrEnum):
    """The element types. A member is a string that JAX and NumPy also accept as `dtype=`."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    FLOAT8 = "float8_e4m3fn"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """Resolve a `DType`, a name or a type, refusing a 64-bit one that JAX would narrow to 32 bits.

    Args:
        dtype: A `DType`, a name such as "float32", or a NumPy or Python type.
    """
    if dtype is int or dtype is float or dtype is complex:  # These name no width.
        return jax.dtypes.canonicalize_dtype(dtype)
    resolved = _numeric_dtype(dtype)
    if resolved is None:
        raise TypeError(f"dtype must be a numeric type such as {', '.join(DType)}; got {dtype!r}")
    narrow = jax.dtypes.canonicalize_dtype(resolved)
    if narrow != resolved:
        raise ValueError(
            f"dtype {resolved} needs JAX's 64-bit mode, which is off: use {narrow}, or call "
            "jax.config.update('jax_enable_x64', True) at start-up"
        )
    return resolved


def _numeric_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """NumPy's reading of `dtype`, or None if that is neither a number nor a bool."""
    if dtype is None:  # NumPy would read it as float64.
        return None
    if isinstance(dtype, str) and dtype == "float8":
        dtype = DType.FLOAT8
    try:
        resolved = np.dtype(dtype)
    except (TypeError, ValueError):
        return None
    return resolved if jnp.issubdtype(resolved, jnp.number) or resolved == np.bool else None


def as_shape(sizes: Shape, name: str = "shape") -> tuple[int, ...]:
    """Resolve one size or a sequence of them, refusing a negative one.

    Args:
        sizes: One size, or one for each axis.
        name: The argument's name in an error.
    """
    entries = tuple(sizes) if isinstance(sizes, Sequence | np.ndarray) else (sizes,)
    return tuple(as_size(size, f"{name}[{i}]") for i, size in enumerate(entries))


def as_size(size: int, name: str) -> int:
    """Resolve a size that is not negative. It may be symbolic, as under `jax.export`."""
    if jax.export.is_symbolic_dim(size):
        return size  # type: ignore[return-value]
    check_int(0, **{name: size})
    return int(size)


def as_axis(a: Array, dim: int, name: str = "dim") -> int:
    """Resolve an axis of `a`, where -1 is the last.

    Args:
        a: The array.
        dim: The axis.
        name: The argument's name in an error.
    """
    return normalize_axis_index(dim, jnp.ndim(a), name)
