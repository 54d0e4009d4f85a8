"""The keys and values of the tokens so far."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sneppx_jax.zoo import inventory
from sneppx_jax.zoo.config import LLMConfig
from sneppx_kernels.cached_attention import rules
from sneppx_kernels.quant_matmul.layout import GROUP
from sneppx_kernels.quant_matmul.xla import round_to_int8


class Entries(NamedTuple):
    """The keys, or the values, of one stack of layers."""

    data: Any  # [batch, layers, capacity, heads, dim], floats or int8
    scales: Float[Array, "batch layers capacity heads groups"]  # Floats have no groups.

    def write(
        self, new: Float[Array, "batch time heads dim"], layer: Array, positions: Int[Array, "batch time"]
    ) -> Self:
        """Under `jit`, with the old entries donated, this happens in place. What passes the capacity is dropped."""

        def put(old: Array, new: Array) -> Array:
            place = old.at[jnp.arange(len(old))[:, None], layer, positions]
            return place.set(new.astype(old.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False)

        if self.data.dtype == jnp.int8:
            codes, scales = round_to_int8(new)
            return type(self)(put(self.data, codes), put(self.scales, scales))
        return self._replace(data=put(self.data, new))


Store = tuple[Entries, ...]
"""Keys and values; or, for latent attention, the one compressed vector that serves as both."""


class Cache(NamedTuple):
    """A decoder's keys and values, and how many tokens each row holds."""

    lengths: Int[Array, " batch"]
    stores: tuple[Store, ...]

    @classmethod
    def empty(cls, c: LLMConfig, batch: int, capacity: int, dtype: Any) -> Self:
        """With `dtype` int8, the keys are float16.

        An error in a key is multiplied by the query and then exponentiated. Qwen2 has channels of keys and queries in
        the hundreds, for which 8 bits are too few.
        """
        heads, dim = (1, c.kv_lora_rank + c.head_dim) if c.latent else (c.num_key_value_heads, c.head_dim)
        key_dtype = jnp.float16 if dtype == jnp.int8 else dtype

        def entries(layers: range, dtype: Any) -> Entries:
            shape = batch, len(layers), capacity, heads
            groups = -(-dim // GROUP) if dtype == jnp.int8 else 0
            return Entries(jnp.zeros((*shape, dim), dtype), jnp.zeros((*shape, groups), jnp.float32))

        def store(layers: range) -> Store:
            keys = entries(layers, key_dtype)
            return (keys,) if c.latent else (keys, entries(layers, dtype))

        return cls(jnp.zeros(batch, jnp.int32), tuple(store(layers) for layers in inventory.stacks(c)))

    @property
    def capacity(self) -> int:
        return self.stores[0][0].data.shape[2]

    def grown(self, capacity: int) -> Self:
        """The same tokens in a larger cache."""
        widths = (0, 0), (0, 0), (0, capacity - self.capacity), (0, 0), (0, 0)
        return self._replace(stores=jax.tree.map(lambda x: jnp.pad(x, widths), self.stores))


def attend(
    store: Store, layer: Array, lengths: Array, q: Array, k: Array, v: Array, **options: Any
) -> tuple[Array, Store]:
    """Attend over the cached and the new tokens, and add the new ones to the store."""
    positions = lengths[:, None] + jnp.arange(q.shape[1], dtype=jnp.int32)[None]
    # Reading only after writing lets XLA do without a copy of the store.
    store = tuple(entries.write(new, layer, positions) for entries, new in zip(store, (k, v), strict=False))
    keys, values = store[0], store[-1]
    operands = q, k, v, keys.data, values.data, keys.scales, values.scales, layer[None], lengths
    return rules.attention(operands, **options), store
