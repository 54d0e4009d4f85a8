"""Ways over a kernel's batch axes that do not copy what the examples share."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Examples(NamedTuple):
    """An operand with one batch axis, of which each row serves `run` examples in turn, and then again."""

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

    def row(self, example: Any) -> Any:
        return lax.rem(lax.div(example, self.run), len(self.rows)) if len(self.rows) > 1 else 0


def over_batch(function: Callable[..., Any], batch: tuple[int, ...], *operands: Array) -> Any:
    """`function`, which is written for one example, over the batch axes."""
    for axis in reversed(range(len(batch))):
        shared = [x.shape[axis] == 1 for x in operands]
        function = jax.vmap(function, [None if s else 0 for s in shared], axis_size=batch[axis])
        operands = tuple(x.squeeze(axis) if s else x for x, s in zip(operands, shared, strict=True))
    return function(*operands)


def common_batch(rank: int, *operands: Array) -> tuple[int, ...]:
    """The part of a batch with `rank` axes along which these operands differ."""
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in operands))
