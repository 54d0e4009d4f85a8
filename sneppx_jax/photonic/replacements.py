"""What takes the place of a `dot_general` or a convolution that goes to the chip."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from sneppx_jax.photonic import emulation, origins, products
from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.origins import Origin, Side
from sneppx_jax.rewrite.evaluation import Replacement
from sneppx_jax.rewrite.programs import result_type


def on_chip(equation: core.JaxprEqn, operands: Sequence[Origin], chip: Chip) -> Replacement:
    """Compute a product on the chip, given where its operands come from."""
    dtype = result_type(equation).dtype

    def compute(key: Array | None, lhs: Array, rhs: Array) -> list[Array]:
        keyed_chip = chip._replace(key=key)
        lhs = jnp.asarray(lhs)
        rhs = jnp.asarray(rhs)
        if equation.primitive.name == "dot_general":
            y = _dot_general(equation, operands, keyed_chip, lhs, rhs)
        else:
            multiply = _batched(_linear, keyed_chip, dtype)
            y = products.convolution(multiply, lhs, rhs, equation.params)
        return [y.astype(dtype)]

    return Replacement(compute, equation.invars)


def _dot_general(equation: core.JaxprEqn, operands: Sequence[Origin], chip: Chip, lhs: Array, rhs: Array) -> Array:
    dtype = result_type(equation).dtype
    attention = origins.find_attention(equation, operands)

    # The chip gives `input_range` to the operand that it gets first, and attention weights always go first.
    first = Side.LEFT if attention is None else attention.weights_side
    if origins.features_side(equation, operands) != first:
        # Errors on stored attention weights would give hidden tokens a weight, so the cells hold the values.
        chip = chip.with_weights_first() if attention is None else chip.with_ranges_swapped()

    values_range_matters = chip.depends_on_ranges and chip.weight_range is None
    if attention is not None and values_range_matters:
        attend = _batched(_attend, chip, dtype)
        multiply = products.in_column_groups(attend, attention.value_width)
    else:
        multiply = _batched(_linear, chip, dtype)
    if first == Side.RIGHT:
        multiply = products.with_operands_swapped(multiply)
    return products.dot_general(multiply, lhs, rhs, equation.params["dimension_numbers"])


def _linear(x: Array, w: Array, chip: Chip, transposed: bool) -> Array:
    return emulation.linear(x, w, chip, backend=None, transposed=transposed)


def _attend(weights: Array, values: Array, chip: Chip, transposed: bool) -> Array:
    return emulation.attend(weights, values.T if transposed else values, chip)


def _batched(product: Callable[..., Array], chip: Chip, dtype: jnp.dtype) -> products.Multiply:
    """Apply a product of two matrices to batches of them, each pair with noise of its own."""

    def one_pair(number: Array, x: Array, w: Array, transposed: bool) -> Array:
        return product(x, w, chip.fold_in(number), transposed)

    def multiply(x: Array, w: Array, transposed: bool) -> Array:
        if dtype.itemsize > x.dtype.itemsize:  # The result has the dtype of `x`.
            x = x.astype(dtype)
        if len(x) == 1:
            return product(x[0], w[0], chip, transposed)[None]
        each_pair = jax.vmap(functools.partial(one_pair, transposed=transposed))
        return each_pair(jnp.arange(len(x)), x, w)

    return multiply
