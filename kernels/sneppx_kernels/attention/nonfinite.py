"""Keep a NaN or an infinity from the queries that do not see it, in plain JAX.

A hidden key has a weight of 0, but 0 times NaN is NaN. So a *broken* query, key or value, one with an element that is
not finite, enters the products as zeros, and the results that it should have reached are spoiled afterwards.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def broken(x: Float[Array, "*rows dim"]) -> Bool[Array, " *rows"]:
    return ~jnp.isfinite(x).all(-1)


def zeroed(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x` with zeros for the elements that are not finite."""
    return jnp.where(jnp.isfinite(x), x, 0)


def spoil(out: Float[Array, "*rows dim"], rows: Bool[Array, " *rows"]) -> Float[Array, "*rows dim"]:
    """Make these rows NaN. A cotangent of zero stays zero there, as for padding, and any other overflows."""
    wide = jnp.promote_types(out.dtype, jnp.float32)
    factor = jnp.where(rows[..., None], jnp.finfo(wide).max, 1).astype(wide)
    return (out.astype(wide) * factor * factor + jnp.where(rows[..., None], jnp.nan, 0)).astype(out.dtype)
