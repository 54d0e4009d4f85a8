"""The operands that every backend of attention takes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sneppx_kernels.runtime.operands import Operand


class Operands(NamedTuple):
    """The shapes are those of one example. Gradients and tangents come in the same form."""

    q: Operand  # [queries, heads, dim]
    k: Operand  # [keys, kv_heads, dim]
    v: Operand  # [keys, kv_heads, value_dim]
    band: Operand = None  # [2]: query t may see keys band[0] + t to band[1] + t, both included
    mask: Operand = None  # [heads or 1, queries or 1, keys], or None
    q_segments: Operand = None  # [queries], or None
    k_segments: Operand = None  # [keys], given together with q_segments
    bias: Operand = None  # [heads or 1, queries or 1, keys], in float32 or the dtype of q, or None
    keep: Operand = None  # [heads or 1, queries or 1, keys]: False zeroes a weight after the softmax; or None
    q_seeds: Operand = None  # [heads, queries], for `dropout`, or None
    k_seeds: Operand = None  # [keys], given together with q_seeds

    @property
    def empty(self) -> bool:
        """Whether the result and the gradients are zero, or have no elements, for want of any term."""
        return 0 in (*self.q.shape[:-1], *self.k.shape[:-1], *self.v.shape, *self.band.shape)

    def zero_results(self, batch: tuple[int, ...]) -> tuple[Array, Array]:
        queries, heads, _ = self.q.shape[-3:]
        out = jnp.zeros((*batch, queries, heads, self.v.shape[-1]), self.q.dtype)
        statistics = jnp.zeros((*batch, 2, queries, heads), jnp.float32)
        return out, statistics

    def zero_gradients(self, batch: tuple[int, ...], bias_gradient: bool = False) -> "Operands":
        def zeros_like(x: Array) -> Array:
            return jnp.zeros(batch + x.shape[-3:], x.dtype)

        bias = zeros_like(self.bias) if bias_gradient else None
        return Operands(q=zeros_like(self.q), k=zeros_like(self.k), v=zeros_like(self.v), bias=bias)


RANKS = Operands(q=3, k=3, v=3, band=1, mask=3, q_segments=1, k_segments=1, bias=3, keep=3, q_seeds=2, k_seeds=1)
DIFFERENTIABLE = "q", "k", "v", "bias"


def unread_option(x: Operands, params: Mapping[str, object], reads: Collection[str] = ()) -> str | None:
    """Why a backend must decline a call, if of the options below it reads only those in `reads`."""
    in_use = {
        "bias": x.bias is not None,
        "softcap": params.get("softcap") is not None,
        "dropout": x.q_seeds is not None,
        "keep-mask": x.keep is not None,
        "log-sum-exp": params.get("with_lse"),
    }
    unread = [name for name, used in in_use.items() if used and name not in reads]
    return f"it has no {' and no '.join(unread)}" if unread else None


class Cache(NamedTuple):
    """Earlier keys and values, for the kernel in `cached`. Each is floats, or the INT8 codes of `cached.codes`."""

    k: Operand  # [layers, capacity, kv_heads, dim]
    v: Operand  # [layers, capacity, kv_heads, value_dim]
    k_scales: Operand  # [layers, capacity, kv_heads, groups of 32 channels], or None for floats
    v_scales: Operand
    layer: Operand  # []: the one that is read
    length: Operand  # []: how many of its tokens are read
