"""On a CPU, attention's decoding kernel reads the cache."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from sneppx_kernels.attention.cpu_decode import decode
from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.runtime.bridge import unsupported

__all__ = ["forward", "unsupported"]


def forward(
    q: Array, k: Array, v: Array, cache: Cache, *, scale: float, window: int | None, batch: tuple[int, ...]
) -> Sequence[Array]:
    tokens = cache.k.shape[-3] + q.shape[-3]
    reach = min(window or tokens, tokens)
    band = jnp.array([1 - reach, 0], jnp.int32, ndmin=len(batch) + 1)
    out, _ = decode(Operands(q, k, v, band), cache, scale=scale, batch=batch, reach=reach)
    return [out]
