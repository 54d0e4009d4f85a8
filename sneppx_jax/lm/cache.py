"""The KV cache: the keys and values of the tokens so far."""

from __future__ import annotations

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from sneppx_jax import ops
from sneppx_jax._core.display import brief_repr
from sneppx_jax.lm.protocol import Counts
from sneppx_kernels.attention.cached import codes, rules
from sneppx_kernels.attention.operands import Cache
from sneppx_kernels.quant_matmul.layout import GROUP
from sneppx_kernels.quant_matmul.xla import round_to_int8
from sneppx_kernels.runtime.dispatch import BackendName, is_on_cpu

Heads = Float[Array, "batch time heads dim"]
Stored = Shaped[Array, "batch layers capacity kv_heads dim"]
Scales = Float[Array, "batch layers capacity kv_heads groups"]
SegmentIds = Int[Array, "batch time"]


@brief_repr
class KVCache(NamedTuple):
    """The keys and values of one or more layers. In a compiled loop, or when it is donated, it is updated in place.

    Token `t` lies in slot `t`. A ring buffer keeps only the latest tokens, with token `t` in slot `t % capacity`.
    """

    k: Stored
    v: Stored | None  # None where the keys also serve as values, as in latent attention.
    segment_ids: Int[Array, "batch capacity"] | None  # None unless documents are packed.
    length: Int[Array, " batch"]  # Each row's tokens so far, including those that have left a ring buffer.
    k_scales: Scales | None = None  # Only beside INT8.
    v_scales: Scales | None = None

    @classmethod
    def empty(
        cls,
        batch: int,
        capacity: int,
        kv_heads: int,
        dim: int,
        dtype: DTypeLike = jnp.float32,
        *,
        layers: int = 1,
        values: bool = True,
        segments: bool = False,
    ) -> Self:
        """A cache with no tokens. With `dtype` int8, the keys are float16.

        An error in a key is multiplied by the query and then exponentiated. Qwen2 has channels of keys and queries in
        the hundreds, for which 8 bits are too few.

        Args:
            batch: The number of sequences.
            capacity: The most tokens in each.
            kv_heads: The number of key heads.
            dim: The channels of a head.
            dtype: A floating type, or int8.
            layers: The number of layers that share the arrays.
            values: False stores only keys, which then serve as the values too.
            segments: Also store segment ids, so that packed documents do not see each other.
        """
        is_int8 = jnp.dtype(dtype) == jnp.int8
        slots = batch, layers, capacity, kv_heads
        groups = -(-dim // GROUP)
        return cls(
            k=jnp.zeros((*slots, dim), jnp.float16 if is_int8 else dtype),
            v=jnp.zeros((*slots, dim), dtype) if values else None,
            segment_ids=jnp.zeros((batch, capacity), jnp.int32) if segments else None,
            length=jnp.zeros(batch, jnp.int32),
            v_scales=jnp.zeros((*slots, groups), jnp.float32) if values and is_int8 else None,
        )

    @property
    def capacity(self) -> int:
        return self.k.shape[2]

    def attend(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        counts: Counts | None = None,
        *,
        layer: ArrayLike = 0,
        scale: float | None = None,
        window: int | None = None,
        ring: bool = False,
        segment_ids: SegmentIds | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Heads, Self]:
        """Causal attention over one layer's cached tokens and the new ones, and the cache with the new ones written.

        Call `advanced` once every layer has attended. A row that passes the capacity gives NaN.

        Args:
            q: The new tokens' queries, as `[batch, time, heads, dim]`.
            k: Their keys.
            v: Their values.
            counts: How many of each row's tokens are real, by default all. The rest are padding, and are not stored.
            layer: It may be traced.
            scale: Multiplies the scores. By default `dim ** -0.5`.
            window: How many keys a query sees, its own included. By default all.
            ring: Overwrite the oldest tokens. The capacity must equal the window.
            segment_ids: By default, the new tokens continue the latest document.
        """
        batch, time, _, dim = q.shape
        chex.assert_shape(self.k, (batch, None, None, *k.shape[2:]))
        if ring and window != self.capacity:
            raise ValueError(f"a ring buffer's capacity must equal the window, {window}; got {self.capacity}")
        if segment_ids is not None and self.segment_ids is None:
            raise ValueError("segment_ids need a cache that was made with segments=True")
        if counts is None:
            counts = jnp.full(batch, time, jnp.int32)
        if scale is None:
            scale = dim**-0.5
        if segment_ids is None and self.segment_ids is not None:
            latest = self.segment_ids[jnp.arange(batch), (self.length - 1) % self.capacity]
            segment_ids = jnp.broadcast_to(latest[:, None], (batch, time))
        if not ring:
            # Spoiling the queries joins the pass that made them. Spoiling the result would be one more.
            fits = self.length + counts <= self.capacity
            q = jnp.where(fits[:, None, None, None], q, jnp.nan)

        # Reading only after writing lets XLA do without a copy of the cache.
        written = self._write(k, v, segment_ids, layer, self._slots(time, counts, ring))
        if ring and time > 1:
            mixed = self._read_ring(q, k, v, segment_ids, layer, scale, backend)
        elif ring or segment_ids is not None:
            mixed = written._read_written(q, segment_ids, layer, scale, window, backend)
        else:
            mixed = read_after_writing(written, q, k, v, layer, scale, window, backend)
        return mixed, written

    def advanced(self, counts: ArrayLike) -> Self:
        """The cache with this many more tokens counted in each row.

        Args:
            counts: A number, or one for each row.
        """
        return self._replace(length=self.length + jnp.asarray(counts, jnp.int32))

    def grown(self, capacity: int) -> Self:
        """The same tokens in a larger cache. A ring buffer can grow only before it is full.

        Args:
            capacity: The new capacity, in tokens.
        """

        def pad(x: Array, axis: int) -> Array:
            widths = [(0, 0)] * x.ndim
            widths[axis] = 0, capacity - self.capacity
            return jnp.pad(x, widths)

        k, v, k_scales, v_scales = jax.tree.map(lambda x: pad(x, 2), (self.k, self.v, self.k_scales, self.v_scales))
        segment_ids = None if self.segment_ids is None else pad(self.segment_ids, 1)
        return type(self)(k, v, segment_ids, self.length, k_scales, v_scales)

    def _slots(self, time: int, counts: Counts, ring: bool) -> Int[Array, "batch time"]:
        """Where each new token goes. One that is not to be kept gets a slot beyond the capacity."""
        offsets = jnp.arange(time, dtype=jnp.int32)[None]
        slots = self.length[:, None] + offsets
        is_kept = offsets < counts[:, None]
        if ring:
            slots %= self.capacity
            is_kept &= offsets >= counts[:, None] - self.capacity
        return jnp.where(is_kept, slots, self.capacity + self.length[:, None] + offsets)

    def _write(self, k: Heads, v: Heads, segment_ids: SegmentIds | None, layer: ArrayLike, slots: Array) -> Self:
        rows = jnp.arange(len(slots))[:, None]

        def put(old: Array, new: Array, *index: ArrayLike) -> Array:
            place = old.at[rows, *index]
            return place.set(new.astype(old.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False)

        def store(stored: Stored, scales: Scales | None, new: Heads) -> tuple[Stored, Scales | None]:
            if scales is None:
                return put(stored, new, layer, slots), None
            integers, new_scales = round_to_int8(new)
            return put(stored, integers, layer, slots), put(scales, new_scales, layer, slots)

        keys, k_scales = store(self.k, self.k_scales, k)
        cache = self._replace(k=keys, k_scales=k_scales)
        if self.v is not None:
            values, v_scales = store(self.v, self.v_scales, v)
            cache = cache._replace(v=values, v_scales=v_scales)
        if self.segment_ids is not None and segment_ids is not None:
            cache = cache._replace(segment_ids=put(self.segment_ids, segment_ids, slots))
        return cache

    def _floats(self, layer: ArrayLike, dtype: DTypeLike) -> tuple[Stored, Stored]:
        """Every slot of one layer's keys and values, with an axis of that one layer."""

        def floats(stored: Stored, scales: Scales | None) -> Stored:
            x = jax.lax.dynamic_index_in_dim(stored, layer, axis=1)
            if scales is not None:
                x = codes.decode(x, jax.lax.dynamic_index_in_dim(scales, layer, axis=1))
            return x.astype(dtype)

        keys = floats(self.k, self.k_scales)
        return keys, keys if self.v is None else floats(self.v, self.v_scales)

    def _read_written(
        self,
        q: Heads,
        segment_ids: SegmentIds | None,
        layer: ArrayLike,
        scale: float,
        window: int | None,
        backend: BackendName | None,
    ) -> Heads:
        """Attention over the slots, which already hold the new tokens."""
        keys, values = self._floats(layer, q.dtype)
        # In a full ring buffer every slot is within the window, so the query stands as if after the last.
        position = jnp.minimum(self.length, self.capacity - 1)
        ids = None
        if segment_ids is not None and self.segment_ids is not None:
            ids = segment_ids[:, None], self.segment_ids[:, None]

        def attend_row(q: Heads, keys: Heads, values: Heads, position: Array, ids: tuple[Array, Array] | None) -> Heads:
            return ops.attention(
                q,
                keys,
                values,
                scale=scale,
                causal=True,
                window=window,
                q_offset=position,
                segment_ids=ids,
                backend=backend,
            )

        # The axis of layers stands in for a row's batch axis. Reshaping it away would make XLA copy the cache.
        return jax.vmap(attend_row)(q[:, None], keys, values, position, ids)[:, 0]

    def _read_ring(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        segment_ids: SegmentIds | None,
        layer: ArrayLike,
        scale: float,
        backend: BackendName | None,
    ) -> Heads:
        """Several new tokens would overwrite keys that the first of them sees, so they attend over a copy."""
        batch, time = q.shape[:2]
        positions = self.length[:, None] + jnp.arange(-self.capacity, time)[None]
        oldest_first = positions[:, : self.capacity] % self.capacity

        def joined(old: Array, new: Array) -> Array:
            return jnp.concatenate([old[jnp.arange(batch)[:, None], oldest_first], new], axis=1)

        keys, values = self._floats(layer, q.dtype)
        ids = None
        if segment_ids is not None and self.segment_ids is not None:
            ids = segment_ids, joined(self.segment_ids, segment_ids)
        return ops.attention(
            q,
            joined(keys[:, 0], k),
            joined(values[:, 0], v),
            scale=scale,
            causal=True,
            window=self.capacity,
            mask=(positions >= 0)[:, None, None],
            segment_ids=ids,
            backend=backend,
        )


def read_after_writing(
    written: KVCache,
    q: Heads,
    k: Heads,
    v: Heads,
    layer: ArrayLike,
    scale: float,
    window: int | None,
    backend: BackendName | None,
) -> Heads:
    """`read`, for a cache in which the new tokens are written but not yet counted.

    On a CPU a few tokens are read in turn, as decoding would, so that checking guessed tokens gives the same bits.
    """
    if not 1 < q.shape[1] <= rules.FEW_TOKENS or not is_on_cpu():
        return read(written, q, k, v, layer, scale, window, backend)
    mixed = []
    for token in range(q.shape[1]):
        own = slice(token, token + 1)
        mixed.append(read(written.advanced(token), q[:, own], k[:, own], v[:, own], layer, scale, window, backend))
    return jnp.concatenate(mixed, axis=1)


def read(
    cache: KVCache,
    q: Heads,
    k: Heads,
    v: Heads,
    layer: ArrayLike,
    scale: float,
    window: int | None,
    backend: BackendName | None,
) -> Heads:
    """Causal attention over the first `length` slots of one layer, as they lie, and then over the new `k` and `v`."""
    values, v_scales = (cache.k, cache.k_scales) if cache.v is None else (cache.v, cache.v_scales)
    stored = Cache(cache.k, values, cache.k_scales, v_scales, jnp.asarray(layer, jnp.int32)[None], cache.length)
    return rules.attention(q, k, v, stored, scale=scale, window=window, backend=backend)
