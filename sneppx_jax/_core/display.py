"""How objects that hold arrays print: with shapes and sizes in place of long lists of numbers.

>>> brief(np.zeros((2, 300), np.float32)), brief(np.arange(3)), brief({"w": np.zeros(500)})
('float32[2,300]', '[0, 1, 2]', '<dict of 4.0 kB>')
"""

import dataclasses
import functools
import inspect
import reprlib
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from rich import filesize

from sneppx_jax._core.trees import nbytes

Record = TypeVar("Record")

_MAX_NUMBERS_SHOWN = 8
_SHORTENED = reprlib.Repr()
_SHORTENED.maxstring = _SHORTENED.maxother = 100


def brief_repr(record_class: type[Record]) -> type[Record]:
    """Give a named tuple or a dataclass that holds arrays or functions a `__repr__` of one line."""
    record_class.__repr__ = _fields_in_brief  # type: ignore[method-assign]
    return record_class


def _fields_in_brief(record: Any) -> str:
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record) if field.repr]
    else:
        names = record._fields
    fields = ", ".join(f"{name}={brief(getattr(record, name))}" for name in names)
    return f"{type(record).__name__}({fields})"


def brief(value: Any) -> str:
    """One short line, whatever the value's size."""
    if _is_array(value):
        return _numbers(value) if _shows_numbers(value) else shape_and_dtype(value)
    if inspect.isroutine(value):
        return f"<function {value.__name__}>"
    if isinstance(value, functools.partial):
        return brief(value.func)
    leaves = jax.tree.leaves(value)
    if any(map(_is_array, leaves)):
        return f"<{type(value).__name__} of {size_of(value)}>"
    if any(map(inspect.isroutine, leaves)):
        return f"<{type(value).__name__}>"
    return _SHORTENED.repr(value)


def shape_and_dtype(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def size_of(tree: PyTree) -> str:
    """The memory of its arrays, such as "1.2 MB"."""
    return filesize.decimal(nbytes([leaf for leaf in jax.tree.leaves(tree) if _is_array(leaf)]))


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _shows_numbers(array: Any) -> bool:
    """Printing must not fail on an array that has no values here, such as one that a step was given to overwrite."""
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct) or jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return False
    if isinstance(array, jax.Array) and (array.is_deleted() or not array.is_fully_addressable):
        return False
    return array.ndim <= 1 and array.size <= _MAX_NUMBERS_SHOWN


def _numbers(array: Any) -> str:
    numbers = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in np.asarray(array).ravel().tolist()]
    return f"[{', '.join(numbers)}]" if array.ndim else numbers[0]
