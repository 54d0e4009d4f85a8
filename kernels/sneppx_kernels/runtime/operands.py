"""A kernel's operands by name, and the flat list of arrays that a JAX primitive takes in their place."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray

Operand: TypeAlias = Any
"""An array, None if it is absent, or a named tuple of these. In a rule, a stand-in may take an array's place."""

Abstract: TypeAlias = Array | ShapeDtypeStruct | ShapedArray
"""An array of which only the shape and the dtype are read."""

Static: TypeAlias = Any
"""The value of a kernel's parameter, which is hashable and known while tracing."""

Ranks = Mapping[str, int | tuple[int, ...]]
"""Each operand's name, with its rank in one example or with a named tuple of ranks."""


class Signature:
    """Names the arrays of a kernel. The field `q` of an operand `x` is called "x.q"."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks: dict[str, Operand] = dict(ranks)
        self.array_ranks: dict[str, int] = self.flatten(ranks)

    def flatten(self, operands: Mapping[str, Operand]) -> dict[str, Operand]:
        """The arrays that are present, by name, in the order of the signature."""
        arrays = {}
        for name in self.ranks:
            operand = operands.get(name)
            if isinstance(operand, tuple):
                for field in self.ranks[name]._fields:
                    arrays[f"{name}.{field}"] = getattr(operand, field)
            else:
                arrays[name] = operand
        return {name: array for name, array in arrays.items() if array is not None}

    def nest(self, arrays: Mapping[str, Operand]) -> list[Operand]:
        """The operands that these arrays make up, with None for each array that is missing."""
        operands = []
        for name, rank in self.ranks.items():
            if isinstance(rank, int):
                operands.append(arrays.get(name))
            else:
                operands.append(rank._make(arrays.get(f"{name}.{field}") for field in rank._fields))
        return operands

    def absent(self, arrays: Mapping[str, Operand]) -> tuple[str, ...]:
        return tuple(name for name in self.array_ranks if name not in arrays)

    def name(self, values: Sequence[Operand], absent: Sequence[str]) -> dict[str, Operand]:
        """Give a primitive's arguments their names."""
        present = [name for name in self.array_ranks if name not in absent]
        return dict(zip(present, values, strict=True))

    def unflatten(self, values: Sequence[Operand], absent: Sequence[str]) -> list[Operand]:
        """The operands that a primitive's arguments make up."""
        return self.nest(self.name(values, absent))
