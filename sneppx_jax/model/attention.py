"""Causal self-attention with rotary positions, and its cache for decoding."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sneppx_jax import ops
from sneppx_jax._checks import check_array, check_int, check_range, known
from sneppx_jax._sharding import automatically_sharded
from sneppx_jax.layers import Linear, RMSNorm
from sneppx_kernels.runtime.dispatch import BackendName


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """How an attention layer works, apart from its width."""

    num_heads: int = 4
    """Query heads; they share the width."""
    num_kv_heads: int | None = None
    """Key and value heads; None means one for each query head."""
    window: int | None = None
    """How many tokens each one sees, itself included; None means all before it."""
    rope_theta: float = 10000.0
    """Base of the rotary positions."""

    def __post_init__(self) -> None:
        check_int(1, num_heads=self.num_heads, num_kv_heads=self.kv_heads)
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads={self.num_heads}, got {self.kv_heads}")
        if self.window is not None:
            check_int(1, window=self.window)
        check_range(0, open_low=True, rope_theta=self.rope_theta)

    @property
    def kv_heads(self) -> int:
        return self.num_heads if self.num_kv_heads is None else self.num_kv_heads

    def head_dim(self, width: int) -> int:
        if width % (2 * self.num_heads):
            raise ValueError(f"width must be a multiple of 2 * num_heads = {2 * self.num_heads}, got {width}")
        return width // self.num_heads


class KVCache(NamedTuple):
    """The latest tokens, oldest first. Until it is full, the first slots are empty."""

    k: Float[Array, "batch capacity kv_heads dim"]
    v: Float[Array, "batch capacity kv_heads dim"]
    segment_ids: Int[Array, "batch capacity"]
    length: Int[Array, ""]  # Tokens so far, including those that have left the cache.


class AttentionLayer(nnx.Module):
    """`x` plus self-attention on the normalised `x`."""

    def __init__(self, width: int, options: AttentionOptions, *, rngs: nnx.Rngs) -> None:
        self.options, self.head_dim = options, options.head_dim(width)
        self.norm = RMSNorm(width, rngs=rngs)
        self.q = Linear(width, width, rngs=rngs)
        self.k = Linear(width, options.kv_heads * self.head_dim, rngs=rngs)
        self.v = Linear(width, options.kv_heads * self.head_dim, rngs=rngs)
        self.out = Linear(width, width, rngs=rngs)

    def init_state(self, batch: int, max_length: int | None = None) -> KVCache:
        """An empty cache for `max_length` tokens. With a window, None serves any length."""
        if max_length is not None:
            check_int(1, max_length=max_length)
        limits = [limit for limit in (max_length, self.options.window) if limit is not None]
        if not limits:
            raise ValueError("max_length is required, because attention has no window")
        capacity = min(limits) - 1
        k, v = jnp.zeros((2, batch, capacity, self.options.kv_heads, self.head_dim), self.k.kernel.dtype)
        return KVCache(k, v, jnp.zeros((batch, capacity), jnp.int32), jnp.int32(0))

    @automatically_sharded
    def __call__(
        self,
        x: Float[Array, "batch time width"],
        cache: KVCache | None = None,
        *,
        segment_ids: Int[Array, "batch time"] | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Float[Array, "batch time width"], KVCache | None]:
        """The output and, given a cache, the next one."""
        batch, time, _ = check_array("x", x, "batch time width", width=self.q.in_features)
        u = self.norm(x, backend)
        q, k, v = (
            f(u, backend).reshape(batch, time, f.out_features // self.head_dim, self.head_dim)
            for f in (self.q, self.k, self.v)
        )
        q, k = (ops.rope(y, self.options.rope_theta, 0 if cache is None else cache.length) for y in (q, k))
        if cache is None:
            y = ops.attention(
                q, k, v, causal=True, window=self.options.window, segment_ids=segment_ids, backend=backend
            )
        else:
            y, cache = self._decode(q, k, v, cache, segment_ids, backend)
        return x + self.out(y.reshape(x.shape), backend), cache

    def _decode(
        self, q: Array, k: Array, v: Array, cache: KVCache, segment_ids: Array | None, backend: BackendName | None
    ) -> tuple[Array, KVCache]:
        batch, time, heads, dim = k.shape
        _, capacity, _, _ = check_array("state", cache.k, "batch capacity heads dim", batch=batch, heads=heads, dim=dim)
        length, window = cache.length + time, self.options.window
        fits = jnp.asarray(window is not None and window <= capacity + 1) | (length <= capacity + 1)
        if not known(fits=fits).get("fits", True):
            raise ValueError(f"state was made for max_length={capacity + 1}, and this call reaches {length}")

        if segment_ids is None:  # Continue the last segment.
            segment_ids = jnp.zeros((batch, time), jnp.int32) + (cache.segment_ids[:, -1:] if capacity else 0)
        check_array("segment_ids", segment_ids, "batch time", jnp.integer, batch=batch, time=time)
        new = k, v, jnp.asarray(segment_ids, jnp.int32)
        k, v, ids = (jnp.concatenate(pair, axis=1) for pair in zip(cache[:3], new, strict=True))
        filled = jnp.arange(capacity + time) >= capacity - cache.length
        y = ops.attention(q, k, v, causal=True, window=window, mask=filled, segment_ids=(new[2], ids), backend=backend)
        # Under jit nothing can raise, so a cache that has lost visible keys gives NaN and not a wrong number.
        return jnp.where(fits, y, jnp.nan), KVCache(k[:, time:], v[:, time:], ids[:, time:], length)
