"""|q - k| ** 2 is least where q . k - |k| ** 2 / 2 is greatest. The result is an index, so it has no derivative.

For large keys those two terms cancel in float32, so the search then takes the slower differences themselves.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sneppx_kernels.nearest import xla
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

MAX_KEYS = 2**24
"""The CPU kernel counts keys in float32."""

LARGE = 16
"""The RMS of a large key. Below it, the product ranks mean squared distances to about 1e-4."""

_best = Kernel(
    "nearest",
    ranks={"queries": 2, "keys": 2, "bias": 1, "first": 1, "subtract": 1},
    results=lambda queries, keys, bias, first, subtract: [first],
    xla=xla.best,
    tuned={"cpu": Implementation("sneppx_kernels.nearest.cpu", "best")},
    xla_if_partitioned=True,
)


def nearest(
    queries: Float[Array, "rows dim"],
    keys: Float[Array, "slots dim"],
    present: Bool[Array, " slots"],
    first: Int[Array, " rows"] | None = None,
    *,
    backend: str | None = None,
) -> Int[Array, " rows"]:
    """For each query, the nearest of the present keys from `first` on; -1 if there is none."""
    if len(keys) > MAX_KEYS:
        raise ValueError(f"at most {MAX_KEYS} keys can be searched at once, got {len(keys)}")
    first = jnp.zeros(len(queries), jnp.int32) if first is None else first.astype(jnp.int32)
    if not len(keys):
        return jnp.full_like(first, -1)
    queries, keys = jax.lax.stop_gradient((queries.astype(keys.dtype), keys))
    squares = (keys**2).sum(1)
    subtract = (present & (squares > LARGE**2 * keys.shape[1])).any(keepdims=True)
    bias = jnp.where(present, jnp.where(subtract, 0, -squares / 2), -jnp.inf)
    return _best(queries, keys, bias, first, subtract.astype(jnp.int32), backend=backend)[0]
