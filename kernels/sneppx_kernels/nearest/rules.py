"""|q - k| ** 2 is least where q . k - |k| ** 2 / 2 is greatest. The result is an index, so it has no derivative."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sneppx_kernels.nearest import xla
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

MAX_KEYS = 2**24
"""The CPU kernel counts keys in float32."""

_best = Kernel(
    "nearest",
    ranks=(2, 2, 1, 1),
    results=lambda queries, keys, bias, first: [first],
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
    return _best(queries, keys, jnp.where(present, -(keys**2).sum(1) / 2, -jnp.inf), first, backend=backend)[0]
