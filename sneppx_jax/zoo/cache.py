"""A decoder's cache."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from sneppx_jax.zoo.architecture import Stores
from sneppx_jax.zoo.config import LLMConfig


class Cache(NamedTuple):
    """How many tokens each row holds, and an `sx.lm.KVCache` for each stack of layers."""

    lengths: Int[Array, " batch"]
    stores: Stores

    @classmethod
    def empty(cls, c: LLMConfig, batch: int, capacity: int, dtype: DTypeLike) -> Self:
        """With `dtype` int8, the keys are float16."""
        return cls(jnp.zeros(batch, jnp.int32), c.architecture.init_stores(batch, capacity, dtype))

    @property
    def capacity(self) -> int:
        return max(store.capacity for store in self.stores)

    def grown(self, capacity: int) -> Self:
        """The same tokens in a larger cache."""
        return self._replace(stores=tuple(store.grown(capacity) for store in self.stores))
