"""Add terms into the rows of a result, in plain JAX.

Added one after another in float32, two million equal terms come out several percent wrong: each is rounded to the
precision of the growing sum, and always in the same direction.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Shaped


def sums_by_target(
    terms: Shaped[Array, "terms width"], targets: Int[Array, " terms"], size: int, long: bool
) -> Shaped[Array, "size width"]:
    """Row i is the sum of the terms whose target is i. Target `size` drops a term. `long` says that many share one."""
    if terms.dtype not in (jnp.float32, jnp.complex64):
        return _sequential_sums(terms, targets, size)
    with_float64 = functools.partial(_double_precision_sums, size=size)
    without_float64 = functools.partial(pairwise_sums if long else _sequential_sums, size=size)
    return lax.platform_dependent(terms, targets, cpu=with_float64, cuda=with_float64, default=without_float64)


def in_float64(product: Callable[[Array, Array], Array], values: Array, x: Array) -> Array:
    """`product(values, x)` by a kernel's float64 version, whether or not x64 mode is on."""
    with jax.enable_x64():
        return product(values.astype(jnp.float64), x.astype(jnp.float64)).astype(x.dtype)


def _sequential_sums(terms: Array, targets: Array, size: int) -> Array:
    return jnp.zeros_like(terms, shape=(size, terms.shape[1])).at[targets].add(terms, mode="drop")


def _double_precision_sums(terms: Array, targets: Array, size: int) -> Array:
    with jax.enable_x64():
        wide = terms.astype(jnp.complex128 if jnp.iscomplexobj(terms) else jnp.float64)
        return _sequential_sums(wide, targets, size).astype(terms.dtype)


def pairwise_sums(
    terms: Shaped[Array, "terms width"], targets: Int[Array, " terms"], size: int
) -> Shaped[Array, "size width"]:
    """The same sums as a tree, whose rounding grows only with the logarithm of their length."""
    targets, order = lax.sort_key_val(targets, jnp.arange(len(targets), dtype=jnp.int32))

    def double_reach(step: Array, sums: Array) -> Array:
        """Each term holds the sum of the `2 ** step` that start with it, as far as they have its target."""
        reach = jnp.left_shift(1, step).astype(jnp.int32)
        in_range = jnp.arange(len(targets), dtype=jnp.int32) < len(targets) - reach
        same_target = in_range & (jnp.roll(targets, -reach) == targets)
        return sums + jnp.where(same_target[:, None], jnp.roll(sums, -reach, axis=0), 0)

    sums = lax.fori_loop(0, len(targets).bit_length(), double_reach, terms[order])
    is_first = jnp.diff(targets, prepend=-1) != 0
    return _sequential_sums(sums, jnp.where(is_first, targets, size), size)
