"""Which part of each of a decoder's arrays a device gets (Shoeybi et al. 2019).

A matrix that makes heads, hidden units or logits is cut by rows, and one that reads them by columns. Where several
matrices are joined, such as q, k and v, a device gets its rows of each. Shares are whole blocks of quantised weights,
and zeros fill those that the array does not: they add nothing to a result and get no gradient.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sneppx_jax.quant import QuantizedWeights
from sneppx_jax.zoo import LLMConfig, inventory
from sneppx_kernels.quant_matmul.layout import GROUP

BY_ROWS = ("embedding", "head", "qkv", "q", "kv_up", "mlp_up", "experts_up")
BY_COLUMNS = ("out", "mlp_down", "experts_down")
_BY_HEADS = ("qkv", "q", "kv_up", "out")


class Cut(NamedTuple):
    dimension: int
    sizes: tuple[int, ...]  # Of the joined parts.
    shares: tuple[int, ...]  # What one device has of each.

    def deal(self, whole: Any, devices: int) -> Any:
        """The devices' shares, one after another. Known arrays are cut on the host, which has room for them."""
        if isinstance(whole, QuantizedWeights):
            return self._of_blocks(whole, lambda cut, x: cut.deal(x, devices), sum(self.shares))
        xp: Any = jnp if isinstance(whole, jax.core.Tracer) else np
        whole, widths, dealt = xp.asarray(whole), [(0, 0)] * whole.ndim, []
        for part, share in zip(self._split(xp, whole, self.sizes), self.shares, strict=True):
            widths[self.dimension] = 0, devices * share - part.shape[self.dimension]
            dealt.append(xp.split(xp.pad(part, widths) if widths[self.dimension][1] else part, devices, self.dimension))
        return xp.concatenate([part for share in zip(*dealt, strict=True) for part in share], self.dimension)

    def join(self, dealt: Any, devices: int) -> Any:
        """The inverse of `deal`, on the host."""
        if isinstance(dealt, QuantizedWeights):
            return self._of_blocks(dealt, lambda cut, x: cut.join(x, devices), sum(self.sizes))
        pieces = self._split(np, np.asarray(dealt), self.shares * devices)
        parts = (np.concatenate(pieces[i :: len(self.sizes)], self.dimension) for i in range(len(self.sizes)))
        kept = [self._split(np, part, (size, 0))[0] for part, size in zip(parts, self.sizes, strict=True)]
        return np.concatenate(kept, self.dimension)

    def in_blocks(self) -> "Cut":
        """The same cut of quantised weights, whose arrays have an index for every 32 rows and every 32 columns."""
        if any(size % GROUP for size in self.sizes[:-1]):
            raise ValueError(
                f"quantised matrices of {self.sizes} rows cannot be sharded, since these are not multiples of {GROUP}; "
                "shard the float model"
            )
        return Cut(self.dimension, *(tuple(-(-n // GROUP) for n in sizes) for sizes in (self.sizes, self.shares)))

    def _of_blocks(self, weights: QuantizedWeights, change: Any, size: int) -> QuantizedWeights:
        """Dealt weights have the `features` of one share, which is what a device's product needs to know."""
        rows, columns = weights.features
        features = (size, columns) if self.dimension == weights.values.ndim - 3 else (rows, size)
        blocks = self.in_blocks()
        return QuantizedWeights(change(blocks, weights.values), change(blocks, weights.scales), features)

    def _split(self, xp: Any, x: Any, sizes: Sequence[int]) -> list[Any]:
        return xp.split(x, np.cumsum(sizes)[:-1], self.dimension)


def _share(units: int, devices: int, *widths: int) -> int:
    """The fewest units for each device that cover all, and make whole blocks at each of these widths."""
    step = GROUP // math.gcd(GROUP, *widths)
    return -(-units // (devices * step)) * step


def _heads(c: LLMConfig, devices: int) -> tuple[int, int]:
    """How many groups of heads can be told apart, and how many a device gets. A group shares its keys and values."""
    if c.latent:
        widths = c.qk_nope_head_dim, c.qk_rope_head_dim, c.v_head_dim
        return c.num_attention_heads, _share(c.num_attention_heads, devices, *widths)
    return c.num_key_value_heads, _share(c.num_key_value_heads, devices, c.head_dim)


def config_of_share(c: LLMConfig, devices: int) -> LLMConfig:
    """The architecture as one device sees it."""
    groups, share = _heads(c, devices)
    heads = {"num_attention_heads": c.num_attention_heads // groups * share, "num_key_value_heads": share}
    return dataclasses.replace(c, vocab_size=_share(c.vocab_size, devices, 1), **heads)  # type: ignore[arg-type]


def cuts(c: LLMConfig, devices: int) -> list[dict[str, Cut]]:
    """By name, for each of the model's groups of arrays, adapters included. The others go whole to each device."""
    groups, share = _heads(c, devices)

    def cut(name: str, dimension: int, *sizes: int) -> Cut:
        shares = (size // groups * share if name in _BY_HEADS else _share(size, devices, 1) for size in sizes)
        return Cut(dimension, sizes, tuple(shares))

    plans: list[dict[str, Cut]] = []
    for slots in inventory.slots(c):
        plans.append({})
        for name, slot in slots.items():
            if name in BY_ROWS:
                rows = cut(name, len(slot.stack), *slot.parts.values())
                plans[-1] |= dict.fromkeys((name, f"{name}_bias", f"{name}_lora_b"), rows)
            elif name in BY_COLUMNS:
                plans[-1] |= dict.fromkeys((name, f"{name}_lora_a"), cut(name, len(slot.stack) + 1, slot.shape[-1]))
    return plans
