"""The grouped product as the ragged product that XLA has natively on TPUs.

It leaves open what rows after the last group and empty groups give, so those are zeroed here.
"""

import functools
from collections.abc import Callable, Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from sneppx_kernels.runtime import dispatch
from sneppx_kernels.runtime.batch import Examples

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("float32", "bfloat16"))


def uncovered(*operands: Array, **_: object) -> str | None:
    if any(x.size == 0 for x in operands):
        return "it takes no empty array"
    if not jax.config.values["jax_ragged_dot_use_ragged_dot_instruction"]:
        return "jax_ragged_dot_use_ragged_dot_instruction is off, so JAX would copy the rows for each group"
    return None


def _ragged_dot(a: Array, b: Array, ends: Array, contracting: tuple[int, int], group_axes: list[int]) -> Array:
    """The rows of `a` are ragged. These are the three forms of `lax.ragged_dot` and its gradients."""
    a_axis, b_axis = contracting
    axes = lax.RaggedDotDimensionNumbers((([a_axis], [b_axis]), ([], [])), [0], group_axes)
    return lax.ragged_dot_general(a, b, _sizes(ends), axes, preferred_element_type=jnp.float32).astype(a.dtype)


def _sizes(ends: Array) -> Array:
    return jnp.diff(ends, prepend=jnp.zeros(1, ends.dtype))


def _in_groups(rows: Array, ends: Array) -> Array:
    return jnp.where((jnp.arange(len(rows)) < ends[-1])[:, None], rows, 0)


def _for_each_example(function: Callable[..., Array], batch: tuple[int, ...], *operands: Array) -> Sequence[Array]:
    """A loop, since a ragged product with batch axes would need a copy of shared weights for each example."""
    examples = [Examples.of(x, batch) for x in operands]

    def on_example(index: Array) -> Array:
        return function(*(x.rows[x.row(index)] for x in examples))

    indices = jnp.arange(prod(batch))
    results = on_example(indices[0])[None] if len(indices) == 1 else lax.map(on_example, indices)
    return [results.reshape(batch + results.shape[1:])]


def product(x: Array, w: Array, ends: Array, *, transposed: bool, batch: tuple[int, ...]) -> Sequence[Array]:
    def one(x: Array, w: Array, ends: Array) -> Array:
        return _in_groups(_ragged_dot(x, w, ends, (1, 2 if transposed else 1), group_axes=[0]), ends)

    return _for_each_example(one, batch, x, w, ends)


def outer(x: Array, y: Array, ends: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    def one(x: Array, y: Array, ends: Array) -> Array:
        sums = _ragged_dot(_in_groups(x, ends), _in_groups(y, ends), ends, (0, 0), group_axes=[])
        return jnp.where((_sizes(ends) > 0)[:, None, None], sums, 0)

    return _for_each_example(one, batch, x, y, ends)
