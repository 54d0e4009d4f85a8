"""Add floats into shared places, with a result that does not depend on the order.

A GPU scatters with atomic operations, whose order changes from run to run, and a float sum changes with it. A maximum
and an integer sum do not. So one scatter finds each sum's largest term, and a second adds the terms as 64-bit
fixed-point numbers below that one's exponent (Demmel and Nguyen 2013). Nothing is sorted.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Inexact, Int

_MINUS_INFINITY = 2**32
"""A sum with infinite terms counts them instead: the positive ones in its low half, the negative ones in its high."""


def fixed_point_sums(
    terms: Inexact[Array, "terms width"], targets: Int[Array, " terms"], size: int, precise: bool = False
) -> Inexact[Array, "size width"]:
    """Row i is the sum of the terms whose target is i. Target `size` drops a term.

    A term keeps 61 - log2(terms) bits below its sum's largest, and twice as many if `precise` or in float64.
    """
    if jnp.iscomplexobj(terms):
        real, imaginary = (fixed_point_sums(part, targets, size, precise) for part in (terms.real, terms.imag))
        return lax.complex(real, imaginary)
    if size == 0 or terms.size == 0:
        return jnp.zeros_like(terms, shape=(size, terms.shape[1]))
    if size > len(terms):
        return _few_sums(terms, targets, size, precise)
    with jax.enable_x64():
        wide = terms.astype(jnp.promote_types(terms.dtype, jnp.float32))
        return _sums(wide, targets, size, precise or wide.dtype == jnp.float64).astype(terms.dtype)


def _few_sums(terms: Array, targets: Array, size: int, precise: bool) -> Array:
    """Most rows get no term, as in a large vocabulary. Each sum is taken in the row of its first term, and moved."""
    count = len(terms)
    first_terms = jnp.full(size + 1, count, jnp.int32).at[targets].min(jnp.arange(count, dtype=jnp.int32))
    sums = fixed_point_sums(terms, first_terms[targets], count, precise)
    return sums.at[first_terms[:size]].get(mode="fill", fill_value=0)


def _sums(terms: Float[Array, "terms width"], targets: Array, size: int, precise: bool) -> Array:
    def add(integers: Array) -> Array:
        totals = jnp.zeros_like(terms, jnp.int64, (size, terms.shape[1]))
        return totals.at[targets].add(integers.astype(jnp.int64), mode="drop")

    largest = _largest_magnitudes(terms, targets, size)
    own_largest = largest.at[targets].get(mode="clip")
    bits = 61 - len(terms).bit_length()  # A term is under 4 units, so no sum reaches 2 ** 63.
    _, per_unit = _power_of_two_below(own_largest)
    scaled = terms * per_unit * 2.0**bits
    rounded = jnp.rint(scaled)

    infinities = jnp.where(terms == -jnp.inf, _MINUS_INFINITY, (terms == jnp.inf).astype(jnp.int64))
    totals = add(jnp.where(jnp.isfinite(own_largest), rounded.astype(jnp.int64), infinities))
    sums = totals.astype(terms.dtype)
    if precise:
        remainders = add(jnp.rint((scaled - rounded) * 2.0**bits))
        sums += remainders.astype(terms.dtype) * 2.0**-bits
    unit, _ = _power_of_two_below(largest)
    sums = sums * 2.0**-bits * unit

    has_positive = totals % _MINUS_INFINITY > 0
    has_negative = totals >= _MINUS_INFINITY
    infinite_sums = jnp.where(has_positive, largest, 0) - jnp.where(has_negative, largest, 0)
    sums = jnp.where(jnp.isinf(largest), infinite_sums, sums)
    return jnp.where(jnp.isnan(largest), largest, sums)


def _as_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def _largest_magnitudes(terms: Array, targets: Array, size: int) -> Array:
    """Read as integers, magnitudes keep their order, with NaN above infinity. A GPU has an atomic maximum for those."""
    bits = _as_bits(terms)
    magnitudes = bits & jnp.iinfo(bits.dtype).max
    largest = jnp.zeros_like(magnitudes, shape=(size, terms.shape[1])).at[targets].max(magnitudes, mode="drop")
    return lax.bitcast_convert_type(largest, terms.dtype)


def _power_of_two_below(x: Array) -> tuple[Array, Array]:
    """It and its reciprocal, within the range where both are normal numbers."""
    info = jnp.finfo(x.dtype)
    bias = info.maxexp - 1
    exponent = jnp.clip(_as_bits(x) >> info.nmant, 1, 2 * bias - 1)
    power = lax.bitcast_convert_type(exponent << info.nmant, x.dtype)
    reciprocal = lax.bitcast_convert_type((2 * bias - exponent) << info.nmant, x.dtype)
    return power, reciprocal
