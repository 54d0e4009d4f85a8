"""Which arrays a model has, and which tensors of a checkpoint make up each. Building, loading and saving follow it.

Neighbouring layers of one kind form a *stack*, whose arrays have a leading axis of layers. Matrices that read the same
input are joined along their output axis, so that they take one product.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxtyping import Array

from sneppx_jax.zoo.config import LLMConfig

PREFIX = "model.layers."


class Slot(NamedTuple):
    """One of the model's arrays."""

    parts: dict[str, int]  # The name and the rows of each joined tensor.
    columns: int | None = None  # None for a vector.
    layers: range | None = None
    experts: int | None = None
    min_bits: int = 4  # How far it may be quantised; 16 means not at all.

    @property
    def stack(self) -> tuple[int, ...]:
        return (*([len(self.layers)] if self.layers else []), *([self.experts] if self.experts else []))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stack, sum(self.parts.values()), *([self.columns] if self.columns else []))

    @property
    def takes_adapter(self) -> bool:
        return bool(self.layers and self.columns and not self.experts and self.min_bits < 16)

    def bits(self, wanted: int) -> int:
        """The width that this array takes in a model of the wanted one; 16 means floats."""
        return max(wanted, self.min_bits if self.columns else 16)

    def tensors(self) -> Iterator[tuple[tuple[int, ...], dict[str, int]]]:
        """Each index into the stack, with the full names and the rows of the tensors there."""
        for index in itertools.product(*map(range, self.stack)):
            prefix = f"{PREFIX}{self.layers[index[0]]}." if self.layers else ""
            yield index, {prefix + name.format(*index[1:]): rows for name, rows in self.parts.items()}


def _linear(name: str, parts: dict[str, int], columns: int, bias: bool = False) -> dict[str, Slot]:
    slots = {name: Slot({f"{part}.weight": rows for part, rows in parts.items()}, columns)}
    return slots | {f"{name}_bias": Slot({f"{part}.bias": rows for part, rows in parts.items()})} if bias else slots


def _norm(name: str, width: int) -> Slot:
    return Slot({f"{name}.weight": width})


def _mlp(name: str, path: str, c: LLMConfig, width: int, bias: bool) -> dict[str, Slot]:
    up = _linear(f"{name}_up", {f"{path}.gate_proj": width, f"{path}.up_proj": width}, c.hidden_size, bias)
    return up | _linear(f"{name}_down", {f"{path}.down_proj": c.hidden_size}, width, bias)


def _experts(c: LLMConfig) -> dict[str, Slot]:
    routed = _mlp("experts", "mlp.experts.{}", c, c.moe_intermediate_size, False)
    slots = {name: slot._replace(experts=c.n_routed_experts) for name, slot in routed.items()}
    slots["router"] = Slot({"mlp.gate.weight": c.n_routed_experts}, c.hidden_size, min_bits=16)
    shared = c.n_shared_experts * c.moe_intermediate_size
    return slots | _mlp("mlp", "mlp.shared_experts", c, shared, c.mlp_bias) if shared else slots


def _attention(c: LLMConfig) -> dict[str, Slot]:
    q, kv = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    parts = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    qkv = _linear("qkv", parts, c.hidden_size, c.attention_bias or c.model_type == "qwen2")
    return qkv | _linear("out", {"self_attn.o_proj": c.hidden_size}, q, c.attention_bias)


def _latent_attention(c: LLMConfig) -> dict[str, Slot]:
    heads, width, bias = c.num_attention_heads, c.hidden_size, c.attention_bias
    q = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
    if c.q_lora_rank:
        slots = _linear("q_down", {"self_attn.q_a_proj": c.q_lora_rank}, width, bias)
        slots["q_norm"] = _norm("self_attn.q_a_layernorm", c.q_lora_rank)
        slots |= _linear("q", {"self_attn.q_b_proj": q}, c.q_lora_rank)
    else:
        slots = _linear("q", {"self_attn.q_proj": q}, width)
    slots |= _linear("kv_down", {"self_attn.kv_a_proj_with_mqa": c.kv_lora_rank + c.qk_rope_head_dim}, width, bias)
    slots["kv_norm"] = _norm("self_attn.kv_a_layernorm", c.kv_lora_rank)
    expanded = heads * (c.qk_nope_head_dim + c.v_head_dim)
    slots["kv_up"] = Slot({"self_attn.kv_b_proj.weight": expanded}, c.kv_lora_rank, min_bits=16)
    return slots | _linear("out", {"self_attn.o_proj": width}, heads * c.v_head_dim, bias)


def _is_sparse(c: LLMConfig, layer: int) -> bool:
    return c.latent and layer >= c.first_k_dense_replace


def stacks(c: LLMConfig) -> list[range]:
    runs = [
        list(run) for _, run in itertools.groupby(range(c.num_hidden_layers), lambda i: (_is_sparse(c, i), c.window(i)))
    ]
    return [range(run[0], run[-1] + 1) for run in runs]


def slots(c: LLMConfig) -> list[dict[str, Slot]]:
    """The arrays outside the layers, and then those of each stack."""
    matrices = {"embedding": "model.embed_tokens"} | ({} if c.tie_word_embeddings else {"head": "lm_head"})
    ends = {name: Slot({f"{path}.weight": c.vocab_size}, c.hidden_size, min_bits=8) for name, path in matrices.items()}
    groups = [ends | {"norm": _norm("model.norm", c.hidden_size)}]
    for layers in stacks(c):
        layer = {"attention_norm": _norm("input_layernorm", c.hidden_size)}
        layer |= _latent_attention(c) if c.latent else _attention(c)
        layer["mlp_norm"] = _norm("post_attention_layernorm", c.hidden_size)
        layer |= _experts(c) if _is_sparse(c, layers[0]) else _mlp("mlp", "mlp", c, c.intermediate_size, c.mlp_bias)
        groups.append({name: slot._replace(layers=layers) for name, slot in layer.items()})
    return groups


def tensor_shapes(c: LLMConfig) -> dict[str, tuple[int, ...]]:
    return {
        name: (rows, slot.columns) if slot.columns else (rows,)
        for group in slots(c)
        for slot in group.values()
        for _, parts in slot.tensors()
        for name, rows in parts.items()
    }


def check_adapters(c: LLMConfig, adapters: Sequence[Mapping[str, Array]]) -> None:
    """Require a dictionary for each stack, with pairs of the names and shapes that `init_lora` gives, at any rank."""
    groups = slots(c)[1:]
    if isinstance(adapters, Mapping) or len(adapters) != len(groups):
        raise ValueError(f"adapters must be a list of {len(groups)} dictionaries, as init_lora gives for this model")
    for group, arrays in zip(groups, adapters, strict=True):
        names = [f"{name}_lora_{side}" for name, slot in group.items() if slot.takes_adapter for side in "ab"]
        if unknown := [name for name in arrays if name not in names]:
            raise ValueError(f"the model has no place for the adapter {unknown[0]!r}; it takes {', '.join(names)}")
        for name, slot in group.items():
            _check_pair(name, slot, arrays.get(f"{name}_lora_a"), arrays.get(f"{name}_lora_b"))


def _check_pair(name: str, slot: Slot, a: Array | None, b: Array | None) -> None:
    if a is None and b is None:
        return
    if a is None or b is None:
        raise ValueError(f"the adapters must have both {name}_lora_a and {name}_lora_b, or neither")
    layers, rows, columns = slot.shape
    rank = a.shape[1] if a.ndim == 3 else None
    if a.shape != (layers, rank, columns) or b.shape != (layers, rows, rank):
        raise ValueError(
            f"{name}_lora_a and {name}_lora_b must have shapes [{layers}, rank, {columns}] and [{layers}, {rows}, rank]"
            f" for this model, got {a.shape} and {b.shape}"
        )
