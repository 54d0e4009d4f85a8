"""Element types, shapes and axes, as users may spell them."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array
from numpy.lib.array_utils import normalize_axis_index

from sneppx_jax._checks import check_int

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
    """Resolve a `DType`, a name or a type, refusing a 64-bit one that JAX would narrow to 32 bits."""
    if dtype is int or dtype is float or dtype is complex:  # These name no width.
        return jax.dtypes.canonicalize_dtype(dtype)
    try:
        resolved = np.dtype(DType.FLOAT8 if isinstance(dtype, str) and dtype == "float8" else dtype)
    except (TypeError, ValueError):
        resolved = None
    if dtype is None or resolved is None or not (jnp.issubdtype(resolved, jnp.number) or resolved == np.bool):
        raise TypeError(f"dtype must be a numeric type such as {', '.join(DType)}; got {dtype!r}")
    if (narrow := jax.dtypes.canonicalize_dtype(resolved)) != resolved:
        raise ValueError(
            f"dtype {resolved} needs JAX's 64-bit mode, which is off: use {narrow}, or call "
            "jax.config.update('jax_enable_x64', True) at start-up"
        )
    return resolved


def as_shape(sizes: Shape, name: str = "shape") -> tuple[int, ...]:
    """Resolve one size or a sequence of them, refusing a negative one. Errors call the argument `name`."""
    entries: tuple[Any, ...] = tuple(sizes) if isinstance(sizes, Sequence | np.ndarray) else (sizes,)
    check_int(0, **{f"{name}[{i}]": size for i, size in enumerate(entries)})
    return tuple(map(int, entries))


def as_axis(a: Array, dim: int, name: str = "dim") -> int:
    """Resolve an axis of `a`, where -1 is the last. Errors call the argument `name`."""
    return normalize_axis_index(dim, jnp.ndim(a), name)
