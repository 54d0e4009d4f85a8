"""Elementwise primitives in NumPy, to work out values that are known while tracing without compiling anything."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}

ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **COMPARISONS,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "convert_element_type": np.asarray,
    "stop_gradient": np.asarray,
    "pvary": np.asarray,
}


def is_real(array: object) -> bool:
    """Whether this is the type of an array of booleans, integers or real floats, and not of keys or tokens."""
    kinds = jnp.bool, jnp.integer, jnp.floating
    return isinstance(array, ShapedArray) and any(jnp.issubdtype(array.dtype, kind) for kind in kinds)


def fold(op: str, operands: Sequence[np.ndarray], result: ShapedArray) -> np.ndarray | None:
    """The primitive's result, or None where NumPy may not agree with XLA."""
    if op not in ELEMENTWISE or not is_real(result):
        return None
    if jnp.issubdtype(result.dtype, jnp.integer):
        from_floats = any(jnp.issubdtype(x.dtype, jnp.floating) for x in operands)
        if from_floats or op in ("div", "pow"):
            return None
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[op](*operands)).astype(result.dtype)
