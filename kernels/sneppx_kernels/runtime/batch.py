"""Ways over a kernel's batch axes that do not copy what the examples share."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from sneppx_kernels.runtime.operands import Operand

Results = TypeVar("Results")


class Examples(NamedTuple):
    """An operand with its batch axes merged into one. Example `n` reads row `n // run % len(rows)`."""

    rows: Array
    run: int

    @classmethod
    def of(cls, x: Array, batch: tuple[int, ...]) -> "Examples":
        own = [axis for axis in range(len(batch)) if x.shape[axis] != 1]
        first, last = (own[0], own[-1] + 1) if own else (0, 0)
        example = x.shape[len(batch) :]
        # Only a shared axis between two that are not shared has to be written out.
        x = jnp.broadcast_to(x, (*x.shape[:first], *batch[first:last], *x.shape[last:]))
        return cls(x.reshape(prod(batch[first:last]), *example), prod(batch[last:]))

    def row(self, example: Array) -> Array | int:
        return lax.rem(lax.div(example, self.run), len(self.rows)) if len(self.rows) > 1 else 0


def over_batch(function: Callable[..., Results], batch: tuple[int, ...], *operands: Operand) -> Results:
    """`function`, which is written for one example, over the batch axes."""
    arrays, structure = jax.tree.flatten(operands)

    def on_arrays(*arrays: Array) -> Results:
        return function(*jax.tree.unflatten(structure, arrays))

    mapped = on_arrays
    for axis in reversed(range(len(batch))):
        in_axes = [None if x.shape[axis] == 1 else 0 for x in arrays]
        mapped = jax.vmap(mapped, in_axes, axis_size=batch[axis])
        arrays = [x.squeeze(axis) if x.shape[axis] == 1 else x for x in arrays]
    return mapped(*arrays)


def common_batch(rank: int, *operands: Operand) -> tuple[int, ...]:
    """The part of a batch with `rank` axes along which these operands differ."""
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(operands)))
