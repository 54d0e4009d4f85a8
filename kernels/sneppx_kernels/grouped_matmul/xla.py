"""The definition of the grouped product, at a cost that follows the rows and not the number of groups.

Each group is padded to whole tiles of rows, which turns the work into one batched product.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int


def product(
    x: Inexact[Array, "rows inner"], w: Inexact[Array, "groups _ _"], ends: Int[Array, " groups"], *, transposed: bool
) -> tuple[Inexact[Array, "rows columns"]]:
    w = w.mT if transposed else w
    rows = len(x)
    groups, _, columns = w.shape
    if 0 in (*x.shape, *w.shape):
        return (jnp.einsum("ri,gic->rc", x, w),)
    height = max(1, rows // (2 * groups))
    tiles = min(rows, (rows + groups * (height - 1)) // height)

    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    heights = -((starts - ends) // height) * height
    padded_ends = jnp.cumsum(heights)
    shifts = padded_ends - heights - starts

    def group_at(boundaries: Array, positions: Array) -> Array:
        return jnp.searchsorted(boundaries[:-1], positions, side="right", method="compare_all")

    slots = jnp.arange(tiles * height).reshape(tiles, height)
    owner = group_at(padded_ends, slots[:, 0])
    source = slots - shifts[owner, None]
    filled = (source < ends[owner, None])[..., None]
    # Masking both sides keeps one group's infinities out of the others' gradients.
    blocks = jnp.where(filled, x[jnp.minimum(source, rows - 1)], 0)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    matrices = jnp.where(filled[:, :1], w[owner], 0)
    products = jnp.matmul(blocks, matrices, preferred_element_type=wide).reshape(-1, columns)

    row = jnp.arange(rows)
    result = products[jnp.minimum(row + shifts[group_at(ends, row)], len(products) - 1)]
    return (jnp.where((row < ends[-1])[:, None], result, 0).astype(x.dtype),)


def outer(
    x: Inexact[Array, "rows inner"], y: Inexact[Array, "rows columns"], ends: Int[Array, " groups"]
) -> tuple[Inexact[Array, "groups inner columns"]]:
    """`x[group].T @ y[group]` for each group: the transpose of `product` in `w`."""
    w = jnp.zeros_like(x, shape=(len(ends), x.shape[1], y.shape[1]))
    _, pullback = jax.vjp(lambda w: product(x, w, ends, transposed=False), w)
    return pullback((y,))


def dense_product(x: Array, w: Array, _: Array, *, transposed: bool) -> tuple[Array]:
    """`product` for one group that holds every row."""
    return (x @ (w[0].T if transposed else w[0]),)


def dense_outer(x: Array, y: Array, _: Array) -> tuple[Array]:
    return ((x.T @ y)[None],)
