"""Look at a value through the transposes, reshapes, broadcasts and casts before it, so that patterns ignore axis order.

A `Factor` is an index, as a letter is in `einsum`. An array's layout gives the factors of each of its axes: one for a
plain axis, several where a reshape has merged them, and none for an axis of size 1.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax.rewrite.graph import Node

FLOATS = np.dtype(jnp.float32), np.dtype(jnp.bfloat16), np.dtype(jnp.float16)
"""The dtypes that the kernels take. A view looks through casts between them."""

Values = Mapping[Node, Array]


@dataclass(eq=False)
class Factor:
    """An index. One that some reshape divides gets `parts`, the major one first."""

    size: int
    parts: tuple["Factor", ...] = ()


Factors = tuple[Factor, ...]
Layout = tuple[Factors, ...]


def leaves(*groups: Iterable[Factor]) -> Factors:
    """The factors of these groups in one row, each replaced by its finest parts."""
    row: list[Factor] = []
    for group in groups:
        for factor in group:
            row.extend(leaves(factor.parts) if factor.parts else [factor])
    return tuple(row)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def without(factors: Iterable[Factor], *removed: Iterable[Factor]) -> Factors:
    unwanted = leaves(*removed)
    return tuple(factor for factor in leaves(factors) if factor not in unwanted)


def among(factors: Iterable[Factor], *allowed: Iterable[Factor]) -> Factors:
    wanted = leaves(*allowed)
    return tuple(factor for factor in leaves(factors) if factor in wanted)


def new_axis(size: int) -> Factors:
    return () if size == 1 else (Factor(size),)


def regroup(factors: Iterable[Factor], shape: Sequence[int]) -> Layout | None:
    """Divide a row of factors among the axes of a shape, as a reshape does. None if their sizes do not line up."""
    pending = list(leaves(factors))
    layout = []
    for size in shape:
        axis = []
        while size > 1:
            factor = pending.pop(0)
            if size % factor.size == 0:
                axis.append(factor)
                size //= factor.size
            elif factor.size % size == 0:
                factor.parts = Factor(size), Factor(factor.size // size)
                pending[:0] = factor.parts
            else:
                return None
        layout.append(tuple(axis))
    return tuple(layout)


@dataclass(frozen=True, eq=False)
class View:
    """A node's value, indexed by factors. It is constant along any factor that its layout lacks."""

    node: Node
    layout: Layout
    dtype: np.dtype  # The narrowest that the value was cast to on its way.

    @classmethod
    def whole(cls, node: Node) -> "View":
        """The node itself, with a new factor for each axis."""
        return cls(node, tuple(map(new_axis, node.type.shape)), node.type.dtype)

    @classmethod
    def through(cls, node: Node, layout: Layout) -> "View":
        """The first node, from this one backwards, that does more than move, repeat or cast elements."""
        dtype = node.type.dtype
        while node.scalar is None and node.type.size and (earlier := _step_back(node, layout)):
            earlier_dtype = earlier[0].type.dtype
            if earlier_dtype != dtype and earlier_dtype.itemsize == dtype.itemsize:
                break  # Neither 16-bit type holds the other's values.
            node, layout = earlier
            dtype = min(dtype, earlier_dtype, key=lambda x: x.itemsize)
        if node.scalar is not None:
            layout = ((),) * len(layout)
        return cls(node, layout, dtype)

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def scalar(self) -> float | None:
        """The value of every element, if that is one known number."""
        return None if self.node.scalar is None else float(self.node.scalar)

    @property
    def factors(self) -> Factors:
        """In the order of the node's own axes."""
        return leaves(*self.layout)

    @property
    def stored(self) -> Factors:
        """The factors in the order in which they will lie in memory, once a kernel has computed the node."""
        return leaves(*(self.layout[axis] for axis in self._stored_axes))

    @property
    def _stored_axes(self) -> Sequence[int]:
        users = self.node.users
        if self.op == "dot_general" and [user.op for user in users] == ["transpose"]:
            return users[0].params["permutation"]  # The kernel writes a product as it is wanted.
        return self.node.order or range(len(self.layout))

    @property
    def operands(self) -> list["View"]:
        """Those of an elementwise operation, which may be scalars or have axes of size 1."""
        views = []
        for operand in self.node.operands:
            sizes = operand.type.shape
            layout = tuple(axis if size > 1 else () for axis, size in zip(self.layout, sizes, strict=False))
            views.append(View.through(operand, layout))
        return views

    def opened(self) -> "View":
        """What the node computes, if it is a call with a `definition`. Otherwise this view."""
        return View.through(self.node.definition, self.layout) if self.node.definition else self

    def pairs(self, *ops: str) -> list[tuple["View", "View"]]:
        """The operands in both orders, if the node is one of these commutative operations. Otherwise none."""
        if self.op not in ops:
            return []
        first, second = self.operands
        return [(first, second), (second, first)]

    def summands(self) -> Sequence[tuple["View", "View | None"]]:
        """The terms of a sum in both orders. Anything else is a sum of itself and None."""
        return self.pairs("add") if self.op == "add" else [(self, None)]

    def reduced(self) -> tuple["View", Factors]:
        """The operand of a reduction, and the new factors of the axes that it removes."""
        (operand,) = self.node.operands
        removed = {axis: new_axis(operand.type.shape[axis]) for axis in self.node.params["axes"]}
        kept = iter(self.layout)
        layout = tuple(removed[axis] if axis in removed else next(kept) for axis in range(operand.type.ndim))
        return View.through(operand, layout), leaves(*removed.values())

    def multiplied(self) -> tuple["View", "View", Factors]:
        """The operands of a `dot_general`, and the new factors that it sums over."""
        summed_axes, batch_axes = self.node.params["dimension_numbers"]
        summed = [new_axis(self.node.operands[0].type.shape[axis]) for axis in summed_axes[0]]
        batch = self.layout[: len(batch_axes[0])]
        free = iter(self.layout[len(batch) :])
        views = []
        for operand, own_summed, own_batch in zip(self.node.operands, summed_axes, batch_axes, strict=True):
            known = dict(zip([*own_summed, *own_batch], [*summed, *batch], strict=True))
            layout = tuple(known[axis] if axis in known else next(free) for axis in range(operand.type.ndim))
            views.append(View.through(operand, layout))
        return views[0], views[1], leaves(*summed)

    def equals(self, other: "View", along: Iterable[Factor] | None = None) -> bool:
        """Whether both are one array, indexed alike. With `along`, only those factors need lie in the same places."""
        if self.node.number != other.node.number or self.dtype != other.dtype:
            return False
        compared = leaves(self.factors, other.factors) if along is None else leaves(along)
        return all(self._stride(factor) == other._stride(factor) for factor in compared)

    def _stride(self, factor: Factor) -> int:
        factors = self.factors
        return size_of(factors[factors.index(factor) + 1 :]) if factor in factors else 0

    def read(self, values: Values, *axes: Factors, broadcast: bool = True) -> Array:
        """The array with these axes. Without `broadcast`, an axis along which it is constant has size 1."""
        x = jnp.transpose(values[self.node], self._stored_axes) if self.node.scalar is None else self.node.scalar
        if not broadcast:
            axes = tuple(axis if among(axis, self.factors) else () for axis in axes)
        return rearrange(jnp.asarray(x).astype(self.dtype), self.stored, axes)

    def write(self, x: Array, *axes: Factors) -> Array:
        """The node's value, from an array with these axes.

        It ends with the transpose that `read` undoes first. XLA cancels two only if no reshape lies between them.
        """
        stored = rearrange(x, leaves(*axes), [self.layout[axis] for axis in self._stored_axes])
        return stored.astype(self.node.type.dtype).transpose(np.argsort(self._stored_axes).tolist())


def widest(*views: View) -> np.dtype:
    """A dtype that holds the values of all these."""
    return functools.reduce(jnp.promote_types, (view.dtype for view in views))


def rearrange(x: Array, factors: Factors, axes: Sequence[Factors]) -> Array:
    """Give these axes to an array whose elements lie in the order of `factors`, repeating it along any other factor."""
    wanted = leaves(*axes)
    present = among(wanted, factors)
    if present != factors:
        x = x.reshape([factor.size for factor in factors])
        x = x.transpose([factors.index(factor) for factor in present])
    if present != wanted:
        x = x.reshape([factor.size if factor in present else 1 for factor in wanted])
        x = jnp.broadcast_to(x, [factor.size for factor in wanted])
    return x.reshape([size_of(axis) for axis in axes])


def _step_back(node: Node, layout: Layout) -> tuple[Node, Layout] | None:
    """The operand whose elements a node only moves, repeats or casts, with its layout."""
    if not node.operands or node.is_replaced:
        return None
    operand = node.operands[0]
    params = node.params
    if node.op == "transpose":
        return operand, tuple(layout[axis] for axis in np.argsort(params["permutation"]))
    if node.op == "broadcast_in_dim":
        kept = zip(params["broadcast_dimensions"], operand.type.shape, strict=True)
        return operand, tuple(layout[axis] if size > 1 else () for axis, size in kept)
    if node.op == "convert_element_type" and node.type.dtype in FLOATS and operand.type.dtype in FLOATS:
        return operand, layout
    if node.op == "select_n" and operand.scalar is not None:
        return node.operands[1 + int(operand.scalar)], layout
    if node.op == "tile":
        copies = zip(layout, params["reps"], operand.type.shape, strict=True)
        halves = [regroup(axis, (count, size)) for axis, count, size in copies]
        return None if None in halves else (operand, tuple(half[1] for half in halves if half))
    if _keeps_order(node):
        regrouped = regroup(leaves(*layout), operand.type.shape)
        return None if regrouped is None else (operand, regrouped)
    return None


def _keeps_order(node: Node) -> bool:
    """Whether the node has its first operand's elements, in their order."""
    if node.op == "reshape":
        return node.params["dimensions"] is None
    if node.op == "gather":  # As in `x.take(0, axis)` for an axis of size 1.
        operand, index = node.operands
        takes_all = node.params["slice_sizes"] == operand.type.shape
        return takes_all and index.type.size == 1 and index.scalar is not None and index.scalar == 0
    return node.op in ("squeeze", "copy")
