"""Causal self-attention with rotary positions.

Args:
    width: The channels of the input and the output.
    options: The heads, the window and the rotary positions.
    batch: The number of sequences.
    max_length: The most tokens in each.
    x: Sequences, as `[batch, time, width]`.
    cache: From `init_state` or an earlier call.
    segment_ids: Each token's document, for packed rows.
    counts: How many of each row's tokens are not padding. By default all.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sneppx_jax import ops
from sneppx_jax._core.checks import check_array, check_int
from sneppx_jax._core.history import checked_segment_ids
from sneppx_jax._core.module import Module
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax._settings.stages import AttentionOptions
from sneppx_jax.layers import Linear, RMSNorm
from sneppx_jax.lm import KVCache
from sneppx_jax.lm.protocol import Counts
from sneppx_kernels.runtime.dispatch import BackendName


class AttentionLayer(Module):
    """`x` plus self-attention on the normalised `x`."""

    def __init__(self, width: int, options: AttentionOptions, *, rngs: nnx.Rngs) -> None:
        self.options = options
        self.head_dim = options.head_dim(width)
        self.norm = RMSNorm(width, rngs=rngs)
        self.q = Linear(width, width, rngs=rngs)
        self.k = Linear(width, options.kv_heads * self.head_dim, rngs=rngs)
        self.v = Linear(width, options.kv_heads * self.head_dim, rngs=rngs)
        self.out = Linear(width, width, rngs=rngs)
        self.q_norm = RMSNorm(self.head_dim, rngs=rngs) if options.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, rngs=rngs) if options.qk_norm else None

    def init_state(self, batch: int, max_length: int | None = None) -> KVCache:
        """An empty cache for `max_length` tokens. With a window, None serves any length."""
        if max_length is not None:
            check_int(1, max_length=max_length)
        limits = [limit for limit in (max_length, self.options.window) if limit is not None]
        if not limits:
            raise ValueError("max_length is required, because attention has no window")
        dtype = self.k.kernel.dtype
        return KVCache.empty(batch, min(limits), self.options.kv_heads, self.head_dim, dtype, segments=True)

    @automatically_sharded
    def __call__(
        self,
        x: Float[Array, "batch time width"],
        cache: KVCache | None = None,
        *,
        segment_ids: Int[Array, "batch time"] | None = None,
        counts: Counts | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Float[Array, "batch time width"], KVCache | None]:
        """The output and, given a cache, that cache with the first `counts` tokens of each row added."""
        batch, time, _ = check_array("x", x, "batch time width", width=self.q.in_features)
        options = self.options
        u = self.norm(x, backend)
        q = self.q(u, backend).reshape(batch, time, options.num_heads, self.head_dim)
        k = self.k(u, backend).reshape(batch, time, options.kv_heads, self.head_dim)
        v = self.v(u, backend).reshape(batch, time, options.kv_heads, self.head_dim)
        if self.q_norm and self.k_norm:
            q = self.q_norm(q, backend)
            k = self.k_norm(k, backend)
        if cache is None:
            q = ops.rope(q, options.rope_theta)
            k = ops.rope(k, options.rope_theta)
            y = ops.attention(q, k, v, causal=True, window=options.window, segment_ids=segment_ids, backend=backend)
            return x + self.out(y.reshape(x.shape), backend), None

        if counts is None:
            counts = np.full(batch, time, np.int32)
        segment_ids = checked_segment_ids(segment_ids, batch, time)
        is_ring = cache.capacity == options.window
        self._check_cache(cache, counts, is_ring)
        q = ops.rope(q, options.rope_theta, cache.length)
        k = ops.rope(k, options.rope_theta, cache.length)
        y, cache = cache.attend(
            q, k, v, counts, window=options.window, ring=is_ring, segment_ids=segment_ids, backend=backend
        )
        return x + self.out(y.reshape(x.shape), backend), cache.advanced(counts)

    def _check_cache(self, cache: KVCache, counts: Counts, is_ring: bool) -> None:
        sizes = {"batch": len(counts), "heads": self.options.kv_heads, "dim": self.head_dim}
        check_array("state", cache.k, "batch layers capacity heads dim", jnp.floating, **sizes)
        lengths = cache.length + counts
        if not is_ring and not isinstance(lengths, jax.core.Tracer) and (lengths > cache.capacity).any():
            raise ValueError(f"state was made for max_length={cache.capacity}, and this call reaches {lengths.max()}")
