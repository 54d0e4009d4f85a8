"""A batch size that is set when a graph runs.

While the graph is built it is one of JAX's symbolic dimensions, so every shape is still inferred and checked.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax

from sneppx_jax import tensor
from sneppx_jax.tensor import Shape

BATCH = cast(int, jax.export.symbolic_shape("batch")[0])  # It does an integer's arithmetic.
"""Stands for the batch size in a shape. It may be multiplied by a positive integer, as in `(16 * BATCH, 64)`."""

BatchShape = Shape | Sequence[int | None]
"""A shape in which None stands for `BATCH`."""

is_symbolic = cast(Callable[[object], bool], jax.export.is_symbolic_dim)


class BatchAxis(NamedTuple):
    """An axis whose size is `factor * BATCH`."""

    axis: int
    factor: int


def none_as_batch(sizes: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(BATCH if size is None else size for size in sizes)


def as_shape(shape: BatchShape) -> tuple[int, ...]:
    """A checked shape, whose only symbolic sizes are multiples of `BATCH`."""
    sizes = tensor.as_shape(none_as_batch(shape) if isinstance(shape, Sequence) else shape)
    for size in filter(is_symbolic, sizes):
        factor_of(size)  # Data shows the batch size only through a multiple.
    return sizes


def factor_of(size: Any) -> int:
    """The `k` of a symbolic size, which must be `k * BATCH`."""
    if size.scope is not BATCH.scope:  # type: ignore[attr-defined]
        raise ValueError(f"the size {size} is not made from sx.graph.BATCH, the only symbolic size of a graph")
    factor = size // BATCH
    if is_symbolic(factor) or factor < 1 or factor * BATCH != size:
        raise ValueError(f"a size must be a number or a positive multiple of the batch size, got {size}")
    return factor


def first_batch_axis(shape: Iterable[int]) -> BatchAxis | None:
    """None for a fixed shape."""
    for axis, size in enumerate(shape):
        if is_symbolic(size):
            return BatchAxis(axis, factor_of(size))
    return None


def mentions_batch(option: object) -> bool:
    """Whether a size, or any in a tuple, depends on the batch size."""
    if isinstance(option, tuple):
        return any(map(mentions_batch, option))
    return is_symbolic(option)


def with_batch_size(option: Any, batch_size: int | None) -> Any:
    """A shape or any other option, with this batch size in the place of `BATCH`."""
    if isinstance(option, tuple):
        return tuple(with_batch_size(entry, batch_size) for entry in option)
    if not is_symbolic(option):
        return option
    assert batch_size is not None
    return factor_of(option) * batch_size
