"""A decoder's cache."""

from __future__ import annotations

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from sneppx_jax._core.display import brief_repr
from sneppx_jax.lm import KVCache
from sneppx_jax.lm.protocol import Counts
from sneppx_jax.zoo.architecture import Stores
from sneppx_jax.zoo.config import LLMConfig


@brief_repr
class Cache(NamedTuple):
    """How many tokens each row has had, and for each stack of layers an `sx.lm.KVCache` or a recurrent state."""

    lengths: Int[Array, " batch"]
    stores: Stores
    extent: Bool[Array, "capacity 0"]  # Its shape keeps the capacity, which windows and recurrent states do not show.

    @classmethod
    def empty(cls, c: LLMConfig, batch: int, capacity: int, dtype: DTypeLike, mesh_axis: str | None = None) -> Self:
        """A cache with no tokens.

        Args:
            c: The model's config.
            batch: The number of sequences.
            capacity: The most tokens in each.
            dtype: A floating type, or int8 for INT8 values and float16 keys.
            mesh_axis: Make one device's share of a cache that is divided along this axis.
        """
        stores = c.architecture.init_stores(batch, capacity, dtype, mesh_axis)
        return cls(jnp.zeros(batch, jnp.int32), stores, jnp.zeros((capacity, 0), bool))

    @property
    def capacity(self) -> int:
        return len(self.extent)

    def advanced(self, counts: Counts) -> Self:
        """The cache with this many more tokens counted in each row. A negative count forgets tokens.

        Args:
            counts: A number, or one for each row.
        """
        stores = [store.advanced(counts) if isinstance(store, KVCache) else store for store in self.stores]
        return self._replace(lengths=self.lengths + jnp.asarray(counts, jnp.int32), stores=tuple(stores))
