"""What takes the place of a `dot_general` or a convolution that goes to the chip."""

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sneppx_jax.photonic import emulation, products
from sneppx_jax.photonic.assignment import Ranges, with_ranges
from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.origins import Side
from sneppx_jax.photonic.placements import Placement
from sneppx_jax.rewrite.evaluation import Plan, Replacement
from sneppx_jax.rewrite.programs import result_type, run_unchanged


@dataclass(frozen=True)
class ProductCall:
    """One run of a product, with its operands."""

    placement: Placement
    key: Array | None
    lhs: Array
    rhs: Array
    index: int | Array  # Of its layer within a stack.
    experts: Array | None  # Which stored matrix each of a batch of products has, if not those in order.

    @property
    def dtype(self) -> jnp.dtype:
        return result_type(self.placement.site.equation).dtype

    def digital(self) -> Array:
        (y,) = run_unchanged(self.placement.site.equation, [self.lhs, self.rhs])
        return y

    def on_chip(self, chip: Chip) -> Array:
        product = _attend if self.scales_tokens(chip) else _linear
        return self.by(functools.partial(self._each_pair, product, chip), chip)

    def with_own_chip(self, compute: Callable[[Chip], Array], chips: Sequence[Chip | None], ranges: Ranges) -> Array:
        """`compute` of this layer's chip, of those of its stack, or the digital product where that is None."""

        def branch(indices: list[int]) -> Array:
            chip = _picked([chips[index] for index in indices], indices, self.index)
            return self.digital() if chip is None else compute(self._as_own(chip, ranges))

        # Chips that differ only in their numbers run the same program.
        alike: dict[jax.tree_util.PyTreeDef, list[int]] = {}
        for index in self.placement.indices:
            alike.setdefault(jax.tree.structure(chips[index]), []).append(index)
        branches = [functools.partial(branch, indices) for indices in alike.values()]
        if len(branches) == 1:
            return branches[0]()
        branch_of_layer = np.zeros(len(chips), np.int32)
        for number, indices in enumerate(alike.values()):
            branch_of_layer[indices] = number
        return lax.switch(jnp.asarray(branch_of_layer)[self.index], branches)

    def _as_own(self, chip: Chip, ranges: Ranges) -> Chip:
        """The chip with this layer's ranges, noise and cells, and `input_range` on the features wherever they come."""
        placement = self.placement
        chip = with_ranges(chip, ranges, placement.layer, self.index)
        stack_number = np.array(zlib.crc32(placement.layer.encode()), np.uint32)
        chip = chip.for_layer(stack_number).for_layer(self.index)
        if chip.key is not None:
            chip = chip._replace(key=self.key)
        return chip if placement.first_side == placement.features_side else chip.with_ranges_swapped()

    def scales_tokens(self, chip: Chip) -> bool:
        """Whether this is attention, whose values would share a range along the tokens."""
        return self.placement.attention is not None and chip.depends_on_ranges and chip.weight_range is None

    def by(self, multiply: products.Multiply, chip: Chip) -> Array:
        """The product, computed by `multiply` from the batches of matrices that this chip is to get."""
        equation = self.placement.site.equation
        attention = self.placement.attention
        if equation.primitive.name != "dot_general":
            return products.convolution(multiply, self.lhs, self.rhs, equation.params).astype(self.dtype)
        if attention is not None and self.scales_tokens(chip):
            multiply = products.in_column_groups(multiply, attention.value_width)
        if self.placement.first_side == Side.RIGHT:
            multiply = products.with_operands_swapped(multiply)
        y = products.dot_general(multiply, self.lhs, self.rhs, equation.params["dimension_numbers"])
        return y.astype(self.dtype)

    def _each_pair(self, product: Callable[..., Array], chip: Chip, x: Array, w: Array, transposed: bool) -> Array:
        """Each pair of matrices has noise of its own, and each stored matrix cells of its own."""
        if self.dtype.itemsize > x.dtype.itemsize:  # The result has the dtype of `x`.
            x = x.astype(self.dtype)
        pairs = x.shape[0]
        numbers = jnp.arange(pairs)
        matrices = numbers if self.experts is None or self.experts.size != pairs else jnp.ravel(self.experts)

        def own_cells(matrix: Array) -> Chip:
            return chip.for_layer(matrix) if self.placement.has_stored_weights else chip

        def one_pair(number: Array, matrix: Array, x: Array, w: Array) -> Array:
            return product(x, w, own_cells(matrix).fold_in(number), transposed)

        if pairs == 1:
            return product(x[0], w[0], own_cells(matrices[0]), transposed)[None]
        return jax.vmap(one_pair)(numbers, matrices, x, w)


def _picked(chips: Sequence[Chip | None], indices: Sequence[int], index: int | Array) -> Chip | None:
    """Of chips with the same structure, which belong to the layers `indices`, that of the layer `index`."""
    if all(chip is chips[0] for chip in chips):
        return chips[0]
    position = jnp.argmax(jnp.asarray(indices) == index)
    return jax.tree.map(lambda *leaves: jnp.stack([jnp.asarray(leaf) for leaf in leaves])[position], *chips)


def _linear(x: Array, w: Array, chip: Chip, transposed: bool) -> Array:
    return emulation.linear(x, w, chip, backend=None, transposed=transposed)


def _attend(weights: Array, values: Array, chip: Chip, transposed: bool) -> Array:
    return emulation.attend(weights, values.T if transposed else values, chip)


def plan(placements: Iterable[Placement], compute: Callable[[ProductCall], Array]) -> Plan:
    """Replace these products by `compute`."""
    return {placement.site.path: _replacement(placement, compute) for placement in placements}


def _replacement(placement: Placement, compute: Callable[[ProductCall], Array]) -> Replacement:
    traced_starts = [pick.start for pick in placement.picks if not isinstance(pick.start, int)]
    gathered = [] if placement.experts is None else [placement.experts]

    def run(key: Array | None, lhs: Array, rhs: Array, *numbers: Array) -> list[Array]:
        unread = iter(numbers)
        index: int | Array = 0
        for start, count, size in placement.picks:
            if isinstance(start, int):
                block: int | Array = start // size
            else:  # As a slice does, it stays within the array.
                block = jnp.clip(jnp.int32(next(unread)).reshape(()) // size, 0, count - 1)
            index = index * count + block
        return [compute(ProductCall(placement, key, jnp.asarray(lhs), jnp.asarray(rhs), index, next(unread, None)))]

    return Replacement(run, [*placement.site.equation.invars, *traced_starts, *gathered])
