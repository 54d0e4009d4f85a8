"""On a CPU, attention's own forward kernels read the cache in place."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from sneppx_kernels.attention.cached.rules import FEW_TOKENS
from sneppx_kernels.attention.cpu import tiled
from sneppx_kernels.attention.cpu_decode import decode
from sneppx_kernels.attention.cpu_options import Settings
from sneppx_kernels.attention.operands import Cache, Operands
from sneppx_kernels.runtime.bridge import unsupported

__all__ = ["forward", "unsupported"]


def forward(
    q: Array, k: Array, v: Array, cache: Cache, *, scale: float, window: int | None, batch: tuple[int, ...]
) -> Sequence[Array]:
    queries = q.shape[-3]
    tokens = cache.k.shape[-3] + queries
    reach = min(window or tokens, tokens)
    band = jnp.array([1 - reach, 0], jnp.int32, ndmin=len(batch) + 1)
    attend = decode if queries <= FEW_TOKENS else tiled
    out, _ = attend(Operands(q, k, v, band), cache, Settings(float(scale)), batch=batch, reach=reach)
    return [out]
