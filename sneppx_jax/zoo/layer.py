"""One decoder layer of any family."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sneppx_jax import ops, quant
from sneppx_jax._numerics import rotate
from sneppx_jax.zoo.config import LLMConfig
from sneppx_kernels.runtime.dispatch import BackendName

Hidden = Float[Array, "batch time width"]
Turn = tuple[Float[Array, "#batch time 1 half"], Float[Array, "#batch time 1 half"]]
"""The cosine and sine of each position's angles."""

Attend = Callable[[Array, Array, Array], tuple[Array, Any]]
"""`(q, k, v) -> (output, cache)`"""

_LATENT_EPSILON = 1e-6


class Layer(NamedTuple):
    """A view of one layer: its own arrays, or a whole stack's and its `number` there."""

    config: LLMConfig
    weights: dict[str, Any]
    number: Int[Array, ""] | None
    backend: BackendName | None

    def __call__(self, x: Hidden, turn: Turn, attend: Attend) -> tuple[Hidden, Any]:
        attention = self._latent_attention if self.config.latent else self._attention
        mixed, cache = attention(self.norm("attention_norm", x), turn, attend)
        x += self.linear("out", mixed.reshape(*x.shape[:2], -1))
        u = self.norm("mlp_norm", x)
        if "mlp_up" in self.weights:
            x += self._mlp("mlp", u)
        if "router" in self.weights:
            x += self._experts(u.reshape(-1, u.shape[-1])).reshape(u.shape)
        return x, cache

    def array(self, name: str) -> Array:
        weights = self.weights[name]
        return weights if self.number is None else jax.lax.dynamic_index_in_dim(weights, self.number, keepdims=False)

    def norm(self, name: str, x: Array, epsilon: float | None = None) -> Array:
        return ops.rms_norm(x, self.array(name), epsilon or self.config.rms_norm_eps, backend=self.backend)

    def linear(self, name: str, x: Array, sizes: Array | None = None) -> Array:
        with jax.named_scope(name):
            y = quant.matmul(x, self.weights[name], index=self.number, group_sizes=sizes, backend=self.backend)
        if f"{name}_bias" in self.weights:
            y += jnp.broadcast_to(self.array(f"{name}_bias").astype(y.dtype), y.shape)
        if f"{name}_lora_a" in self.weights:
            y += self.linear(f"{name}_lora_b", self.linear(f"{name}_lora_a", x))
        return y

    def _mlp(self, name: str, x: Array, sizes: Array | None = None) -> Array:
        gate, up = jnp.split(self.linear(f"{name}_up", x, sizes), 2, axis=-1)
        return self.linear(f"{name}_down", jax.nn.silu(gate) * up, sizes)

    def _attention(self, x: Hidden, turn: Turn, attend: Attend) -> tuple[Array, Any]:
        c = self.config
        heads = self.linear("qkv", x).reshape(*x.shape[:2], -1, c.head_dim)
        q, k, v = jnp.split(heads, [c.num_attention_heads, -c.num_key_value_heads % heads.shape[2]], axis=2)
        return attend(rotate(q, turn), rotate(k, turn), v)

    def _latent_attention(self, x: Hidden, turn: Turn, attend: Attend) -> tuple[Array, Any]:
        """The matrices that would expand the latent vector into keys and values act on queries and outputs instead."""
        c = self.config

        def rotate_pairs(x: Array) -> Array:
            return rotate(jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1), turn)

        source = self.norm("q_norm", self.linear("q_down", x), _LATENT_EPSILON) if c.q_lora_rank else x
        queries = self.linear("q", source).reshape(*x.shape[:2], c.num_attention_heads, -1)
        q, q_position = jnp.split(queries, [c.qk_nope_head_dim], axis=-1)
        latent, k_position = jnp.split(self.linear("kv_down", x)[:, :, None], [c.kv_lora_rank], axis=-1)
        latent = jnp.concatenate([self.norm("kv_norm", latent, _LATENT_EPSILON), rotate_pairs(k_position)], axis=-1)

        expansion = self.array("kv_up").astype(x.dtype).reshape(c.num_attention_heads, -1, c.kv_lora_rank)
        to_keys, to_values = jnp.split(expansion, [c.qk_nope_head_dim], axis=1)
        q = jnp.concatenate([jnp.einsum("bthd,hdr->bthr", q, to_keys), rotate_pairs(q_position)], axis=-1)
        mixed, cache = attend(q, latent, latent)
        return jnp.einsum("bthr,hdr->bthd", mixed[..., : c.kv_lora_rank], to_values), cache

    def _experts(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        c = self.config
        scores = jax.nn.softmax(self.linear("router", x.astype(jnp.float32)))
        if c.topk_method == "group_limited_greedy":
            groups = scores.reshape(len(x), c.n_group, -1)
            _, best = jax.lax.top_k(groups.max(-1), c.topk_group or 1)
            allowed = jax.nn.one_hot(best, groups.shape[1], dtype=bool).any(1)
            scores = jnp.where(allowed[..., None], groups, 0).reshape(scores.shape)
        weights, experts = jax.lax.top_k(scores, c.num_experts_per_tok)
        order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=c.n_routed_experts)
        outputs = self._mlp("experts", x[order // c.num_experts_per_tok], sizes)
        outputs = outputs[jnp.argsort(order).reshape(experts.shape)]
        return (c.routed_scaling_factor * weights[..., None] * outputs).sum(1).astype(x.dtype)
